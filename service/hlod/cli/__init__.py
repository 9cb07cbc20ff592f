"""The `hlod` command. Each command imports what it needs when it runs, so that `hlod --help` loads no compiler."""

import os
import sys

from hlod._missing_packages import ADVICE
from hlod.cli import compile_arguments


def main() -> None:
    """Runs a well-formed `hlod compile` at once, since Typer costs more to start than a cached compile does."""
    arguments = compile_arguments.parse(sys.argv[2:], os.environ) if sys.argv[1:2] == ["compile"] else None
    try:
        _run_typer() if arguments is None else _compile(arguments)
    except ModuleNotFoundError as error:
        print(f"hlod: error: {error}. {ADVICE}", file=sys.stderr)
        sys.exit(2)


def _run_typer() -> None:
    from hlod.cli.commands import app

    app(prog_name="hlod")


def _compile(arguments: compile_arguments.CompileArguments) -> None:
    from hlod.cli.compiling import compile_files

    try:  # and end as Typer does
        compile_files(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # or Python would complain as it flushes them
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(1)


def __getattr__(name: str) -> object:
    """Gives `app`, the Typer application, for a program that embeds or tests the commands."""
    if name != "app":
        raise AttributeError(f"module 'hlod.cli' has no attribute {name!r}")
    from hlod.cli.commands import app

    return app
