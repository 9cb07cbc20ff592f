"""JAX programs for several devices, with XLA:CPU's results.

JAX fixes its number of devices when it starts, so this runs as a process of its own, and pickles the cases to a file.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlod
from tests.support import normal

jax.config.update("jax_num_cpu_devices", 12)
DEVICES = np.array(jax.devices())
GRID = Mesh(DEVICES[:6].reshape(2, 3), ("a", "b"))
CUBE = Mesh(DEVICES[::-1].reshape(2, 1, 3, 2), ("a", "one", "b", 'odd "<name>", {[x]}'))
ODD = CUBE.axis_names[3]
X = normal(6, 12)


def mapped(function, in_specs, out_specs, mesh=GRID, **options):
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def every_collective(x):
    turned = lax.ppermute(x, "b", [(0, 2), (2, 1)])
    swapped = lax.all_to_all(x, ("b", "a"), 1, 0, tiled=True)
    return turned, swapped, lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True), lax.all_gather(x, ("b", "a"))


def two_maps_with_work_between(x):
    y = mapped(lambda x: x + lax.axis_index("b"), P("a", "b"), P("a", "b"))(x)
    return mapped(lambda y: lax.pmean(y, "a"), P("b", "a"), P("b"))(jnp.cumsum(y, 1)), y.sum()


def maps_in_control_flow(x):
    double = mapped(lambda x: 2 * x, P(("b", "a")), P(("b", "a")))

    def turn(carry, n):
        carry = lax.cond(n % 2 == 0, double, lambda x: x[::-1], carry)
        return carry, carry.max()

    return lax.scan(turn, x, jnp.arange(3))


def nested(x):
    inner = jax.shard_map(
        lambda y: lax.psum(y, "a") * lax.axis_index("a"),
        in_specs=P(None, "a"),
        out_specs=P(None, "a"),
        axis_names={"a"},
    )
    return mapped(lambda x: lax.psum(jnp.cumsum(inner(x), 1), "b") + x, P("b"), P("b"), axis_names={"b"})(x)


def sharded_update(weights, x):
    def loss(weights, x):
        return lax.pmean((jnp.tanh(x @ lax.all_gather(weights, "b", tiled=True)) ** 2).mean(), ("a", "b"))

    value, gradient = jax.value_and_grad(mapped(loss, (P("b"), P(("a", "b"))), P()))(weights, x)
    return weights - 0.1 * gradient, value


def odd_arrays(flags, nothing, scalar, numbers):
    def body(flags, nothing, scalar, numbers):
        return ~flags, nothing, scalar + 1, lax.psum(numbers, "a")

    specs = P("a", "b"), P("b"), P(), P("a")
    results = mapped(body, specs, specs)(flags, nothing, scalar, numbers)
    return results, [jnp.flip(each) for each in results]


def unreduced(x):
    with jax.sharding.use_abstract_mesh(EXPLICIT.abstract_mesh):
        x = jax.reshard(x, P("a", "b"))
        parts = jax.shard_map(lambda x: lax.pcast(x, "b", to="unreduced"), out_specs=P("a", unreduced={"b"}))(x)
        return jax.reshard(parts, NamedSharding(EXPLICIT, P()))


EXPLICIT = jax.make_mesh((2, 3), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2, devices=DEVICES[:6])
PROGRAMS = {
    "every collective": (mapped(every_collective, P(("a", "b")), P(("a", "b"))), X),
    "four axes": (
        mapped(lambda x: lax.psum(x, ODD) + lax.axis_index(("b", "a")), P((ODD, "b"), "a"), P("b", ("one", "a")), CUBE),
        X,
    ),
    "two maps with work between": (two_maps_with_work_between, X),
    "maps in control flow": (maps_in_control_flow, X),
    "nested": (nested, X),
    "no inputs": (mapped(lambda: lax.axis_index(("b", "a"))[None], (), P(("a", "b"))),),
    "copies that differ": (mapped(lambda x: x, P("a", "b"), P("a"), check_vma=False), X),
    "pmap": (
        jax.pmap(
            lambda x, y: x - lax.pmax(x, "i", axis_index_groups=[[0, 5, 2], [1, 3, 4]]) + y, "i", in_axes=(0, None)
        ),
        X,
        X[0],
    ),
    "pmap with no name": (jax.pmap(jnp.sin, in_axes=1, out_axes=1), X),
    "sharded update": (sharded_update, normal(12, 4), X),
    "odd arrays": (odd_arrays, X > 0, np.zeros((3, 0), np.float32), np.int32(4), (X + 2j).astype(np.complex64)),
    "unreduced": (unreduced, jax.device_put(X, NamedSharding(EXPLICIT, P("a", "b")))),
}
ALSO_WITH_GSPMD = ("four axes", "two maps with work between", "odd arrays")


def case(function, *inputs, **options):
    jitted = jax.jit(function, keep_unused=True, **options)
    text = jitted.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text("hlo")
    return text, [*map(np.asarray, inputs)], [*map(np.asarray, jax.tree.leaves(jitted(*inputs)))]


def partitioned():
    """Returns a module that XLA has partitioned, and each device's inputs and results."""
    inputs = [jax.device_put(x, NamedSharding(GRID, spec)) for x, spec in ((X, P("a", "b")), (X.T, P("a", "b")))]
    compiled = jax.jit(lambda x, y: (jnp.roll(x @ y, 1, 0), x[:, 1:].sum(0))).lower(*inputs).compile()

    def by_device(arrays):
        shards = [{shard.device: np.asarray(shard.data) for shard in array.addressable_shards} for array in arrays]
        return [[each[device] for each in shards] for device in GRID.devices.flat]

    return compiled.as_text(), by_device(inputs), by_device(compiled(*inputs))


def two_steps_on_an_explicit_mesh(jit):
    step = jit(mapped(lambda x: x + lax.psum(x, "b"), P("a", "b"), P("a", "b"), EXPLICIT))
    return np.asarray(step(step(jax.device_put(X, NamedSharding(EXPLICIT, P("a", "b"))))))


def steps_in_a_context():
    """Does the same two steps in each way that a context offers. The state is only ever sharded by its type."""
    double = mapped(lambda x: x + lax.psum(x, "b"), P("a", "b"), P("a", "b"), EXPLICIT)
    x = jax.device_put(X, NamedSharding(EXPLICIT, P("a", "b")))
    with hlod.Client() as client, client.context() as context:
        step = hlod.jit(lambda x: (double(x), ()), context, donate_argnums=0)
        with step.stream(x, steps=1, carry=0) as stream:
            list(stream)
        return [np.asarray(step(state)[0]) for state in (step(x)[0], stream.kept)]


if __name__ == "__main__":
    cases = {name: case(*program) for name, program in PROGRAMS.items()}
    cases["donated"] = case(*PROGRAMS["sharded update"], donate_argnums=0)
    cases["only shardings"] = case(lambda x: x @ x.T, X, in_shardings=NamedSharding(GRID, P("a")))
    cases["partitioned"] = partitioned()
    cases["fed back"] = [two_steps_on_an_explicit_mesh(jit) for jit in (hlod.jit, jax.jit)]
    cases["fed back in a context"] = steps_in_a_context()
    jax.config.update("jax_use_shardy_partitioner", False)
    cases |= {f"{name}, by GSPMD": case(*PROGRAMS[name]) for name in ALSO_WITH_GSPMD}
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases))
