"""Rewrites bounded dynamic shapes as static arrays with their sizes beside them.

An array always has the size of its bound. What lies past its real size is arbitrary, and is masked where an op would
read it. The entry's parameters and results cross over through `PadToStatic` and `SliceToDynamic`.
"""

from collections.abc import Iterable, Iterator, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Module, postorder
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.passes.expand.dynamic_ops import Bounded, on_bounded
from hlod_ir.diagnostics import NOWHERE, Faults

Leaves = list[Bounded]  # a value's arrays and tokens, depth first
Dynamic = list[tuple[int, ...]]  # the dynamic dimensions of each


def make_static(module: Module) -> None:
    converter, entry = _Converter(), module.entry
    arguments = [[_received(leaf) for leaf in build.leaves(parameter)] for parameter in entry.parameters]
    results, entry.effects = converter.convert(entry, arguments)
    converter.faults.raise_any()
    returned = list(map(_returned, results, module.result_shape.leaves()))
    entry.root = _located(build.assemble(module.result_shape, returned), entry.root)


def _custom_call(target: str, operands: Sequence[Instruction], shape: Shape) -> Instruction:
    layouts = tuple(operand.shape for operand in operands)
    return build.op(
        "custom-call", *operands, shape=shape, custom_call_target=target, operand_layout_constraints=layouts
    )


def _received(x: Instruction) -> Bounded:
    if not x.shape.dynamic:
        return Bounded(x, {})
    shape = tuple_of([x.shape._replace(dynamic=()), *[Shape("s32")] * x.shape.rank])
    data, *sizes = build.leaves(_custom_call("PadToStatic", [x], shape))
    return Bounded(data, {d: sizes[d] for d in x.shape.dynamic})


def _returned(x: Bounded, shape: Shape) -> Instruction:
    if not shape.dynamic:
        return x.data
    return _custom_call("SliceToDynamic", [x.data, *map(x.size, range(shape.rank))], shape)


def _located(root: Instruction, source: Instruction) -> Instruction:
    for op in postorder([root]):
        op.location = source.location if op.location is NOWHERE else op.location
    return root


def _static(shape: Shape) -> Shape:
    return tuple_of(map(_static, shape.elements)) if shape.is_tuple else shape._replace(dynamic=())


def _dynamic_in_any(shapes: Iterable[Shape], given: Leaves | None = None) -> Dynamic:
    rows: list[list[Iterable[int]]] = [[leaf.dynamic for leaf in shape.leaves()] for shape in shapes]
    rows += [[x.sizes for x in given]] if given else []
    return [tuple(sorted(set().union(*column))) for column in zip(*rows, strict=True)]


def _packed(values: Leaves, dynamic: Dynamic) -> Instruction:
    """Packs arrays and their sizes into one flat tuple, to pass into or out of a loop or a branch."""
    return build.make_tuple(part for x, ds in zip(values, dynamic, strict=True) for part in (x.data, *map(x.size, ds)))


def _unpacked(packed: Instruction, dynamic: Dynamic) -> Leaves:
    parts: Iterator[Instruction] = iter(build.leaves(packed))
    return [Bounded(next(parts), {d: next(parts) for d in dimensions}) for dimensions in dynamic]


class _Converter:
    def __init__(self) -> None:
        self.faults = Faults()

    def convert(self, computation: Computation, arguments: Sequence[Leaves]) -> tuple[Leaves, list[Instruction]]:
        """Copies a computation over static arguments, and returns its results and its effects."""
        values = dict(zip(computation.parameters, arguments, strict=True))
        made: set[Instruction] = set()
        effects: list[Instruction] = []
        for op in computation.instructions()[len(values) :]:
            values[op] = [Bounded(leaf, {}) for leaf in build.leaves(op)]  # stands in after a fault
            with self.faults.at(op.location):
                values[op], whole = self.value(op, [values[operand] for operand in op.operands])
                effects += [whole] if whole and op.has_effect else []
            for new in postorder([part for x in values[op] for part in (x.data, *x.sizes.values())], made):
                new.location = op.location if new.location is NOWHERE else new.location
                made.add(new)
        return values[computation.root], effects

    def value(self, op: Instruction, operands: list[Leaves]) -> tuple[Leaves, Instruction | None]:
        """Converts one op, and returns its results and the instruction that has its effect."""
        if op.opcode == "tuple":
            return [leaf for operand in operands for leaf in operand], None
        if op.opcode == "get-tuple-element":
            start = len([*tuple_of(op.operands[0].shape.elements[: op.attrs["index"]]).leaves()])
            return operands[0][start : start + len([*op.shape.leaves()])], None
        if op.opcode in ("while", "conditional"):
            return self.loop(op, operands[0]) if op.opcode == "while" else self.branches(op, operands)
        pairs = zip(op.operands, operands, strict=True)
        static = op.copy((build.assemble(x.shape, (leaf.data for leaf in leaves)) for x, leaves in pairs))
        static.shape = _static(op.shape)
        return on_bounded(static, op.shape, [leaf for operand in operands for leaf in operand]), static

    def callee(self, computation: Computation, argument: Shape, takes: Dynamic, gives: Dynamic | None) -> Computation:
        parameter = build.parameter(0, argument)
        results, effects = self.convert(computation, [_unpacked(parameter, takes)])
        root = results[0].data if gives is None else _packed(results, gives)
        return Computation(computation.name, [parameter], _located(root, computation.root), effects)

    def loop(self, op: Instruction, initial: Leaves) -> tuple[Leaves, Instruction]:
        condition, body = op.attrs["condition"], op.attrs["body"]
        dynamic = _dynamic_in_any([op.shape, body.parameters[0].shape, body.root.shape], initial)
        state = _packed(initial, dynamic)
        condition, body = (self.callee(c, state.shape, dynamic, out) for c, out in ((condition, None), (body, dynamic)))
        loop = op.copy([state], state.shape, condition=condition, body=body)
        return _unpacked(loop, dynamic), loop

    def branches(self, op: Instruction, operands: list[Leaves]) -> tuple[Leaves, Instruction]:
        gives = _dynamic_in_any([op.shape, *(branch.root.shape for branch in op.callees)])
        arguments, branches = [], []
        for branch, given in zip(op.callees, operands[1:], strict=True):
            takes = [tuple(sorted(x.sizes)) for x in given]
            arguments.append(_packed(given, takes))
            branches.append(self.callee(branch, arguments[-1].shape, takes, gives))
        index = operands[0][0].data
        chosen = op.copy([index, *arguments], branches[0].root.shape, branch_computations=tuple(branches))
        return _unpacked(chosen, gives), chosen
