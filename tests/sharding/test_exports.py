"""Exports and protos of programs for several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib._hlo import HloSharding, hlo_module_from_text

import hlod

MESH = AbstractMesh((2, 3), ("rows", "columns"))
X = np.arange(24, dtype=np.float32).reshape(4, 6) - 9


@pytest.fixture
def client(monkeypatch, tmp_path):
    monkeypatch.delenv("HLOD_SERVER", raising=False)
    monkeypatch.setenv("HLOD_DATA", str(tmp_path))
    monkeypatch.setenv("HLOD_DEVICE", "host")
    with hlod.Client() as client:
        yield client


def exported(function, shape, sharding=None, **options):
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32, sharding=sharding)
    return jax.export.export(jax.jit(function, **options), platforms=["cuda"])(argument)


def test_symbolic_sizes_reach_into_maps_and_out_of_them(client):
    @jax.shard_map(mesh=MESH, in_specs=P("rows", "columns"), out_specs=P("rows", "columns"))
    def centred(x):
        return jax.nn.relu(x - jax.lax.pmean(x.mean(0), "rows"))

    export = exported(lambda x: centred(jnp.cumsum(centred(x), 0)).reshape(-1), "2*b, 3*c")
    sums = np.cumsum(np.maximum(X - X.mean(0), 0), 0)
    expected = np.maximum(sums - sums.mean(0), 0).reshape(-1)
    executable = client.compile(export, sizes={"b": 2, "c": 2}, target="host")
    assert executable.devices == 6
    np.testing.assert_allclose(executable(X)[0], expected)
    np.testing.assert_allclose(hlod.jit(export.call, client, target="host")(X), expected)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_jit_calls_an_export_for_several_devices_on_numpy_arrays(client, axes):
    mesh = AbstractMesh((2,), ("rows",), (axes,))
    mapped = jax.shard_map(lambda x: x + jax.lax.psum(x, "rows"), mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    export = exported(mapped, "4, 6", NamedSharding(mesh, P("rows")))
    jitted = hlod.jit(export.call, client, target="host", donate_argnums=0)
    np.testing.assert_array_equal(jitted(X), X + np.tile(X[:2] + X[2:], (2, 1)))
    assert "input_output_alias" in jitted.compile(X).ir("hlo")


def test_a_proto_that_xla_has_partitioned_has_its_devices_and_needs_no_inputs(client):
    text = "HloModule m, is_scheduled=true\nENTRY e { p = u32[] partition-id()  ROOT x = u32[1] reshape(p) }"
    proto = hlo_module_from_text(text).as_serialized_hlo_module_proto()
    sharding = HloSharding.iota_tile([3]).to_proto().SerializeToString()
    spmd_output_sharding = bytes([12 << 3 | 2, len(sharding)]) + sharding  # jaxlib has no setter for this field
    executable = client.compile(proto + spmd_output_sharding, target="host")
    assert (executable.devices, executable.warnings) == (3, [])
    assert np.ravel(executable.run(replica_inputs=[[]] * 3).replica_outputs).tolist() == [0, 1, 2]
