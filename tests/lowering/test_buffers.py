"""Loops, branches and aliases give the right results, with few copies and little memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlod_compiler.hlo.parser import parse
from hlod_compiler.lowering.memory.plan import plan_memory
from hlod_compiler.lowering.to_lmhlo import to_lmhlo
from hlod_compiler.options import Limits
from hlod_ir.parser import parse_module
from hlod_ir.printer import print_module
from tests.support import assert_same, compile_bundle, hlo_of, lower, normal, run

X, Y, ROWS = normal(5, 7), normal(5, 7, seed=1), normal(3, 5, 7)


def swap(x, y):
    return lax.fori_loop(0, 3, lambda _, pair: pair[::-1], (x, y))


def shift(x, y):
    return lax.fori_loop(0, 5, lambda _, last: (last[1], last[2], last[0] + last[2][::-1]), (x, y, x))


def initial_state_read_later(x, y):
    start = x + y
    return lax.while_loop(lambda z: z.max() < 50, lambda z: z[::-1] * 2, start) - start


def no_turns(x, y):
    return lax.while_loop(lambda pair: pair[0].max() > 1e9, lambda pair: (pair[1] + 1, pair[0]), (x, y))


def nested(x, y):
    def outer(i, z):
        return lax.fori_loop(0, i, lambda j, w: lax.cond(j % 2, lambda: w.at[j].set(z[i] + y[j]), lambda: w), z + 1)

    return lax.fori_loop(0, 5, outer, x)


def old_value_after_update(x, y):
    def body(i, z):
        updated = lax.dynamic_update_slice(z, y[:2], (i, 0))
        return updated + z[::-1]

    return lax.fori_loop(0, 3, body, x)


def results_that_are_not_computed(x, y):
    z = x * y
    return x, z, z, jnp.float32(2), x.reshape(-1)


def crossed(x, y):
    return y, x, x + y


@pytest.mark.parametrize("donated", [(), (0, 1)])
@pytest.mark.parametrize(
    "function",
    [
        swap,
        shift,
        initial_state_read_later,
        no_turns,
        nested,
        old_value_after_update,
        results_that_are_not_computed,
        crossed,
    ],
)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_results_from_hlo_and_from_printed_lmhlo(function, donated, device):
    expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(X, Y))]
    text = hlo_of(function, X, Y, donate_argnums=donated)
    assert_same(run(text, [X, Y], device), expected)
    assert_same(run(lower(text, "lmhlo", optimize=False), [X, Y], device, language="lmhlo"), expected)


def lowered(function, *args, **jit_options):
    return parse_module(lower(hlo_of(function, *args, **jit_options), "lmhlo"))


def copied(op):
    """The shapes of the copies inside an op, other than scalars."""
    shapes = [inner.operands[0].type.shape for inner in op.walk() if inner.name == "lmhlo.copy"]
    return [shape for shape in shapes if shape]


def test_a_scan_copies_neither_its_inputs_nor_its_outputs():
    module = lowered(lambda x, rows: lax.scan(lambda h, row: (jnp.tanh(h * row), h + row), x, rows), X, ROWS)
    (loop,) = (op for op in module.walk() if op.name == "lmhlo.while")
    assert loop.attrs["trip_count"] == 1  # of three turns, its body holds two, and one goes ahead of it
    assert copied(module) == []  # the first turn reads the parameter where it lies


def test_a_swap_takes_three_copies_unless_it_is_unrolled():
    module = parse_module(lower(hlo_of(swap, X, Y), "lmhlo", optimize=False))
    (loop,) = (op for op in module.walk() if op.name == "lmhlo.while")
    assert copied(loop) == [X.shape] * 3


def test_a_donated_cache_is_updated_in_place_in_a_branch():
    def update(cache, row, i):
        return lax.cond(i > 0, lambda: lax.dynamic_update_slice(cache, row[None], (i, 0, 0)), lambda: cache)

    bundle = compile_bundle(hlo_of(update, ROWS, X, 1, donate_argnums=0))
    assert copied(lowered(update, ROWS, X, 1, donate_argnums=0)) == []
    assert next((argument.parameter, argument.result) for argument in bundle.manifest.arguments) == (0, 0)
    assert bundle.manifest.temp_bytes < ROWS.nbytes


def test_a_chain_takes_turns_between_the_arena_and_the_result():
    def chain(x):
        for _ in range(9):
            x = x @ x
        return x

    square = normal(32, 32)
    assert compile_bundle(hlo_of(chain, square)).manifest.temp_bytes == square.nbytes


def test_a_large_value_is_consumed_as_soon_as_it_can_be():
    """Taken depth first from the last product, every square would stay until the end of the chain."""

    def chain(x, v):
        products = []
        for _ in range(9):
            x = x @ x
            products.append(x @ v)
        return products[::-1]

    square = normal(32, 32)
    assert compile_bundle(hlo_of(chain, square, normal(32, 2))).manifest.temp_bytes == 2 * square.nbytes


def test_a_weight_is_prepared_just_before_its_layer():
    def layers(x, weights):
        for weight in weights:
            x = jnp.tanh(weight) @ x
        return x

    # Large enough that the nine kernels are not joined into one.
    weight, x = (jax.ShapeDtypeStruct(dims, np.float32) for dims in ((4096, 4096), (4096, 2)))
    assert compile_bundle(hlo_of(layers, x, [weight] * 9)).manifest.temp_bytes < 2 * 4 * weight.size


def test_a_copy_of_a_dynamic_array_takes_its_sizes_along():
    text = "ENTRY main { ROOT x = s8[<=3,5] parameter(0) }"
    module = parse(text, Limits())
    assert ": (memref<24xi8>, memref<24xi8>) -> ()" in print_module(to_lmhlo(module, plan_memory(module)))
