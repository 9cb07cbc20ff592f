"""Expands `rng-bit-generator`, whose state is an operand, and `rng`, whose state the program keeps."""

import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.build import apply
from hlod_compiler.hlo.custom_calls import THREEFRY
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, FRACTION_BITS, Shape
from hlod_compiler.passes.expand.random_bits import philox, threefry, threefry_rounds
from hlod_compiler.passes.rewrite import Rule

_KEY = 0x9E3779B97F4A7C15  # any key does, since no two draws share a counter


def _words(state: Instruction) -> list[Instruction]:
    return [build.reshape(build.slice_along(state, 0, at, at + 1), ()) for at in range(state.dims[0])]


def _bit_generator(op: Instruction) -> Instruction:
    (key, *counter), shape = _words(op.operands[0]), op.shape.elements[1]
    width = ELEMENT_TYPES[shape.dtype].bits
    if op.attrs["algorithm"] == "rng_three_fry":
        bits, advanced = threefry(key, counter[0], shape.dims, width == 64)
    else:
        bits, advanced = philox(key, [*counter, key][:2], shape.dims, width == 64)
    words = [key, *advanced, *counter[len(advanced) :]][: 1 + len(counter)]
    state = build.concatenate([build.reshape(word, [1]) for word in words], 0)
    typed = build.op("bitcast-convert", build.convert(bits, f"u{width}"), shape=shape.plain)
    return build.make_tuple([state, typed])


def _threefry_call(op: Instruction) -> Instruction:
    return build.make_tuple(threefry_rounds(list(op.operands[:2]), list(op.operands[2:])))


def _draw(dims: tuple[int, ...], wide: bool) -> Instruction:
    state = build.op("rng-get-and-update-state", delta=math.prod(dims))
    return philox(build.constant("u64", _KEY), _words(state), dims, wide)[0]


def _unit_interval(shape: Shape, digits: int) -> Instruction:
    """Draws uniformly from the multiples of 2^-digits in [0, 1), as f32 unless `shape` is f64."""
    wide = shape.dtype == "f64"
    whole = apply("shift-right-logical", _draw(shape.dims, wide), (64 if wide else 32) - digits)
    return apply("multiply", build.convert(whole, "f64" if wide else "f32"), 2.0**-digits)


def _uniform_integers(shape: Shape, low: Instruction, high: Instruction) -> Instruction:
    low, high = build.convert(low, "u64"), build.convert(high, "u64")
    offset = apply("remainder", _draw(shape.dims, wide=True), apply("subtract", high, low))
    return build.convert(apply("add", low, offset), shape.dtype)


def _uniform_floats(shape: Shape, low: Instruction, high: Instruction) -> Instruction:
    unit = _unit_interval(shape, FRACTION_BITS[shape.dtype] + 1)
    start, end = build.convert(low, unit.dtype), build.convert(high, unit.dtype)
    value = build.convert(apply("add", start, apply("multiply", unit, apply("subtract", end, start))), shape.dtype)
    return build.op("select", build.compare(value, "LT", high), value, low)  # rounding can reach the open end


def _normal(shape: Shape, mean: Instruction, deviation: Instruction) -> Instruction:
    """Draws from a normal distribution, by the Box-Muller transform."""
    first, second = (_unit_interval(shape, 53 if shape.dtype == "f64" else 24) for _ in range(2))
    radius = apply("sqrt", apply("multiply", apply("log", apply("subtract", 1, first)), -2))
    standard = apply("multiply", radius, apply("cosine", apply("multiply", second, math.tau)))
    mean, deviation = build.convert(mean, standard.dtype), build.convert(deviation, standard.dtype)
    return build.convert(apply("add", mean, apply("multiply", standard, deviation)), shape.dtype)


def _rng(op: Instruction) -> Instruction:
    uniform = _uniform_floats if op.shape.kind == "float" else _uniform_integers
    distribution = _normal if op.attrs["distribution"] == "rng_normal" else uniform
    return distribution(op.shape, *(build.broadcast(operand, op.dims) for operand in op.operands))


RULES: dict[str, Rule] = {"rng-bit-generator": _bit_generator, "rng": _rng, " ".join(THREEFRY): _threefry_call}
