"""Decides which values are stored, and which are computed where they are read. This is fusion's first step."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTWISE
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
    updated: Instruction | None  # the array that the root updates in place
    members: list[Instruction] = field(default_factory=list)
    reads: dict[Instruction, list[Access]] = field(default_factory=dict)
    weight: int = 1


# How much of a value a cluster asks for, and how deep in that cluster it is read:
# - the elements in all;
# - the repeats, which are the elements for each one of the cluster's root;
# - the moves, which are the ops on the way from the root that read their operands out of order.
Demand = tuple[int, int, int]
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
        uses = self.uses.pop(op, None) or {}
        if uses and not self.inlines(op, uses):
            self.stored.add(op)
            for cluster, access in uses:
                cluster.reads.setdefault(op, []).append(access)
            uses = {}
        if op in self.stored:
            if not is_fusible(op) or is_view(op):
                self.stored.update(op.operands)
            elif op.opcode != "constant":
                updated = _viewed(op.operands[0]) if updated_count(op) else None
                cluster = self.clusters[op] = Cluster(op, reduction_of(op) or scan_of(op), updated)
                uses[cluster, IN_ORDER] = domain_of(op), 1, 0
        if uses:
            self.inline(op, uses)

    def inlines(self, op: Instruction, uses: Uses) -> bool:
        is_elementwise = op.opcode in ELEMENTWISE
        if not is_elementwise:
            if not is_fusible(op) or ends_a_kernel(op):
                return False
            if not op.operands:
                return True
        asked, is_full = 0, False  # a full cluster is too heavy, or has too many moves in a row
        for (cluster, _), (elements, _, moves) in uses.items():
            # A read of the array that the root updates must be over before the update starts.
            if cluster.updated and cluster.updated in map(_viewed, op.operands):
                return False
            asked += elements
            is_full = is_full or cluster.weight > MOST_WEIGHT or moves >= _MOST_MOVES
        if not is_elementwise and (op.opcode == "broadcast" or is_relabelling(op)):
            return True
        is_sparse = 2 * asked <= op.shape.size and len(uses) <= _MOST_COPIES  # most of it is never read here
        if is_sparse and op.opcode == "convert" and op.operands[0].opcode == "parameter":
            return True  # so that a lookup in a table does not keep the converted table waiting for its other reader
        if op in self.stored or is_full or (not is_elementwise and _nests_too_deeply(op, uses)):
            return False
        if is_sparse:
            return True
        if not is_elementwise and (tiles := _tiles_needed(op)) and not all(_can_tile(*use, tiles) for use in uses):
            return False
        if op.opcode == "slice" or (len(uses) == 1 and asked <= op.shape.size):
            return True
        if len(uses) <= _MOST_COPIES and self.costs.is_cheap(op):
            return True
        return len(uses) == 1 and asked * self.costs.work(op) * _BYTES_PER_OP <= self.costs.small_bytes

    def inline(self, op: Instruction, uses: Uses) -> None:
        added = weight(op)
        for cluster, _ in uses:
            if not cluster.members or cluster.members[-1] is not op:
                cluster.members.append(op)
            cluster.weight += added
        if not op.operands or keeps_order(op):
            for operand in op.operands:
                self.uses[operand] |= uses
            return
        if tiles := _tiles_needed(op):
            for cluster, access in uses:
                cluster.space = tiles if _can_tile(cluster, access, tiles) else cluster.space
        for position in range(len(op.operands)):
            self.pass_on(op, position, uses)

    def pass_on(self, op: Instruction, position: int, uses: Uses) -> None:
        """Asks for an operand on behalf of an op that reads it out of order."""
        operand, updated = op.operands[position], updated_count(op)
        each, turns, size = fan_in(op), repeats(op, position), operand.shape.size
        direct = _direct_access(op, position)
        # Two equal slices of different values read their operands alike, but two gathers need not.
        way = (op.opcode, operand.shape.dims, op.shape.dims, *op.attrs.values()) if len(op.operands) == 1 else op
        for (cluster, access), (elements, outer, moves) in uses.items():
            through = direct
            if access != IN_ORDER or direct is None:
                through = self.accesses.setdefault((access, way, position), len(self.accesses) + 1)
            if position < updated:
                self.stored.add(operand)
                cluster.reads.setdefault(operand, []).append(through)
                continue
            asked = elements * size // op.shape.size if op.opcode == "concatenate" else elements * each
            self.uses[operand][cluster, through] = size if updated else asked, outer * turns, moves + 1


def _direct_access(op: Instruction, position: int) -> Access | None:
    """Says how an op that is computed in order reads an operand, if that is in a way which clusters can share."""
    if op.opcode == "broadcast":
        return broadcast_space(op)
    return IN_ORDER if position < len(op.operands) // 2 and (reduction_of(op) or scan_of(op)) else None


def is_view(op: Instruction) -> bool:
    return is_relabelling(op) and op.shape.layout is None and op.operands[0].shape.layout is None


def _viewed(op: Instruction) -> Instruction:
    while op.opcode == "bitcast" or is_view(op):
        op = op.operands[0]
    return op


def _nests_too_deeply(op: Instruction, uses: Uses) -> bool:
    """Says whether inlining the op would put its loop in one that is long enough."""
    outer = max([turns for _, turns, _ in uses.values()])
    inner = max(repeats(op, position) for position in range(len(op.operands))) if outer > 1 else 1
    return inner > 1 and outer * inner > _MOST_REPEATS


def _tiles_needed(op: Instruction) -> Space | None:
    return transposition_of(op) if op.opcode == "transpose" and op.shape.size >= _CACHED_ELEMENTS else None


def _can_tile(cluster: Cluster, access: Access, tiles: Space) -> bool:
    return access == IN_ORDER and cluster.space in (None, tiles) and not cluster.updated
