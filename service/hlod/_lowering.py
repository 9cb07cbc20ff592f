"""Lowers what JAX has traced, for a platform whose ops hlod has."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from hlod._errors import error_of
from hlod_schemas.problems import Diagnostic, ErrorCode, Failure

# By the names of JAX's primitives.
_CALLBACKS = {
    "debug_print": "jax.debug.print",
    "debug_callback": "jax.debug.callback",  # which jax.debug.breakpoint uses too
    "pure_callback": "jax.pure_callback",
    "io_callback": "io_callback",
    "buffer_callback": "buffer_callback",
}


def lower(traced: Any) -> Any:
    """Returns JAX's `Lowered`, or raises InvalidModule if the function calls back into Python."""
    equations = list(_equations(traced.jaxpr, set()))
    exports = [each.params["exported"] for each in equations if each.primitive.name == "call_exported"]
    try:
        return _lowered(traced, exports)
    except Exception:
        # A callback whose result is never used is dropped, so it is a fault only if the lowering fails.
        faults = dict.fromkeys(_refusal(each) for each in equations if each.primitive.name in _CALLBACKS)
        if not faults:
            raise
    raise error_of(Failure.from_diagnostics(ErrorCode.INVALID_MODULE, list(faults)).problem)


def _lowered(traced: Any, exports: list[Any]) -> Any:
    platforms, devices = (_platform(exports),), max((each.nr_devices for each in exports), default=1)
    try:
        return traced.lower(lowering_platforms=platforms)
    except ValueError:
        if devices == 1:
            raise
    # JAX calls an export only on as many devices as it was made for, and NumPy arguments are on one.
    donated = tuple(number for number, each in enumerate(jax.tree.leaves(traced.args_info)) if each.donated)
    whole = NamedSharding(AbstractMesh((devices,), ("devices",)), PartitionSpec())  # type: ignore[no-untyped-call]
    flat = jax.jit(jaxpr_as_fun(traced.jaxpr), out_shardings=whole, keep_unused=True, donate_argnums=donated)
    return flat.trace(*traced.jaxpr.in_avals).lower(lowering_platforms=platforms)


def _platform(exports: list[Any]) -> str:
    """Chooses `cuda` whatever the target, since JAX's lowering for the CPU calls LAPACK routines that only XLA has.

    A function that calls an export can only be lowered for one of that export's platforms.
    """
    any_platform = jax.export.DisabledSafetyCheck.platform()
    allowed = [each.platforms for each in exports if any_platform not in each.disabled_safety_checks]
    return next((name for name in ("cuda", "tpu", "cpu", "rocm") if all(name in each for each in allowed)), "cuda")


def _equations(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the equations of a jaxpr, and of those in its loops, branches and calls."""
    if isinstance(value, tuple | list):
        for each in value:
            yield from _equations(each, seen)
    elif hasattr(value, "eqns") and id(value) not in seen:
        seen.add(id(value))
        for equation in value.eqns:
            yield equation
            yield from _equations(list(equation.params.values()), seen)


def _refusal(equation: Any) -> Diagnostic:
    place = source_info_util.summarize(equation.source_info)
    return Diagnostic(
        message=f"{_CALLBACKS[equation.primitive.name]}{f' at {place}' if place else ''} calls back into Python, which "
        "a program that hlod runs cannot do. Return the value from the function, and print or use it outside"
    )
