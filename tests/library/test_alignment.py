"""Products for the tensor cores get rows that start on 16-byte boundaries, and the same results."""

import jax
import jax.numpy as jnp
import pytest

from hlod_compiler.passes.library_calls import alignment
from hlod_ir.dialects import operands_of
from hlod_runtime import program
from tests.support import agrees_with_jax, compile_bundle, hlo_of, normal


def strides(function, *args, **options):
    """The leading dimensions and batch strides of every gemm in the program."""
    module = program.parse(compile_bundle(hlo_of(function, *args), "sm_90", **options))
    calls = [operands_of(op) for op in module.walk() if op.name.startswith("tfrt_gpu.blas.gemm") and op.operands]
    return [
        value.op.attrs["value"] for call in calls for name, value in call.items() if name.startswith(("ld", "stride"))
    ]


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def attention(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


def cross_entropy(x, w, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w.T), labels[..., None], -1).sum()


@pytest.mark.parametrize(("dtype", "multiple"), [("bfloat16", 8), ("float16", 8), ("float32", 4)])
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,kn->mn", "mk,nk->mn", "km,nk->nm"])
def test_every_stride_of_a_large_product_is_aligned(subscripts, dtype, multiple):
    sizes = {"m": 2049, "n": 4099, "k": 1027}
    shapes = [spec(dtype, *map(sizes.get, names)) for names in subscripts[:5].split(",")]
    found = strides(lambda a, b: jnp.einsum(subscripts, a, b), *shapes)
    assert found
    assert all(stride % multiple == 0 for stride in found)


def test_what_would_gain_nothing_is_left_as_it_is():
    w = spec("float32", 1024, 4099)
    assert 4099 in strides(jnp.matmul, spec("float32", 2048, 1024), w, precision="highest")
    assert 4099 in strides(jnp.matmul, spec("float32", 2, 1024), w)
    assert 7 in strides(jnp.matmul, spec("bfloat16", 5, 6), spec("bfloat16", 6, 7))


def test_a_softmax_between_padded_products_takes_no_more_launches():
    odd, even = (compile_bundle(hlo_of(attention, *[spec("bfloat16", 64, n, 12, 64)] * 3), "sm_90") for n in (197, 200))
    assert odd.manifest.launches == even.manifest.launches
    assert all(stride % 8 == 0 for stride in strides(attention, *[spec("bfloat16", 64, 197, 12, 64)] * 3))


CASES = {
    "a bias, an addend and a ReLU": (lambda x, w, b, y: jax.nn.relu(x @ w + b + y), (5, 7), (7, 9), (9,), (5, 9)),
    "a chain": (lambda x, u, v: jnp.tanh(x @ u) @ v @ v.T, (6, 7), (7, 9), (9, 3)),
    "interleaved matrices": (lambda a, b, c: jnp.einsum("mbk,bkn->mbn", a, b) + c, (5, 3, 7), (3, 7, 9), (5, 3, 9)),
    "attention": (attention, *[(2, 13, 3, 6)] * 3),
    "attention's gradient": (jax.grad(lambda *x: (attention(*x) ** 2).sum(), (0, 1, 2)), *[(2, 13, 3, 6)] * 3),
    "a loss and its gradient": (
        jax.value_and_grad(lambda x, w: cross_entropy(x, w, jnp.arange(6).reshape(2, 3) * 2), (0, 1)),
        *((2, 3, 8), (11, 8)),
    ),
    "padding that would be NaN": (
        lambda x, u, v: (lambda h: h / h + jnp.log(abs(h)))(x @ u) @ v,
        (4, 8),
        (8, 9),
        (9, 4),
    ),
    "reductions along both sides": (
        lambda x, u, v: (lambda h: ((h - h.min(1, keepdims=True) + h.prod(0)) @ v, h, h.argmax(1)))(x @ u),
        *((4, 8), (8, 9), (9, 4)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_padding_changes_no_result(name, monkeypatch):
    monkeypatch.setattr(alignment, "_pays", lambda *_: True)
    function, *shapes = CASES[name]
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert all(stride % 4 == 0 for stride in strides(function, *args))
    agrees_with_jax(function, *args, device="emulator", precision="default", rtol=1e-4, atol=1e-4)
