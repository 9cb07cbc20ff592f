"""Turns instructions into steps. Wherever two values might need one buffer it adds a copy, for `coalesce` to remove.

A loop keeps its state in buffers of its own. Its body starts by copying them out, and ends by copying the next state
in, so the state may be swapped or shifted in any way. Branches copy their results into one place. An aliased
parameter is copied out at the start, and every result is copied to the caller's buffer at the end.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TypeAlias, cast

from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.hlo.loops import FORWARDING, Loops
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.lowering.memory.ordering import in_order
from hlod_compiler.lowering.memory.steps import Array, Block, FlatProgram, LogicalBuffer, Step, new_array

Tree: TypeAlias = "Array | list[Tree] | None"  # an array, a tuple or a token


def flatten(module: Module, reduce_parameters_in_place: bool, unrolled: Container[Instruction] = ()) -> FlatProgram:
    """Returns the module as steps. The loops in `unrolled` take two turns in one body."""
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
    body = _Sequence(loops, unrolled, entry)
    arguments = [body.copy_out(array) if leaf in aliased else array for leaf, (_, array) in given.items()]
    body.copy_in(body.run(arguments), results)
    return FlatProgram(Block(body.ordered(), results), list(given.values()), results)


def _reduced_parameters(module: Module, loops: Loops) -> dict[int, int]:
    """Returns an alias for each result that is an asynchronous all-reduce of a parameter."""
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
    """Collects the steps of one computation."""

    def __init__(self, loops: Loops, unrolled: Container[Instruction], computation: Computation) -> None:
        self.loops = loops
        self.unrolled = unrolled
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

    def nested(self, computation: Computation) -> "_Sequence":
        return _Sequence(self.loops, self.unrolled, computation)

    def inline(self, computation: Computation, arguments: Iterable[Array]) -> list[Array]:
        """Adds another computation's steps to these, and returns its results."""
        inner = self.nested(computation)
        results = inner.run(arguments)
        self.steps += inner.steps
        return results

    def copy_out(self, array: Array) -> Array:
        copied = new_array(array.shape)
        self.first.append(_copy(self.computation.root, array, copied))
        return copied

    def copy_in(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        self.last += [_copy(self.computation.root, *pair) for pair in zip(sources, targets, strict=True)]

    def ordered(self) -> list[Step]:
        copied_out = {step.inputs[0].buffer: step.outputs[0].buffer for step in self.first}
        replaced = {step.inputs[0].buffer: copied_out.get(step.outputs[0].buffer) for step in self.last}
        # An old value that moves to another place leaves first, before its own place is filled.
        old_values = set(copied_out.values())
        last = sorted(self.last, key=lambda step: step.inputs[0].buffer not in old_values)
        return [*self.first, *in_order(self.steps, replaced), *last]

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
            return Array(LogicalBuffer(op.shape.nbytes, "read-only", op), op.shape.plain)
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
        """Adds an `all-reduce-start`.

        It works in place until it is done, so it gets copies that nothing else touches.
        """
        inputs = [self.copied(op, array, array.shape) for array in self.arrays(op.operands)]
        outputs = [new_array(array.shape) for array in inputs]
        self.steps.append(Step(op, inputs, outputs))
        return outputs

    def finish_reduction(self, op: Instruction) -> Sequence[Array]:
        arrays = self.arrays(op.operands)
        self.steps.append(Step(op, arrays, arrays))
        return arrays

    def loop(self, op: Instruction) -> Sequence[Array]:
        loop, state = _Loop(self, op), self.arrays(op.operands)
        trip_count = self.loops.trip_count(op) if op.attrs["trip_count"] is None else op.attrs["trip_count"]
        if op in self.unrolled and trip_count is not None:
            trip_count, is_odd = divmod(trip_count, 2)
            if is_odd:
                state = self.inline(op.attrs["body"], state)
        for position, shape in loop.changing.items():
            state[position] = self.copied(op, state[position], shape)

        body = loop.two_turns(state, trip_count is not None) if op in self.unrolled else loop.turn(state, state)
        holds = new_array(Shape("pred"))
        condition = loop.test(state, holds) if trip_count is None else []
        blocks = Block(condition, [holds, *state]), Block(body, state)
        self.steps.append(Step(op, state, [holds, *loop.written(state)], blocks=blocks, trip_count=trip_count))
        return state

    def conditional(self, op: Instruction) -> Sequence[Array]:
        outputs, blocks = _new_arrays(op.shape), []
        for computation, operand in zip(op.callees, op.operands[1:], strict=True):
            branch = self.nested(computation)
            branch.copy_in(branch.run(self.arrays([operand])), outputs)
            blocks.append(Block(branch.ordered(), outputs))
        self.steps.append(Step(op, self.arrays(op.operands), outputs, blocks=blocks))
        return outputs


class _Loop:
    """Makes the steps inside a `while`. The state that its body never changes stays where it is, with no copy."""

    def __init__(self, outer: _Sequence, op: Instruction) -> None:
        self.outer, self.op = outer, op
        invariants = outer.loops.invariants(op)
        leaves = [leaf for leaf in zip(op.shape.paths(), op.shape.leaves(), strict=True) if leaf[1].is_array]
        self.changing = {position: shape for position, (path, shape) in enumerate(leaves) if path not in invariants}

    def written(self, state: Sequence[Array]) -> list[Array]:
        return [state[position] for position in self.changing]

    def turn(self, state: Sequence[Array], following: Sequence[Array]) -> list[Step]:
        """Returns the steps that read one state and write the next, which may have the same buffers."""
        body = self.outer.nested(self.op.attrs["body"])
        arguments = [body.copy_out(array) if at in self.changing else array for at, array in enumerate(state)]
        body.copy_in(self.written(body.run(arguments)), self.written(following))
        return body.ordered()

    def test(self, state: Sequence[Array], holds: Array) -> list[Step]:
        condition = self.outer.nested(self.op.attrs["condition"])
        condition.copy_in(condition.run(state), [holds])
        return condition.ordered()

    def two_turns(self, state: Sequence[Array], is_counted: bool) -> list[Step]:
        """Returns a turn into a second set of buffers, and a turn back.

        Unless the loop is counted, its condition is tested in between. If that fails, the state is copied back instead,
        and the loop's own test then fails on it too.
        """
        other = [new_array(self.changing[at]) if at in self.changing else array for at, array in enumerate(state)]
        there, back = self.turn(state, other), self.turn(other, state)
        if is_counted:
            return [*there, *back]
        holds, written = new_array(Shape("pred")), self.written(state)
        leave = self.outer.nested(self.op.attrs["body"])
        leave.copy_in([leave.copy_out(array) for array in self.written(other)], written)
        choice = Instruction("conditional", self.op.shape, (), {}, self.op.location)
        branches = Block(back, written), Block(leave.ordered(), written, ends_loop=True)
        return [*there, *self.test(other, holds), Step(choice, [holds, *other], written, blocks=branches)]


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
