"""The shape rules of tuples, control flow, feeds and collectives."""

from collections.abc import Callable, Sequence

from hlod_compiler.hlo.rules.checks import (
    check_call,
    check_combiner,
    check_same,
    declared,
    only_dimension,
    resized,
    same,
    shapes,
)
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import (
    TOKEN,
    Shape,
    one_or_tuple,
    tuple_of,
)
from hlod_ir.diagnostics import Fault, require


def make_tuple(op: InstructionLike) -> Shape:
    return tuple_of(shapes(op))


def get_tuple_element(op: InstructionLike) -> Shape:
    operand, index = op.operands[0].shape, int(op.attrs["index"])
    if not 0 <= index < len(operand.elements):
        raise Fault(f"{operand} has no element {index}")
    return operand.elements[index].plain


def first_operand(op: InstructionLike) -> Shape:
    return op.operands[0].shape.plain


def call(op: InstructionLike) -> Shape:
    return check_call("computation", op.callees[0], shapes(op))


def while_loop(op: InstructionLike) -> Shape:
    check_call("condition", op.attrs["condition"], shapes(op), Shape("pred"))
    return check_call("body", op.attrs["body"], shapes(op), first_operand(op))


def conditional(op: InstructionLike) -> Shape:
    (index, *arguments), branches = shapes(op), op.attrs["branch_computations"]
    require(branches and len(branches) == len(arguments), "conditional takes an index, and one operand a branch")
    if index != Shape("s32") and (index, len(branches)) != (Shape("pred"), 2):
        raise Fault(f"the index must be s32[], or pred[] with two branches, not {index}")
    for branch, argument in zip(branches, arguments, strict=True):
        check_call("branch", branch, [argument], branches[0].root.shape.plain)
    return branches[0].root.shape.plain  # type: ignore[no-any-return]


def infeed(op: InstructionLike) -> Shape:
    require(shapes(op) == [TOKEN] and len(op.shape.elements) == 2, "infeed takes a token, and gives (data, token[])")
    return tuple_of((op.shape.elements[0].plain, TOKEN))


def outfeed(op: InstructionLike) -> Shape:
    require(op.operands[1].shape == TOKEN, "outfeed takes data, and then a token")
    return TOKEN


def get_dimension_size(op: InstructionLike) -> Shape:
    only_dimension(op, op.operands[0].shape.rank)
    return Shape("s32")


def set_dimension_size(op: InstructionLike) -> Shape:
    check_same("the size and s32[]", [op.operands[1].shape, get_dimension_size(op)])
    return first_operand(op)


def check_groups(groups: Sequence[Sequence[int]]) -> None:
    members = [replica for group in groups for replica in group]
    sound = all(groups) and sorted(members) == list(range(len(members)))
    require(sound, f"the replica groups must name each of the replicas 0 to {len(members) - 1} once")


def all_reduce(op: InstructionLike) -> Shape:
    check_groups(op.attrs["replica_groups"])
    for array in make_tuple(op).leaves():
        require(array.is_array, f"{op.opcode} takes arrays")
        check_combiner(op.attrs["to_apply"], [array.dtype])
    return one_or_tuple(shapes(op))


def _group_size(op: InstructionLike, implied: int) -> int:
    check_groups(op.attrs["replica_groups"])
    sizes = {len(group) for group in op.attrs["replica_groups"]} or {max(implied, 1)}
    require(len(sizes) == 1, f"{op.opcode} needs replica groups of one size")
    return sizes.pop()


def _first_result_size(op: InstructionLike, dimension: int) -> int:
    dims = next(declared(op).leaves(), TOKEN).dims
    return max(dims[dimension], 1) if dimension < len(dims) else 1


def is_ordered_by_scalar(op: InstructionLike) -> bool:
    """Says whether a scalar follows the arrays, as PyTorch/XLA adds one to order its collectives. It passes through."""
    return len(op.operands) > 1 and op.operands[-1].shape.is_array and not op.operands[-1].shape.dims


def _with_scalar(op: InstructionLike, rule: Callable[[InstructionLike], Shape]) -> Shape:
    *arrays, scalar = op.operands
    require(arrays[-1].shape.rank, f"only the last operand of {op.opcode} may be a scalar")
    return tuple_of([*rule(op.copy(arrays)).leaves(), scalar.shape.plain])


def all_gather(op: InstructionLike) -> Shape:
    if is_ordered_by_scalar(op):
        return _with_scalar(op, all_gather)
    operands = shapes(op)
    d = only_dimension(op, min(operand.rank for operand in operands))
    replicas = _group_size(op, _first_result_size(op, d) // max(operands[0].dims[d], 1))
    return one_or_tuple([resized(operand, d, operand.dims[d] * replicas) for operand in operands])


def reduce_scatter(op: InstructionLike) -> Shape:
    if is_ordered_by_scalar(op):
        return _with_scalar(op, reduce_scatter)
    operands = list(all_reduce(op).leaves())
    d = only_dimension(op, min(operand.rank for operand in operands))
    replicas = _group_size(op, operands[0].dims[d] // _first_result_size(op, d))
    require(not any(s.dims[d] % replicas for s in operands), f"dimension {d} does not divide among {replicas} replicas")
    return one_or_tuple([resized(operand, d, operand.dims[d] // replicas) for operand in operands])


def all_to_all(op: InstructionLike) -> Shape:
    operand = same(op)
    if not op.attrs["dimensions"]:
        replicas = _group_size(op, len(op.operands))
        require(replicas == len(op.operands), f"all-to-all takes one operand for each of {replicas} replicas")
        return make_tuple(op)
    d, replicas = only_dimension(op, operand.rank), _group_size(op, 1)
    require(operand.dims[d] % replicas == 0, f"dimension {d} does not divide among {replicas} replicas")
    return one_or_tuple(shapes(op))


def collective_permute(op: InstructionLike) -> Shape:
    pairs = op.attrs["source_target_pairs"]
    require(all(len(pair) == 2 and min(pair) >= 0 for pair in pairs), "source_target_pairs must hold pairs of replicas")
    distinct = all(len({pair[end] for pair in pairs}) == len(pairs) for end in (0, 1))
    require(distinct, "a replica may be the source of one pair, and the target of one")
    return same(op)


def collective_broadcast(op: InstructionLike) -> Shape:
    check_groups(op.attrs["replica_groups"])
    return same(op)


def all_reduce_done(op: InstructionLike) -> Shape:
    require(op.operands[0].opcode == "all-reduce-start", "all-reduce-done takes an all-reduce-start")
    return first_operand(op)
