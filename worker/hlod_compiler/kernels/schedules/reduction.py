"""Row and column reductions, with their producers and their consumers.

A team of threads owns a row, or a vector of columns, and passes over it once for each layer of reduces that depend on
one another. A softmax takes three passes: the maximum, the sum and the output. Short passes are unrolled, and the
emitter's memory of what it has computed then keeps the row in registers.

Take the softmax of `f32[4096,2048]`, with 4 lanes and a team of 256. A row is 512 vectors, so each member loads two,
256 vectors apart, and takes the maximum of its 8 numbers. Five shuffles give each warp its maximum, and the 8 warps
swap theirs through shared memory. The sum goes the same way. Then each member writes the two vectors that it holds.

For the column sums of the same array, the 256 threads of a block form 32 rows of 8. The 8 read 128
neighbouring bytes of a row, and each of the 32 takes every 32nd row. Those 32 are the team of their 4 columns.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.kernels.folds import inputs_and_initial
from hlod_compiler.kernels.indices import ZERO, Index, coordinates, lane, position_of
from hlod_compiler.kernels.numbers import Element, choose, map_values
from hlod_compiler.kernels.positions import fold, is_zero, lies_in, opaque
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div, power_of_two_above, power_of_two_below
from hlod_compiler.kernels.schedules.teams import Team
from hlod_compiler.passes.fusion.spaces import Reduction, reduction_of

_MOST_UNROLLED = 4  # turns of a pass whose values a later pass needs again
_TEAM_REGISTERS = 128  # for each thread of the largest team that is chosen without tuning
_THREADS_A_SECTOR = 8  # threads side by side that fill a 32-byte sector even with one f32 each


class TeamReduction:
    def __init__(self, machine: Machine, space: Reduction, results: Results, config: Config | None = None) -> None:
        self.name = "row reduction" if space.along_rows else "column reduction"
        self.machine, self.space, self.roots, (total, kept) = (
            machine,
            space,
            [op for op, _ in results],
            space.result_sizes,
        )
        self.results = results
        self.full = [result for result in results if result[0].shape.size == total]
        self.reduced = [result for result in results if result[0].shape.size == kept]
        self.passes = _passes(space, self.roots, [op for op, _ in self.full])
        wanted = power_of_two_above(ceil_div(space.reduced, machine.threads)) if space.along_rows else 1
        self.config = config or self._best_guess(machine.lanes(self.roots, total, space.sizes[-1], wanted))
        self.threads, lanes, self.team_size = self.config.threads, self.config.lanes, self.config.team
        self.kept_lanes, self.reduced_lanes = (1, lanes) if space.along_rows else (lanes, 1)
        self.teams, self.chunks = self._teams_and_chunks(lanes)
        self.member_stride = 1 if space.along_rows else self.threads // self.team_size
        self.blocks = ceil_div(self.teams, self.threads // self.team_size)

    def _teams_and_chunks(self, lanes: int) -> tuple[int, int]:
        """How many teams there are, and how many vectors each has to combine."""
        kept, reduced = self.space.kept, self.space.reduced
        return (kept, reduced // lanes) if self.space.along_rows else (kept // lanes, reduced)

    def _best_guess(self, lanes: int) -> Config:
        """A team is never larger than its chunks, so that each member has a first element."""
        machine, (teams, chunks) = self.machine, self._teams_and_chunks(lanes)
        if not self.space.along_rows:
            is_wide = teams >= WARP * machine.target.enough_blocks
            stride = WARP if is_wide else min(_THREADS_A_SECTOR, power_of_two_above(teams))
            return Config(
                machine.threads, lanes, team=max(1, min(machine.threads // stride, power_of_two_below(chunks)))
            )
        most = machine.threads
        if len(self.passes) > 1 and chunks > most * _MOST_UNROLLED:
            most = max(machine.block_sizes(machine.target.registers // _TEAM_REGISTERS))
        even = min(chunks & -chunks, most)
        team = even if even >= WARP and chunks <= 3 * even else min(power_of_two_below(chunks), most)
        return Config(max(machine.threads, team), lanes, team=team)

    def alternatives(self) -> Iterator[Config]:
        machine, config = self.machine, self.config
        lane_choices = machine.lane_choices(self.roots, self.space.result_sizes[0], self.space.sizes[-1])
        if self.space.along_rows:
            teams = (config.team // 2, config.team * 2, WARP, config.team // 4)
            shapes = [(max(machine.threads, team), team) for team in teams] + [(max(128, config.team), config.team)]
        else:  # on an H100, a matrix times a vector was fastest with 4 or 8 threads to a row, and 512 or 1024 in all
            shapes = [(threads, threads // stride) for threads, stride in ((1024, 8), (512, 4), (256, 8), (256, 32))]
        unroll = 1 if self.space.along_rows else 4
        for threads, team in shapes:
            if threads in machine.block_sizes(128, 512, 1024) and 1 <= team <= min(self.chunks, threads):
                yield Config(threads, config.lanes, unroll if self.chunks >= team * unroll else 1, team)
        yield from map(self._best_guess, lane_choices)
        yield from (config._replace(unroll=n) for n in (2, 4) if self.chunks > config.team * max(n, _MOST_UNROLLED))

    def emit(self, thread: Thread) -> None:
        emitter, builder, team = thread.emitter, thread.builder, Team(thread, self.team_size, self.member_stride)
        kept = opaque(builder, team.number, self.teams) * self.kept_lanes + lane(self.kept_lanes)
        for reduces in self.passes:
            partials = self._pass(team, kept, reduces, self.full if reduces is self.passes[-1] else ())
            for op, mine in zip(reduces, partials, strict=True):
                combine = partial(_combine, thread, op)
                lanes = [map_values(partial(builder.lane, position=n), mine) for n in range(self.reduced_lanes)]
                total = team.combined(reduce(combine, lanes) if self.space.along_rows else mine, combine)
                emitter.remember(op, kept, combine(inputs_and_initial(emitter, op)[1], total))
        thread.write(self.reduced, kept, lies_in(builder, team.number, self.teams) & is_zero(builder, team.member))

    def _pass(self, team: Team, kept: Index, reduces: Sequence[Instruction], results: Results) -> list[list[Element]]:
        """What this thread has of each reduce, without its initial value: that is applied just once."""
        thread, builder = team.thread, team.builder
        operands = [inputs_and_initial(thread.emitter, op) for op in reduces]

        def by_reduce(elements: list[Element]) -> list[list[Element]]:
            rest = iter(elements)
            return [[next(rest) for _ in inputs] for inputs, _ in operands]

        def step(turn: Index, so_far: list[Element]) -> list[Element]:
            chunk = turn * self.team_size + team.member
            exists = lies_in(builder, chunk, self.chunks)
            along = opaque(builder, chunk, self.chunks) * self.reduced_lanes + lane(self.reduced_lanes)
            position = self._position(kept, along)
            new = [thread.emitter.element(x, position) for inputs, _ in operands for x in inputs]
            thread.write(results, position, exists & lies_in(builder, team.number, self.teams))
            if turn == ZERO or not reduces:
                return new
            triples = zip(reduces, by_reduce(so_far), by_reduce(new), strict=True)
            combined = [x for triple in triples for x in _combine(thread, *triple)]
            return choose(is_zero(builder, turn), new, choose(exists, combined, so_far))

        turns, start = ceil_div(self.chunks, self.team_size), [x for _, initial in operands for x in initial]
        unrolled = _MOST_UNROLLED if len(self.passes) > 1 else 1
        unroll = 1 if turns <= unrolled else self.config.unroll
        rounds, rest = divmod(turns, unroll)

        def steps(first: Index, count: int, so_far: list[Element]) -> list[Element]:
            return reduce(lambda elements, turn: step(first + turn, elements), range(count), so_far)

        lanes = self.config.lanes
        looped = fold(builder, rounds, start, lambda n, so_far: steps(n * unroll, unroll, so_far), lanes, unrolled)
        return by_reduce(steps(Index((), rounds * unroll), rest, looped))

    def _position(self, kept: Index, reduced: Index) -> Index:
        across = iter(coordinates(kept, self.space.runs(reduced=False)))
        along = iter(coordinates(reduced, self.space.runs(reduced=True)))
        return position_of([next(along if flag else across) for flag in self.space.is_reduced], self.space.sizes)


def _combine(thread: Thread, op: Instruction, left: list[Element], right: list[Element]) -> list[Element]:
    return thread.emitter.call(op.attrs["to_apply"], left + right)


def _passes(space: Reduction, roots: Sequence[Instruction], full: Sequence[Instruction]) -> list[list[Instruction]]:
    """The reduces of each pass. The last one also writes the results that have the whole space's size."""
    needed: dict[Instruction, int] = {}  # how many passes must be over before an op can be computed
    passes: list[list[Instruction]] = []
    for op in postorder(roots):
        needed[op] = max([needed[operand] for operand in op.operands], default=0)
        if reduction_of(op) == space:
            if needed[op] == len(passes):
                passes.append([])
            passes[needed[op]].append(op)
            needed[op] += 1
    return [*passes, []] if any(needed[op] == len(passes) for op in full) else passes
