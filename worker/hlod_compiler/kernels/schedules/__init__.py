"""A schedule says which thread computes what. The fusion's dominant op picks it, and a config settles its details."""

from collections.abc import Callable, Sequence
from functools import partial

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.kernels.schedules.attention import attention_schedules
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Schedule, first_reorderings
from hlod_compiler.kernels.schedules.loop import Loop, Update
from hlod_compiler.kernels.schedules.reduction import TeamReduction
from hlod_compiler.kernels.schedules.scatter import Scatter
from hlod_compiler.kernels.schedules.sort import sort_launches
from hlod_compiler.kernels.schedules.transpose import TiledTranspose
from hlod_compiler.passes.fusion.spaces import Reduction, reduction_of, transposition_of
from hlod_ir.diagnostics import require

Launch = tuple[Schedule, ...]  # independent schedules with blocks of one size; each takes a range of the blocks
_MOST_CANDIDATES = 10

# The schedules that a fusion can ask for by name. Each raises a Fault for a computation that is not in its form.
_NAMED: dict[str, Callable[[Machine, Computation, Config | None], Sequence[Schedule]]] = {
    "attention": attention_schedules,
}


def launches_by_name(machine: Machine, name: str, computation: Computation, config: Config | None) -> list[Launch]:
    require(name in _NAMED, f"schedule must be one of {', '.join(_NAMED)}, not {name}")
    return [(schedule,) for schedule in _NAMED[name](machine, computation, config)]


def launches_for_parts(machine: Machine, parts: Sequence[Results], config: Config | None) -> list[Launch]:
    """The one launch that computes a fusion's parts. The config is for the largest part, which comes first."""
    pieces = [piece for part in parts for piece in _by_space([result for result in part if result[0].shape.size])]
    pieces.sort(key=lambda piece: -(piece[0].result_sizes[0] if piece[0] else piece[1][0][0].shape.size))
    machine = machine._replace(shares_block=len(pieces) > 1)
    first, *others = (_schedule_of(machine, *piece) for piece in pieces)
    return [(first(config), *(other(None) for other in others))]


def launches_for_update(machine: Machine, op: Instruction, config: Config | None) -> list[Launch]:
    """Those that an in-place op takes, one after the other."""
    if op.opcode == "sort":
        schedules = sort_launches(machine, op, config)
    else:
        schedules = [Scatter(machine, op, config) if op.opcode == "scatter" else Update(machine, op, config)]
    return [(schedule,) for schedule in schedules if schedule.blocks]


def candidates(launches: Sequence[Launch]) -> list[Config]:
    """The configs that are worth timing, starting with the one that the launches have."""
    schedule = launches[0][0]
    return list(dict.fromkeys([schedule.config, *schedule.alternatives()]))[:_MOST_CANDIDATES]


def _by_space(results: Results) -> list[tuple[Reduction | None, Results]]:
    """A part of one of our own fusions stays whole. One written by hand may have results of any sizes."""
    pieces: list[tuple[Reduction | None, Results]] = []
    while results:
        size = results[0][0].shape.size
        spaces = map(reduction_of, postorder([op for op, _ in results]))
        space = next((space for space in spaces if space and size in space.result_sizes), None)
        sizes = space.result_sizes if space else (size,)
        pieces.append((space, [result for result in results if result[0].shape.size in sizes]))
        results = [result for result in results if result[0].shape.size not in sizes]
    return pieces


def _schedule_of(
    machine: Machine, reduction: Reduction | None, results: Results
) -> Callable[[Config | None], Schedule]:
    if reduction:
        return partial(TeamReduction, machine, reduction, results)
    spaces = {op: space for op in first_reorderings([op for op, _ in results]) if (space := transposition_of(op))}
    if space := next(iter(spaces.values()), None):
        return partial(TiledTranspose, machine, space, [op for op in spaces if spaces[op] == space], results)
    return partial(Loop, machine, results)
