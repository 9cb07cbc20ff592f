"""Names an instruction by its place in the module's structure, and finds its line again.

Modules that differ only in names and metadata share one executable, so an executable cannot hold line numbers. It
holds paths. `(4,)` is the entry's fifth instruction, and `(4, 1, 7)` is the eighth of that one's second callee.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import CALLERS, Computation, Module
from hlod_ir.diagnostics import Location

_NUMBERING = re.compile(r"\.\d+$")  # XLA makes names unique by adding a number
_UNNAMED = re.compile(r"Arg_\d+")  # what XLA calls a parameter that had no name


class _Listing(NamedTuple):
    locations: list[Location]  # of a computation's instructions
    callees: dict[int, list["_Listing"]]  # by the number of the instruction that calls them


class SourceMap:
    """Finds an instruction's location from its path.

    Making one gives each instruction its path within its own computation. Inlining puts the caller's in front.
    """

    def __init__(self, module: Module) -> None:
        listings: dict[Computation, _Listing] = {}
        for computation in module.computations():
            listing = listings[computation] = _Listing([], {})
            for number, op in enumerate(computation.instructions()):
                line, column, name, source, _ = op.location
                op.location = Location._make((line, column, name, source, (number,)))
                listing.locations.append(op.location)
                if op.opcode in CALLERS:
                    listing.callees[number] = [listings[callee] for callee in op.callees]
        self._entry = listings[module.entry]
        self.parameter_names = _parameter_names(module)

    def locate(self, path: Sequence[int]) -> Location:
        listing = self._entry
        for number, callee in zip(path[:-1:2], path[1::2], strict=True):
            listing = listing.callees[number][callee]
        return listing.locations[path[-1]]


def _parameter_names(module: Module) -> list[str | None]:
    """Names each array that the entry takes. One in a tuple has its indices after the tuple's name: `state.1.0`."""
    written = [op.location.instruction or "" for op in module.entry.parameters]
    short = [_NUMBERING.sub("", name) for name in written]
    is_unique = len(set(short)) == len(short)
    return [
        None if not bare or _UNNAMED.fullmatch(bare) else ".".join([bare if is_unique else name, *map(str, path)])
        for op, name, bare in zip(module.entry.parameters, written, short, strict=True)
        for path, leaf in zip(op.shape.paths(), op.shape.leaves(), strict=True)
        if leaf.is_array
    ]
