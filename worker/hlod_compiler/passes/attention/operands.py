"""Moves the ops that make an attention kernel's operands into it, once the other passes have simplified them."""

from collections.abc import Callable
from functools import partial

from hlod_compiler.hlo.graph import Instruction, Module
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.passes.attention.forward import SCHEDULE
from hlod_compiler.passes.attention.region import Users
from hlod_compiler.passes.fusion.scheduled import absorb_producers, drop_unused_results, producers_of

_MOVES = frozenset(("reshape", "transpose", "broadcast", "slice", "dynamic-slice", "reverse"))
_CHEAP = frozenset(("convert", "add", "subtract", "multiply", "negate", "select"))
_MOST_WEIGHT = 48
_FEW_ROWS = 128  # with no more, each key is read by one block or two

Test = Callable[[Instruction], bool]


def absorb_operands(module: Module) -> None:
    for computation in module.sequences():
        fusions = [op for op in computation.find("fusion") if op.attrs["schedule"] == SCHEDULE]
        users = computation.users() if fusions else {}
        for fusion in fusions:
            drop_unused_results(fusion, users[fusion])
            tests = zip(fusion.operands, _tests(fusion, users), strict=True)
            absorb_producers(fusion, [_test_that_reads_least(operand, test) for operand, test in tests], _MOST_WEIGHT)


def _tests(fusion: Instruction, users: Users) -> list[Test]:
    """Says for each operand which ops may come in. That depends on how often the kernel reads each element."""
    body = fusion.attrs["calls"]
    dots = [op for op in body.instructions() if op.opcode == "dot"]
    (batch, rows, columns), cheap = dots[0].dims, partial(_is_cheap, users)
    tests: dict[Instruction, Test] = {dot.operands[0]: cheap for dot in dots}
    tests |= {dot.operands[1]: partial(_is_cheap_or_paged, users) if rows <= _FEW_ROWS else _is_move for dot in dots}
    return [tests.get(x, partial(_is_mask, batch * max(rows, columns))) for x in body.parameters]


def _test_that_reads_least(operand: Instruction, test: Test) -> Test:
    """Chooses between the test and moves alone. A mask is cheap to compute from positions, but not from random bits."""
    if any(op.opcode == "gather" for op in producers_of(operand, test, _MOST_WEIGHT)[0]):
        return test  # it reads no more than it gives, however large its pool of pages is
    return min(
        test, _is_move, key=lambda each: sum(x.shape.nbytes for x in producers_of(operand, each, _MOST_WEIGHT)[1])
    )


def _is_move(op: Instruction) -> bool:
    return op.opcode in _MOVES or (op.opcode == "constant" and not op.dims)


def _is_cheap(users: Users, op: Instruction) -> bool:
    """Says whether an op costs next to nothing, as a scale of the queries or the widening of a quantised cache does."""
    return _is_move(op) or (op.opcode in _CHEAP and op.shape.kind != "complex" and len(users[op]) == 1)


def _is_cheap_or_paged(users: Users, op: Instruction) -> bool:
    """Says whether an op is cheap or gathers whole rows. A paged cache is then read where it lies."""
    is_paging = op.opcode == "gather" and op.attrs["slice_sizes"][-1] == op.operands[0].dims[-1] > 1
    return _is_cheap(users, op) or (is_paging and len(users[op]) == 1)


def _is_mask(vector_size: int, op: Instruction) -> bool:
    """Says whether an op may be part of a mask or a bias. Floats that repeat along a row or a column stay outside."""
    if op.opcode not in ELEMENTWISE:
        return _is_move(op) or op.opcode == "iota"
    is_real = all(x.shape.kind != "complex" for x in (op, *op.operands))
    return is_real and (op.shape.kind != "float" or op.opcode == "convert" or op.shape.size > vector_size)
