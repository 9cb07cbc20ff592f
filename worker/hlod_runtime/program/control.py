"""The `tfrt` ops: scalars on the host, calls and control flow."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from hlod_ir.diagnostics import require
from hlod_ir.dialects.tfrt import CONSTANT_TYPES
from hlod_ir.types import I1
from hlod_runtime.program import offload
from hlod_runtime.program.binder import Binder, Fields, Handler
from hlod_runtime.program.scalars import Expression, Reader, Variable, reader


def _arithmetic(function: Callable[[int, int], int], binder: Binder, op: Fields) -> int | Expression:
    expression = Expression(function, op.lhs, op.rhs)
    return expression if callable(op.lhs) or callable(op.rhs) else expression()


def _once(binder: Binder, op: Fields) -> list[Any]:
    return binder.once(op.callee, lambda: binder.inline(op.callee.name, op.arguments))


def _while(binder: Binder, op: Fields) -> list[Any]:
    """Binds a loop. The body is bound once, so only integers may differ from one iteration to the next."""
    variables = {place: Variable() for place, result in enumerate(op.op.results) if result.type.kind == "int"}
    carried = [variables.get(place, argument) for place, argument in enumerate(op.arguments)]
    body, returned = binder.block(op.callee.name, carried)
    require(len(returned) == len(carried) + 1, "the body must return the carried values and a condition")
    unchanged = all(place in variables or returned[place] == value for place, value in enumerate(carried))
    require(unchanged, "the body must return the buffers that it was given")
    first = [reader(scalar) for scalar in (op.condition, *(op.arguments[place] for place in variables))]
    following = [reader(returned[place]) for place in (-1, *variables)]
    state = binder.state

    def advance(readers: list[Reader]) -> int:
        goes_on, *values = (read() for read in readers)
        for variable, value in zip(variables.values(), values, strict=True):
            variable.value = value
        return goes_on

    def run() -> None:
        goes_on = advance(first)
        while goes_on:
            body()
            state.rendezvous.check()
            goes_on = advance(following)

    offload.add_loop(binder, op, body, carried, returned, run)
    return carried


def _case(binder: Binder, op: Fields) -> list[Any]:
    require(op.branches, "it needs a branch")
    branches, results = zip(*(binder.block(branch.name, op.arguments) for branch in op.branches), strict=True)
    require(all(returned == results[0] for returned in results), "the branches must all return the same values")
    index, is_predicate = reader(op.index), op.op.operands[0].type is I1

    def run() -> None:
        chosen = int(not index()) if is_predicate else index()
        branches[chosen if 0 <= chosen < len(branches) else -1]()

    offload.add_switch(binder, op, branches, run)
    return list(results[0])


HANDLERS: dict[str, Handler] = {
    **{f"tfrt.constant.{name}": lambda binder, op: op.value for name in CONSTANT_TYPES},
    "tfrt.add.i64": partial(_arithmetic, operator.add),
    "tfrt.less.i64": partial(_arithmetic, operator.lt),
    "tfrt.call": lambda binder, op: binder.inline(op.callee.name, op.arguments),
    "tfrt.once": _once,
    "tfrt.while": _while,
    "tfrt.case": _case,
}
