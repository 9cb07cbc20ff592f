"""Every candidate config of every schedule gives JAX's answer, and a card's record decides the default one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlod_compiler
from hlod_compiler import Options
from hlod_runtime import Executable
from hlod_targets import TARGETS
from tests.support import assert_same, device_named, hlo_of


def whole(*shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype)


def centred(x, axis):
    return x - x.max(axis, keepdims=True), x.sum(axis)


CASES = {
    "loop": (lambda x, row: (x * row, x > 0), whole(128, 64), whole(64)),
    "loop with a tail": (lambda x: x.astype(jnp.int8) + 1, whole(1001, 6, dtype=jnp.bfloat16)),
    "update": (lambda x, y, at: lax.dynamic_update_slice(x, -y, (at, 0)), whole(40, 64), whole(17, 64), np.int32(3)),
    "row reduction": (lambda x: x.sum(1), whole(5, 7104)),
    "row reduction in passes": (lambda x: centred(x, 1), whole(7, 5184)),
    "row reduction of short rows": (lambda x: x.argmax(1), whole(37, 24)),
    "column reduction": (lambda x, v: (x * v[:, None]).sum(0), whole(701, 64), whole(701)),
    "column reduction in passes": (lambda x: centred(x, 1), whole(3, 150, 20)),
    "tiled transpose": (lambda x: x.T + 1, whole(200, 168)),
    "tiled transpose of halves": (lambda x: x.transpose(0, 2, 1), whole(3, 104, 136, dtype=np.float16)),
    "scatter": (lambda x, at, y: x.at[at].add(y), whole(20, 9), abs(whole(150, dtype=np.int32)), whole(150, 9)),
    "histogram": (lambda at, y: jnp.zeros(9).at[at].add(y), whole(9000, dtype=np.int32), whole(9000)),
    "sort": (lambda x: jnp.argsort(x), whole(19, 200)),
    "merge sort": (lambda x: jnp.sort(x), whole(9000)),
    "radix sort": (lambda x: jnp.sort(x), whole(66000, dtype=np.int8)),
    "row scan": (lambda x: jnp.cumsum(x, 1), whole(3, 4500)),
    "column scan": (lambda x: lax.cummax(x, 1, reverse=True), whole(3, 150, 20)),
    "short transpose": (lambda x: x.transpose(0, 2, 1), whole(2, 3, 11000, dtype=np.float16)),
    "unaligned transpose": (lambda x: x.T, whole(257, 301, dtype=np.float16)),
    "row reduction beside a loop": (lambda x, y: (x.sum(1), y + 1), whole(9, 1280), whole(50)),
}


def build(text, target, configs=None):
    return hlod_compiler.build(hlod_compiler.prepare(text, Options(target)), configs=configs)


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_gives_the_same_answer(device, name):
    (function, *args), opened = CASES[name], device_named(device)
    text, expected = (
        hlo_of(function, *args),
        [np.asarray(x) for x in jax.tree.leaves(function(*map(jnp.asarray, args)))],
    )
    default = build(text, opened.target)
    tunable = [kernel for kernel in default.tunable if name.startswith(kernel.problem["schedule"])]
    assert tunable or device == "host"
    names = set()
    for kernel in tunable[:1]:
        for config in kernel.configs:
            bundle = build(text, opened.target, {kernel.problem["digest"]: config}).bundle
            assert_same(Executable(bundle, opened).run(args).outputs, expected, rtol=0, atol=0)
            names.add(frozenset(each.name for each in bundle.manifest.kernels))
            assert bundle.manifest.id != default.bundle.manifest.id
        assert len(names) == len(kernel.configs)


def test_a_variant_is_the_code_that_a_bundle_with_its_config_has():
    text = hlo_of(lambda x: x.sum(1), whole(5, 7104))
    (kernel,) = build(text, "sm_90").tunable
    variant, bundle = (
        kernel.variant(kernel.configs[1]),
        build(text, "sm_90", {kernel.problem["digest"]: kernel.configs[1]}).bundle,
    )
    assert variant.files == bundle.files
    with pytest.raises(ValueError, match="is not among the configs"):
        kernel.variant({"threads": 7})


def test_a_made_up_card_needs_only_its_record(monkeypatch):
    small = dataclasses.replace(TARGETS["sm_86"], name="sm_86_small", multiprocessors=2, shared_bytes=16 << 10)
    monkeypatch.setitem(TARGETS, small.name, small)
    x = whole(64, 4096)
    text = hlo_of(lambda x: (x.sum(0), jnp.sort(x)), x)
    usual, made_up = build(text, "sm_86"), build(text, small.name)
    defaults = [{kernel.problem["schedule"]: kernel.configs[0] for kernel in each.tunable} for each in (usual, made_up)]
    assert defaults[1]["merge sort"]["tile"] < defaults[0]["merge sort"]["tile"]
    assert defaults[1]["column reduction"]["team"] < defaults[0]["column reduction"]["team"]
    emulator = type(device_named("emulator"))()
    assert_same(Executable(made_up.bundle, emulator).run([x]).outputs, [x.sum(0), np.sort(x)], rtol=0, atol=0)
