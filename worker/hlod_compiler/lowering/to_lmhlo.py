"""Lowers fused HLO to one LMHLO function, whose arguments are the parameters, the results and an arena, as bytes."""

from collections.abc import Callable, Sequence

from hlod_compiler.hlo.graph import Instruction, Module
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.memory.plan import MemoryPlan
from hlod_compiler.lowering.memory.steps import Array, Block, LogicalBuffer, Step
from hlod_compiler.lowering.repeats import Repeats
from hlod_compiler.lowering.signature import REPLICAS, argument_attributes, sharding_attributes
from hlod_compiler.lowering.value_types import memref_of, tensor_of
from hlod_compiler.lowering.write_calls import CALLS, Call
from hlod_compiler.lowering.write_kernels import kernel_op
from hlod_ir import core
from hlod_ir.attributes import Dense, Symbol
from hlod_ir.core import Op, Region, Value
from hlod_ir.types import INDEX, Type

KernelWriter = Callable[[Instruction, Sequence[Value], Sequence[Value]], Op]


def to_lmhlo(module: Module, plan: MemoryPlan, *, with_repeats: bool = False) -> Op:
    attributes = argument_attributes(plan)
    body = Region([memref_of(_bytes(buffer)) for buffer in attributes])
    function = core.function(module.entry.name, body)
    function.attrs["arg_attrs"] = list(attributes.values())
    if module.replicas:
        function.attrs[REPLICAS] = module.replicas
    if module.shardings:
        function.attrs |= sharding_attributes(module.shardings)
    memory = _Memory(plan, dict(zip(attributes, body.arguments, strict=True)), module.entry.name)
    _Writer(memory, body, Repeats().kernel_op if with_repeats else kernel_op).write(plan.program.body)
    lowered = core.module(module.name)
    lowered.body.ops = [*memory.globals.values(), function]
    return lowered


class _Memory:
    """Holds what every region of the function can name: its arguments and the module's globals."""

    def __init__(self, plan: MemoryPlan, arguments: dict[LogicalBuffer, Value], function_name: str) -> None:
        self.places = plan.places
        self.arguments = arguments
        self.globals: dict[tuple[Shape, bytes], Op] = {}
        self.prefix = "constant" if not function_name.startswith("constant") else "literal"

    def global_for(self, shape: Shape, data: bytes) -> Symbol:
        if (shape, data) not in self.globals:
            name, value = f"{self.prefix}_{len(self.globals)}", Dense(tensor_of(shape), data)
            attrs = {"sym_name": name, "type": memref_of(shape), "initial_value": value}
            self.globals[shape, data] = Op("memref.global", attrs=attrs)
        return Symbol(self.globals[shape, data].attrs["sym_name"])


class _Writer:
    """Fills one region. Each view is made once, just before its first use."""

    def __init__(self, memory: _Memory, region: Region, kernel_op: KernelWriter) -> None:
        self.memory = memory
        self.region = region
        self.kernel_op = kernel_op
        self.views: dict[tuple[LogicalBuffer, int, Shape], Value] = {}
        self.offsets: dict[int, Value] = {}
        self.reductions: dict[Instruction, Op] = {}  # those that have started

    def write(self, block: Block) -> Region:
        for step in block.steps:
            if (
                op := self.copy(step)
                if step.is_copy
                else _STEPS.get(step.instruction.opcode, _Writer.plain)(self, step)
            ):
                self.region.ops.append(op)
        self.region.add("lmhlo.terminator")
        return self.region

    def plain(self, step: Step) -> Op:
        op, inputs, outputs = step.instruction, self.memrefs(step.inputs), self.memrefs(step.outputs)
        if op.opcode not in CALLS:
            return self.kernel_op(op, inputs, outputs)
        return CALLS[op.opcode](Call(op, inputs, outputs, [array.shape for array in (*step.inputs, *step.outputs)]))

    def copy(self, step: Step) -> Op | None:
        arrays = source, target = step.inputs[0], step.outputs[0]
        if not target.buffer.nbytes or self.memory.places[source.buffer] == self.memory.places[target.buffer]:
            return None
        if source.shape.dynamic and source.shape == target.shape:  # the sizes follow the data
            arrays = Array(source.buffer, _bytes(source.buffer)), Array(target.buffer, _bytes(target.buffer))
        return Op("lmhlo.copy", self.memrefs(arrays), location=step.instruction.location)

    def loop(self, step: Step) -> Op:
        attrs = {} if step.trip_count is None else {"trip_count": step.trip_count}
        flag = self.memrefs(step.outputs[:1])
        return Op("lmhlo.while", flag, (), attrs, self.regions(step), step.instruction.location)

    def conditional(self, step: Step) -> Op:
        return Op("lmhlo.case", self.memrefs(step.inputs[:1]), (), {}, self.regions(step), step.instruction.location)

    def start_reduction(self, step: Step) -> Op:
        """Writes an `all-reduce-start`. Its outputs lie on its inputs, but have views of their own."""
        op, inputs = step.instruction, self.memrefs(step.inputs)
        self.reductions[op] = CALLS[op.opcode](Call(op, inputs, [self.new_view(array) for array in step.outputs], ()))
        return self.reductions[op]

    def finish_reduction(self, step: Step) -> Op:
        start = self.reductions[step.instruction.operands[0]]
        operands = [start.result, *start.operands[len(step.outputs) :]]
        return Op("lmhlo_gpu.all_reduce_done", operands, location=step.instruction.location)

    def regions(self, step: Step) -> list[Region]:
        return [_Writer(self.memory, Region(), self.kernel_op).write(block) for block in step.blocks]

    def memrefs(self, arrays: Sequence[Array]) -> list[Value]:
        found = []
        for array in arrays:
            key = (*self.memory.places[array.buffer], array.shape)
            if key not in self.views:
                self.views[key] = self.new_view(array)
            found.append(self.views[key])
        return found

    def new_view(self, array: Array) -> Value:
        root, offset = self.memory.places[array.buffer]
        if not root.constant:
            source = self.memory.arguments[root]
        elif array.shape == root.constant.shape.plain:
            return self.get_global(array.shape, root.constant)
        else:
            source = self.get_global(_bytes(root), root.constant)
        if offset not in self.offsets:
            self.offsets[offset] = self.add("arith.constant", [], INDEX, value=offset)
        return self.add("memref.view", [source, self.offsets[offset]], memref_of(array.shape))

    def get_global(self, shape: Shape, constant: Instruction) -> Value:
        symbol = self.memory.global_for(shape, constant.attrs["literal"])
        return self.add("memref.get_global", [], memref_of(shape), name=symbol)

    def add(self, op_name: str, operands: list[Value], result: Type, /, **attrs: object) -> Value:
        return self.region.add(op_name, operands, [result], attrs).result


_STEPS = {
    "while": _Writer.loop,
    "conditional": _Writer.conditional,
    "all-reduce-start": _Writer.start_reduction,
    "all-reduce-done": _Writer.finish_reduction,
}


def _bytes(buffer: LogicalBuffer) -> Shape:
    return Shape("s8", (buffer.nbytes,))
