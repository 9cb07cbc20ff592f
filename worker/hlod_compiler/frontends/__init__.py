"""Turns each format that a caller may send into HLO text. jaxlib converts, and is imported only when it must."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from hlod_compiler.frontends import protos
from hlod_compiler.frontends.detection import language_of
from hlod_compiler.frontends.translation import Request, Translation, check_sizes, refusal

__all__ = ["FRONT_ENDS", "Request", "Translation", "check_sizes", "language_of", "translate"]


class FrontEnd(NamedTuple):
    name: str  # in messages
    needs: tuple[str, ...]  # packages of the extra `stablehlo`
    convert: Callable[[Request], Translation]


def _from_stablehlo(request: Request) -> Translation:
    from hlod_compiler.frontends import stablehlo

    return stablehlo.convert(request)


def _from_export(request: Request) -> Translation:
    from hlod_compiler.frontends import exports

    return exports.convert(request)


FRONT_ENDS = {
    "stablehlo": FrontEnd("StableHLO", ("jaxlib",), _from_stablehlo),
    "jax_export": FrontEnd("a jax.export file", ("jax", "jaxlib", "flatbuffers"), _from_export),
    "proto": FrontEnd("an HloModuleProto", ("jaxlib",), protos.convert),
}


def translate(language: str, request: Request) -> Translation:
    """Converts a source in one of the languages of FRONT_ENDS, or raises InvalidModule."""
    front_end = FRONT_ENDS[language]
    if missing := [package for package in front_end.needs if not find_spec(package)]:
        raise refusal(
            f"reading {front_end.name} needs {' and '.join(missing)}. Where the compiler runs, install hlod's extra "
            "`stablehlo`: pip install '.[stablehlo]' in its repository. HLO text needs no extra"
        )
    return front_end.convert(request)
