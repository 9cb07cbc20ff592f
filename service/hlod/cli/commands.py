"""Declares every command to Typer."""

from typing import Annotated

import typer

from hlod.cli import doctor, modules, plans, services, uploads

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(modules.compile_modules)
app.command()(modules.lower)
app.command()(modules.run)
app.command()(modules.inspect)
app.command()(uploads.upload)
app.add_typer(plans.app, name="plans")
app.command()(doctor.doctor)
app.command(rich_help_panel="The service")(services.serve)
app.command(rich_help_panel="The service")(services.worker)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"hlod {version('hlod')}")
        raise typer.Exit


@app.callback()
def _hlod(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """A compiler service: XLA's HLO text in, GPU executables out.

    Commands work through --server, or HLOD_SERVER, and with neither in this process.
    """
