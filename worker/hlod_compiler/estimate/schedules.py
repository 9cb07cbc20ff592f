"""The costs of the schedules whose work differs from what their HLO suggests. No card has confirmed these."""

from hlod_compiler.estimate.cost import Cost, scalar_rate, step_cost
from hlod_compiler.estimate.kernels import kernel_cost
from hlod_compiler.kernels import Kernel
from hlod_compiler.kernels.schedules.histogram import Histogram
from hlod_compiler.kernels.schedules.merge_sort import MergeRuns, SortTiles
from hlod_compiler.kernels.schedules.radix_sort import CountDigits, MoveByDigit, SumCounts
from hlod_compiler.kernels.schedules.short_transpose import ShortTranspose
from hlod_compiler.kernels.schedules.unaligned_transpose import UnalignedTranspose
from hlod_compiler.passes.sorting.fusions import element_bytes
from hlod_targets import Target

# Machine instructions for each element in one level of merges, as counted in the code for sm_90. Loading and storing a
# tile take about as many as one more level, and so does the sort that each thread starts with.
_MERGE, _MERGE_AN_ARRAY = 20, 8
_MOVE, _MOVE_AN_ARRAY = 90, 12  # the same, for one pass of a radix sort


def cost_by_schedule(kernel: Kernel, target: Target) -> Cost | None:
    """Gives the cost of one launch, or None if the kernel's HLO says all that matters."""
    match schedule := kernel.schedules[0]:
        case SortTiles() | MergeRuns():
            return _merge_cost(kernel, schedule, target)
        case CountDigits() | SumCounts() | MoveByDigit():
            return _radix_cost(schedule, target)
        case Histogram():
            return kernel_cost(kernel.computation, target, in_place=True, atomics=schedule.blocks * schedule.bins.size)
        case ShortTranspose() | UnalignedTranspose():
            return kernel_cost(kernel.computation, target, in_vectors=True)
    return None


def _merge_cost(kernel: Kernel, launch: SortTiles | MergeRuns, target: Target) -> Cost:
    sort, operands = launch.sort, launch.sort.op.operands
    whole = sort.size * element_bytes(operands)
    written = whole if sort.has_second_buffer else sum(output.shape.nbytes for output in kernel.outputs)
    if isinstance(launch, SortTiles):
        read, levels = min(whole, sum(each.shape.nbytes for each in kernel.inputs)), launch.levels + 1
    else:
        read, levels = whole, 1
    instructions = sort.size * (levels + 1) * (_MERGE + _MERGE_AN_ARRAY * len(operands))
    return step_cost(target, read + written, sort.size * levels, 2 * instructions / scalar_rate(target, "f32"))


def _radix_cost(launch: CountDigits | SumCounts | MoveByDigit, target: Target) -> Cost:
    sort, operands, counts = launch.sort, launch.sort.op.operands, launch.sort.counts.nbytes
    if isinstance(launch, SumCounts):
        return step_cost(target, 2 * counts)
    if isinstance(launch, CountDigits):
        return step_cost(target, sum(operands[number].shape.nbytes for number in sort.key.operands) + counts, sort.size)
    seconds = 2 * sort.size * (_MOVE + _MOVE_AN_ARRAY * len(operands)) / scalar_rate(target, "f32")
    return step_cost(target, 2 * sort.size * element_bytes(operands) + counts, sort.size, seconds)
