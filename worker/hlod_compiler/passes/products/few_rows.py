"""Products of few rows become fusions, together with what makes their operands and what follows their results.

A dot's wave is the most such dots on any path to it, itself included. A fusion holds dots of one wave and reads only
values of earlier waves, so it cannot make a cycle.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.fusion.costs import is_slow
from hlod_compiler.passes.fusion.scheduled import scheduled_fusion
from hlod_compiler.passes.fusion.spaces import Reduction, is_relabelling, reduction_of
from hlod_compiler.passes.library_calls.views import view_of
from hlod_compiler.passes.matrices import FEW_ROWS, Product, half_holding
from hlod_compiler.passes.products.neighbours import Neighbours, Test, is_per_element
from hlod_compiler.passes.products.quantised import is_worth_a_call
from hlod_targets import Target

_MOST_ROWS, _MOST_SCALAR_ROWS = 32, 16  # with the tensor cores and without
_MOST_FREE_ROWS = 4  # whose scalar arithmetic hides behind the loads
_MOST_SIBLINGS = 4
_LEAST_DEPTH, _LEAST_PLAIN_DEPTH, _LEAST_COLUMNS = 64, 256, 16
_LEAST_WEIGHTS, _LEAST_PLAIN_WEIGHTS = 1 << 15, 1 << 17  # elements; a smaller product is not worth compiling a kernel
_LONGEST_DEPTH, _COLUMNS_FOR_ANY_DEPTH = 1 << 14, 2048  # blocks do not split the depth, so the columns must fill a GPU
_MOST_RECOMPUTED = 1 << 16  # elements of x that a multiprocessor computes in about the time of one more launch
_COLUMNS_A_BLOCK = 64


def has_few_rows(op: Instruction) -> bool:
    """Says whether an op is a dot of the sizes and types that the schedule is for."""
    if op.opcode != "dot":
        return False
    product = Product.of(op)
    batch, rows, depth, columns = product.sizes
    return (
        0 < rows <= _MOST_ROWS
        and depth >= _LEAST_DEPTH
        and columns >= _LEAST_COLUMNS
        and batch * depth * columns >= _LEAST_WEIGHTS
        and (depth <= _LONGEST_DEPTH or batch * columns >= _COLUMNS_FOR_ANY_DEPTH)
        and product.factor_type is not None
    )


def fuse_few_rows(computation: Computation, target: Target) -> None:
    _prepare_dots(computation)
    neighbours = Neighbours(computation, target)
    products = {op: Product.of(op) for op in computation.find("dot") if _suits(op)}
    waves = _waves(computation, neighbours.order, products)
    fusions = [(group[0].dot, *_gather(neighbours, group, waves, target)) for group in _siblings(products, waves)]
    for dot, roots, inside in fusions:
        inputs = {x for op in inside for x in op.operands if x not in inside}
        results = scheduled_fusion(FEW_ROWS, roots, inputs)
        for made in postorder(results, inputs):
            made.location = dot.location
        for root, result in zip(roots, results, strict=True):
            root.become(result)
            root.location = dot.location


def _suits(op: Instruction) -> bool:
    """Says whether our kernel takes a dot. A library keeps those that it reads as they lie and is likely faster at."""
    if not has_few_rows(op):
        return False
    product = Product.of(op)
    (batch, rows, depth, columns), on_tensor_cores = product.sizes, product.factor_type in ("bf16", "f16")
    if not _suits_a_library(product):
        return on_tensor_cores or rows <= _MOST_SCALAR_ROWS
    is_large = batch == 1 and depth >= _LEAST_PLAIN_DEPTH and depth * columns >= _LEAST_PLAIN_WEIGHTS
    has_vectors = product.weights.array.dims[-1] % 2 == 0
    return is_large and has_vectors and (on_tensor_cores or rows <= _MOST_FREE_ROWS)


def _suits_a_library(product: Product) -> bool:
    source, strided = view_of(product.weights.array)
    if is_per_element(source):
        return False
    if product.factor_type != "s32":
        return source.dtype == product.factor_type
    stack = strided.matrices(product.weights.grouping)
    lies_well = source.dtype == product.x.array.dtype == "s8" and stack is not None and stack.is_contiguous(1)
    return lies_well and is_worth_a_call(*product.sizes)


def _prepare_dots(computation: Computation) -> None:
    users = computation.users()
    for dot in filter(has_few_rows, computation.find("dot")):
        has_siblings = sum(user.opcode == "dot" for user in users[Product.of(dot).x.array]) > 1
        _skip_widening(dot)
        if dot is not computation.root and not has_siblings:
            _split_by_columns(dot, users[dot])


def _skip_widening(dot: Instruction) -> None:
    """Turns an f32 dot of widened halves into a dot of the halves, which has the same terms and suits tensor cores."""
    sources = tuple(x.operands[0] if x.opcode == "convert" and x.dtype == "f32" else x for x in dot.operands)
    if dot.dtype == "f32" and half_holding(*(x.dtype for x in sources)):
        dot.operands = sources


def _split_by_columns(dot: Instruction, users: Sequence[Instruction]) -> None:
    """Makes each slice of the result a product of its own, so that a gate can meet what it gates in one thread."""
    if not 1 < len(users) <= _MOST_SIBLINGS or any(user.opcode != "slice" for user in users):
        return
    product = Product.of(dot)
    weights, own, sliced = product.weights.array, product.weights.grouping[2][0], product.result.grouping[2][0]
    pieces = {}
    for user in users:
        start, limit, _ = user.attrs["slice"][sliced]
        operands = [build.slice_along(x, own, start, limit) if x is weights else x for x in dot.operands]
        dims = (*dot.dims[:sliced], limit - start, *dot.dims[sliced + 1 :])
        pieces[user] = dot.copy(operands, Shape(dot.dtype, dims))
    ranges = sorted(user.attrs["slice"][sliced] for user in users)
    are_apart = all(first.limit <= second.start for first, second in pairwise(ranges))
    if are_apart and _suits(dot) and all(user.dims == piece.dims and _suits(piece) for user, piece in pieces.items()):
        for user, piece in pieces.items():
            user.become(piece)


def _waves(
    computation: Computation, order: Sequence[Instruction], products: Mapping[Instruction, Product]
) -> dict[Instruction, int]:
    waves: dict[Instruction, int] = {}
    earlier_effect = {later: earlier for earlier, later in pairwise(computation.effects)}
    for op in order:
        wave = waves[earlier_effect[op]] if op in earlier_effect else 0
        for operand in op.operands:
            if waves[operand] > wave:
                wave = waves[operand]
        waves[op] = wave + (op in products)
    return waves


def _siblings(products: Mapping[Instruction, Product], waves: Mapping[Instruction, int]) -> Iterator[list[Product]]:
    """Gives the products that multiply the same rows, a few at a time, and the earlier waves first."""
    groups: dict[Hashable, list[Product]] = defaultdict(list)
    for dot in sorted(products, key=waves.__getitem__):
        product = products[dot]
        groups[waves[dot], product.x, product.is_transposed, product.factor_type].append(product)
    for group in groups.values():
        yield from (group[first : first + _MOST_SIBLINGS] for first in range(0, len(group), _MOST_SIBLINGS))


def _gather(
    neighbours: Neighbours, group: Sequence[Product], waves: Mapping[Instruction, int], target: Target
) -> tuple[list[Instruction], set[Instruction]]:
    """Gives the results of the fusion for some siblings, and all of its ops."""
    dots = [product.dot for product in group]
    epilogue = neighbours.claim_epilogue(dots, lambda x: waves[x] < waves[dots[0]])
    inside = set(epilogue)
    roots = [op for op in epilogue if neighbours.is_read_beyond(op, inside)]
    weights = [product.weights.array for product in group]
    addends = [x for op in epilogue if op not in dots for x in op.operands]
    inside |= neighbours.producers(weights, inside, is_per_element, lambda op: neighbours.costs.is_cheap(op))
    inside |= neighbours.producers(addends, inside, is_per_element)
    x = group[0].x.array
    prologue = neighbours.producers([x], inside, _in_a_norm(group[0]))
    if _recomputed(group, target) * _times_the_bytes(prologue, x) > _MOST_RECOMPUTED:
        prologue = neighbours.producers([x], inside, is_relabelling)
    return roots, inside | prologue


def _times_the_bytes(prologue: set[Instruction], x: Instruction) -> int:
    """Says how many times the bytes of x it takes to compute x."""
    reads = {operand for op in prologue for operand in op.operands} - prologue
    nbytes = sum(op.shape.nbytes * min(op.shape.size, x.shape.size) // max(op.shape.size, 1) for op in reads)
    return max(nbytes // x.shape.nbytes, 1)


def _recomputed(group: Sequence[Product], target: Target) -> int:
    """Gives about how many elements of x a multiprocessor goes through, since each block needs all of its rows."""
    batch, rows, depth, _ = group[0].sizes
    blocks = batch * sum(columns for *_, columns in {product.sizes for product in group}) // _COLUMNS_A_BLOCK
    return rows * depth * max(blocks // target.multiprocessors, 1)


def _in_a_norm(product: Product) -> Test:
    """Gives a test for what every block can afford: reductions of whole rows, and little work for each element."""
    batch, rows, depth, _ = product.sizes
    whole_rows = Reduction.of((rows, depth), [1]) if batch == 1 else None

    def takes(op: Instruction) -> bool:
        if op.opcode == "reduce":
            return op.shape.is_array and whole_rows is not None and reduction_of(op) == whole_rows
        if op.opcode in ELEMENTWISE:
            return op.shape.size <= rows or not is_slow(op)
        return is_per_element(op) and (op.opcode != "transpose" or is_relabelling(op))

    return takes
