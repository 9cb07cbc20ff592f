"""Defines the command `hlod doctor`."""

import json
from contextlib import closing, suppress
from typing import Annotated

import typer

from hlod.cli import flags
from hlod.cli.session import Session, UsageError, open_session, printable

_COLOURS = {"ok": "green", "absent": "yellow", "broken": "red"}
_CHECK = "The self-check"


def doctor(
    server: flags.Server = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", envvar="HLOD_REDIS", help="A cluster's Redis")] = None,
    as_json: flags.Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Run small programs on a device, against NumPy", rich_help_panel=_CHECK)
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="cuda:N, emulator or host",
            show_default="the first GPU, or host",
            rich_help_panel=_CHECK,
        ),
    ] = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the programs whose names have this text", rich_help_panel=_CHECK)
    ] = "",
) -> None:
    """Say what this machine has, and what to install. With --check, try whether a device gives right answers."""
    with open_session(as_json) as session:
        if check:
            raise typer.Exit(_check(session, device, only, redis, as_json))
        if device or only:
            raise UsageError("--device and --only go with --check")
        from hlod.cli.findings import examine

        session.show_progress("looking")
        findings = examine(server, redis)
    if as_json:
        session.print_json({name: finding._asdict() for name, finding in findings.items()})
    for name, (state, found, advice) in () if as_json else findings.items():
        typer.echo(f"{name:10} {typer.style(f'{state:7}', fg=_COLOURS[state])} {printable(found)}")
        if advice:
            typer.secho(f"{'':18} {advice}", dim=True)
    raise typer.Exit(int(any(finding.state == "broken" for finding in findings.values())))


def _check(session: Session, device: str | None, only: str, redis: str | None, as_json: bool) -> int:
    """Runs the self-check, and returns the exit code. A whole check of a GPU is stored, as a worker's is."""
    from hlod.cli.findings import why_no_compiler

    if reason := why_no_compiler():
        raise UsageError(f"--check needs the compiler, and {reason}: install hlod again, without --no-deps")
    from hlod._error_mapping import as_client_errors
    from hlod._errors import error_of
    from hlod_schemas.problems import ErrorCode, Failure
    from hlod_schemas.settings import Settings
    from hlod_store import Store
    from hlod_worker import self_check, stored_reports

    with as_client_errors():
        settings = Settings.read(redis=redis or None)
    try:
        report = self_check.check(device or settings.device, only, None if as_json else typer.echo)
    except self_check.NoSuchDevice as error:
        raise error_of(ErrorCode.NO_DEVICE.problem(str(error))) from None
    except self_check.NoSuchProgram as error:
        raise UsageError(str(error)) from None
    if as_json:
        session.print_json(json.loads(report.to_json()))
    if not only and report.subject and report.subject.device.startswith("cuda"):
        with suppress(Failure), closing(Store(settings)) as store:  # with no store, a worker just checks for itself
            stored_reports.save(store.artifacts, report)
    return int(bool(report.failures))
