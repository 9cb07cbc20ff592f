"""Weighs the cost of computing a value again against that of writing it once and reading it back."""

import math
from collections.abc import Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTAL, ELEMENTWISE, INEXACT, OPS
from hlod_compiler.hlo.shapes import pick
from hlod_compiler.passes.fusion.in_place import UPDATERS, updated_count
from hlod_compiler.passes.fusion.spaces import reduction_of, scan_of
from hlod_targets import Target

_SMALL_ON_THE_HOST = 4 << 20  # bytes; a call costs nothing there, but each kernel has to be compiled
_CHEAP_WORK = 10  # additions an element that hide behind its memory traffic
_WORK_PER_BYTE = 20  # more of them for each byte an element that is then neither written, kept nor read
_TRANSCENDENTAL = {name for name in ELEMENTWISE if OPS[name].kinds == INEXACT} - {"real", "imag"}
_SLOW_OPS = _TRANSCENDENTAL | {"divide", "remainder", "power", "atan2", "cbrt", "erf"}
# Weights of the slow ops whose code is long. LLVM and ptxas take more than linear time in a kernel's length.
_BRANCHING_OPS = dict.fromkeys(("sine", "cosine", "tan", "atan2", "asinh", "acosh", "power", "remainder"), 24)
_SLOW_TYPES = {"f64": 4, "c64": 16, "c128": 32}
_SHIFTING_OPS = frozenset(("transpose", "reverse", "pad", "concatenate"))  # what they read is not read again in place
_SELECTING_OPS = frozenset(("slice", "dynamic-slice", "gather"))
_MOST_TRACKED = 8  # stored values, of which a second read by the same thread is free
_FREE_OPS = frozenset(("constant", "iota", "reshape", "broadcast", "transpose", "slice", "reverse", "copy"))
_WORK = dict.fromkeys(_FREE_OPS, 0) | dict.fromkeys(_SLOW_OPS, 2 * _CHEAP_WORK)  # any other op is one addition
_MAY_END_A_KERNEL = UPDATERS | {"reduce", "reduce-window"}

# The additions for one element, and the bytes that the whole array needs of each stored value.
Cost = tuple[int, dict[Instruction, int]]


def small_bytes(target: Target) -> int:
    """Says how many bytes a piece of work may move and still be worth less than a kernel of its own."""
    return _SMALL_ON_THE_HOST if target.is_host else target.launch_bytes


def is_fusible(op: Instruction) -> bool:
    if op.opcode == "constant":
        return not op.dims
    return op.opcode in ELEMENTAL or (op.opcode == "scatter" and not op.shape.is_tuple)


def ends_a_kernel(op: Instruction) -> bool:
    """Says whether the op must be the last in its cluster, since no one thread should compute an element of it."""
    if op.opcode not in _MAY_END_A_KERNEL:
        return op.shape.is_tuple
    return op.shape.is_tuple or bool(updated_count(op) or reduction_of(op) or scan_of(op))


def fan_in(op: Instruction) -> int:
    """Says how many elements of an operand go into one of the result."""
    if op.opcode == "reduce":
        return math.prod(pick(op.operands[0].dims, op.attrs["dimensions"]))
    if op.opcode in ("dot", "ragged-dot"):
        return math.prod(pick(op.operands[0].dims, op.attrs["lhs_contracting_dims"]))
    if op.opcode == "convolution":
        return op.operands[1].shape.size // max(op.operands[1].dims[op.attrs["dim_labels"].kernel.index("o")], 1)
    return math.prod([part.size for part in op.attrs["window"]]) if "window" in op.attrs and not scan_of(op) else 1


def repeats(op: Instruction, position: int) -> int:
    """Counts the elements of one operand that a thread computes in turn for one element of the result."""
    if op.opcode == "bitcast-convert":
        return max(op.operands[0].shape.size // max(op.shape.size, 1), 1)
    if op.opcode in ("gather", "scatter") and position == len(op.operands) // 2:
        return math.prod(op.operands[position].dims[op.attrs["index_vector_dim"] :][:1])
    return 1 if reduction_of(op) else fan_in(op)


def is_slow(op: Instruction) -> bool:
    return op.opcode in _SLOW_OPS


def weight(op: Instruction) -> int:
    """Says how much the op adds to a kernel's code. That is also at least what it can add to the kernel's arguments."""
    if op.opcode in _SLOW_OPS and op.shape.kind in INEXACT:
        return max(_BRANCHING_OPS.get(op.opcode, 1), _SLOW_TYPES.get(op.dtype, 1))
    count = len(op.operands)
    return count - 1 if count > 1 else 0 if op.opcode in _FREE_OPS else 1


class Costs:
    """The cost of each value, with all that would be inlined into it."""

    def __init__(self, order: Sequence[Instruction], target: Target) -> None:
        self.small_bytes = small_bytes(target)
        self._of: dict[Instruction, Cost] = {}
        shared = _read_by_several(order)
        inlined: dict[Instruction, Cost] = {}
        for op in order:
            is_elementwise = op.opcode in ELEMENTWISE
            if not is_elementwise and (not is_fusible(op) or ends_a_kernel(op)):
                continue
            work = _WORK.get(op.opcode, 1)
            reads: dict[Instruction, int] = {}
            for operand in op.distinct_operands():
                if cost := inlined.get(operand):
                    work += cost[0]
                    reads |= cost[1]
                else:
                    reads[operand] = operand.shape.nbytes
            if op.opcode in _SELECTING_OPS:
                reads = {op: sum(reads.values()) * op.shape.size // max(op.operands[0].shape.size, op.shape.size, 1)}
            elif len(reads) > _MOST_TRACKED or (reads and op.opcode in _SHIFTING_OPS):
                reads = {op: sum(reads.values())}
            cost = self._of[op] = work if is_elementwise else work * fan_in(op), reads
            if op not in shared or self.is_cheap(op):
                inlined[op] = cost

    def work(self, op: Instruction) -> int:
        return self._of[op][0]

    def is_cheap(self, op: Instruction) -> bool:
        """Says whether the op is so cheap that every reader may compute it for itself."""
        work, reads = self._of[op]
        read, stored = sum(reads.values()), op.shape.nbytes
        # Storing it would move its bytes twice, out and back in.
        saved = max(2 * stored - read, 0) / op.shape.size if stored > self.small_bytes else 0
        return work <= _CHEAP_WORK + _WORK_PER_BYTE * saved and read <= 1.25 * stored + 1024


def _read_by_several(order: Sequence[Instruction]) -> set[Instruction]:
    first_reader: dict[Instruction, Instruction] = {}
    return {x for op in order for x in op.operands if first_reader.setdefault(x, op) is not op}
