"""The op `dnn.attention`: our own kernel, or the library's call where a plan says that it is right and faster."""

import logging
from collections.abc import Mapping

from hlod_ir.diagnostics import require
from hlod_runtime.devices.attention import OWN_KERNEL
from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.engines import Plan, PlanRefused
from hlod_runtime.errors import OutOfMemory
from hlod_runtime.plans.attention import ATTENTION_SECONDS, TunableAttention
from hlod_runtime.plans.written import written_engine
from hlod_runtime.problems import ATTENTION_OP, read_attention
from hlod_runtime.program.binder import Binder, Fields, Handler

log = logging.getLogger(__name__)


def _attention(binder: Binder, op: Fields) -> None:
    tunable, plan = binder.once((ATTENTION_OP, repr(op.op.attrs)), lambda: _planned(binder, op))
    require(len(op.arguments) == len(tunable.arguments), f"its kernel takes {len(tunable.arguments)} buffers")
    buffers = {
        name: each.view(0, size) for (name, size), each in zip(tunable.nbytes.items(), op.arguments, strict=True)
    }
    own = tunable.own.bind(buffers)
    if plan and (call := _bound(binder, plan, buffers)):
        binder.enqueue(_WithFallback(call, own))
    else:
        binder.enqueue(own, tunable.kernel.launches["own"].name)


def _planned(binder: Binder, op: Fields) -> tuple[TunableAttention, Plan | None]:
    """Returns the op's problem, and the library's plan for it, or None where our kernel is to run."""
    device, bundle = binder.device, binder.context.bundle
    tunable = TunableAttention(device, read_attention(op.op), bundle.files)
    if not device.attention:
        return tunable, None
    try:
        written = written_engine(op.op, bundle.manifest, device)
        found = binder.context.plans.find_or_tune(tunable, ATTENTION_SECONDS, written)
    except (OutOfMemory, PlanRefused) as obstacle:
        log.warning("an attention is left untuned: %s", obstacle)
        return tunable, None
    return tunable, None if found.engine == OWN_KERNEL else found.plan


def _bound(binder: Binder, plan: Plan, buffers: Mapping[str, Buffer]) -> Action | None:
    try:
        return plan.bind(buffers, binder.device.workspace(plan.workspace_bytes))
    except (OutOfMemory, PlanRefused) as obstacle:
        log.warning("hlod's own attention runs in place of the library's: %s", obstacle)
        return None


class _WithFallback:
    """Our kernel takes over for good once the library's call has failed."""

    def __init__(self, call: Action, own: Action) -> None:
        self._chosen, self._own = call, own

    def __call__(self) -> None:
        try:
            self._chosen()
        except PlanRefused as refusal:
            log.warning("hlod's own attention runs in place of the library's: %s", refusal)
            self._chosen = self._own
            self._own()


HANDLERS: dict[str, Handler] = {ATTENTION_OP: _attention}
