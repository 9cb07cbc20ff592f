"""The steps of a module that XLA:GPU has optimised, with their costs from the functions that cost hlod's own steps."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hlod_compiler.estimate import libraries, sorts
from hlod_compiler.estimate.cost import Cost, loop_runs, step_cost, total
from hlod_compiler.estimate.kernels import kernel_cost, update_behind
from hlod_compiler.hlo import custom_calls
from hlod_compiler.hlo.attributes import GemmConfig
from hlod_compiler.hlo.graph import ELIDED, Computation, Instruction
from hlod_compiler.hlo.loops import Loops
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.rules.custom_calls import invocation_of
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.options import Limits
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_compiler.passes.rewrite import rewrite
from hlod_ir.library.calls import GESVDJ, LIBRARY_CALLS, POTRF
from hlod_targets import Target

_TRIP_COUNT = re.compile(r'%(\S+) = .* while\(.*"known_trip_count":\{(?:"n":"(\d+)")?')
_LARGEST_SORT_TILE, _SORT_SHARED_BYTES = 4096, 48 << 10  # those of XLA's bitonic sort
_RECORDS = (
    LIBRARY_CALLS | {custom_calls.CHOLESKY: POTRF} | dict.fromkeys((custom_calls.GESVD, custom_calls.GESVDP), GESVDJ)
)
_FREE_CALLS = ("AllocateBuffer", *custom_calls.ANNOTATIONS)
# The positions of the forward convolution's input, filter and output, among a call's two operands and its result.
_CONVOLUTION_ROLES = {custom_calls.CONV_BACKWARD_INPUT: (2, 1, 0), custom_calls.CONV_BACKWARD_FILTER: (0, 2, 1)}


class XlaStep(NamedTuple):
    name: str  # the instruction's, which is also its kernel's
    is_kernel: bool
    runs: int
    cost: Cost  # of one run, which for a sort is several launches


class XlaEstimate(NamedTuple):
    steps: list[XlaStep]
    has_unknown_loop: bool

    @property
    def cost(self) -> Cost:
        return total(step.cost.times(step.runs) for step in self.steps)


def xla_estimate(text: str, target: Target) -> XlaEstimate:
    walk = _Walk(target, {name: int(count or 0) for name, count in _TRIP_COUNT.findall(text)})
    module = parse(text, Limits(instructions=1 << 30), check_shapes=False, allow_elided=True)
    return XlaEstimate(list(walk.sequence(module.entry, 1)), walk.has_unknown_loop)


class _Walk:
    def __init__(self, target: Target, trip_counts: dict[str, int]) -> None:
        self._target, self._trip_counts, self.has_unknown_loop = target, trip_counts, False

    def sequence(self, computation: Computation, runs: int) -> Iterator[XlaStep]:
        for op in computation.instructions() if runs else ():
            # An asynchronous op counts at its start, as if nothing ran beside it.
            opcode = op.opcode.removesuffix("-start")
            if opcode == "while":
                yield from self._loop(op, runs)
            elif opcode == "conditional":
                branches = [list(self.sequence(branch, runs)) for branch in op.callees]
                yield from max(branches, key=lambda steps: sum(step.runs * step.cost.seconds for step in steps))
            elif opcode in ("call", "async"):  # a command buffer is a call
                yield from self.sequence(op.callees[0], runs)
            elif not _is_free(op):
                yield XlaStep(op.name or opcode, opcode in ("fusion", "sort"), runs, self._cost(op, opcode))

    def _loop(self, loop: Instruction, runs: int) -> Iterator[XlaStep]:
        """XLA skips the condition of a loop that it has counted. It counts fewer loops than hlod does."""
        trips = self._trip_counts.get(loop.name or "")
        parts = [loop.attrs["body"]] if trips is not None else [loop.attrs["condition"], loop.attrs["body"]]
        trips = Loops().trip_count(loop) if trips is None else trips
        self.has_unknown_loop |= trips is None
        for part in parts:
            yield from self.sequence(part, loop_runs(runs, 1 if trips is None else trips))

    def _cost(self, op: Instruction, opcode: str) -> Cost:
        operands = [leaf for operand in op.operands for leaf in operand.shape.leaves()]
        if opcode == "fusion":
            return self._fusion(op.attrs["calls"])
        if opcode == "custom-call":
            return self._library_call(op, operands)
        if opcode == "copy":
            return step_cost(self._target, 2 * operands[0].nbytes)
        if opcode == "fft":
            return self._fft(op)
        if opcode in OPS and OPS[opcode].family in (
            "elementwise",
            "movement",
            "reduction",
            "contraction",
            "own kernel",
        ):
            parameters = [Instruction("parameter", operand.shape, (), {}) for operand in op.operands]
            return self._fusion(Computation(opcode, parameters, op.copy(parameters)))
        results = op.shape.elements[1] if opcode != op.opcode and opcode != "all-reduce" else op.shape
        return libraries.call_cost(self._target, [*operands, results])

    def _fusion(self, body: Computation) -> Cost:
        rewrite(body, lambda op: op.attrs["calls"].cloned_onto(op.operands)[0] if op.opcode == "fusion" else None)
        ops = body.instructions()
        if call := next((op for op in ops if op.opcode == "custom-call"), None):  # a library reads or writes a slice
            return self._cost(call, call.opcode)
        updates = [update_behind(result) for result in results_of(body)]
        if updates[0] and updates[0].opcode == "sort":
            width = updates[0].shape.nbytes // max(updates[0].operands[0].shape.size, 1)
            tile = min(_LARGEST_SORT_TILE, _SORT_SHARED_BYTES // max(width, 1))
            launches = sorts.steps_by_launch(sorts.stages_of(updates[0]), tile)
            return total(kernel_cost(body, self._target, in_place=True, sort_steps=steps) for steps in launches)
        in_place = all(update and _without_bitcasts(update.operands[0]).opcode == "parameter" for update in updates)
        # With a device, XLA keeps a Triton GEMM only where it beats cuBLAS, so it counts at the libraries' rate.
        return kernel_cost(body, self._target, in_place=in_place, tensor_cores=True, rate_share=1)

    def _library_call(self, op: Instruction, operands: list[Shape]) -> Cost:
        name, config, results = op.attrs["custom_call_target"], op.attrs["backend_config"], list(op.shape.leaves())
        if len(results) > 1 and results[-1].dtype in ("u8", "s8") and results[-1].rank == 1:
            results.pop()  # its scratch
        if isinstance(config, GemmConfig):
            tf32 = "highest" not in config.precision
            return libraries.gemm_cost(self._target, [*operands, results[0]], config.dimensions, tf32)
        if name in custom_calls.CONVOLUTIONS:
            arrays, tf32 = [*operands[:2], results[0]], "highest" not in op.attrs["operand_precision"]
            forward = [arrays[position] for position in _CONVOLUTION_ROLES.get(name, (0, 1, 2))]
            return libraries.convolution_cost(self._target, [*forward, *operands[2:]], op.attrs["dim_labels"], tf32)
        if name == custom_calls.TRIANGULAR_SOLVE:
            return libraries.triangular_solve_cost(self._target, *operands)
        if call := _RECORDS.get(name):
            return libraries.record_cost(self._target, invocation_of(call, operands, config), [*operands, *results])
        once = libraries.call_cost(self._target, [*operands, *results])
        if "cub_sort" in name or "RadixSort" in name:  # a pass for each byte of the keys, after one that counts them
            passes = operands[0].nbytes // max(operands[0].size, 1)
            return total([step_cost(self._target, operands[0].nbytes), once.times(passes)])
        return once

    def _fft(self, op: Instruction) -> Cost:
        """XLA copies the input of a real inverse, which cuFFT overwrites, and scales an inverse's result."""
        given, kind = op.operands[0].shape, op.attrs["fft_type"]
        passes = [given.nbytes] * (kind == "IRFFT") + [op.shape.nbytes] * kind.startswith("I")
        transform = libraries.fft_cost(self._target, given, op.shape, op.attrs["fft_length"])
        return total([transform, *(step_cost(self._target, 2 * nbytes) for nbytes in passes)])


def _is_free(op: Instruction) -> bool:
    if op.opcode == "custom-call":
        return op.attrs["custom_call_target"] in _FREE_CALLS
    is_later_half = op.opcode.endswith("-done") or op.opcode == "async-update"
    return op.opcode in ("constant", ELIDED) or is_later_half or OPS[op.opcode].family == "free"


def _without_bitcasts(op: Instruction) -> Instruction:
    while op.opcode == "bitcast":
        op = op.operands[0]
    return op
