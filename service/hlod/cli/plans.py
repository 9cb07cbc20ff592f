"""Defines the commands of `hlod plans`."""

import json
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from hlod.cli import flags
from hlod.cli.session import STANDARD_STREAM, open_session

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
    with open_session(as_json) as session:
        from hlod.cli.plan_tables import print_plans

        plans = session.client(server, retries).plans(cast("KindFilter", kind), device)
        session.end_progress()
        session.print_json(_listing(plans)) if as_json else print_plans(plans)


@app.command("export")
def export_plans(
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="- is standard output")] = "-",
    kind: Kind = "convolution",
    device: Device = "",
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Write the stored plans as JSON, which `import` reads. `--kind all` is the full backup."""
    with open_session() as session:
        plans = session.client(server, retries).plans(cast("KindFilter", kind), device)
        session.write(output, json.dumps(_listing(plans), indent=2).encode() + b"\n")


@app.command("import")
def import_plans(
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `export` wrote")] = STANDARD_STREAM,
    keep: Keep = "imported",
    as_json: flags.Json = False,
    server: flags.Server = None,
    retries: flags.Retries = 6,
) -> None:
    """Store the plans of a file. If one is not valid, none is stored."""
    with open_session(as_json) as session:
        from hlod._error_mapping import as_client_errors
        from hlod_schemas.plans import PlanImport
        from hlod_schemas.text import decode_object

        with as_client_errors():
            request = PlanImport.model_validate(decode_object(session.read(file)) | {"keep": keep})
        counts = session.client(server, retries).import_plans(request.items, request.keep)
        details = f"{counts.added} added, {counts.replaced} replaced, {counts.kept} kept"
        print_status = f"plans imported: {counts.imported} ({details})"
        session.print_json(counts.model_dump()) if as_json else session.print_status(print_status)


def _listing(plans: "list[Plan]") -> dict[str, Any]:
    return {"items": [plan.model_dump(mode="json") for plan in plans]}
