"""Loops and branches as jumps within a CallList, so that they nest, and run with no Python between their turns.

A `while` whose body has n rows takes n + 2 rows. A jump counts rows from its own:

    on_flag first: 1 if it is set, else n + 2
    the body
    on_flag again: -n if it is set, else 1
"""

import itertools
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from hlod_runtime.devices.calls import Buffer, CountedLoop, Flow, Switch, WhileLoop
from hlod_runtime.devices.host import linker, native
from hlod_runtime.devices.host.native import CallList, Function

_DECISIONS = ("always", "on_flag", "on_count", "on_predicate", "on_index")


def as_call_list(flow: Flow) -> CallList | None:
    """Returns None if some of the work needs Python, as a kernel that several threads share does."""
    bodies = [[action for action in body if isinstance(action, CallList)] for body in flow.bodies]
    if list(map(len, bodies)) != list(map(len, flow.bodies)):
        return None
    lists = [CallList.joined(body) for body in bodies]
    if isinstance(flow, Switch):
        return _switch(flow, lists)
    return _while(flow, *lists) if isinstance(flow, WhileLoop) else _counted(flow, *lists)


def _while(loop: WhileLoop, body: CallList) -> CallList:
    enter = _jump("on_flag", loop.first, loop.stop, 1, len(body.rows) + 2)
    return CallList.joined([enter, body, _jump("on_flag", loop.again, loop.stop, -len(body.rows), 1)])


def _counted(loop: CountedLoop, body: CallList) -> CallList:
    turns = np.zeros(1, np.int64)
    enter = _jump("on_count", turns, loop.trips, loop.stop, 1, len(body.rows) + 2)
    repeat = _jump("on_count", turns, loop.trips, loop.stop, -len(body.rows), 1)
    return CallList.joined([native.clear(turns), enter, body, repeat])


def _switch(switch: Switch, branches: Sequence[CallList]) -> CallList:
    """Lays out a choice among branches, each of which ends in a jump past the last."""
    *starts, end = itertools.accumulate((len(branch.rows) + 1 for branch in branches), initial=1)
    decision = "on_predicate" if switch.is_predicate else "on_index"
    lists = [_jump(decision, switch.index, len(branches) - 1, np.array(starts, np.int64))]
    for start, branch in zip(starts, branches, strict=True):
        lists += [branch, _jump("always", end - start - len(branch.rows))]
    return CallList.joined(lists)


def _jump(decision: str, *arguments: int | Buffer | np.ndarray[Any, Any]) -> CallList:
    words = [x if isinstance(x, int) else x.address if isinstance(x, Buffer) else x.ctypes.data for x in arguments]
    return CallList.jump(_decisions()[decision], *words, owners=arguments)


@cache
def _decisions() -> dict[str, Function]:
    library = linker.link(native.assemble(files(__package__).joinpath("control.ll").read_text()), *_DECISIONS)
    return {name: Function(library[name], library) for name in _DECISIONS}
