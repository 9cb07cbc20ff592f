"""`ragged-dot` and its gradients, in a kernel for halves and in a loop of dots for other types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlod_compiler
from hlod_compiler import Options
from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import Executable
from tests.products.programs import BF16, F16, F32, launches, whole
from tests.support import assert_same, compile_bundle, device_named, executable, hlo_of, lower, run


def with_gradients(x, weights, sizes, cotangent):
    result, backward = jax.vjp(lambda x, weights: lax.ragged_dot(x, weights, sizes), x, weights)
    return result, *backward(cotangent)


def group_by_group(x, weights, sizes, cotangent):
    wide, matrices, cotangent = (each.astype(F32) for each in (x, weights, cotangent))
    result, of_x, of_weights = np.zeros_like(cotangent), np.zeros_like(wide), np.zeros_like(matrices)
    for group, (size, end) in enumerate(zip(sizes.clip(0), sizes.clip(0).cumsum(), strict=True)):
        rows = slice(end - size, end)
        result[rows], of_x[rows] = wide[rows] @ matrices[group], cotangent[rows] @ matrices[group].T
        of_weights[group] = wide[rows].T @ cotangent[rows]
    return [each.astype(x.dtype) for each in (result, of_x, of_weights)]


def arguments(rows, depth, columns, groups, dtype):
    shapes = (rows, depth), (groups, depth, columns), (rows, columns)
    x, weights, cotangent = (whole(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    return [x, weights, np.full(groups, rows // groups, np.int32), cotangent]


@pytest.mark.parametrize(
    "device, dims, dtype, how",
    [
        ("emulator", (300, 72, 136, 5), BF16, "ragged_product"),
        ("emulator", (37, 21, 35, 5), F16, "ragged_product"),
        ("host", (1100, 96, 128, 5), F32, "lmhlo.while"),
        ("host", (1100, 96, 128, 5), BF16, "lmhlo.while"),
    ],
)
def test_any_sizes_of_groups(device, dims, dtype, how):
    args, rows = arguments(*dims, dtype), dims[0]
    text = hlo_of(with_gradients, *args)
    program = executable(text, device)
    assert lower(text, "gpu", device_named(device).target).partition("gpu.module")[0].count(how) == 3
    uneven, short, beyond = [rows - 30, 0, 1, 29, 0], [3, 0, 17, 0, 2], [9, -4, 2**31 - 1, 2**31 - 1, 5]
    for sizes in (args[2], uneven, short, beyond, [0] * 5):
        args[2] = np.int32(sizes)
        assert_same(program.run(args).outputs, group_by_group(*args), rtol=0, atol=0)


def test_one_group_does_not_see_the_nans_of_another():
    x, weights, _, cotangent = args = arguments(40, 32, 32, 2, BF16)
    x[20:], weights[1], cotangent[20:] = np.nan, np.nan, np.nan
    assert_same(run(hlo_of(with_gradients, *args), args, "emulator"), group_by_group(*args), rtol=0, atol=0)


def test_narrow_weights_are_read_as_they_are_stored():
    def experts(x, weights, scales, sizes):
        return lax.ragged_dot(x, (weights.astype(BF16) * scales[..., None]).mT, sizes)

    args = whole(24, 80), whole(4, 48, 80, dtype=np.int8), whole(4, 48), np.int32([5, 0, 18, 1])
    text = hlo_of(experts, *args)
    assert launches(text) == ["ragged_product"]
    assert_same(run(text, args, "emulator"), [np.asarray(experts(*map(jnp.asarray, args)))], rtol=0, atol=0)


def test_every_candidate_gives_the_same_answer_without_bank_conflicts():
    args = arguments(150, 104, 128, 3, BF16)
    text, device = hlo_of(lax.ragged_dot, *args[:3]), device_named("emulator")
    (kernel,) = hlod_compiler.build(hlod_compiler.prepare(text, Options("sm_90"))).tunable
    assert len(kernel.configs) >= 3
    for config in kernel.configs:
        built = hlod_compiler.build(
            hlod_compiler.prepare(text, Options("sm_90")), configs={kernel.problem["digest"]: config}
        )
        with device.counting_traffic() as counted:
            assert_same(
                Executable(built.bundle, device).run(args[:3]).outputs, group_by_group(*args)[:1], rtol=0, atol=0
            )
        assert counted[0].bank_conflicts == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_large_one_has_no_spills_and_no_temporaries(target):
    shapes = ((2048, 4096), BF16), ((8, 4096, 5120), BF16), ((8,), np.int32)
    manifest = compile_bundle(hlo_of(lax.ragged_dot, *(jax.ShapeDtypeStruct(*x) for x in shapes)), target).manifest
    assert [kernel.spill_bytes for kernel in manifest.kernels] == [0] and manifest.temp_bytes == 0


def test_its_lmhlo_parses_back_and_is_checked():
    args = arguments(40, 32, 32, 2, BF16)
    lmhlo = lower(hlo_of(lax.ragged_dot, *args[:3]), "lmhlo")
    assert_same(run(lmhlo, args[:3], "emulator", language="lmhlo"), group_by_group(*args)[:1], rtol=0, atol=0)
    with pytest.raises(InvalidModule, match="one ragged_dot of halves"):
        compile_bundle(
            lmhlo.replace("bf16", "f32").replace("2560xi8", "5120xi8").replace("4096xi8", "8192xi8"),
            "sm_90",
            language="lmhlo",
        )


def test_each_member_of_a_batch_has_its_own_groups(device):
    generator = np.random.default_rng(0)
    x, w, cotangent = (np.float32(generator.integers(-4, 5, dims)) for dims in ((2, 8, 4), (2, 3, 4, 5), (2, 8, 5)))
    sizes = np.int32([[3, 0, 5], [1, 4, 2]])

    def with_gradients(x, w, sizes, cotangent):
        result, backward = jax.vjp(lambda x, w: jax.vmap(lax.ragged_dot)(x, w, sizes), x, w)
        return result, *backward(cotangent)

    args = x, w, sizes, cotangent
    assert_same(run(hlo_of(with_gradients, *args), args, device), list(with_gradients(*args)), rtol=0, atol=0)
