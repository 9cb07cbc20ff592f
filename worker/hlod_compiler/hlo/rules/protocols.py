"""Declares what a shape rule may read of an instruction and of a computation.

The graph reads the table of ops, and that table holds the rules, so the rules cannot import the graph's own classes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from hlod_compiler.hlo.shapes import Shape


class InstructionLike(Protocol):
    opcode: str
    shape: Shape

    @property
    def dims(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    @property
    def operands(self) -> Sequence["InstructionLike"]: ...

    @property
    def attrs(self) -> Mapping[str, Any]: ...

    @property
    def callees(self) -> Sequence["ComputationLike"]: ...

    def copy(self, operands: Iterable[Any], shape: Shape | None = None, **attrs: Any) -> "InstructionLike": ...


class ComputationLike(Protocol):
    name: str

    @property
    def parameters(self) -> Sequence[InstructionLike]: ...

    @property
    def root(self) -> InstructionLike: ...
