"""Finds the loops and branches that a device can run by itself, with no Python between their turns.

The program spells both as the host would run them. A condition is a copy to the host, a wait and a load, and a counted
loop adds one to an integer and compares it. Here those spellings are read back, so stored bundles need no change.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from hlod_ir.core import Op, Value
from hlod_runtime.devices.calls import Action, Buffer, CountedLoop, Flow, Switch, WhileLoop, in_order
from hlod_runtime.program.binder import Binder, Fields
from hlod_runtime.program.scalars import Expression
from hlod_runtime.program.steps import Block, Step

_READ_BACK = ["tfrt_gpu.mem.copy", "tfrt_gpu.stream.synchronize", "tfrt_gpu.mem.load"]
_MOST_TURNS = (1 << 63) - 1


def add_loop(
    binder: Binder, op: Fields, body: Block, carried: Sequence[Any], returned: Sequence[Any], run: Action
) -> None:
    """Adds the step of a `tfrt.while`. `run` drives it from the host, and `returned` is what its body gives."""
    counters = [place for place, result in enumerate(op.op.results) if result.type.kind == "int"]
    if not counters:
        first = _read_back(binder, binder.steps, op.op.operands[0])
        again = _read_back(binder, body.steps, binder.returned_by(op.callee.name)[-1])
        if first and again and (work := _device_work(body.steps[: -len(_READ_BACK)])) is not None:
            _add(binder, WhileLoop(work, first, again, _stop_flag(binder)), run, len(_READ_BACK))
            return
    elif len(counters) == 1 and not binder.uses[op.op.results[place := counters[0]]]:
        trips = _trip_count(op.condition, op.arguments[place], carried[place], returned[place], returned[-1])
        if trips is not None and (work := _device_work(body.steps)) is not None:
            _add(binder, CountedLoop(work, trips, _stop_flag(binder)), run)
            return
    binder.on_host(run)


def add_switch(binder: Binder, op: Fields, branches: Sequence[Block], run: Action) -> None:
    """Adds the step of a `tfrt.case`. `run` chooses on the host."""
    index = _read_back(binder, binder.steps, op.op.operands[0])
    work = [each for branch in branches if (each := _device_work(branch.steps)) is not None]
    if index and len(work) == len(branches):
        _add(binder, Switch(work, index), run, len(_READ_BACK))
    else:
        binder.on_host(run)


def _add(binder: Binder, flow: Flow, run: Action, replaced: int = 0) -> None:
    """Offers the flow to the device. If it accepts, the last `replaced` steps run only when the host drives."""
    kept = len(binder.steps) - replaced
    from_host = in_order([*(step.action for step in binder.steps[kept:]), run])
    if on_device := binder.device.control_flow(flow, from_host):
        binder.steps[kept:] = [Step(from_host, None, mergeable=True, on_device=on_device)]
    else:
        binder.on_host(run)


def _device_work(steps: Sequence[Step]) -> list[Action] | None:
    """Returns None if a step needs the host."""
    return [step.fastest for step in steps] if all(step.mergeable for step in steps) else None


def _read_back(binder: Binder, steps: Sequence[Step], scalar: Value) -> Buffer | None:
    """Returns the scalar's place on the device, if the last steps do nothing but fetch it for its one user."""
    ops = [step.source for step in steps[-len(_READ_BACK) :] if step.source]
    if [each.op.name for each in ops] != _READ_BACK:
        return None
    copy, _, load = ops
    staging = load.op.operands[0]
    is_private = staging.op and staging.op.name == "tfrt_gpu.mem.allocate_host" and binder.uses[staging] == 2
    if is_private and copy.op.operands[0] is staging and not copy.source.on_host and _origin(binder, scalar) is load.op:
        source: Buffer = copy.source
        return source.view(0, -(-scalar.type.bits // 8))
    return None


def _origin(binder: Binder, value: Value) -> Op | None:
    """Returns the op that makes a value, looking into calls, or None if the value has other users on its way."""
    while binder.uses[value] == 1 and value.op:
        if value.op.name != "tfrt.call":
            return value.op
        value = binder.returned_by(value.op.attrs["callee"].name)[value.op.results.index(value)]
    return None


def _trip_count(first: Any, start: Any, counter: Callable[[], int], following: Any, again: Any) -> int | None:
    """Returns the turns of a loop that starts from constants and adds one up to a constant, and otherwise None."""
    if callable(first) or callable(start) or following != Expression(operator.add, counter, 1):
        return None
    if not isinstance(again, Expression) or again[:2] != (operator.lt, following) or callable(again.rhs):
        return None
    return min(max(1, again.rhs - int(start)), _MOST_TURNS) if first else 0


def _stop_flag(binder: Binder) -> Buffer:
    if binder.state.stop_flag is None:
        binder.state.stop_flag = binder.device.allocate_host(4)
    return binder.state.stop_flag
