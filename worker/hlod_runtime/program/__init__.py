"""Binds a tfrt_gpu program: walks it once, with real addresses, and keeps the actions that every run replays."""

from collections.abc import Sequence

from hlod_ir.core import Op
from hlod_ir.diagnostics import InvalidModule
from hlod_ir.garbage import without_garbage_collection
from hlod_ir.parser import parse_module
from hlod_runtime.bundle import BadBundle, Bundle
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.program import (
    attention,
    blas,
    collectives,
    control,
    dnn,
    feeds,
    fft,
    kernels,
    library_calls,
    memory,
    solver,
)
from hlod_runtime.program.binder import BindContext, Binder, Handler
from hlod_runtime.program.steps import Block

HANDLERS: dict[str, Handler] = {
    name: handler
    for family in (attention, blas, collectives, control, dnn, feeds, fft, kernels, library_calls, memory, solver)
    for name, handler in family.HANDLERS.items()
}


def parse(bundle: Bundle) -> Op:
    try:
        with without_garbage_collection():
            return parse_module(bundle.program, verify=True)
    except InvalidModule as error:
        raise BadBundle(f"the program cannot be read: {error}") from error


def bind(module: Op, context: BindContext, arguments: Sequence[Buffer]) -> Block:
    binder = Binder(module, context, HANDLERS)
    manifest = context.bundle.manifest
    for argument, buffer in zip(manifest.arguments, arguments, strict=True):
        if argument.parameter is None:
            memory.zero_if_needed(binder, buffer)
    chain = stream = None
    binder.inline(manifest.entry, [chain, stream, *arguments])
    return Block(binder.steps, binder.device, binder.state)
