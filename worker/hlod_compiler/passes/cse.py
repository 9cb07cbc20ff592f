"""Eliminates common subexpressions."""

from collections.abc import Hashable

from hlod_compiler.hlo.graph import CONTROL_FLOW, MAY_HAVE_EFFECTS, Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTAL
from hlod_compiler.hlo.printer import Digests


class Combiners:
    """Picks one computation to stand for all that do the same, so that the ops that call them can be compared."""

    def __init__(self) -> None:
        self._digests = Digests()
        self._first: dict[str, Computation] = {}

    def first_like(self, combiner: Computation) -> Computation:
        return self._first.setdefault(self._digests.of(combiner), combiner)


class Subexpressions:
    """Gives a rewrite rule for one computation: an instruction gives way to the first that computes the same."""

    def __init__(self, combiners: Combiners) -> None:
        self._combiners = combiners
        self._first: dict[Hashable, Instruction] = {}
        self._loops: dict[Hashable, list[Instruction]] = {}  # by what they start from
        self._digests = Digests()  # not the combiners', since a loop's body changes once this computation is done

    def first_alike(self, op: Instruction) -> Instruction | None:
        if op.opcode in MAY_HAVE_EFFECTS:
            if op.opcode == "while" and not op.has_effect:
                return self._first_loop_like(op)
            if op.opcode not in ELEMENTAL and (op.opcode in CONTROL_FLOW or op.has_effect):
                return None
            op.map_callees(self._combiners.first_like)
        key = op.opcode, op.shape, op.operands
        return self._first.setdefault((*key, *op.attrs.values()) if op.attrs else key, op)

    def _first_loop_like(self, loop: Instruction) -> Instruction | None:
        """Finds an earlier loop that does the same.

        Bodies are compared only if two loops start from the same state, which is rare.
        """
        earlier = self._loops.setdefault((loop.shape, loop.operands, loop.attrs["trip_count"]), [])
        for other in earlier:
            if other is loop or self._digests_of(other) == self._digests_of(loop):
                return other
        earlier.append(loop)
        return None

    def _digests_of(self, loop: Instruction) -> list[str]:
        return [self._digests.of(loop.attrs[role]) for role in ("condition", "body")]
