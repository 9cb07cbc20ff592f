"""Inlines calls and given fusions, and gives each loop and branch computations of its own.

It copies from the entry down, so its work is the size of its result, which the parser has held to the limit.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence

from hlod_compiler.hlo.custom_calls import HOST_EXECUTE
from hlod_compiler.hlo.graph import CONTROL_FLOW, MAY_HAVE_EFFECTS, Computation, Instruction
from hlod_compiler.hlo.ops import ELEMENTAL, ELEMENTWISE
from hlod_ir.diagnostics import Location

_SOLE_CALLERS = CONTROL_FLOW | {"fusion"}


Path = tuple[int, ...] | None  # that leads to a callee; None for one that several callers share


def flattened(computation: Computation, keep_fusions: bool = False) -> Computation:
    """Returns a copy that holds no call, and shares no loop or branch with the original or within itself."""
    return _Inliner(keep_fusions).flattened(computation, ())


class _Inliner:
    def __init__(self, keep_fusions: bool) -> None:
        self.keep_fusions = keep_fusions
        self.combiners: dict[Hashable, Computation] = {}

    def flattened(self, computation: Computation, path: Path) -> Computation:
        parameters = [_copy(parameter, (), path) for parameter in computation.parameters]
        effects: list[Instruction] = []
        return Computation(computation.name, parameters, self.spliced(computation, parameters, effects, path), effects)

    def shared(self, combiner: Computation) -> Computation:
        key = _sharing_key(combiner)
        if key not in self.combiners:
            self.combiners[key] = (_Inliner(False) if self.keep_fusions else self).flattened(combiner, None)
        return self.combiners[key]

    def spliced(
        self, callee: Computation, arguments: Sequence[Instruction], effects: list[Instruction], path: Path
    ) -> Instruction:
        """Returns a copy of the callee's root over `arguments`. Its effects are added to `effects`."""
        copies = dict(zip(callee.parameters, arguments, strict=True))
        copy_of = copies.__getitem__
        for op in callee.instructions()[len(copies) :]:
            operands = tuple(map(copy_of, op.operands))
            if op.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
                copies[op] = operands[0].operands[op.attrs["index"]]
            elif op.opcode not in MAY_HAVE_EFFECTS:  # so it calls nothing either
                copies[op] = _copy(op, operands, path)
            elif _is_call(op) or (op.opcode == "fusion" and not self.keeps(op)):
                copies[op] = self.spliced(op.callees[0], operands, effects, _path_of_callee(op, 0, path))
            else:
                copy = copies[op] = _copy(op, operands, path)
                copy.map_callees(self.own_callees(op, path) if op.opcode in _SOLE_CALLERS else self.shared)
                if callee.effects and copy.has_effect:
                    effects.append(copy)
        return copies[callee.root]

    def own_callees(self, caller: Instruction, path: Path) -> Callable[[Computation], Computation]:
        numbers = itertools.count()
        return lambda callee: self.flattened(callee, _path_of_callee(caller, next(numbers), path))

    def keeps(self, fusion: Instruction) -> bool:
        """Says whether one of the module's own fusions is kept, which needs it to be one kernel as it stands."""
        body = fusion.attrs["calls"]
        return (
            self.keep_fusions
            and body.root.opcode != "parameter"
            and all(
                (op.opcode in ELEMENTAL or op.opcode == "parameter")
                and (op.shape.is_array and op.shape.size and not op.shape.dynamic)
                and op.opcode not in ("dot", "convolution", "reduce-window")
                for op in body.instructions()
            )
        )


def _is_call(op: Instruction) -> bool:
    return op.opcode == "call" or (op.opcode == "custom-call" and op.attrs["custom_call_target"] == HOST_EXECUTE)


def _sharing_key(combiner: Computation) -> Hashable:
    """Gives one key to all equal combiners of one op, since JAX writes `add` anew for each reduce."""
    root = combiner.root
    if combiner.lone_opcode not in ELEMENTWISE or combiner.effects:
        return combiner
    return root.opcode, root.shape, *root.attrs.values(), *[(x.attrs["number"], x.shape) for x in root.operands]


def _copy(op: Instruction, operands: tuple[Instruction, ...], path: Path) -> Instruction:
    location = op.location
    if path != () and location.path:
        line, column, name, source, own = location
        location = Location(line, column, name, source, path + own if path else ())
    return Instruction(op.opcode, op.shape, operands, op.attrs, location, op.name)


def _path_of_callee(caller: Instruction, callee: int, path: Path) -> Path:
    return None if path is None or not caller.location.path else (*path, *caller.location.path, callee)
