"""Decides which clusters share a kernel. This is fusion's second step.

Work is sorted into waves. Whatever a group reads from outside comes from an earlier wave, so any groups of one wave
can be merged without making a cycle.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.passes.fusion.clusters import IN_ORDER, MOST_WEIGHT, Cluster
from hlod_compiler.passes.fusion.costs import small_bytes
from hlod_compiler.passes.fusion.spaces import Space, domain_of
from hlod_targets import Target

_MOST_PARTS = 16
_WHOLE_ARRAYS = ("parameter", "get-tuple-element", "dynamic-update-slice")  # unlike views, which have other readers
_LARGE_BYTES = 4 << 20
_MOST_LARGE_RESULTS = 5  # a kernel's results are all live at once; an optimiser's step has up to five


@dataclass(eq=False, slots=True)
class Group:
    """A set of clusters that one schedule computes together."""

    clusters: list[Cluster]
    wave: int
    space: Space | None
    size: int  # of its first root; where there is no space, of them all
    weight: int
    large_results: int  # how many of its roots are large arrays

    @property
    def updates_in_place(self) -> bool:
        return self.clusters[0].updated is not None

    @property
    def traffic(self) -> int:
        root = self.clusters[0].root
        if root.opcode == "dynamic-update-slice":
            return 2 * root.operands[1].shape.nbytes
        return _bytes({op for cluster in self.clusters for op in (cluster.root, *cluster.reads)})


def find_kernels(
    computation: Computation,
    order: Sequence[Instruction],
    clusters: dict[Instruction, Cluster],
    unfused: Iterable[Instruction],
    target: Target,
) -> list[list[Group]]:
    """Returns the kernels, each as the list of its independent parts."""
    groups = _merge_with_producers(computation, order, clusters)
    last = None if computation.effects else computation.root  # nothing waits for it
    _merge_with_consumers(groups, {operand for op in unfused if op is not last for operand in op.operands})
    _merge_siblings(groups)
    waves: dict[int, list[Group]] = defaultdict(list)
    for group in dict.fromkeys(groups.values()):
        waves[group.wave].append(group)
    shareable_updates = _updates_of_private_arrays(order, computation.root)
    return [
        kernel for wave in waves.values() for kernel in _fuse_horizontally(wave, small_bytes(target), shareable_updates)
    ]


def _updates_of_private_arrays(order: Sequence[Instruction], root: Instruction) -> set[Instruction]:
    """Gives the updates of windows that may share a kernel: no other part can be reading the array that they change."""
    updates = [op for op in order if op.opcode == "dynamic-update-slice"]
    reads = Counter([root, *[operand for op in order for operand in op.operands]]) if updates else Counter()
    return {op for op in updates if reads[op.operands[0]] == 1 and op.operands[0].opcode in _WHOLE_ARRAYS}


def _merge_with_producers(
    computation: Computation, order: Sequence[Instruction], clusters: dict[Instruction, Cluster]
) -> dict[Instruction, Group]:
    """Merges each cluster with its latest producers, where a thread needs only what it or its team has computed."""
    groups: dict[Instruction, Group] = {}
    waves: dict[Instruction, int] = {}
    earlier_effect = dict(zip(computation.effects[1:], computation.effects, strict=False))
    for op in order:
        if not (cluster := clusters.get(op)):
            wave = waves[earlier_effect[op]] if op in earlier_effect else 0
            for operand in op.operands:
                if waves[operand] > wave:
                    wave = waves[operand]
            waves[op] = wave
            continue
        wave = max(map(waves.__getitem__, cluster.reads)) if cluster.reads else 0
        latest = [read for read in cluster.reads if waves[read] == wave]
        is_large = op.shape.nbytes > _LARGE_BYTES
        groups[op] = Group([cluster], wave + 1, cluster.space, domain_of(op), cluster.weight, is_large)
        if latest and all(map(groups.__contains__, latest)):
            accesses = [access for read in latest for access in cluster.reads[read]]
            _try_merging([*[groups[read] for read in latest], groups[op]], accesses, groups)
        waves[op] = groups[op].wave
    return groups


def _merge_with_consumers(groups: dict[Instruction, Group], pinned: set[Instruction]) -> None:
    """Merges a group that nothing else waits for with its first readers, unless that would hold more memory."""
    readers: dict[Instruction, list[Cluster]] = defaultdict(list)
    distinct = list(dict.fromkeys(groups.values()))
    for cluster in [cluster for group in distinct for cluster in group.clusters]:
        for read in cluster.reads:
            readers[read].append(cluster)
    for group in sorted(distinct, key=lambda group: -group.wave):
        roots = [cluster.root for cluster in group.clusters]
        edges = [(root, x) for root in roots for x in readers[root] if groups[x.root] is not group]
        if not edges or groups[roots[0]] is not group or not pinned.isdisjoint(roots):
            continue
        held = {
            read: None for x in group.clusters for read in x.reads if read.operands and groups.get(read) is not group
        }
        if _bytes(held) <= _bytes(dict(edges)) + 1024:
            wave = min(groups[reader.root].wave for _, reader in edges)
            first = [(root, reader) for root, reader in edges if groups[reader.root].wave == wave]
            accesses = [access for root, reader in first for access in reader.reads[root]]
            _try_merging([*[groups[reader.root] for _, reader in first], group], accesses, groups)


def _bytes(values: Iterable[Instruction]) -> int:
    return sum([op.shape.nbytes for op in values])


def _merge_siblings(groups: dict[Instruction, Group]) -> None:
    """Merges the groups that read the same array in order, so that they read it once."""
    last_reader: dict[tuple[Instruction, int, Space | None], Instruction] = {}
    for root, cluster in [(c.root, c) for group in dict.fromkeys(groups.values()) for c in group.clusters]:
        for read, accesses in cluster.reads.items():
            if IN_ORDER in accesses and read.dims:
                key = (read, groups[root].wave, groups[root].space)
                if (sibling := last_reader.get(key)) and groups[sibling] is not groups[root]:
                    _try_merging([groups[sibling], groups[root]], (), groups)
                last_reader[key] = root


def _try_merging(candidates: Iterable[Group], accesses: Iterable[object], groups: dict[Instruction, Group]) -> None:
    first, *others = everyone = list(dict.fromkeys(candidates))
    space, weight, large_results = None, 0, 0
    for group in everyone:
        space, weight, large_results = space or group.space, weight + group.weight, large_results + group.large_results
    if weight > MOST_WEIGHT or large_results > _MOST_LARGE_RESULTS or not {IN_ORDER, space}.issuperset(accesses):
        return
    sizes = space.result_sizes if space else (first.size,)
    for group in everyone:
        if group.space not in (None, space) or group.size not in sizes or group.updates_in_place:
            return
    first.space, first.weight, first.large_results = space, weight, large_results
    for cluster in [cluster for group in others for cluster in group.clusters]:
        first.clusters.append(cluster)
        groups[cluster.root] = first


def _fuse_horizontally(
    wave: list[Group], most_bytes: int, shareable_updates: Container[Instruction]
) -> list[list[Group]]:
    """Packs the groups that are too small to be worth a launch into kernels, where each takes a range of the blocks."""
    alone: list[list[Group]] = []
    shared: list[list[Group]] = []
    weight = 0  # of the last shared kernel
    # In this order, waves that are alike make kernels that are equal, and those compile once.
    for group in sorted(wave, key=lambda group: (group.weight, group.size)):
        if (group.updates_in_place and group.clusters[0].root not in shareable_updates) or group.traffic > most_bytes:
            alone.append([group])
        elif shared and len(shared[-1]) < _MOST_PARTS and weight + group.weight <= MOST_WEIGHT:
            shared[-1].append(group)
            weight += group.weight
        else:
            shared.append([group])
            weight = group.weight
    return alone + shared
