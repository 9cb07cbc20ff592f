"""Rewrites a `ragged-dot` that no kernel takes, as a loop of ordinary dots over tiles of rows or as one dense dot."""

from collections.abc import Sequence
from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import DotDimensions
from hlod_compiler.hlo.combiners import combiner
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.rules.reductions import dot_dimensions, dot_result, outside_ragged, over_groups
from hlod_compiler.hlo.shapes import NARROW_FLOATS, Shape, other_dimensions
from hlod_compiler.options import Options
from hlod_compiler.passes.expand.cumulative import Cumulation
from hlod_compiler.passes.matrices import RaggedProduct
from hlod_compiler.passes.rewrite import Rule
from hlod_targets import Target

_TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_STEPS_PER_TURN, _LEAST_STEP_SECONDS = 5, 2e-6
_PASSES_PER_TURN = 3  # over one group's matrix: it is copied out, and then read


def rules(options: Options) -> dict[str, Rule]:
    return {"ragged-dot": partial(_expanded, options)}


def _expanded(options: Options, op: Instruction) -> Instruction | None:
    product = RaggedProduct.of(op) if options.optimize else None
    if product and product.half and not options.machine.is_host:
        return None
    tile = _best_tile(product, options.machine) if product else None
    return _in_tiles(product, tile) if product and tile else _dense(op)


def _best_tile(product: RaggedProduct, target: Target) -> int | None:
    """Returns the fastest number of rows for a tile, or None if the dense dot is faster.

    Tall tiles waste work where a group ends, and short ones copy its matrix often.
    """
    groups, length, matrix = product.groups, product.length, product.grouped.array.shape.size // product.groups
    lhs = product.lhs.array.shape
    row_seconds = 2 * matrix / (target.rates.f64 if lhs.dtype == "f64" else target.rates.tf32)
    matrix_seconds = matrix * (lhs.nbytes // lhs.size) / target.bandwidth
    turn_seconds = _PASSES_PER_TURN * matrix_seconds + _STEPS_PER_TURN * max(target.launch_seconds, _LEAST_STEP_SECONDS)
    seconds: dict[int | None, float] = {
        tile: product.most_tiles(tile) * (turn_seconds + tile * row_seconds) for tile in _TILES if tile < length
    }
    seconds[None] = groups * (length * row_seconds + matrix_seconds + 2 * lhs.nbytes / target.bandwidth)
    return min(seconds, key=seconds.__getitem__)


def _in_tiles(product: RaggedProduct, tile: int) -> Instruction:
    """Makes a loop in which each turn multiplies up to `tile` rows of one group.

    The turns that the sizes leave over have no rows.
    """
    op = product.result.array
    lhs = (product.lhs.transposed() if product.is_ragged_sum else product.lhs).stacked()
    rhs, zero = product.rhs.stacked(), build.constant("s32", 0)
    dtype = "f32" if product.is_ragged_sum and op.dtype in NARROW_FLOATS else op.dtype

    def window(x: Instruction, matrix: Instruction, row: Instruction, rows: int) -> Instruction:
        return build.op("dynamic-slice", x, matrix, row, zero, dynamic_slice_sizes=(1, rows, x.dims[2]))

    def dot(x: Instruction, y: Instruction, summed: int) -> Instruction:
        return _dot(op, x, y, DotDimensions((0,), (0,), (summed,), (1,)), dtype)

    def step(
        turn: Instruction, result: Instruction, lhs: Instruction, rhs: Instruction, *table: Instruction
    ) -> list[Instruction]:
        group, first, end = (
            build.reshape(build.op("dynamic-slice", x, turn, dynamic_slice_sizes=(1,)), ()) for x in table
        )
        top = build.apply("minimum", first, product.length - tile)

        def own_rows(x: Instruction, others: Instruction | int) -> Instruction:
            row = build.op("add", build.iota("s32", x.dims, 1), build.broadcast(top, x.dims))
            inside = _between(row, build.broadcast(first, x.dims), build.broadcast(end, x.dims))
            return build.apply("select", inside, x, others)

        if product.is_ragged_sum:
            left, right = (own_rows(window(x, zero, top, tile), 0) for x in (lhs, rhs))
            term = dot(left, right, 1)
            at, update = (group, zero), build.op("add", window(result, group, zero, result.dims[1]), term)
        else:
            rows = dot(window(lhs, zero, top, tile), window(rhs, group, zero, rhs.dims[1]), 2)
            at, update = (zero, top), own_rows(rows, window(result, zero, top, tile))
        return [build.op("dynamic-update-slice", result, update, *at, zero), lhs, rhs, *table]

    initial = [build.full(dtype, product.result.sizes, 0), lhs, rhs, *_table_of_tiles(product, tile)]
    return build.reshape(build.convert(build.repeat(product.most_tiles(tile), initial, step)[0], op.dtype), op.dims)


def _table_of_tiles(product: RaggedProduct, tile: int) -> Sequence[Instruction]:
    """Gives, for each turn, its group, its first row and the row after its last."""
    dims = (product.most_tiles(tile), product.groups)
    starts, ends = (build.convert(build.apply("minimum", x, product.length), "s32") for x in _bounds(product.sizes))
    counts = build.apply("divide", build.apply("add", build.op("subtract", ends, starts), tile - 1), tile)
    turn, bounds = build.iota("s32", dims, 0), (build.convert(x, "s32") for x in _bounds(counts))
    first_turns, end_turns, starts, ends = (build.broadcast(x, dims, [1]) for x in (*bounds, starts, ends))
    firsts = build.op("add", starts, build.apply("multiply", build.op("subtract", turn, first_turns), tile))
    columns = build.iota("s32", dims, 1), firsts, build.op("minimum", build.apply("add", firsts, tile), ends)
    is_own = _between(turn, first_turns, end_turns)
    return [build.total(build.apply("select", is_own, column, 0), [1]) for column in columns]


def _dense(op: Instruction) -> Instruction:
    """Makes a dot over a copy of the left operand for each group, in which the other groups' rows are zero."""
    (lhs, rhs, sizes), numbers, (ragged,) = op.operands, dot_dimensions(op), op.attrs["lhs_ragged_dims"]
    rank, dims = lhs.shape.rank, lhs.dims + sizes.dims[-1:]
    if ragged in numbers.lhs_batch:
        return _dot(op, lhs, rhs, numbers, op.dtype)
    along = [*outside_ragged(numbers, rank, ragged)[: sizes.shape.rank - 1], rank]
    in_group = _between(build.iota("s64", dims, ragged), *(build.broadcast(x, dims, along) for x in _bounds(sizes)))
    copies = build.apply("select", in_group, build.broadcast(lhs, dims, range(rank)), 0)
    if ragged not in numbers.lhs_contracting:
        return _dot(op, copies, rhs, over_groups(numbers, rank, op.attrs["rhs_group_dims"]), op.dtype)
    group = rank - len(numbers.lhs_contracting)
    return build.transpose(_dot(op, copies, rhs, numbers, op.dtype), (group, *other_dimensions(op.shape.rank, [group])))


def _bounds(sizes: Instruction) -> tuple[Instruction, Instruction]:
    """Gives where each group starts and ends. A negative size counts as zero."""
    sizes = build.apply("maximum", build.convert(sizes, "s64"), 0)
    sums = Cumulation(combiner("add", "s64"), [build.constant("s64", 0)], sizes.shape.rank - 1, reverse=False)
    (ends,) = sums.of([sizes])
    return build.op("subtract", ends, sizes), ends


def _between(x: Instruction, first: Instruction, end: Instruction) -> Instruction:
    return build.op("and", build.compare(x, "GE", first), build.compare(x, "LT", end))


def _dot(op: Instruction, lhs: Instruction, rhs: Instruction, numbers: DotDimensions, dtype: str) -> Instruction:
    shape = Shape(dtype, dot_result(lhs.dims, rhs.dims, numbers))
    named = {f"{name}_dims": value for name, value in numbers._asdict().items()}
    precision = {name: op.attrs[name] for name in ("operand_precision", "algorithm")}
    return build.op("dot", lhs, rhs, shape=shape, **precision, **named)
