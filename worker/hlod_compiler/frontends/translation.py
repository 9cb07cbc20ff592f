"""Defines what a front end takes and gives, and points the places in its HLO back into the caller's file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hlod_compiler.hlo.graph import Module
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import NOWHERE, Diagnostic, Faults, InvalidModule, Location

# Before an MLIR module is converted, its nth op is said to come from line n of a file of this name.
OP_FILE = "<op>"

LARGEST_SIZE = 2**31 - 1  # StableHLO computes with sizes in 32 bits
_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class Request:
    data: bytes
    entry: str | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)  # the values of symbolic sizes, by name
    limits: Limits = field(default_factory=Limits)


@dataclass(frozen=True)
class Translation:
    """HLO text that was made from another format. The caller has never seen it, so no message may cite its lines."""

    text: str
    origins: Sequence[Location] = ()  # of the source's ops, by their lines in OP_FILE, which count from 1

    def origin(self, location: Location) -> Location:
        file, _, line = (location.source or "").rpartition(":")
        if file != OP_FILE or not self.origins:
            return location._replace(line=None, column=None)
        return origin_of(self.origins, line)._replace(instruction=location.instruction)

    def relocate(self, module: Module) -> None:
        """Gives the parsed text's instructions and warnings their places in the source."""
        for computation in module.computations():
            for op in dict.fromkeys((*computation.parameters, *computation.instructions())):
                op.location = self.origin(op.location)
        module.warnings[:] = [Diagnostic(self.origin(where), message) for where, message in module.warnings]

    @contextmanager
    def relocating_faults(self) -> Iterator[None]:
        try:
            yield
        except InvalidModule as error:
            faults = Faults()
            for where, message in error.diagnostics:
                faults.add(self.origin(where), message.removesuffix(f" (from {where.source})"))
            raise InvalidModule(faults.found) from None


def origin_of(origins: Sequence[Location], line: str) -> Location:
    return origins[int(line) - 1] if line.isdecimal() and 0 < int(line) <= len(origins) else NOWHERE


def refusal(message: str, location: Location = NOWHERE) -> InvalidModule:
    faults = Faults()
    faults.add(location, shortened(message))
    return InvalidModule(faults.found)


def shortened(message: str) -> str:
    """Keeps the start of a message, since jaxlib's may quote a whole module or constant."""
    line = message.strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."


def check_sizes(given: Mapping[str, int], needed: Sequence[str], shapes: Sequence[str] = ()) -> None:
    """Refuses a module unless exactly its symbolic sizes are given. `shapes` are those that have any."""
    if unknown := [name for name in given if name not in needed]:
        known = f"its own are {', '.join(needed)}" if needed else "all its sizes are fixed"
        raise refusal(f"sizes: the module has no symbolic size {unknown[0]}; {known}")
    if large := [name for name, size in given.items() if size > LARGEST_SIZE]:
        raise refusal(f"sizes: {large[0]} is over the limit of {LARGEST_SIZE}")
    if missing := [name for name in needed if name not in given]:
        example = ",".join(f"{name}={given.get(name, 8)}" for name in needed)
        raise refusal(
            f"give a value for {', '.join(missing)} with the option `sizes`, such as sizes={example}. "
            f"The module takes {', '.join(dict.fromkeys(shapes))}"
        )
