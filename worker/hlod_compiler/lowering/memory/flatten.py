"""Instructions to steps. Wherever two values might need one buffer there is a copy, for `coalesce` to remove.

A loop keeps its state in buffers of its own. Its body starts by copying them out, and ends by copying the next state
in, so the state may be swapped or shifted in any way. Branches copy their results into one place. An aliased
parameter is copied out at the start, and every result is copied to the caller's buffer at the end.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, cast

from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.hlo.loops import FORWARDING, Loops
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.lowering.memory.ordering import in_order
from hlod_compiler.lowering.memory.steps import Array, Block, Buffer, FlatProgram, Step, new_array

Tree: TypeAlias = "Array | list[Tree] | None"  # an array, a tuple or a token


def flatten(module: Module, reduce_parameters_in_place: bool) -> FlatProgram:
    loops, entry = Loops(), module.entry
    signature = tuple_of(module.parameter_shapes)
    aliases = {**(_reduced_parameters(module, loops) if reduce_parameters_in_place else {}), **module.aliases}
    aliased = set(aliases.values())
    given = {
        leaf: (path[0], new_array(shape, "result" if leaf in aliased else "read-only"))
        for leaf, (path, shape) in enumerate(zip(signature.paths(), signature.leaves(), strict=True))
        if shape.is_array
    }
    results = [
        Array(given[aliases[leaf]][1].buffer, shape) if leaf in aliases else new_array(shape, "result")
        for leaf, shape in enumerate(module.result_shape.leaves())
        if shape.is_array
    ]
    body = _Sequence(loops, entry)
    arguments = [body.copy_out(array) if leaf in aliased else array for leaf, (_, array) in given.items()]
    body.copy_in(body.run(arguments), results)
    return FlatProgram(body.block(results), list(given.values()), results)


def _reduced_parameters(module: Module, loops: Loops) -> dict[int, int]:
    """As aliases, the results that are an asynchronous all-reduce of a parameter."""
    leaves = {path: leaf for leaf, path in enumerate(tuple_of(module.parameter_shapes).paths())}
    taken, aliases = set(module.aliases.values()), {}
    for result, path in enumerate(module.result_shape.paths()):
        done, path, _ = loops.source(module.entry.root, path)
        if done.opcode == "all-reduce-done":
            operands = done.operands[0].operands
            found = loops.source(operands[path[0]], path[1:]) if operands[1:] else loops.source(operands[0], path)
            if found.instruction.opcode == "parameter":
                leaf = leaves[found.instruction.attrs["number"], *found.path]
                if leaf not in taken:
                    taken.add(leaf)
                    aliases[result] = leaf
    return aliases


class _Sequence:
    """The steps of one computation."""

    def __init__(self, loops: Loops, computation: Computation) -> None:
        self.loops = loops
        self.computation = computation
        self.values: dict[Instruction, Tree] = {}
        self.steps: list[Step] = []
        self.first: list[Step] = []
        self.last: list[Step] = []

    def run(self, arguments: Iterable[Array]) -> list[Array]:
        remaining = iter(arguments)
        for parameter in self.computation.parameters:
            self.define(parameter, _assemble(parameter.shape, remaining))
        for op in self.computation.instructions():
            if op.opcode != "parameter":
                self.define(op, self.value_of(op))
        return self.arrays([self.computation.root])

    def copy_out(self, array: Array) -> Array:
        copied = new_array(array.shape)
        self.first.append(_copy(self.computation.root, array, copied))
        return copied

    def copy_in(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        self.last += [_copy(self.computation.root, *pair) for pair in zip(sources, targets, strict=True)]

    def block(self, kept: Sequence[Array]) -> Block:
        copied_out = {step.inputs[0].buffer: step.outputs[0].buffer for step in self.first}
        replaced = {step.inputs[0].buffer: copied_out.get(step.outputs[0].buffer) for step in self.last}
        # An old value that moves to another place leaves first, before its own place is filled.
        old_values = set(copied_out.values())
        last = sorted(self.last, key=lambda step: step.inputs[0].buffer not in old_values)
        return Block([*self.first, *in_order(self.steps, replaced), *last], kept)

    def define(self, op: Instruction, value: Tree) -> None:
        if isinstance(value, Array) and value.shape.layout != op.shape.layout:
            value = self.copied(op, value, op.shape)
        self.values[op] = value

    def value_of(self, op: Instruction) -> Tree:
        if op.opcode == "tuple":
            return [self.values[operand] for operand in op.operands]
        if op.opcode == "get-tuple-element":
            return cast(list[Tree], self.values[op.operands[0]])[int(op.attrs["index"])]
        if op.opcode in FORWARDING:
            return self.values[op.operands[0]]
        if op.opcode == "after-all":
            return None
        if op.opcode == "constant":
            return Array(Buffer(op.shape.nbytes, "read-only", op), op.shape.plain)
        if op.opcode == "bitcast":
            return Array(self.arrays(op.operands)[0].buffer, op.shape)
        return _assemble(op.shape, iter(_SPECIAL.get(op.opcode, _Sequence.plain)(self, op)))

    def arrays(self, instructions: Iterable[Instruction]) -> list[Array]:
        return _arrays([self.values[instruction] for instruction in instructions])

    def copied(self, op: Instruction, source: Array, shape: Shape) -> Array:
        target = new_array(shape)
        self.steps.append(_copy(op, source, target))
        return target

    def plain(self, op: Instruction) -> Sequence[Array]:
        outputs = _new_arrays(op.shape)
        self.steps.append(Step(op, self.arrays(op.operands), outputs))
        return outputs

    def start_reduction(self, op: Instruction) -> Sequence[Array]:
        """It works in place until it is done, so it gets copies that nothing else reads or writes."""
        inputs = [self.copied(op, array, array.shape) for array in self.arrays(op.operands)]
        outputs = [new_array(array.shape) for array in inputs]
        self.steps.append(Step(op, inputs, outputs))
        return outputs

    def finish_reduction(self, op: Instruction) -> Sequence[Array]:
        arrays = self.arrays(op.operands)
        self.steps.append(Step(op, arrays, arrays))
        return arrays

    def loop(self, op: Instruction) -> Sequence[Array]:
        """The state that the body never changes stays where it is, with no copy."""
        invariants = self.loops.invariants(op)
        leaves = [leaf for leaf in zip(op.shape.paths(), op.shape.leaves(), strict=True) if leaf[1].is_array]
        changing = [position for position, (path, _) in enumerate(leaves) if path not in invariants]
        state = self.arrays(op.operands)
        body, arguments = _Sequence(self.loops, op.attrs["body"]), list(state)
        for position in changing:
            state[position] = self.copied(op, state[position], leaves[position][1])
            arguments[position] = body.copy_out(state[position])
        following, written = body.run(arguments), [state[position] for position in changing]
        body.copy_in([following[position] for position in changing], written)

        condition, holds = _Sequence(self.loops, op.attrs["condition"]), new_array(Shape("pred"))
        trip_count = self.loops.trip_count(op) if op.attrs["trip_count"] is None else op.attrs["trip_count"]
        if trip_count is None:
            condition.copy_in(condition.run(state), [holds])
        blocks = condition.block([holds, *state]), body.block(state)
        self.steps.append(Step(op, state, [holds, *written], blocks=blocks, trip_count=trip_count))
        return state

    def conditional(self, op: Instruction) -> Sequence[Array]:
        outputs, blocks = _new_arrays(op.shape), []
        for computation, operand in zip(op.callees, op.operands[1:], strict=True):
            branch = _Sequence(self.loops, computation)
            branch.copy_in(branch.run(self.arrays([operand])), outputs)
            blocks.append(branch.block(outputs))
        self.steps.append(Step(op, self.arrays(op.operands), outputs, blocks=blocks))
        return outputs


_SPECIAL = {
    "while": _Sequence.loop,
    "conditional": _Sequence.conditional,
    "all-reduce-start": _Sequence.start_reduction,
    "all-reduce-done": _Sequence.finish_reduction,
}


def _copy(cause: Instruction, source: Array, target: Array) -> Step:
    return Step(cause, [source], [target], is_copy=True)


def _new_arrays(shape: Shape) -> list[Array]:
    return [new_array(leaf) for leaf in shape.leaves() if leaf.is_array]


def _arrays(trees: list[Tree]) -> list[Array]:
    found: list[Array] = []
    for tree in trees:
        if isinstance(tree, Array):
            found.append(tree)
        elif tree:
            found += _arrays(tree)
    return found


def _assemble(shape: Shape, arrays: Iterator[Array]) -> Tree:
    if shape.is_tuple:
        return [_assemble(element, arrays) for element in shape.elements]
    return next(arrays) if shape.is_array else None
