"""Merge sorts and selections against JAX, and which of them each spelling takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlod_compiler
from hlod_compiler import Options
from hlod_ir.diagnostics import InvalidModule
from tests.support import hlo_of, launched, lower, normal, run, spec

bf16 = jnp.bfloat16


def awkward(*shape, dtype=np.float32):
    """Many ties, and for floats both zeros, both infinities and NaNs of both signs."""
    random = np.random.default_rng(shape)
    x = random.integers(-40, 40, shape).astype(np.float32)
    if jnp.issubdtype(dtype, jnp.floating):
        special = random.choice(np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]), shape)
        x = np.where(random.random(shape) < 6 / max(shape), special, x)
    return (x if jnp.issubdtype(dtype, jnp.floating) else x.astype(np.int32)).astype(dtype)


def same_bits_as_jax(function, *args, device):
    expected = jax.tree.leaves(jax.jit(function)(*args))
    for got, wanted in zip(run(hlo_of(function, *args), args, device), map(np.asarray, expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


def sort_by(comparator, shape):
    """A stable sort of an f32 array and its positions, where `comparator` has the lines after a, b, i and j."""
    keys, places = (f"{dtype}[{','.join(map(str, shape))}]" for dtype in ("f32", "s32"))
    return f"""HloModule m
    before {{
        a = f32[] parameter(0)
        b = f32[] parameter(1)
        i = s32[] parameter(2)
        j = s32[] parameter(3)
        {comparator}
    }}
    ENTRY main {{
        x = {keys} parameter(0)
        places = {places} iota(), iota_dimension={len(shape) - 1}
        ROOT sorted = ({keys}, {places}) sort(x, places), dimensions={{{len(shape) - 1}}}, is_stable=true,
            to_apply=before
    }}"""


SORTS = {
    "floats in one tile": (lambda x: jnp.sort(x), awkward(3, 257)),
    "floats in an odd number of passes": (lambda x: jnp.sort(x), awkward(2, 8705)),
    "positions in an even number of passes": (lambda x: jnp.argsort(x), awkward(2, 14001)),
    "descending halves, down the columns": (lambda x: jnp.argsort(x, 0, descending=True), awkward(1000, 3, dtype=bf16)),
    "two keys": (lambda x, y: lax.sort((x, y), num_keys=2), awkward(6000, dtype=np.int8), awkward(6000)),
    "several payloads": (lambda x, y: lax.sort((x > 0, x, y, -y)), awkward(2, 700), awkward(2, 700, dtype=np.int16)),
    "complex numbers": (lambda x: jnp.sort(x), (normal(900).round() + 1j * normal(900, seed=1)).astype(np.complex64)),
}


@pytest.mark.parametrize("name", SORTS)
def test_a_merge_sort_agrees_with_jax(device, name):
    function, *args = SORTS[name]
    assert "merge sort" in [schedule.name for schedule in launched(hlo_of(function, *args))]
    same_bits_as_jax(function, *args, device=device)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (jnp.sort, awkward(270001) * abs(normal(270001)).round(1)),
        (lambda x: jnp.argsort(x, descending=True), awkward(2, 66000, dtype=np.int8)),
        (lambda x: lax.sort((x, x.astype(jnp.complex64)), num_keys=1), awkward(131072, dtype=np.uint16)),
    ],
)
def test_a_radix_sort_agrees_with_jax(function, x):
    assert "radix sort" in [schedule.name for schedule in launched(hlo_of(function, x))]
    same_bits_as_jax(function, x, device="emulator")


@pytest.mark.parametrize(
    ("comparator", "key", "schedule"),
    [
        ("ROOT c = pred[] compare(b, a), direction=LE", lambda x: -x, "merge sort"),
        ("p = f32[] abs(a)\nq = f32[] abs(b)\nROOT c = pred[] compare(p, q), direction=LT", abs, "merge sort"),
        (
            """tie = pred[] compare(a, b), direction=EQ
            less = pred[] compare(a, b), direction=LT
            later = pred[] compare(i, j), direction=GT
            ROOT c = pred[] select(tie, later, less)""",
            lambda x: x - np.arange(len(x)) / 4096,
            "merge sort",
        ),
        (
            "d = f32[] subtract(a, b)\nzero = f32[] constant(0)\nROOT c = pred[] compare(d, zero), direction=LT",
            lambda x: x,
            "sort",
        ),
    ],
)
def test_any_comparator_sorts_stably(device, comparator, key, schedule):
    x, text = (5 * normal(600)).round(), sort_by(comparator, (600,))
    assert launched(text)[-1].name == schedule
    np.testing.assert_array_equal(run(text, [x], device)[1], np.argsort(key(x), kind="stable"))


def test_nans_lose_no_element_where_the_comparator_does_not_order_them(device):
    x = awkward(5000)
    _, places = run(sort_by("ROOT c = pred[] compare(a, b), direction=LT", x.shape), [x], device)
    np.testing.assert_array_equal(places, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length", [1 << 24, 1 << 30])
@pytest.mark.parametrize("function", [jnp.sort, jnp.argsort, lambda x: lax.sort((x, -x), num_keys=2)])
def test_a_long_sort_takes_at_most_20_launches(function, length):
    assert len(launched(hlo_of(function, spec(length)))) <= 20


def test_an_argsort_of_short_rows_is_one_launch_that_stores_no_keys():
    (schedule,) = launched(hlo_of(jnp.argsort, spec(2048, 4096)))
    assert schedule.sort.results == [1]


def test_a_merge_sort_written_by_hand_stays_in_its_buffers_whatever_its_comparator():
    text = lower(sort_by("ROOT c = pred[] compare(a, b), direction=LT, type=TOTALORDER", (20000,)), "lmhlo")
    assert text.count("TOTALORDER") == 1
    x = np.where(normal(20000, seed=1) > 0, np.float32(np.nan), normal(20000))
    keys, _ = run(text.replace("TOTALORDER", "FLOAT"), [x], "emulator", language="lmhlo")
    assert keys.shape == x.shape


def test_the_schedule_refuses_a_fusion_that_is_no_sort():
    text = lower(hlo_of(lambda x: x * x + 1, normal(300)), "lmhlo")
    head, _, tail = text.rpartition("}) : () -> ()")
    with pytest.raises(InvalidModule, match="must be those of one sort"):
        lower(f'{head}}}) {{schedule = "merge-sort"}} : () -> (){tail}', "gpu", language="lmhlo")


SELECTIONS = {
    "top-k of floats": (lambda x: lax.top_k(x, 20), awkward(3, 9001)),
    "top-k of equal integers": (lambda x: lax.top_k(x // 39, 8), awkward(2, 8192, dtype=np.int32)),
    "top-1 of halves": (lambda x: lax.top_k(x, 1), awkward(5000, dtype=bf16)),
    "in two rounds": (lambda x: lax.top_k(x, 130), awkward(200003)),
    "the front of a sort": (lambda x: (jnp.sort(x)[:, :7], jnp.argsort(x)[:, 2:9:3]), awkward(2, 5000)),
    "the back of a sort": (lambda x: (jnp.sort(x)[-30:], jnp.argsort(x)[::-1][1:30:2]), awkward(5000)),
    "descending, down the columns": (
        lambda x: jnp.argsort(x, 0, descending=True)[:9],
        awkward(4500, 2, dtype=np.uint8),
    ),
    "two keys": (lambda x, y: [z[:6] for z in lax.sort((x > 0, y), num_keys=2)], normal(5000), awkward(5000)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_agrees_with_jax(device, name):
    function, *args = SELECTIONS[name]
    merges = [each.sort.length for each in launched(hlo_of(function, *args)) if each.name == "merge sort"]
    assert max(merges, default=0) < max(args[0].shape) / 4
    same_bits_as_jax(function, *args, device=device)


def test_a_sort_that_is_also_read_whole_is_not_a_selection(device):
    same_bits_as_jax(lambda x: (jnp.sort(x)[:3], jnp.sort(x)), awkward(5000), device=device)


def test_top_k_needs_little_memory():
    text = hlo_of(lambda x: lax.top_k(x, 50), spec(64, 128256))
    assert hlod_compiler.build(hlod_compiler.prepare(text, Options("sm_90"))).bundle.manifest.temp_bytes < 4 << 20
