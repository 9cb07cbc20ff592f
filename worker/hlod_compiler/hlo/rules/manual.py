"""The shape rule of the custom calls that enter and leave a manual computation."""

from hlod_compiler.hlo.custom_calls import WHOLE_TO_SHARD
from hlod_compiler.hlo.rules.checks import shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import Shape, one_or_tuple
from hlod_compiler.hlo.shardings import read_placement, split_list
from hlod_ir.diagnostics import require


def boundary(op: InstructionLike) -> Shape:
    """Gives each operand's shard or, on the way out, the whole array of which it is a shard."""
    target, shardings = op.attrs["custom_call_target"], split_list(op.attrs["backend_config"])
    require(len(shardings) == len(op.operands), f"{target} needs one sharding for each of its operands")
    stated = [*op.shape.leaves(), *(operand.shape for operand in op.operands)]
    require(not any(shape.dynamic or shape.is_tuple for shape in stated), f"{target} takes arrays of static shapes")
    pairs = zip(shapes(op), shardings, strict=True)
    return one_or_tuple([_across(shape, text, target in WHOLE_TO_SHARD) for shape, text in pairs])


def _across(shape: Shape, text: str, enters: bool) -> Shape:
    if not (shape.is_array and (placement := read_placement(text))):
        return shape
    sharding = placement.sharding
    require(len(sharding.tiles) == shape.rank, f"a sharding of {len(sharding.tiles)} dimensions does not fit {shape}")
    if not enters:
        return Shape(shape.dtype, sharding.whole_shape(shape.dims))
    shard = sharding.shard_shape(shape.dims)
    require(sharding.whole_shape(shard) == shape.dims, f"{shape} does not divide into {list(sharding.tiles)} tiles")
    return Shape(shape.dtype, shard)
