"""The steps of a function after the gpu stage: each launch, copy, fill and library call, with how often it runs."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hlod_compiler.estimate import libraries
from hlod_compiler.estimate.cost import Cost, loop_runs, step_cost
from hlod_compiler.estimate.kernels import kernel_cost
from hlod_compiler.estimate.schedules import cost_by_schedule
from hlod_compiler.estimate.sorts import steps_by_kernel
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels import Kernel
from hlod_compiler.kernels.planning import Fusion
from hlod_compiler.lowering.fields import allows_tf32, integers, shape_of
from hlod_compiler.lowering.library_ops.convolution import CONVOLUTIONS, read_convolution
from hlod_compiler.lowering.library_ops.gemm import GEMMS, read_gemm
from hlod_compiler.lowering.library_ops.records import has_record, read_library_op
from hlod_compiler.lowering.to_tfrt import Program
from hlod_compiler.options import Options
from hlod_compiler.passes.fusion.in_place import updated_values, updater_of
from hlod_ir.core import Op, Region, Value
from hlod_ir.dialects import FORMS, operands_of, tfrt

_LAUNCH = "gpu.launch_func"
# The ops that go over one array, and how many times each moves its bytes.
_PASSES = {"tfrt_gpu.mem.copy": 2, "tfrt_gpu.mem.set": 1, "tfrt_gpu.blas.scal": 2}


class Step(NamedTuple):
    name: str  # as a profile has it
    shapes: str  # that tell it from other steps of that name; a kernel's name is enough by itself
    runs: int
    cost: Cost  # of one run
    source: Op  # of the gpu stage
    call: Op  # of the tfrt_gpu program
    fusion: Fusion | None = None  # that a launch computes


def steps_of(
    function: Op, fusions: Sequence[Fusion], kernels: Sequence[Kernel], program: Program, options: Options
) -> list[Step]:
    """Gives the steps of a function in their order, from what the stages gpu and tfrt_gpu made of it.

    A loop whose trip count is unknown counts once, and of several branches only the slowest counts.
    """
    return list(_Walk(fusions, kernels, program, options).region(function.body, 1))


class _Walk:
    def __init__(
        self, fusions: Sequence[Fusion], kernels: Sequence[Kernel], program: Program, options: Options
    ) -> None:
        self._kernels = {kernel.name: kernel for kernel in kernels}
        self._program, self._target, self._precision = program, options.machine, options.precision
        self._fusions = {fusion.computation: fusion for fusion in fusions}
        self._costs: dict[str, Cost] = {}
        self._sorts: dict[Computation, dict[str, int]] = {}
        self._known_calls: dict[Hashable, list[Step]] = {}

    def region(self, region: Region, runs: int) -> Iterator[Step]:
        for op in region.ops if runs else ():
            if op.name == _LAUNCH:
                yield self._launch(op, runs)
            elif op.name == "lmhlo.while" and "trip_count" in op.attrs:  # the host counts, and skips the condition
                yield from self.region(op.regions[1], loop_runs(runs, op.attrs["trip_count"]))
            elif op.name == "lmhlo.while":
                for part in op.regions:
                    yield from self.region(part, runs)
            elif op.name == "lmhlo.case":
                branches = [list(self.region(branch, runs)) for branch in op.regions]
                yield from max(branches, key=lambda steps: sum(step.runs * step.cost.seconds for step in steps))
            elif self._program.lowered[op]:
                yield from (step._replace(runs=runs) for step in self._calls(op))

    def _launch(self, op: Op, runs: int) -> Step:
        name = op.attrs["kernel"].name
        kernel = self._kernels[name]
        body = kernel.computation
        if name not in self._costs:
            self._costs[name] = cost_by_schedule(kernel, self._target) or self._cost_by_hlo(kernel)
        return Step(name, "", runs, self._costs[name], op, self._program.lowered[op][-1], self._fusions[body])

    def _cost_by_hlo(self, kernel: Kernel) -> Cost:
        body = kernel.computation
        updater = updater_of(body)
        sort_steps = self._sort_steps(updater, body)[kernel.name] if updater and updater.opcode == "sort" else 1
        in_place = bool(updated_values(body, self._fusions[body].parts))
        return kernel_cost(
            body, self._target, in_place=in_place, tensor_cores=kernel.uses_tensor_cores, sort_steps=sort_steps
        )

    def _calls(self, op: Op) -> list[Step]:
        """A network has hundreds of products of a few shapes, so equal ops share the steps of the first of them."""
        calls = [call for call in self._program.lowered[op] if _is_work(call)]
        key = op.name, repr(op.attrs), *(x.type for x in op.operands), *(call.name for call in calls)
        if key not in self._known_calls:
            self._known_calls[key] = [self._call(op, call, 1) for call in calls]
        return self._known_calls[key]

    def _sort_steps(self, sort: Instruction, body: Computation) -> dict[str, int]:
        launched = (self._kernels[op.attrs["kernel"].name] for op in self._program.lowered if op.name == _LAUNCH)
        if body not in self._sorts:
            self._sorts[body] = steps_by_kernel(sort, [kernel for kernel in launched if kernel.computation is body])
        return self._sorts[body]

    def _call(self, op: Op, call: Op, runs: int) -> Step:
        """A library op can become several calls, such as a copy of the operand that a routine then overwrites."""
        name, (given, written) = call.attrs.get("target", call.name.removeprefix("tfrt_gpu.")), _arrays(op)
        if call.name in _PASSES:
            array = _array_passed_over(call, written)
            return Step(name, str(array), runs, step_cost(self._target, _PASSES[call.name] * array.nbytes), op, call)
        shapes = " -> ".join(", ".join(map(str, side)) for side in (given, written) if side)
        return Step(name, shapes, runs, self._library_cost(op, call, [*given, *written]), op, call)

    def _library_cost(self, op: Op, call: Op, arrays: Sequence[Shape]) -> Cost:
        if op.name in GEMMS:
            return libraries.gemm_cost(self._target, arrays, read_gemm(op).numbers, self._tf32(op))
        if op.name in CONVOLUTIONS:
            convolution = read_convolution(op)
            extras = map(shape_of, filter(None, (convolution.bias, convolution.side_input)))
            tensors = [convolution.x.shape, convolution.w.shape, convolution.y.shape, *extras]
            return libraries.convolution_cost(self._target, tensors, convolution.labels, self._tf32(op))
        if op.name == "lmhlo.fft":
            return libraries.fft_cost(self._target, arrays[0], arrays[1], integers(op, "fft_length"))
        if op.name == "lmhlo.triangular_solve":
            return libraries.triangular_solve_cost(self._target, arrays[0], arrays[1])
        if has_record(op):
            return libraries.record_cost(self._target, read_library_op(op).invocation, arrays)
        return libraries.call_cost(self._target, arrays)

    def _tf32(self, op: Op) -> bool:
        return self._precision != "highest" and allows_tf32(op)


def _is_work(call: Op) -> bool:
    """Says whether an op of the program puts work on the stream."""
    if call.result.type is not tfrt.CHAIN or call.name == "tfrt_gpu.stream.synchronize":
        return False
    return any(operand.type is tfrt.STREAM for operand in call.operands)


def _arrays(op: Op) -> tuple[list[Shape], list[Shape]]:
    """Gives the shapes of what an op reads and of what it writes, without its scratch."""
    sides: tuple[list[Shape], list[Shape]] = [], []
    for operand, group in zip(FORMS[op.name].operands, operands_of(op).values(), strict=True):
        buffers = () if operand.scratch else [group] if isinstance(group, Value) else group
        sides[operand.written].extend(shape_of(buffer) for buffer in buffers if buffer.type.kind == "memref")
    return sides


def _array_passed_over(call: Op, written: Sequence[Shape]) -> Shape:
    """Gives the array that a copy, a fill or a scaling writes: the op's largest result, unless a view says less."""
    largest = max(written, key=lambda shape: shape.nbytes)
    views = [x.op for x in call.operands if x.op and x.op.name == "tfrt_gpu.mem.view"]
    nbytes = next((size.attrs["value"] for view in views if (size := view.operands[2].op)), largest.nbytes)
    return next((shape for shape in written if shape.nbytes == nbytes), Shape("u8", (nbytes,)))
