"""Random programs around one step that is large enough for a schedule of its own, such as a radix sort."""

import math

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Slice, WindowDimension
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Computation
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.expand.cumulative import window_of
from tests.fuzz import programs
from tests.fuzz.programs import DTYPES, Program, Value
from tests.fuzz.settings import examples
from tests.ops.xla import assert_equal, run_on_xla, whole_numbers
from tests.support import run

AROUND = (programs.arithmetic, programs.arithmetic, programs.convert, programs.select, programs.unary, programs.reverse)


def mixed(program, x):
    for _ in range(program.random.randint(0, 2)):
        x = program.random.choice(AROUND)(program, x)
    return x


def array(program, *dims):
    return mixed(program, program.fresh(program.random.choice(DTYPES), dims))


def rows(program, *lengths):
    """An array with one long dimension, and the number of that dimension."""
    length = program.random.choice(lengths) + program.random.choice((0, 0, 1, 4, 37))
    dims = list(program.dims(100_000 // length)[:2])
    d = program.random.randint(0, len(dims))
    return array(program, *dims[:d], length, *dims[d:]), d


def sorted_arrays(program, x, d):
    others = [program.like(program.random.choice(DTYPES), x.op.dims) for _ in range(program.random.randint(0, 2))]
    arrays = [x, *others, Value(build.iota("s32", x.op.dims, d), math.inf)]
    directions = [program.random.choice(("LT", "GT")) for _ in range(program.random.choice((1, 1, 2)))]

    def is_before(*pairs):
        first, *second = (build.compare(pairs[2 * n], way, pairs[2 * n + 1]) for n, way in enumerate(directions))
        return build.op("select", build.compare(pairs[0], "EQ", pairs[1]), *second, first) if second else first

    comparator = build.computation("before", [Shape(each.op.dtype) for each in arrays for _ in "lr"], is_before)
    ordered = build.op("sort", *[each.op for each in arrays], dimensions=(d,), is_stable=True, to_apply=comparator)
    results = [each._replace(op=op) for each, op in zip(arrays, build.leaves(ordered), strict=True)]
    return program.some(results) or results[-1:]


def merge_sort(program):
    return sorted_arrays(program, *rows(program, 257, 1000, 4352, 8704, 20000))


def radix_sort(program):
    dtype, length = program.random.choice((("s8", 65536), ("u8", 70001), ("pred", 69632), ("bf16", 131075)))
    return sorted_arrays(program, Value(program.small(array(program, length), dtype), math.inf), 0)


def selection(program):
    x, d = rows(program, 4100, 8192, 50000)
    k, length = program.random.choice((1, 2, 8, 50, 128)), x.op.dims[d]
    start = program.random.choice((0, length - k))
    part = Slice(start + program.random.choice((0, k // 2)), start + k, program.random.choice((1, 1, 3)))
    parts, flipped = tuple(part if n == d else Slice(0, size) for n, size in enumerate(x.op.dims)), program.some([d])
    return [
        each._replace(op=build.op("slice", build.op("reverse", each.op, dimensions=flipped), slice=parts))
        for each in sorted_arrays(program, x, d)
    ]


def scan(program):
    x, d = rows(program, 17, 64, 300, 2048, 4096, 32768)
    operand, reducer, initial = programs.monoid(program, x)
    window = window_of(operand.dims, d, reverse=program.chance(0.5))
    return [programs.finite(program, build.op("reduce-window", operand, initial, window=window, to_apply=reducer))]


def histogram(program):
    count, width = program.random.choice((2048, 5000, 20001)), program.random.choice(((), (), (3,), (4,)))
    updates, reducer, _ = programs.monoid(program, array(program, count, *width))
    bins = program.fresh(updates.dtype, (program.random.choice((1, 3, 8)), *width)).op
    numbers = {"update_window_dims": (1,) * len(width), "inserted_window_dims": (0,), "index_vector_dim": 1}
    indices = program.index((count, 1))
    made = build.op("scatter", bins, indices, updates, scatter_dims_to_operand_dims=(0,), to_apply=reducer, **numbers)
    return [Value(made, math.inf)]


def transpose(program):
    short, batch = program.random.randint(2, 15), program.random.choice((1, 2, 3))
    sides = program.random.choice([(short, 8 * (9000 // short + 1)), program.shuffled((257, 258, 263, 384, 385))[:2]])
    x = array(program, batch, *program.shuffled(sides))
    return [x._replace(op=build.transpose(x.op, (0, 2, 1)))]


def pool_gradient(program):
    """The windows have no padding, which XLA:CPU would let them select."""

    def part():
        return WindowDimension(program.random.randint(1, 4), program.random.randint(1, 4))

    sizes = program.shuffled([(61, part()), (70, part()), (16, WindowDimension())])
    x, window = program.small(array(program, *(size for size, _ in sizes)), "f32"), tuple(part for _, part in sizes)
    zero, add, way = build.constant("f32", 0), combiner("add", "f32"), program.random.choice(("GE", "LE", "GT"))
    source = program.small(program.like("f32", build.op("reduce-window", x, zero, window=window, to_apply=add).dims))
    select = build.computation("select", [Shape("f32")] * 2, lambda a, b: build.compare(a, way, b))
    return [Value(build.op("select-and-scatter", x, source, zero, window=window, select=select, scatter=add), 64)]


@pytest.mark.parametrize("step", [merge_sort, radix_sort, selection, scan, histogram, transpose, pool_gradient])
@examples(quick=1)
@given(random=st.randoms(use_true_random=True))
def test_a_large_step_agrees_with_xla(device, step, random):
    program = Program(random, 0)
    results = [mixed(program, x).op for x in step(program)]
    program.entry = Computation("main", program.parameters, build.make_tuple(results))
    inputs = [whole_numbers(p.dtype, *p.dims, seed=n) for n, p in enumerate(program.parameters)]
    text = program.text(layouts=True)
    note(text)
    assert_equal(run(text, inputs, device=device), run_on_xla(program.text(), inputs))
