"""Works out the size of every array in a module whose entry has fixed sizes.

jaxlib cannot follow a symbolic size into the body of a `shard_map`, and may crash there. So each body first takes the
form that it has in HLO: its ops stand between two custom calls, whose results' sizes are computed by plain ops.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from hlod_compiler.frontends import mlir


def refined(module: Any) -> bytes:
    """Returns the refined module's bytecode."""
    meshes = ir.SymbolTable(module.operation)
    for op in reversed([op for op in mlir.operations(module) if op.name == "sdy.manual_computation"]):
        with ir.InsertionPoint(op), op.location:
            _inline(op, meshes)
    data = mlir.bytecode(module)
    return bytes(_jax.mlir.refine_polymorphic_shapes(data, validate_static_shapes=False, enable_shardy=True))


def _inline(op: Any, meshes: Any) -> None:
    body = op.regions[0].blocks[0]
    *inside, end = body.operations
    shards = _cross(op, "in_shardings", list(op.operands), [each.type for each in body.arguments], meshes)
    for argument, shard in zip(body.arguments, shards, strict=True):
        argument.replace_all_uses_with(shard)
    for each in inside:
        each.move_before(op)
    wholes = _cross(op, "out_shardings", list(end.operands), [each.type for each in op.results], meshes)
    for result, whole in zip(op.results, wholes, strict=True):
        result.replace_all_uses_with(whole)
    op.erase()


def _cross(op: Any, side: str, arrays: Sequence[Any], types: Sequence[Any], meshes: Any) -> list[Any]:
    """Takes arrays into a manual computation or out of it, each by a call of its own."""
    enters, axes = side == "in_shardings", op.attributes["manual_axes"]
    manual: set[str] = set(sdy.ManualAxesAttr(axes))  # type: ignore[call-overload]
    target = "xla.sdy.GlobalToLocalShape" if enters else "xla.sdy.LocalToGlobalShape"
    shardings = [_with_mesh(each, meshes) for each in sdy.TensorShardingPerValueAttr(op.attributes[side]).shardings]
    crossed = []
    for x, result_type, sharding in zip(arrays, types, shardings, strict=True):
        if enters and not sharding.dimension_shardings and not sharding.unreduced_axes:
            crossed.append(x)  # a scalar is the same inside, and may be a symbolic size
            continue
        stated = {side: sdy.TensorShardingPerValueAttr.get([sharding]), "manual_axes": axes}
        texts: dict[str, Any] = {f"xla.sdy.{name}": ir.StringAttr.get(str(value)) for name, value in stated.items()}
        is_dynamic = isinstance(result_type, ir.RankedTensorType) and not result_type.has_static_shape
        shape = [_shape(x, _tiles(sharding, manual), enters)] if is_dynamic else []
        call = stablehlo.CustomCallOp([result_type], [x, *shape], target)
        call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(texts)
        if is_dynamic:
            call.attributes["indices_of_shape_operands"] = ir.DenseElementsAttr.get(np.array([1], np.int64).data)
        crossed.append(call.result)
    return crossed


def _with_mesh(attribute: Any, meshes: Any) -> Any:
    """Writes a sharding's mesh in place of its name. jaxlib drops a mesh that only strings refer to."""
    sharding = sdy.TensorShardingAttr(attribute)
    if not isinstance(name := sharding.mesh_or_ref, ir.FlatSymbolRefAttr):
        return sharding
    mesh = str(meshes[name.value].attributes["mesh"]).removeprefix("#sdy.")
    return sdy.TensorShardingAttr(ir.Attribute.parse(str(sharding).replace(str(name), mesh, 1)))


def _tiles(sharding: Any, manual: set[str]) -> list[int]:
    """Returns how many shards each dimension is split into."""
    axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
    sizes = {axis.name: axis.size for axis in axes if axis.name in manual}
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return [math.prod(sizes.get(sdy.AxisRefAttr(axis).name, 1) for axis in each.axes) for each in dimensions]


def _shape(x: Any, tiles: Sequence[int], enters: bool) -> Any:
    """Computes the shape that an array has on the other side."""
    one = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))
    sizes = [stablehlo.reshape(one, stablehlo.get_dimension_size(x, d)) for d in range(len(tiles))]
    counts = stablehlo.constant(ir.DenseElementsAttr.get(np.array(tiles, np.int32).data))
    return (stablehlo.divide if enters else stablehlo.multiply)(stablehlo.concatenate(sizes, 0), counts)
