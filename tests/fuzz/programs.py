"""Random HLO programs whose results are exact, so that any difference from XLA's is a fault.

Floats hold only whole numbers. Each value has a bound on its magnitude, and is clamped before an op could round.
"""

import math
from typing import NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import DimLabels, Padding, Slice, WindowDimension
from hlod_compiler.hlo.combiners import combiner, identity
from hlod_compiler.hlo.graph import Computation, Instruction, Module
from hlod_compiler.hlo.printer import print_hlo
from hlod_compiler.hlo.shapes import Shape, other_dimensions, pick
from tests.ops.xla import whole_numbers

DTYPES = ("f32", "f32", "f32", "s32", "s32", "pred", "s8", "u8", "s16", "u32", "s64", "u64", "f16", "bf16", "f64")
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 16, 31, 32, 40, 64, 130, 256, 1030)
MOST_ELEMENTS = 20_000
SMALL = 4
EXACT_UP_TO = 256  # in bf16, and so in every float type


class Value(NamedTuple):
    op: Instruction
    bound: float


class Program:
    def __init__(self, random, steps):
        self.random, self.parameters, self.values = random, [], []
        self.values.append(self.fresh(random.choice(DTYPES), self.dims()))
        for _ in range(steps):
            source = random.choice(self.values[-3:] if self.chance(0.8) else self.values)
            made = random.choice(STEPS)(self, source)
            if made and made.op.shape.size <= MOST_ELEMENTS:
                self.values.append(made)
        results = [self.values[-1], *(random.choice(self.values) for _ in range(random.randint(0, steps // 3)))]
        self.entry = Computation("main", self.parameters, build.make_tuple(value.op for value in results))
        self.inputs = [whole_numbers(p.dtype, *p.dims, seed=n) for n, p in enumerate(self.parameters)]

    def text(self, layouts=False):
        parameters = [parameter.copy(()) for parameter in self.parameters]
        entry = Computation("main", parameters, *self.entry.cloned_onto(parameters))
        for op in entry.instructions() if layouts else ():
            if op.shape.is_array and op.opcode != "get-tuple-element" and self.chance(0.3):
                op.shape = op.shape.with_layout(self.shuffled(range(op.shape.rank)))
            elif op.opcode == "tuple":
                op.shape = build.make_tuple(op.operands).shape
        return print_hlo(Module("fuzz", entry, tuple(p.shape for p in entry.parameters), entry.root.shape))

    def chance(self, probability):
        return self.random.randint(0, 99) >= 100 * (1 - probability)

    def shuffled(self, items):
        return tuple(self.random.sample(list(items), len(items)))

    def some(self, items):
        return tuple(item for item in items if self.chance(0.5))

    def dims(self, most=MOST_ELEMENTS):
        dims = []
        for _ in range(self.random.randint(0, 4)):
            dims.append(self.random.choice([size for size in SIZES if size * math.prod(dims) <= max(most, 1)]))
        return self.shuffled(dims)

    def fresh(self, dtype, dims):
        self.parameters.append(build.parameter(len(self.parameters), Shape(dtype, tuple(dims))))
        return Value(self.parameters[-1], SMALL)

    def like(self, dtype, dims):
        """A value of this shape: an old one, a constant, a broadcast or a new parameter."""
        known = [value for value in self.values if value.op.shape == Shape(dtype, tuple(dims))]
        if known and self.chance(0.6):
            return self.random.choice(known)
        if self.chance(0.25):
            return Value(build.full(dtype, dims, self.random.choice((0, 1) if dtype == "pred" else (0, 1, 2))), 2)
        if dims and self.chance(0.4):
            kept = self.some(range(len(dims)))
            source = self.like(dtype, pick(dims, kept))
            return Value(build.broadcast(source.op, dims, kept), source.bound)
        return self.fresh(dtype, dims)

    def small(self, x, dtype=None):
        op = build.convert(x.op, "s32") if x.op.dtype == "pred" else x.op
        if x.bound > SMALL:
            op = build.apply("clamp", 0 if op.shape.kind == "unsigned" else -SMALL, op, SMALL)
        return build.convert(op, dtype or op.dtype)

    def summable(self, x):
        """In a type that holds a sum of thousands."""
        return self.small(x, "f32" if x.op.dtype in ("f16", "bf16") else None)

    def index(self, dims=()):
        return self.like(self.random.choice(("s32", "s32", "u8", "s64")), dims).op


def arithmetic(program, x):
    kind = x.op.shape.kind
    integral = [
        "divide",
        "remainder",
        "and",
        "or",
        "xor",
        "shift-left",
        "shift-right-logical",
        "shift-right-arithmetic",
    ]
    numeric = ["add", "add", "subtract", "multiply", "maximum", "minimum"]
    opcode = program.random.choice({"pred": ["and", "or", "xor"], "float": numeric}.get(kind, 2 * numeric + integral))
    x, y = program.shuffled([x, program.like(x.op.dtype, x.op.dims)])
    if opcode in ("divide", "remainder"):  # XLA traps on a division by 0 that it folds
        y = y._replace(op=build.apply("maximum", y.op, 1))
    if kind != "float":
        return Value(build.op(opcode, x.op, y.op), math.inf)
    bound = x.bound * y.bound if opcode == "multiply" else x.bound + y.bound
    if bound > EXACT_UP_TO:
        return Value(build.op(opcode, program.small(x), program.small(y)), SMALL**2)
    return Value(build.op(opcode, x.op, y.op), max(bound, x.bound, y.bound))


def unary(program, x):
    choices = {"pred": ["not"], "unsigned": ["not", "popcnt"], "signed": ["not", "negate", "abs", "sign"]}
    opcode = program.random.choice(choices.get(x.op.shape.kind, ["negate", "abs", "sign", "floor", "copy"]))
    return Value(build.op(opcode, x.op), x.bound if x.op.shape.kind == "float" else math.inf)


def convert(program, x):
    op = program.small(x, program.random.choice(DTYPES))
    return Value(op, math.inf if op.shape.kind == "unsigned" else SMALL)


def select(program, x):
    y, z = (program.like(x.op.dtype, x.op.dims) for _ in range(2))
    condition = build.compare(x.op, program.random.choice(("LT", "GE", "EQ", "NE")), y.op)
    return Value(build.op("select", condition, x.op, z.op), max(x.bound, z.bound))


def transpose(program, x):
    return x._replace(op=build.op("transpose", x.op, dimensions=program.shuffled(range(x.op.shape.rank))))


def reshape(program, x):
    dims, left = [], x.op.shape.size
    for _ in range(program.random.randint(0, 3)):
        dims.append(program.random.choice([size for size in SIZES if left % size == 0]))
        left //= dims[-1]
    return x._replace(op=build.reshape(x.op, program.shuffled([*dims, left])))


def broadcast(program, x):
    sizes = [*x.op.dims, *program.dims(MOST_ELEMENTS // max(x.op.shape.size, 1))[:2]]
    kept = sorted(program.shuffled(range(len(sizes)))[: x.op.shape.rank])
    order = [*kept, *other_dimensions(len(sizes), kept)]
    dims = [sizes[order.index(d)] for d in range(len(sizes))]
    return x._replace(op=build.broadcast(x.op, dims, kept)) if len(dims) <= 5 else None


def iota(program, x):
    if not x.op.dims:
        return None
    return Value(build.iota("s32", x.op.dims, program.random.randrange(x.op.shape.rank)), math.inf)


def static_slice(program, x):
    def part(size):
        if not size or program.chance(0.5):
            return Slice(0, size)
        start = program.random.randrange(size)
        limit = start if program.chance(0.03) else program.random.randint(start + 1, size)
        return Slice(start, limit, program.random.choice((1, 1, 2, 3)))

    return x._replace(op=build.op("slice", x.op, slice=tuple(map(part, x.op.dims)))) if x.op.dims else None


def reverse(program, x):
    return x._replace(op=build.op("reverse", x.op, dimensions=program.some(range(x.op.shape.rank))))


def pad(program, x):
    def part(size):
        low, high = (program.random.randint(-(size // 3), 3) for _ in range(2))
        return Padding(low, high, program.random.choice((0, 0, 1, 2)))

    fill = program.like(x.op.dtype, ())
    padding = {d: part(x.op.dims[d]) for d in program.some(range(x.op.shape.rank))}
    return Value(build.pad(x.op, fill.op, padding), max(x.bound, fill.bound))


def concatenate(program, x):
    if not x.op.dims:
        return None
    d, parts = program.random.randrange(x.op.shape.rank), [x]
    for _ in range(program.random.randint(1, 3)):
        size = program.random.choice((1, 3, x.op.dims[d]))
        parts.append(program.like(x.op.dtype, (*x.op.dims[:d], size, *x.op.dims[d + 1 :])))
    return Value(build.concatenate([part.op for part in program.shuffled(parts)], d), max(part.bound for part in parts))


def _window_sizes(program, dims):
    return tuple(program.random.choice((size, program.random.randint(min(size, 1), size))) for size in dims)


def _starts(program, x):
    return [program.like("s32", ()).op for _ in x.op.dims]


def dynamic_slice(program, x):
    if not x.op.dims:
        return None
    sizes = _window_sizes(program, x.op.dims)
    return x._replace(op=build.op("dynamic-slice", x.op, *_starts(program, x), dynamic_slice_sizes=sizes))


def dynamic_update_slice(program, x):
    if not x.op.dims:
        return None
    sizes = _window_sizes(program, x.op.dims)
    own = x._replace(op=build.op("dynamic-slice", x.op, *_starts(program, x), dynamic_slice_sizes=sizes))
    update = arithmetic(program, own) if program.chance(0.4) else program.like(x.op.dtype, sizes)
    return Value(build.op("dynamic-update-slice", x.op, update.op, *_starts(program, x)), max(x.bound, update.bound))


def monoid(program, x):
    """An operand, a combiner and its identity."""
    opcode = program.random.choice(("and", "or") if x.op.dtype == "pred" else ("add", "add", "maximum", "minimum"))
    operand = program.summable(x) if opcode == "add" else x.op
    return operand, combiner(opcode, operand.dtype), build.constant(operand.dtype, identity(opcode, operand.dtype))


def finite(program, op):
    """The identities of maximum and minimum are infinite."""
    return Value(build.apply("clamp", -200, op, 200), 200) if op.shape.kind == "float" else Value(op, math.inf)


def reduce(program, x):
    operand, reducer, initial = monoid(program, x)
    dimensions = program.some(range(operand.shape.rank))
    total = finite(program, build.op("reduce", operand, initial, dimensions=dimensions, to_apply=reducer))
    if program.chance(0.5):
        return total
    program.values.append(total)
    spread = build.broadcast(total.op, operand.dims, other_dimensions(operand.shape.rank, dimensions))
    return finite(program, build.op("xor" if operand.dtype == "pred" else "minimum", operand, spread))


def _window_part(program, size, dilated=True):
    stride, base_dilation, dilation = (program.random.choice((1, 1, 1, 2)) for _ in range(3))
    low, high = (program.random.randint(0, size - 1) for _ in range(2))
    return WindowDimension(size, stride, low, high, *((base_dilation, dilation) if dilated else ()))


def reduce_window(program, x):
    operand, reducer, initial = monoid(program, x)
    if not operand.dims or not operand.shape.size:
        return None
    window = [WindowDimension()] * operand.shape.rank
    for d in program.some(range(operand.shape.rank))[:2]:
        window[d] = _window_part(program, program.random.randint(1, 3))._replace(base_dilation=1)
    if program.chance(0.3):
        d = program.random.randrange(operand.shape.rank)
        running = WindowDimension(operand.dims[d], **{program.random.choice(("low", "high")): operand.dims[d] - 1})
        window = [running if at == d else WindowDimension() for at in range(operand.shape.rank)]
    return finite(program, build.op("reduce-window", operand, initial, window=tuple(window), to_apply=reducer))


def dot(program, x):
    lhs = program.summable(x)
    order = program.shuffled(range(lhs.shape.rank))
    count = program.random.randint(0, len(order) // 2)
    batch, contracted = order[:count], order[count : count + program.random.choice((0, 1, 1, 1, 2))]
    sizes = [*pick(lhs.dims, batch + contracted), *program.dims(MOST_ELEMENTS // max(lhs.shape.size, 1))[:2]]
    places = program.shuffled(range(len(sizes)))
    rhs = program.small(program.like(lhs.dtype, [sizes[places.index(d)] for d in range(len(sizes))]))
    numbers = {"lhs_batch_dims": batch, "lhs_contracting_dims": contracted, "rhs_batch_dims": places[:count]}
    product = build.op("dot", lhs, rhs, rhs_contracting_dims=places[count : count + len(contracted)], **numbers)
    return _with_epilogue(program, product)


def _with_epilogue(program, product):
    if product.shape.size > MOST_ELEMENTS:
        return None
    if program.chance(0.5):
        product = build.op("add", product, program.small(program.like(product.dtype, product.dims)))
    return Value(build.apply("maximum", product, 0) if program.chance(0.3) else product, math.inf)


def convolution(program, x):
    if not 3 <= x.op.shape.rank <= 5 or not x.op.shape.size:
        return None
    image, spatial = program.small(x, program.random.choice(("f32", "f32", "s32"))), "012"[: x.op.shape.rank - 2]
    labels = DimLabels(*("".join(program.shuffled(leading + spatial)) for leading in ("bf", "oi", "bf")))
    features = image.dims[labels.input.index("f")]
    groups = program.random.choice([count for count in (1, 1, 2, features) if features % count == 0 and count <= 8])
    sizes = {"i": features // groups, "o": groups * program.random.randint(1, 4)}
    sizes |= {label: program.random.randint(1, 3) for label in spatial}
    kernel = program.small(program.like(image.dtype, [sizes[label] for label in labels.kernel]))
    window = tuple(_window_part(program, sizes[label]) for label in spatial)
    made = build.op("convolution", image, kernel, window=window, dim_labels=labels, feature_group_count=groups)
    return _with_epilogue(program, made)


def _indexing(program, x):
    """The indexed dimensions, the indices, the window's sizes, its dropped dimensions, and where the others go."""
    indexed = program.shuffled(range(x.shape.rank))[: program.random.randint(1, 2)]
    dropped = tuple(sorted(program.some(indexed)))
    sizes = [1 if d in dropped else size for d, size in enumerate(_window_sizes(program, x.dims))]
    batch = program.dims(min(64, MOST_ELEMENTS // math.prod(sizes)))[:2]
    windows = sorted(program.shuffled(range(len(batch) + len(sizes) - len(dropped)))[len(batch) :])
    return indexed, program.index((*batch, len(indexed))), tuple(sizes), dropped, tuple(windows)


def _gather(x, indexed, indices, sizes, dropped, windows):
    numbers = {"offset_dims": windows, "collapsed_slice_dims": dropped, "start_index_map": indexed}
    return build.op("gather", x, indices, index_vector_dim=indices.shape.rank - 1, slice_sizes=sizes, **numbers)


def gather(program, x):
    return x._replace(op=_gather(x.op, *_indexing(program, x.op))) if x.op.dims and x.op.shape.size else None


def scatter(program, x):
    if not x.op.dims or not x.op.shape.size:
        return None
    operand, reducer, _ = monoid(program, x)
    indexed, indices, _, dropped, windows = indexing = _indexing(program, operand)
    update = program.like(operand.dtype, _gather(operand, *indexing).dims)
    updates = update.op if operand.dtype == "pred" else program.small(update)
    numbers = {"update_window_dims": windows, "inserted_window_dims": dropped, "scatter_dims_to_operand_dims": indexed}
    made = build.op(
        "scatter", operand, indices, updates, index_vector_dim=indices.shape.rank - 1, to_apply=reducer, **numbers
    )
    return Value(made, math.inf)


def sort(program, x):
    if not x.op.dims:
        return None
    payload, direction = program.like("s32", x.op.dims), program.random.choice(("LT", "GT"))
    shapes = [Shape(dtype) for dtype in (x.op.dtype, "s32") for _ in "lr"]
    before = build.computation("before", shapes, lambda a, b, *_: build.compare(a, direction, b))
    d = program.random.randrange(x.op.shape.rank)
    keys, moved = build.leaves(build.op("sort", x.op, payload.op, dimensions=(d,), is_stable=True, to_apply=before))
    program.values.append(x._replace(op=keys))
    return payload._replace(op=moved)


def loop(program, x):
    """The two arrays swap places each round, which a careless buffer assignment gets wrong."""
    a, b = program.small(x), program.small(program.like(x.op.dtype, x.op.dims))
    flipped, swap = program.some(range(a.shape.rank)), program.chance(0.5)

    def step(_, a, b):
        mixed = build.op("add", build.op("reverse", a, dimensions=flipped), b)
        return [b, mixed] if swap else [mixed, b]

    results = build.repeat(program.random.randint(0, 3), [a, b], step)
    return Value(program.random.choice(results), 5 * SMALL if a.shape.kind == "float" else math.inf)


def branch(program, x):
    y = program.like(x.op.dtype, x.op.dims)
    changes = (lambda a: a, lambda a: build.op("reverse", a, dimensions=tuple(range(a.shape.rank))), lambda a: a)
    branches = tuple(build.computation("branch", [x.op.shape], change) for change in changes)
    chosen = build.op("conditional", program.like("s32", ()).op, x.op, x.op, y.op, branch_computations=branches)
    return Value(chosen, max(x.bound, y.bound))


STEPS = (
    *[arithmetic] * 6,
    *[transpose, reshape, reduce, broadcast] * 2,
    *(unary, convert, select, iota, static_slice, reverse, pad, concatenate, dynamic_slice, dynamic_update_slice),
    *(reduce_window, dot, convolution, gather, scatter, sort, loop, branch),
)
