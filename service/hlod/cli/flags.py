"""Defines the flags that several commands take. Their values are checked by the API's own models."""

from typing import Annotated, Any

from typer import Argument, Context, Option

from hlod._options import Options, without_defaults
from hlod_targets import TARGETS

_SERVICE, _COMPILER = "Service", "Compiler"


def _option(meaning: str, panel: str, metavar: str | None = None, **more: Any) -> Any:
    return Option(help=meaning, rich_help_panel=panel, metavar=metavar, **more)


def output(meaning: str, default: str | bool = False) -> Any:
    return Option("--output", "-o", metavar="PATH", help=meaning, show_default=default)


def options(context: Context) -> Options:
    return without_defaults(context.params)


ModuleFile = Annotated[str, Argument(metavar="FILE", help="The module, gzipped or not. - is standard input")]
Json = Annotated[bool, Option("--json", help="Print the answer, or the problem, as JSON")]

Server = Annotated[
    str | None, _option("The service. Its key goes in HLOD_API_KEY", _SERVICE, "URL", envvar="HLOD_SERVER")
]
Retries = Annotated[
    int, _option("For a busy service or a lost connection", _SERVICE, "N", envvar="HLOD_RETRIES", min=0)
]
Timeout = Annotated[float | None, _option("The service's time limit for the job", _SERVICE, "SECONDS")]
Jobs = Annotated[
    int,
    Option("--jobs", "-j", metavar="N", min=1, help="How many files it gets at a time", rich_help_panel=_SERVICE),
]

Target = Annotated[str, _option(f"{', '.join(TARGETS)} or auto", _COMPILER, "NAME")]
Language = Annotated[str, _option("hlo, lmhlo, stablehlo, proto, jax_export or auto", _COMPILER, "NAME")]
Sizes = Annotated[str, _option("The values of symbolic sizes, such as b=8,n=128", _COMPILER, "NAME=N,...")]
Entry = Annotated[str | None, _option("The LMHLO or StableHLO function to compile", _COMPILER, "NAME")]
Optimize = Annotated[bool, _option("Without it, only the passes that running needs", _COMPILER)]
Precision = Annotated[str, _option("default, or highest, which forbids TF32", _COMPILER, "NAME")]
ElidedConstants = Annotated[
    str, _option("refuse, or parameters: each constant({...}) is one more input", _COMPILER, "NAME")
]
Autotune = Annotated[bool, Option("--autotune", help="Write tuned plans into the program", rich_help_panel=_COMPILER)]
