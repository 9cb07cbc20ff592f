"""Decides which ops share a kernel, and makes fusions of them."""

from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.options import Options
from hlod_compiler.passes.fusion.clusters import Cluster, find_clusters, is_view
from hlod_compiler.passes.fusion.costs import is_fusible
from hlod_compiler.passes.fusion.groups import Group, find_kernels
from hlod_compiler.passes.fusion.outline import outline
from hlod_compiler.passes.fusion.pool_gradients import select_then_collect
from hlod_compiler.passes.fusion.reductions import accumulate_in_f32, combine_in_order, split_long_reduction
from hlod_compiler.passes.fusion.scans import split_long_scan
from hlod_compiler.passes.fusion.windows import pooling_as_reduce, select_then_scatter
from hlod_compiler.passes.rewrite import by_opcode, rewrite, rules_by_opcode
from hlod_targets import Target

Replacements = list[tuple[Instruction, Instruction]]

_RESHAPINGS = {
    "reduce-window": pooling_as_reduce,
    "select-and-scatter": select_then_scatter,
    "reduce": accumulate_in_f32,
}


def fuse(module: Module, options: Options) -> None:
    for computation in module.sequences():
        for op in computation.find("reduce"):
            combine_in_order(op)
        for op, replacement in (
            _fused(computation, options.machine) if options.optimize else _one_kernel_per_op(computation)
        ):
            op.become(replacement)


def _fused(computation: Computation, target: Target) -> Replacements:
    splits = {"reduce": partial(split_long_reduction, target), "reduce-window": partial(split_long_scan, target)}
    tables = {"select-and-scatter": select_then_collect}, _RESHAPINGS, splits
    rewrite(computation, by_opcode(*tables), rules_by_opcode(*tables))
    order = computation.instructions()
    stored = {computation.root, *computation.effects}
    clusters = find_clusters(order, stored, target)
    unfused = [op for op in order if op in stored and op not in clusters]
    kernels = find_kernels(computation, order, clusters, unfused, target)
    results = _read_by_others(computation, unfused, kernels)
    position = dict(zip(order, range(len(order)), strict=True))

    replacements = [
        (op, build.op("bitcast", *op.operands, shape=op.shape)) for op in order if op in stored and is_view(op)
    ]
    for kernel in kernels:
        inside = sorted({op for cluster in _clusters(kernel) for op in cluster.members}, key=position.__getitem__)
        replacements += outline([[cluster.root for cluster in group.clusters] for group in kernel], inside, results)
    return replacements


def _read_by_others(
    computation: Computation, unfused: list[Instruction], kernels: list[list[Group]]
) -> set[Instruction]:
    """Returns the values that are read outside their own kernels. Only those need buffers."""
    results = {computation.root, *(operand for op in unfused for operand in op.operands)}
    for clusters in map(_clusters, kernels):
        roots = {cluster.root for cluster in clusters}
        results.update(read for cluster in clusters for read in cluster.reads if read not in roots)
    return results


def _clusters(kernel: list[Group]) -> list[Cluster]:
    return [cluster for group in kernel for cluster in group.clusters]


def _one_kernel_per_op(computation: Computation) -> Replacements:
    """Makes each op a kernel of its own, for `optimize=false`. A reduce still takes in its constant initial value."""
    replacements: Replacements = []
    for op in computation.instructions():
        if is_fusible(op) and op.opcode != "constant":
            initial = op.operands[len(op.operands) // 2 :] if op.opcode == "reduce" else ()
            constants = [x for x in dict.fromkeys(initial) if x.opcode == "constant"]
            replacements += outline([[op]], [*constants, op], [op])
    return replacements
