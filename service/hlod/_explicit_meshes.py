"""Gives results the shardings that their types state.

On a mesh with explicit axes, which is what `jax.make_mesh` makes, a sharding is a part of an array's type. JAX refuses
a NumPy array where a sharded one is due, so without this a step's results could not be given to the next step.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hlod._contexts import Array


def with_stated_shardings(outputs: Sequence[Any], traced: Any, arguments: Any) -> Sequence[Any]:
    """Puts each NumPy result whose type is sharded on its mesh, if that is an argument's mesh or the current one.

    An `hlod.Array` stays where it is, and only remembers its sharding. `outputs` may be just the first of the results.
    """
    types = traced.jaxpr.out_avals
    if all(each.sharding.mesh.empty for each in types):
        return outputs
    leaves = jax.tree.leaves(arguments)
    shardings = [leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)]
    shardings += [leaf._sharding for leaf in leaves if isinstance(leaf, Array)]
    meshes = [jax.sharding.get_mesh(), *(each.mesh for each in shardings if isinstance(each, NamedSharding))]
    concrete = {mesh.abstract_mesh: mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty}

    def placed(output: Any, stated: NamedSharding) -> Any:
        dimensions = getattr(stated.spec, "partitions", stated.spec)  # in older releases of JAX, the spec itself
        if not any(dimensions):
            return output
        spec = PartitionSpec(*dimensions)  # type: ignore[no-untyped-call]
        sharding = NamedSharding(concrete.get(stated.mesh, stated.mesh), spec)
        if isinstance(output, Array):
            output._sharding = sharding
        elif isinstance(output, np.ndarray) and stated.mesh in concrete:
            return jax.device_put(output, sharding)
        return output

    return [placed(output, each.sharding) for output, each in zip(outputs, types, strict=False)]
