"""Defines the compiler's options as keywords, and checks them for a caller that has not imported the API's models."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast, get_args

from hlod_schemas.sources import MAX_ENTRY_LENGTH, Language, parse_sizes
from hlod_targets import TARGETS


class Options(TypedDict, total=False):
    """The API's options, as keywords."""

    target: str
    language: Language
    sizes: Mapping[str, int] | str
    entry: str | None
    optimize: bool
    precision: Literal["default", "highest"]
    elided_constants: Literal["refuse", "parameters"]
    autotune: bool


DEFAULTS: Options = {
    "target": "auto",
    "language": "auto",
    "sizes": "",
    "entry": None,
    "optimize": True,
    "precision": "default",
    "elided_constants": "refuse",
    "autotune": False,
}


def without_defaults(values: Mapping[str, Any]) -> Options:
    """Picks the options that differ from their defaults. A service of an earlier release may not know the others."""
    return cast(
        Options, {name: values[name] for name, default in DEFAULTS.items() if values.get(name, default) != default}
    )


def check_options(options: Options, timeout: float | None) -> None:
    """Raises `InvalidRequest` as a client does. The models are imported only to judge a value that is in doubt."""
    if (timeout is None or timeout > 0) and all(_is_plainly_valid(*option) for option in options.items()):
        return
    from hlod._error_mapping import as_client_errors
    from hlod_schemas.base import JobOptions
    from hlod_schemas.executables import CompileOptions

    with as_client_errors():
        JobOptions(timeout=timeout)
        CompileOptions.model_validate(options)


def _is_plainly_valid(name: str, value: Any) -> bool:
    match name, value:
        case "target", str():
            return value in TARGETS
        case "entry", str():
            return bool(value.isascii()) and len(value) <= MAX_ENTRY_LENGTH
        case "sizes", str():
            try:
                return bool(parse_sizes(value))
            except ValueError:
                return False
    kind = Options.__annotations__[name]
    return isinstance(value, bool) if kind is bool else value in get_args(kind)
