"""Reductions that NCCL lacks, and asynchronous collectives, across four replicas."""

import numpy as np
import pytest

from hlod_ir.diagnostics import InvalidModule
from hlod_runtime.dtypes import DTYPES
from tests.ops.xla import assert_equal, whole_numbers
from tests.support import executable, lower

GROUPS = "replica_groups={{0,1,2,3}}"


def on_replicas(dtype, reducer, steps):
    text = f"""HloModule m
        reducer {{ a = {dtype}[] parameter(0)  b = {dtype}[] parameter(1)  c = {reducer}(a, b) }}
        ENTRY main {{ x = {dtype}[8,3] parameter(0)  {steps} }}"""
    inputs = whole_numbers(dtype, 4, 8, 3)
    return inputs, [result.outputs[0] for result in executable(text).run_replicas([[x] for x in inputs])]


@pytest.mark.parametrize(
    ("dtype", "reducer", "ufunc"),
    [("s32", "xor", np.bitwise_xor), ("s16", "add", np.add), ("c64", "multiply", np.multiply)],
)
class TestReductions:
    def test_all_reduce(self, dtype, reducer, ufunc):
        steps = f"s = all-reduce-start(x), {GROUPS}, to_apply=reducer  r = all-reduce-done(s)"
        inputs, outputs = on_replicas(dtype, reducer, steps)
        assert_equal(outputs, [ufunc.reduce(inputs, dtype=inputs.dtype)] * 4)

    def test_reduce_scatter(self, dtype, reducer, ufunc):
        steps = f"r = {dtype}[2,3] reduce-scatter(x), {GROUPS}, dimensions={{0}}, to_apply=reducer"
        inputs, outputs = on_replicas(dtype, reducer, steps)
        assert_equal(outputs, np.split(ufunc.reduce(inputs, dtype=inputs.dtype), 4))


def test_asynchronous_pairs():
    steps = f"""p = (f32[8,3], f32[8,3], u32[], u32[]) collective-permute-start(x),
          source_target_pairs={{{{0,1}},{{1,2}},{{2,3}},{{3,0}}}}
        y = collective-permute-done(p)  g = (f32[8,3], f32[8,12]) all-gather-start(y), {GROUPS}, dimensions={{1}}
        r = all-gather-done(g)"""
    inputs, outputs = on_replicas("f32", "add", steps)
    assert_equal(outputs, [np.concatenate(np.roll(inputs, 1, 0), 1)] * 4)


def test_a_scalar_that_orders_collectives_passes_through():
    steps = f"""g = (f32[32,3], f32[]) all-gather(x, f32[] constant(5)), {GROUPS}, dimensions={{0}}
        s = (f32[8,3], f32[]) reduce-scatter(g#0, g#1), {GROUPS}, dimensions={{0}}, to_apply=reducer
        r = add(s#0, f32[8,3] broadcast(s#1))"""
    inputs, outputs = on_replicas("f32", "add", steps)
    assert_equal(outputs, 4 * inputs + 5)


def test_a_broadcast_comes_from_the_first_of_each_group():
    inputs, outputs = on_replicas("f32", "add", "r = collective-broadcast(x), replica_groups={{2,0},{1,3}}")
    assert_equal(outputs, inputs[[2, 1, 2, 1]])


def test_groups_of_several_sizes_need_a_reduction_of_nccls():
    with pytest.raises(InvalidModule, match="replica_groups of one size"):
        on_replicas("s32", "xor", "r = all-reduce(x), replica_groups={{0},{1,2,3}}, to_apply=reducer")


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
@pytest.mark.parametrize(("reducer", "ufunc"), [("maximum", np.maximum), ("minimum", np.minimum)])
def test_a_minimum_or_maximum_keeps_nans_which_nccls_would_drop(dtype, reducer, ufunc):
    text = f"""HloModule m
        reducer {{ a = {dtype}[] parameter(0)  b = {dtype}[] parameter(1)  c = {reducer}(a, b) }}
        ENTRY main {{ x = {dtype}[6] parameter(0)  r = all-reduce(x), to_apply=reducer }}"""
    inputs = np.array([[np.nan, 1, -np.inf, -2, 0.5, -3], [np.inf, -np.nan, np.inf, -1, 0.25, 2]], DTYPES[dtype])
    result, _ = executable(text).run_replicas([[x] for x in inputs])
    np.testing.assert_array_equal(result.outputs[0].astype(float), ufunc(*inputs.astype(float)))
    assert "ncclInt" in lower(text, "tfrt_gpu", "host")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_nccl_adds_halves_in_f32(dtype):
    text = f"""HloModule m
        add {{ a = {dtype}[] parameter(0)  b = {dtype}[] parameter(1)  c = add(a, b) }}
        ENTRY main {{ x = {dtype}[6] parameter(0)  r = all-reduce(x), to_apply=add }}"""
    assert "ncclFloat32, ncclSum" in lower(text, "tfrt_gpu", "host")
