"""The walk over a program's ops. What each op means is in its family's table of handlers."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from hlod_ir.core import Op, Value, symbols
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import operands_of
from hlod_runtime.bundle import BadBundle, Bundle
from hlod_runtime.devices.base import Communicator, Device
from hlod_runtime.devices.calls import Action
from hlod_runtime.plans.cache import PlanCache
from hlod_runtime.program.steps import Block, RunState, Step

T = TypeVar("T")


@dataclass(frozen=True)
class BindContext:
    """What one replica's program is bound to."""

    bundle: Bundle
    devices: Sequence[Device]  # of all replicas
    replica: int
    plans: PlanCache
    communicators: dict[tuple[int, ...], Sequence[Communicator]]  # by group; the replicas share them
    state: RunState
    loaded: dict[Hashable, Any] = field(default_factory=dict)  # what a program's bindings on one device share


class Fields:
    """An op's attributes and the values of its operands, by the names in its form.

    Chains, streams and the handles that devices keep for themselves are None. A scalar is a Python number, or, where
    it is known only during a run, a function that reads it.
    """

    def __init__(self, op: Op, values: Mapping[Value, Any]) -> None:
        self.op = op
        vars(self).update(op.attrs)
        for name, operand in operands_of(op).items():
            many = isinstance(operand, Sequence)
            setattr(self, name, [values[each] for each in operand] if many else values[operand])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.op.name} has no {name}")


# Returns the op's result, or a list if the op's form leaves their number open.
Handler = Callable[["Binder", Fields], Any]


class Binder:
    def __init__(self, module: Op, context: BindContext, handlers: Mapping[str, Handler]) -> None:
        self.context, self.state = context, context.state
        self.device = context.devices[context.replica]
        self._functions, self._handlers = symbols(module), handlers
        self.steps: list[Step] = []  # so far, of the block that is being bound
        self._callers: list[str] = []
        self._op: Any = None  # the Fields of the op that is being bound
        self._made: dict[Hashable, Any] = {}

    def block(self, name: str, arguments: Sequence[Any]) -> tuple[Block, list[Any]]:
        """Binds the function's steps as a block of their own, and returns it with the function's results."""
        outer, self.steps = self.steps, []
        results = self.inline(name, arguments)
        steps, self.steps = self.steps, outer
        return Block(steps, self.device, self.state), results

    def inline(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Adds the function's steps to the block that is being bound, and gives its results."""
        function = self._functions.get(name)
        if function is None or len(arguments) != len(function.body.arguments) or name in self._callers:
            raise BadBundle(f"the program has no function @{name} that can be called here with {len(arguments)} values")
        *ops, last = function.body.ops or [function]
        if last.name != "tfrt.return":
            raise BadBundle(f"@{name} does not end in tfrt.return")
        values = dict(zip(function.body.arguments, arguments, strict=True))
        self._callers.append(name)
        for op in ops:
            values.update(zip(op.results, self._bind(op, values), strict=True))
        self._callers.pop()
        return [values[operand] for operand in last.operands]

    def enqueue(self, action: Action, name: str | None = None, *, mergeable: bool = True) -> None:
        """Adds work for the device. It is profiled under the op's name unless it has its own."""
        self.steps.append(Step(action, name or self._op.op.name.removeprefix("tfrt_gpu."), mergeable, self._op))

    def on_host(self, action: Action) -> None:
        """Adds a step that decides something, or waits for the device."""
        self.steps.append(Step(action, None, mergeable=False, source=self._op))

    def returned_by(self, name: str) -> Sequence[Value]:
        """Returns the results of a function that has been bound."""
        return self._functions[name].body.ops[-1].operands

    @cached_property
    def uses(self) -> Counter[Value]:
        """Counts how many times each value of the program is an operand."""
        return Counter(value for each in self._functions.values() for op in each.walk() for value in op.operands)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def load_once(self, key: Hashable, load: Callable[[], T]) -> T:
        """Returns a kernel or a constant, which is loaded once however often the program is bound."""
        if key not in self.context.loaded:
            self.context.loaded[key] = load()
        loaded: T = self.context.loaded[key]
        return loaded

    def file(self, path: str) -> bytes:
        require(path in self.context.bundle.files, f"the bundle has no file {path!r}")
        return self.context.bundle.files[path]

    def _bind(self, op: Op, values: Mapping[Value, Any]) -> list[Any]:
        try:
            require(op.name in self._handlers, "this op cannot be run")
            outer, self._op = self._op, Fields(op, values)
            result = self._handlers[op.name](self, self._op)
            self._op = outer
            results = result if isinstance(result, list) else [result]
            require(len(results) == len(op.results), f"it gives {len(results)} results, not {len(op.results)}")
        except Fault as fault:
            raise BadBundle(f"line {op.location.line} of the program: {op.name}: {fault}") from fault
        return results


def nothing(binder: Binder, op: Fields) -> None:
    """Handles an op that makes a library's handle. There is nothing to do, since the device keeps its own."""
