"""Computes any one element of any value in a fusion. Every schedule, for the GPU or the host, is built on this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.kernels import elementwise
from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.indices import ZERO, Index, position_of
from hlod_compiler.kernels.numbers import Element, Number, constant, widest
from hlod_ir.diagnostics import Fault

# By opcode: how to compute the op's element, or an element of each of its results, at a position.
Rules = Mapping[str, Callable[["Emitter", Instruction, Index], Any]]


class Emitter:
    def __init__(
        self, builder: Builder, rules: Rules, read_parameter: Callable[[int, Index], Element], lanes: int = 1
    ) -> None:
        """Makes an emitter. `lanes` is for parameters that are vectors at any position, as those of a combiner are."""
        self.builder, self.read_parameter, self._rules, self._lanes = builder, read_parameter, rules, lanes

    def element(self, op: Instruction, position: Index) -> Element:
        """Returns the op's element at a row-major position, which must lie in the array."""
        return self.elements(op, position)[0]

    def at(self, op: Instruction, coordinates: Sequence[Index]) -> Element:
        return self.element(op, position_of(coordinates, op.dims))

    def number(self, op: Instruction, position: Index = ZERO) -> Number:
        found = self.element(op, position)
        assert isinstance(found, Number)
        return found

    def elements(self, op: Instruction, position: Index) -> list[Element]:
        """Returns the element at a position of each of the op's results."""
        found: list[Element] | None = self.builder.known.get((self, op, position))
        if found is None:
            computed = self._compute(op, position)
            found = self.remember(op, position, computed if isinstance(computed, list) else [computed])
        return found

    def remember(self, op: Instruction, position: Index, elements: list[Element]) -> list[Element]:
        """Lets a schedule supply elements that its threads have computed together."""
        self.builder.known[self, op, position] = elements
        return elements

    def call(self, computation: Computation, arguments: Sequence[Element]) -> list[Element]:
        inner = Emitter(self.builder, self._rules, lambda number, _: arguments[number], widest(arguments))
        return inner.elements(computation.root, ZERO)

    def lanes_at(self, position: Index) -> int:
        return max(self._lanes, position.lanes)

    def _compute(self, op: Instruction, position: Index) -> Element | list[Element]:
        if 0 in op.dims:  # asked for by an op that will not use it, such as the pad of an empty array
            return constant(self.builder, 0, op.dtype)
        if op.opcode in ELEMENTWISE:
            return elementwise.evaluate(op, [self.element(x, position if x.dims else ZERO) for x in op.operands])
        if op.opcode == "parameter":
            return self.read_parameter(op.attrs["number"], position)
        if op.opcode not in self._rules:
            raise Fault(f"{op.opcode} cannot be computed inside this fusion; give it an op of its own")
        computed: Element | list[Element] = self._rules[op.opcode](self, op, position)
        return computed
