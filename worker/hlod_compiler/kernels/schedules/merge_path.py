"""Lets many threads share the merge of two sorted runs, by the merge path (Odeh, Green and others, 2012).

The first n elements of the merged run are some first elements of the left run and the rest of the right one. A search
finds how many, so each thread can start at any place in the result without waiting for the others.

Nothing here leaves the runs, whatever the comparator answers.
"""

from dataclasses import dataclass

from hlod_compiler.kernels.indices import ZERO
from hlod_compiler.kernels.numbers import Element, Number, branch, choose, loop, numbers_in, where
from hlod_compiler.kernels.positions import number_of
from hlod_compiler.kernels.schedules.sort_arrays import Arrays
from hlod_compiler.kernels.schedules.teams import Team, add


@dataclass(frozen=True)
class Runs:
    """Holds two sorted runs that lie one after the other. Of elements that tie, those of the left one go first."""

    arrays: Arrays
    start: Number
    left: Number  # its length
    right: Number

    @classmethod
    def at(cls, arrays: Arrays, start: Number, run: Number, remaining: Number) -> "Runs":
        """Gives two runs of length `run`, or shorter ones where the row has fewer elements `remaining`."""
        left = remaining.min(run)
        return cls(arrays, start, left, (remaining - left).min(run))

    def split(self, count: Number, rounds: Number, team: Team | None = None) -> Number:
        """Gives how many of the first `count` merged elements come from the left run.

        Each round of the search halves the range. A team of n probes n places at once, and divides it by n + 1.
        """
        arrays, builder = self.arrays, count.builder
        member, ways = (team.member, team.size + 1) if team else (ZERO, 2)

        def is_taken(probe: Number) -> Number:
            rival = arrays.load(self.start + self.left + (count - 1) - probe)
            return ~arrays.is_before(rival, arrays.load(self.start + probe))

        def narrow(_: Number, bounds: list[Element]) -> list[Element]:
            low, high = numbers_in(bounds)
            gap = (high - low).apply("arith.divui", ways)
            probe = low + gap + (gap + 1) * number_of(builder, member) if team else low + gap
            (taken,) = numbers_in([branch(probe < high, lambda: is_taken(probe), lambda: (probe < high).like(0), 1)])
            if not team:
                return [where(taken, probe + 1, low), where(taken, high, probe)]
            (passed,) = numbers_in(team.combined([taken.resized("s32")], add))
            low += passed.resized("index") * (gap + 1)
            return [low, high.min(low + gap)]

        return numbers_in(loop(rounds, [(count - self.right).max(0), count.min(self.left)], narrow))[0]

    def merge(self, first: Number, items: int, rounds: Number, target: Number) -> None:
        """Stores `items` merged elements at `target`, starting with the one numbered `first`.

        It may read as many places past the runs, and what it stores past their end means nothing.
        """
        arrays, middle = self.arrays, self.start + self.left
        end, taken = middle + self.right, self.split(first, rounds)
        a, b = self.start + taken, middle + (first - taken)
        left, right = arrays.load(a), arrays.load(b)
        for n in range(items):
            is_right = (b < end) & ((a >= middle) | arrays.is_before(right, left))
            arrays.store(target + n, choose(is_right, right, left))
            if n + 1 < items:
                at = where(is_right, b, a) + 1
                a, b, new = where(is_right, a, at), where(is_right, at, b), arrays.load(at)
                left, right = choose(is_right, left, new), choose(is_right, new, right)


def rounds_to_search(length: int, ways: int) -> int:
    """Gives the rounds that `Runs.split` needs for runs of this length."""
    return 1 + rounds_to_search(length // ways, ways) if length else 0
