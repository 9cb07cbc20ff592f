"""A schedule says which thread computes what. The fusion's dominant op picks it, and a config settles its details."""

from collections.abc import Callable, Sequence
from functools import partial

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.kernels.schedules.attention import attention_schedules
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Schedule, first_reorderings
from hlod_compiler.kernels.schedules.histogram import Histogram, is_histogram
from hlod_compiler.kernels.schedules.loop import Loop, Update
from hlod_compiler.kernels.schedules.merge_sort import merge_sort
from hlod_compiler.kernels.schedules.products.few_rows import FewRows
from hlod_compiler.kernels.schedules.products.ragged import Ragged
from hlod_compiler.kernels.schedules.radix_sort import radix_sort
from hlod_compiler.kernels.schedules.reduction import TeamReduction
from hlod_compiler.kernels.schedules.scan import TeamScan
from hlod_compiler.kernels.schedules.scatter import Scatter
from hlod_compiler.kernels.schedules.short_transpose import ShortTranspose, planes_of
from hlod_compiler.kernels.schedules.sort import sort_launches
from hlod_compiler.kernels.schedules.transpose import TiledTranspose
from hlod_compiler.kernels.schedules.unaligned_transpose import UnalignedTranspose, is_unaligned
from hlod_compiler.passes.fusion.spaces import Reduction, Scan, reduction_of, scan_of, transposition_of
from hlod_compiler.passes.matrices import FEW_ROWS, RAGGED
from hlod_compiler.passes.sorting.fusions import MERGE_SORT, RADIX_SORT
from hlod_ir.diagnostics import require

Launch = tuple[Schedule, ...]  # independent schedules with blocks of one size; each takes a range of the blocks
_MOST_CANDIDATES = 10

# The schedules that a fusion can ask for by name. Each raises a Fault for a computation that is not in its form.
_NAMED: dict[str, Callable[[Machine, Computation, Config | None], Sequence[Schedule]]] = {
    MERGE_SORT: merge_sort,
    RADIX_SORT: radix_sort,
    "attention": attention_schedules,
    FEW_ROWS: lambda *given: [FewRows(*given)],
    RAGGED: lambda *given: [Ragged(*given)],
}


def launches_by_name(machine: Machine, name: str, computation: Computation, config: Config | None) -> list[Launch]:
    require(name in _NAMED, f"schedule must be one of {', '.join(_NAMED)}, not {name}")
    return [(schedule,) for schedule in _NAMED[name](machine, computation, config)]


def launches_for_parts(machine: Machine, parts: Sequence[Results], config: Config | None) -> list[Launch]:
    """The one launch that computes a fusion's parts. The config is for the largest part, and updates come last."""
    updates = [part[0] for part in parts if len(parts) > len(part) == 1 and part[0][0].opcode == "dynamic-update-slice"]
    computed = [[result for result in part if result[0].shape.size and result not in updates] for part in parts]
    pieces = [piece for part in computed for piece in _by_space(part)]
    pieces.sort(key=lambda piece: -(piece[0].result_sizes[0] if piece[0] else piece[1][0][0].shape.size))
    machine = machine._replace(shares_block=len(pieces) + len(updates) > 1)
    makers = [_schedule_of(machine, *piece) for piece in pieces]
    makers += [partial(Update, machine, op, output=output) for op, output in updates if op.operands[1].shape.size]
    return [(makers[0](config), *(other(None) for other in makers[1:]))] if makers else []


def launches_for_update(machine: Machine, op: Instruction, config: Config | None) -> list[Launch]:
    """Those that an in-place op takes, one after the other."""
    if op.opcode == "sort":
        schedules = sort_launches(machine, op, config)
    elif op.opcode == "scatter":
        schedules = [(Histogram if is_histogram(machine, op) else Scatter)(machine, op, config)]
    else:
        schedules = [Update(machine, op, config)]
    return [(schedule,) for schedule in schedules if schedule.blocks]


def candidates(launches: Sequence[Launch]) -> list[Config]:
    """The configs that are worth timing, starting with the one that the launches have."""
    schedule = launches[0][0]
    return list(dict.fromkeys([schedule.config, *schedule.alternatives()]))[:_MOST_CANDIDATES]


def _by_space(results: Results) -> list[tuple[Reduction | Scan | None, Results]]:
    """A part of one of our own fusions stays whole. One written by hand may have results of any sizes."""
    pieces: list[tuple[Reduction | Scan | None, Results]] = []
    while results:
        size = results[0][0].shape.size
        spaces = (reduction_of(op) or scan_of(op) for op in postorder([op for op, _ in results]))
        space = next((space for space in spaces if space and size in space.result_sizes), None)
        sizes = space.result_sizes if space else (size,)
        pieces.append((space, [result for result in results if result[0].shape.size in sizes]))
        results = [result for result in results if result[0].shape.size not in sizes]
    return pieces


def _schedule_of(
    machine: Machine, teamwork: Reduction | Scan | None, results: Results
) -> Callable[[Config | None], Schedule]:
    if isinstance(teamwork, Scan):
        return partial(TeamScan, machine, teamwork, results)
    if teamwork:
        return partial(TeamReduction, machine, teamwork, results)
    roots = [op for op, _ in results]
    moves = first_reorderings(roots)
    spaces = {op: space for op in moves if (space := transposition_of(op))}
    if space := next(iter(spaces.values()), None):
        transposes = [op for op in spaces if spaces[op] == space]
        if len(transposes) == 1 and is_unaligned(machine, space, roots):
            return partial(UnalignedTranspose, machine, space, transposes[0], results)
        return partial(TiledTranspose, machine, space, transposes, results)
    if planes := next(filter(None, (planes_of(machine, op, roots) for op in moves)), None):
        return partial(ShortTranspose, machine, planes, results)
    return partial(Loop, machine, results)
