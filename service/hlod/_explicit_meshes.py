"""Gives results the shardings that their types state.

On a mesh with explicit axes, which is what `jax.make_mesh` makes, a sharding is a part of an array's type. JAX refuses
a NumPy array where a sharded one is due, so without this a step's results could not be given to the next step.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def with_stated_shardings(outputs: Sequence[Any], traced: Any, arguments: Any) -> Sequence[Any]:
    """Puts each NumPy result whose type is sharded on its mesh, if that is an argument's mesh or the current one."""
    types = traced.jaxpr.out_avals
    if all(each.sharding.mesh.empty for each in types):
        return outputs
    shardings = (leaf.sharding for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    meshes = [jax.sharding.get_mesh(), *(each.mesh for each in shardings if isinstance(each, NamedSharding))]
    concrete = {mesh.abstract_mesh: mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty}

    def placed(output: Any, stated: NamedSharding) -> Any:
        dimensions = getattr(stated.spec, "partitions", stated.spec)  # in older releases of JAX, the spec itself
        if not (isinstance(output, np.ndarray) and any(dimensions) and stated.mesh in concrete):
            return output
        spec = PartitionSpec(*dimensions)  # type: ignore[no-untyped-call]
        return jax.device_put(output, NamedSharding(concrete[stated.mesh], spec))

    return [placed(output, each.sharding) for output, each in zip(outputs, types, strict=True)]
