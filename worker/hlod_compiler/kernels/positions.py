"""Turns symbolic positions into values in a kernel, and values into positions."""

from collections.abc import Callable, Sequence

from hlod_compiler.kernels.builder import Builder
from hlod_compiler.kernels.indices import Atom, Confined, Digit, Index, variable
from hlod_compiler.kernels.numbers import Element, Number, loop
from hlod_ir.types import INDEX

_MOST_UNROLLED = 4


def number_of(builder: Builder, index: Index) -> Number:
    found: Number | None = builder.known.get(index)
    if found is None:
        builder.largest_index = max(builder.largest_index, index.high - min(index.low, 0), abs(index.constant))
        # What is the same in every lane is summed first, as scalars.
        constant = index.constant
        for atom, factor in sorted(index.terms, key=lambda term: term[0].lanes):
            number, offset = _without_offset(_number_of_atom(builder, atom), atom.high)
            term, constant = number if factor == 1 else number * factor, constant + offset * factor
            found = found + term if found else term
        if found is None or constant:
            found = found + constant if found else Number.of(builder, constant, "index")
        builder.known[index] = found
    return found


def _without_offset(number: Number, high: int) -> tuple[Number, int]:
    """Splits `x + constant` in two, so that a position's constants are added last, and become its address's offset.

    A thread that takes `x`, `x + 256` and `x + 512` then computes one address. The constant must be at most `high`,
    the number's greatest value, or `x` could be large enough to overflow.
    """
    if (op := number.value.op) and op.name == "arith.addi":
        offset = number.holding(op.operands[1]).constant
        if offset is not None and 0 < offset <= high:
            return number.holding(op.operands[0]), int(offset)
    return number, 0


def _number_of_atom(builder: Builder, atom: Atom) -> Number:
    if isinstance(atom, Confined):
        number = number_of(builder, atom.base)
        number = number.max(0) if atom.base.low < 0 else number
        return number.min(atom.high) if atom.base.high > atom.high else number
    if isinstance(atom, Digit):
        number = number_of(builder, atom.base)
        number = number.apply("arith.divui", atom.divisor) if atom.divisor > 1 else number
        return number.apply("arith.remui", atom.modulus) if atom.modulus else number
    return Number(
        builder, atom.value or builder.from_lanes([builder.constant(n, INDEX) for n in range(atom.lanes)]), "index"
    )


def opaque(builder: Builder, index: Index, size: int, known: bool = False) -> Index:
    """Turns an index into one variable, so that whatever is derived from it simplifies back to it.

    It is confined to [0, size), unless it is `known` to lie there.
    """
    return variable(number_of(builder, index if known else index.confined(size)).value, size)


def lies_in(builder: Builder, index: Index, size: int) -> Number:
    """Says whether an index is in [0, size). That is one answer for all lanes, where they cannot differ."""
    if index.low >= size or index.high < 0 or size <= 0:
        return Number.of(builder, False, "pred")
    if index.low >= 0 and index.high < size:
        return Number.of(builder, True, "pred")
    if size % index.lanes == 0 and (chunk := index.chunk()):
        return lies_in(builder, chunk, size // index.lanes)
    builder.largest_index = max(builder.largest_index, size)
    return number_of(builder, index).apply("arith.cmpi", size, dtype="pred", predicate="ult")


def is_zero(builder: Builder, index: Index) -> Number:
    return lies_in(builder, index, 1)


def clamped(start: Number, size: int) -> Index:
    """Turns an integer from the program's data into an index, by clamping it to [0, size)."""
    if start.constant is not None:
        value = int(start.constant) % (1 << start.bits) if start.kind == "unsigned" else int(start.constant)
        return Index((), min(max(value, 0), size - 1))
    wide = _wide_enough(start, size)
    return variable((wide.max(0) if wide.kind == "signed" else wide).min(size - 1).resized("index").value, size)


def is_below(start: Number, size: int) -> Number:
    """Says whether an integer from the program's data is in [0, size)."""
    return _wide_enough(start, size).apply("arith.cmpi", size, dtype="pred", predicate="ult")


def _wide_enough(start: Number, size: int) -> Number:
    return start.resized(f"{start.dtype[0]}{max(start.bits, 32 if size < 1 << 31 else 64)}")


def fold(
    builder: Builder,
    count: int,
    initial: Sequence[Element],
    step: Callable[[Index, list[Element]], Sequence[Element]],
    lanes: int = 1,
    unrolled: int = _MOST_UNROLLED,
) -> list[Element]:
    """Calls `step(position, elements)` for each position below `count`."""
    if count > unrolled:
        end = number_of(builder, Index((), count))
        return loop(end, initial, lambda counter, carried: step(variable(counter.value, count), carried), lanes)
    elements = list(initial)
    for position in range(count):
        elements = list(step(Index((), position), elements))
    return elements


def repeat(builder: Builder, count: int, body: Callable[[Index], None], unrolled: int = 1) -> None:
    def step(position: Index, _: list[Element]) -> list[Element]:
        body(position)
        return []

    fold(builder, count, [], step, unrolled=unrolled)


def repeat_in_groups(builder: Builder, count: int, body: Callable[[Index], None], most: int) -> None:
    """Works like `repeat`, with up to `most` turns written out in a loop that ptxas will not unroll any further."""
    group = max(n for n in range(1, most + 1) if count % n == 0)

    def step(counter: Number, _: list[Element]) -> list[Element]:
        first = variable(counter.value, count // group) * group
        repeat(builder, group, lambda turn: body(first + turn), group)
        return []

    loop(Number.of(builder, count // group, "index"), [], step, rolled=True)
