"""Decides which values are stored, and which are computed where they are read. This is fusion's first step."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.fusion.costs import Costs, ends_a_kernel, fan_in, is_fusible, repeats, weight
from hlod_compiler.passes.fusion.in_place import updated_count
from hlod_compiler.passes.fusion.spaces import (
    Space,
    broadcast_space,
    domain_of,
    is_relabelling,
    keeps_order,
    reduction_of,
    scan_of,
    transposition_of,
)
from hlod_targets import Target

MOST_WEIGHT = 400  # bounds a kernel's compile time, and keeps its arguments within CUDA's 4 KiB
_MOST_COPIES = 8
_MOST_MOVES = 48  # in a row: they weigh nothing, but each may leave a division in the index
_MOST_REPEATS = 16  # of nested loops, which multiply both the code and the work that one thread does alone
_BYTES_PER_OP = 16  # a launch is worth about as many additions as the bytes that it could move, over this
_CACHED_ELEMENTS = 1 << 15  # below this, a strided read costs less than one more kernel

# How a kernel finds the element that it needs of a value: IN_ORDER, a broadcast's Reduction, or any other way's number.
Access = Hashable
IN_ORDER = 0


@dataclass(eq=False, slots=True)
class Cluster:
    """A stored value, with the ops that are inlined into it."""

    root: Instruction
    space: Space | None
    members: list[Instruction] = field(default_factory=list)
    reads: dict[Instruction, list[Access]] = field(default_factory=dict)
    weight: int = 1


class Demand(NamedTuple):
    """How much of a value a cluster asks for, and how deep in that cluster it is read."""

    elements: int  # in all
    repeats: int = 1  # for each element of the cluster's root
    moves: int = 0  # how many ops on the way from the root read their operands out of order

    def passed_on(self, op: Instruction, position: int, in_order: bool) -> "Demand":
        """Returns the demand that `op` then makes on one of its operands."""
        size, elements = op.operands[position].shape.size, self.elements * fan_in(op)
        if op.opcode == "concatenate":
            elements = elements * size // op.shape.size
        return Demand(
            size if updated_count(op) else elements, self.repeats * repeats(op, position), self.moves + (not in_order)
        )


Uses = dict[tuple[Cluster, Access], Demand]  # what is asked of a value, by whom and how


def find_clusters(order: Sequence[Instruction], stored: set[Instruction], target: Target) -> dict[Instruction, Cluster]:
    """Returns the clusters, by their roots.

    `stored` starts as the values that must be in memory, and ends as all that are.
    """
    finder = _Finder(Costs(order, target), stored)
    for op in reversed(order):
        finder.visit(op)
    return finder.clusters


class _Finder:
    def __init__(self, costs: Costs, stored: set[Instruction]) -> None:
        self.costs, self.stored = costs, stored
        self.clusters: dict[Instruction, Cluster] = {}
        self.uses: dict[Instruction, Uses] = defaultdict(dict)
        self.accesses: dict[Hashable, int] = {}

    def visit(self, op: Instruction) -> None:
        uses = self.uses.pop(op, {})
        if uses and not (is_fusible(op) and self.inlines(op, uses)):
            self.stored.add(op)
            for cluster, access in uses:
                cluster.reads.setdefault(op, []).append(access)
            uses = {}
        if op in self.stored:
            if not is_fusible(op) or is_view(op):
                self.stored.update(op.operands)
            elif op.opcode != "constant":
                self.clusters[op] = Cluster(op, reduction_of(op) or scan_of(op))
                uses[self.clusters[op], IN_ORDER] = Demand(domain_of(op))
        if uses:
            self.inline(op, uses)

    def inlines(self, op: Instruction, uses: Uses) -> bool:
        if not op.operands:
            return True
        if ends_a_kernel(op) or any(_reads_what_is_updated(cluster.root, op) for cluster, _ in uses):
            return False
        if op.opcode in ("broadcast", "reshape") or is_relabelling(op):
            return True
        asked = sum(demand.elements for demand in uses.values())
        is_sparse = 2 * asked <= op.shape.size and len(uses) <= _MOST_COPIES  # most of it is never read here
        if is_sparse and op.opcode == "convert" and op.operands[0].opcode == "parameter":
            return True  # so that a lookup in a table does not keep the converted table waiting for its other reader
        if op in self.stored or any(cluster.weight > MOST_WEIGHT for cluster, _ in uses) or _nests_too_deeply(op, uses):
            return False
        if is_sparse:
            return True
        if (tiles := _tiles_needed(op)) and not all(_can_tile(*use, tiles) for use in uses):
            return False
        if op.opcode == "slice" or (len(uses) <= _MOST_COPIES and self.costs.is_cheap(op)):
            return True
        return len(uses) == 1 and (
            asked <= op.shape.size or asked * self.costs.work(op) * _BYTES_PER_OP <= self.costs.small_bytes
        )

    def inline(self, op: Instruction, uses: Uses) -> None:
        in_order, tiles, updated = not op.operands or keeps_order(op), _tiles_needed(op), updated_count(op)
        self.stored.update(op.operands[:updated])
        for (cluster, access), demand in uses.items():
            if cluster.members[-1:] != [op]:
                cluster.members.append(op)
            cluster.weight += weight(op)
            cluster.space = tiles if tiles and _can_tile(cluster, access, tiles) else cluster.space
            for position, operand in enumerate(op.operands):
                through = access if in_order else self.access_through(op, position, access)
                if position < updated:
                    cluster.reads.setdefault(operand, []).append(through)
                else:
                    self.uses[operand][cluster, through] = demand.passed_on(op, position, in_order)

    def access_through(self, op: Instruction, position: int, access: Access) -> Access:
        if access == IN_ORDER:
            if op.opcode == "broadcast" and (space := broadcast_space(op)):
                return space
            if position < len(op.operands) // 2 and (reduction_of(op) or scan_of(op)):
                return IN_ORDER
        # Two equal slices of different values read their operands alike, but two gathers need not.
        way = (op.opcode, op.operands[0].dims, op.dims, *op.attrs.values()) if len(op.operands) == 1 else op
        return self.accesses.setdefault((access, way, position), len(self.accesses) + 1)


def is_view(op: Instruction) -> bool:
    return is_relabelling(op) and op.shape.layout is None and op.operands[0].shape.layout is None


def _viewed(op: Instruction) -> Instruction:
    while op.opcode == "bitcast" or is_view(op):
        op = op.operands[0]
    return op


def _reads_what_is_updated(root: Instruction, op: Instruction) -> bool:
    """Says whether the op reads the array that the root updates.

    Such a read has to be over before the update starts, or the update could not be made in place.
    """
    return bool(updated_count(root)) and _viewed(root.operands[0]) in map(_viewed, op.operands)


def _nests_too_deeply(op: Instruction, uses: Uses) -> bool:
    """Says whether inlining the op would put it behind too many moves, or its loop in one that is long enough."""
    if any(demand.moves >= _MOST_MOVES for demand in uses.values()):
        return True
    outer = max(demand.repeats for demand in uses.values())
    inner = max(repeats(op, position) for position in range(len(op.operands))) if outer > 1 else 1
    return inner > 1 and outer * inner > _MOST_REPEATS


def _tiles_needed(op: Instruction) -> Space | None:
    return transposition_of(op) if op.opcode == "transpose" and op.shape.size >= _CACHED_ELEMENTS else None


def _can_tile(cluster: Cluster, access: Access, tiles: Space) -> bool:
    return access == IN_ORDER and cluster.space in (None, tiles) and not updated_count(cluster.root)
