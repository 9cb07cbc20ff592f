"""`hlod plans`."""

import json
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from hlod.cli import flags
from hlod.cli.session import STANDARD_STREAM, session

if TYPE_CHECKING:
    from hlod_schemas.plans import KindFilter, Plan

app = typer.Typer(help="List, export or import plans.", no_args_is_help=True)

Device = Annotated[
    str, typer.Option(metavar="TEXT", help="Only plans whose device's name has this", show_default=False)
]
Kind = Annotated[str, typer.Option(metavar="NAME", help="convolution, gemm, attention, kernel or all")]
Keep = Annotated[
    str,
    typer.Option(metavar="WHICH", help="Where a plan is stored already: imported, or faster for the faster of the two"),
]


@app.command("list")
def list_plans(
    kind: Kind = "convolution",
    device: Device = "",
    as_json: flags.Json = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Show the stored plans."""
    with session(as_json) as user:
        from hlod.cli.problems import print_plans

        plans = user.client(server, retries).plans(cast("KindFilter", kind), device)
        user.end_progress()
        user.print_json(_listing(plans)) if as_json else print_plans(plans)


@app.command("export")
def export_plans(
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="- is standard output")] = "-",
    kind: Kind = "convolution",
    device: Device = "",
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Write the stored plans as JSON, which `import` reads. `--kind all` is the full backup."""
    with session() as user:
        plans = user.client(server, retries).plans(cast("KindFilter", kind), device)
        user.write(output, json.dumps(_listing(plans), indent=2).encode() + b"\n")


@app.command("import")
def import_plans(
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `export` wrote")] = STANDARD_STREAM,
    keep: Keep = "imported",
    as_json: flags.Json = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Store the plans of a file. If one is not valid, none is stored."""
    with session(as_json) as user:
        from hlod._checks import as_client_errors
        from hlod_schemas.plans import PlanImport
        from hlod_schemas.text import decode_object

        with as_client_errors():
            asked = PlanImport.model_validate(decode_object(user.read(file)) | {"keep": keep})
        counts = user.client(server, retries).import_plans(asked.items, asked.keep)
        details = f"{counts.added} added, {counts.replaced} replaced, {counts.kept} kept"
        remark = f"plans imported: {counts.imported} ({details})"
        user.print_json(counts.model_dump()) if as_json else user.remark(remark)


def _listing(plans: "list[Plan]") -> dict[str, Any]:
    return {"items": [plan.model_dump(mode="json") for plan in plans]}
