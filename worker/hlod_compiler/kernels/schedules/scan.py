"""Computes running totals along rows or columns, with their producers and consumers, in one pass over the array.

A team of threads owns a row, or a vector of columns, and walks along it with the total so far in its registers.

Take the sums along the rows of `f32[4096,8192]`, with 4 lanes, a team of 32 and `unroll` 4. In each turn a member loads
four vectors, 32 vectors apart. For each in turn it adds up its 4 lanes, and five shuffles tell it the total of the
members before it and of the whole team. It adds the former to its lanes and writes them. A row takes 16 turns.

Down a column, a member takes four neighbouring rows and adds those up, so that the team meets only once in a turn.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.kernels.conversions import convert
from hlod_compiler.kernels.folds import inputs_and_initial
from hlod_compiler.kernels.indices import Index, lane, position_of
from hlod_compiler.kernels.numbers import Element, constant, elements_like, map_values, numbers_in
from hlod_compiler.kernels.positions import fold, lies_in, opaque
from hlod_compiler.kernels.schedules.config import WARP, Config, Machine
from hlod_compiler.kernels.schedules.grid import Results, Thread, ceil_div, power_of_two_above
from hlod_compiler.kernels.schedules.teams import Combine, Team, add
from hlod_compiler.passes.fusion.spaces import Scan, scan_of

_MOST_UNROLLED = 4
_MOST_ROUNDINGS = 256  # of an f32 total, one after the other
_FEW_OPS = 32  # in a kernel whose turns are worth unrolling
_THREADS_A_ROW = 8  # of a column scan, which then reads whole sectors


class TeamScan:
    def __init__(self, machine: Machine, space: Scan, results: Results, config: Config | None = None) -> None:
        self.name = "row scan" if space.along_rows else "column scan"
        self.machine, self.space, self.results, self.roots = machine, space, results, [op for op, _ in results]
        self.ops = postorder(self.roots)
        self.scans = [op for op in self.ops if scan_of(op, longer_than=1) == space]
        self.size, self.extent = space.result_sizes[0], space.sizes[1 if space.along_rows else 2]
        self.config = config or self._best_guess(machine.lanes(self.roots, self.size, self.extent))
        self.threads, lanes, self.team_size = self.config.threads, self.config.lanes, self.config.team
        self.kept_lanes, self.scanned_lanes = (1, lanes) if space.along_rows else (lanes, 1)
        self.teams, self.chunks = self._teams_and_chunks(lanes)
        self.blocks = ceil_div(self.teams, self.threads // self.team_size)

    def _teams_and_chunks(self, lanes: int) -> tuple[int, int]:
        """Gives the number of teams, and of vectors that each has to scan."""
        outer, length, inner = self.space.sizes
        return (outer, length // lanes) if self.space.along_rows else (outer * inner // lanes, length)

    def _best_guess(self, lanes: int) -> Config:
        """Picks a config. Teams that fill the machine while they stay within warps need no barriers."""
        machine, (teams, chunks) = self.machine, self._teams_and_chunks(lanes)
        least = WARP if self.space.along_rows else 1
        most = machine.threads // (1 if self.space.along_rows else min(_THREADS_A_ROW, power_of_two_above(teams)))
        team = least if 4 * teams * least >= machine.target.resident_threads else most
        return self._config(lanes, max(1, min(team, most, power_of_two_above(chunks))))

    def _config(self, lanes: int, team: int) -> Config:
        calls = sum(len(op.attrs["to_apply"].instructions()) for op in self.scans)
        is_long = self._teams_and_chunks(lanes)[1] >= team * _MOST_UNROLLED
        unrolls = is_long and len(self.ops) + 4 * calls <= _FEW_OPS and not self.machine.is_host
        return Config(self.machine.threads, lanes, _MOST_UNROLLED if unrolls else 1, team)

    def alternatives(self) -> Iterator[Config]:
        for team in (WARP, 256, 64) if self.space.along_rows else (8, 32, 1):
            if team <= min(self.machine.threads, self.chunks):
                yield self._config(self.config.lanes, team)
        if self.config.unroll > 1:
            yield self.config._replace(unroll=2)
        yield from map(self._best_guess, self.machine.lane_choices(self.roots, self.size, self.extent))

    def emit(self, thread: Thread) -> None:
        along_rows = self.space.along_rows
        stride = 1 if along_rows else self.threads // self.team_size
        builder, team, unroll = thread.builder, Team(thread, self.team_size, stride), self.config.unroll
        kept = opaque(builder, team.number, self.teams) * self.kept_lanes + lane(self.kept_lanes)

        def turn(number: Index, totals: list[Element]) -> list[Element]:
            offsets = [
                team.member + n * self.team_size if along_rows else team.member * unroll + n for n in range(unroll)
            ]
            chunks = [number * unroll * self.team_size + offset for offset in offsets]
            positions = [self._position(kept, opaque(builder, chunk, self.chunks)) for chunk in chunks]
            rest, after = iter(totals), []
            for op in self.scans:
                after += self._scan(team, op, positions, [next(rest) for _ in op.shape.leaves()])
            for chunk, position in zip(chunks, positions, strict=True):
                exists = lies_in(builder, chunk, self.chunks) & lies_in(builder, team.number, self.teams)
                thread.write(self.results, position, exists)
            return after

        initial = [
            convert(x, "f64") if self._is_long_sum(op) else x
            for op in self.scans
            for x in inputs_and_initial(thread.emitter, op)[1]
        ]
        fold(builder, ceil_div(self.chunks, self.team_size * unroll), initial, turn, self.kept_lanes, unrolled=1)

    def _is_long_sum(self, op: Instruction) -> bool:
        """Says whether the total so far is kept in f64, since a rounding in each of many steps would add up."""
        is_sum = op.attrs["to_apply"].lone_opcode == "add" and op.dtype == "f32"
        return is_sum and self.chunks > _MOST_ROUNDINGS * self.team_size

    def _position(self, kept: Index, chunk: Index) -> Index:
        """Locates a chunk. Chunks count in the scan's order, so those past the end change no total that is used."""
        chunk = chunk * -1 + (self.chunks - 1) if self.space.reverse else chunk
        outer, inner = divmod(kept, self.space.sizes[2])
        return position_of([outer, chunk * self.scanned_lanes + lane(self.scanned_lanes), inner], self.space.sizes)

    def _scan(self, team: Team, op: Instruction, positions: Sequence[Index], total: list[Element]) -> list[Element]:
        """Supplies the op's elements at these positions, and gives the total after them."""
        emitter = team.thread.emitter

        def combine(earlier: list[Element], later: list[Element]) -> list[Element]:
            return emitter.call(op.attrs["to_apply"], later + earlier if self.space.reverse else earlier + later)

        loaded = [[emitter.element(x, at) for x in inputs_and_initial(emitter, op)[0]] for at in positions]
        together = 1 if self.space.along_rows else len(positions)
        for first in range(0, len(positions), together):
            running, mine = self._own_totals(team, loaded[first:][:together], combine)
            if self._is_long_sum(op):
                within, step = team.scanned([constant(team.builder, -0.0, "f32")], mine, combine)
                before, total = add([convert(total[0], "f32")], within), add(total, [convert(step[0], "f64")])
            else:
                before, total = team.scanned(total, mine, combine)
            for position, elements in zip(positions[first:], running, strict=False):
                emitter.remember(op, position, combine(before, elements))
        return total

    def _own_totals(
        self, team: Team, vectors: Sequence[list[Element]], combine: Combine
    ) -> tuple[list[list[Element]], list[Element]]:
        """Gives the running totals over a member's vectors, or along its one vector's lanes, and the last total."""
        if self.scanned_lanes == 1:
            totals = list(accumulate(vectors, combine))
            return totals, totals[-1]
        builder, (vector,), step = team.builder, vectors, -1 if self.space.reverse else 1
        lanes = [map_values(partial(builder.lane, position=n), vector) for n in range(self.scanned_lanes)]
        totals = list(accumulate(lanes[::step], combine))
        by_operand = zip(*map(numbers_in, totals[::step]), strict=True)
        return [elements_like(vector, [builder.from_lanes([x.value for x in each]) for each in by_operand])], totals[-1]
