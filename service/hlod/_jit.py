"""`hlod.jit`: JAX traces a function, and hlod compiles and runs it."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Unpack

import jax
import numpy as np

from hlod._client import Client, Options, with_emulation_target
from hlod._executable import Executable
from hlod._explicit_meshes import with_stated_shardings
from hlod._inputs import Uploaded
from hlod._lowering import lower


def jit(
    function: Callable[..., Any],
    client: Client | None = None,
    *,
    static_argnames: str | Collection[str] = (),
    emulate: bool = False,
    **options: Unpack[Options],
) -> "Jitted":
    """Wraps a function as `jax.jit` does, but hlod runs it and its results are NumPy arrays.

    It compiles once for each set of shapes and static values.
    """
    names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    return Jitted(function, client or Client(), names, emulate, with_emulation_target(options) if emulate else options)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A static argument, wrapped so that JAX does not trace it."""

    value: Hashable
    kind: type  # 1, 1.0 and True are equal, and trace differently


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Keys:
    """Random keys that a jitted function returns. To HLO they are plain integers."""

    bits: Any
    impl: Any = field(metadata={"static": True})


class Jitted:
    """A function that `hlod.jit` has wrapped."""

    def __init__(
        self, function: Callable[..., Any], client: Client, static: set[str], emulate: bool, options: Options
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._client, self._static, self._emulate, self._options = client, static, emulate, options
        self._signature = inspect.signature(function) if static else None
        if self._signature and (unknown := static - set(self._signature.parameters)):
            raise TypeError(f"static_argnames: the function has no parameter {min(unknown)!r}")
        self._traceable = jax.jit(_on_plain_arrays(function), keep_unused=True)
        self._executables: dict[object, Executable] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._with_statics(args, kwargs)
        traced = self._trace(arguments)
        inputs = [_concrete(leaf) for leaf in jax.tree.leaves(arguments)]
        leaves = with_stated_shardings(self._compiled(traced)(*inputs, emulate=self._emulate), traced, arguments)
        outputs = jax.tree.unflatten(traced.out_tree, leaves)
        return jax.tree.map(_with_keys, outputs, is_leaf=lambda node: isinstance(node, _Keys))

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Returns the executable for these arguments, which may be `jax.ShapeDtypeStruct`s.

        The executable takes their leaves, in order.
        """
        return self._compiled(self._trace(self._with_statics(args, kwargs)))

    def _with_statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature is None:
            return args, kwargs
        bound = self._signature.bind(*args, **kwargs)
        for name in self._static.intersection(bound.arguments):
            bound.arguments[name] = _Static(bound.arguments[name], type(bound.arguments[name]))
        return bound.args, bound.kwargs

    def _trace(self, arguments: Any) -> Any:
        return self._traceable.trace(*jax.tree.map(_abstract, arguments))

    def _compiled(self, traced: Any) -> Executable:
        """Compiles a trace once. JAX keeps its traces and knows when one is stale, so the jaxpr is the cache's key."""
        if traced.jaxpr not in self._executables:
            lowered = lower(traced)
            self._executables[traced.jaxpr] = self._client.compile(lowered, **self._options)
        return self._executables[traced.jaxpr]


def _on_plain_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = function(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})
        return jax.tree.map(_without_keys, results)

    call.__name__ = call.__qualname__ = getattr(function, "__name__", "function")  # it names the module
    return call


def _plain(argument: Any) -> Any:
    return argument.value if isinstance(argument, _Static) else argument


def _abstract(leaf: Any) -> Any:
    return leaf.array if isinstance(leaf, Uploaded) else leaf


def _concrete(leaf: Any) -> Any:
    """Converts an argument as JAX would. Without x64, for example, a float64 array goes as float32."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("hlod.jit must be outermost: apply jax.grad, jax.vmap and the like to the function inside it")
    if _is_keys(leaf):
        return jax.random.key_data(leaf)
    dtype = jax.typeof(_abstract(leaf)).dtype
    return leaf if isinstance(leaf, Uploaded) and leaf.dtype == dtype else np.asarray(leaf, dtype)


def _is_keys(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(leaf: Any) -> Any:
    return _Keys(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if _is_keys(leaf) else leaf


def _with_keys(node: Any) -> Any:
    return jax.random.wrap_key_data(node.bits, impl=node.impl) if isinstance(node, _Keys) else node
