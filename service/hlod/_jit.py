"""`hlod.jit`: JAX traces a function, and hlod compiles and runs it."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Unpack

import jax
import numpy as np

from hlod._arguments import Chosen
from hlod._client import Client, with_emulation_target
from hlod._contexts import Array, Context, Stream
from hlod._executable import Executable
from hlod._explicit_meshes import with_stated_shardings
from hlod._inputs import Uploaded
from hlod._lowering import lower
from hlod._options import Options


def jit(
    function: Callable[..., Any],
    client: Client | Context | None = None,
    *,
    static_argnums: int | Collection[int] = (),
    static_argnames: str | Collection[str] = (),
    donate_argnums: int | Collection[int] = (),
    donate_argnames: str | Collection[str] = (),
    emulate: bool = False,
    **options: Unpack[Options],
) -> "Jitted":
    """Wraps a function as `jax.jit` does, but hlod runs it.

    It compiles once for each set of shapes and static values. Its results are NumPy arrays or, given a context in place
    of a client, `hlod.Array`s that stay on the device.
    """
    static = Chosen.of(function, "static", static_argnums, static_argnames)
    donated = Chosen.of(function, "donate", donate_argnums, donate_argnames)
    if both := (static.numbers & donated.numbers) or (static.names & donated.names):
        raise ValueError(f"the argument {next(iter(both))!r} cannot be both static and donated")
    if isinstance(client, Context):
        if emulate and not client.emulate:
            raise TypeError("to emulate in a context, open it with client.context(emulate=True)")
    elif emulate:
        options = with_emulation_target(options)
    return Jitted(function, client or Client(), static, donated, emulate, options)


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
        self,
        function: Callable[..., Any],
        client: Client | Context,
        static: Chosen,
        donated: Chosen,
        emulate: bool,
        options: Options,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._client, self._static, self._emulate, self._options = client, static, emulate, options
        self._traceable = jax.jit(
            _on_plain_arrays(function),
            keep_unused=True,
            donate_argnums=tuple(donated.numbers),
            donate_argnames=tuple(donated.names),
        )
        self._executables: dict[object, Executable] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._with_statics(args, kwargs)
        traced = self._trace(arguments)
        inputs = [_concrete(leaf) for leaf in jax.tree.leaves(arguments)]
        executable = self._compiled(traced)
        if isinstance(self._client, Context):
            outputs = self._client.run(executable, inputs)
        else:
            outputs = executable(*inputs, emulate=self._emulate)
        return _as_tree(traced.out_tree, with_stated_shardings(outputs, traced, arguments))

    def stream(self, *args: Any, steps: int, carry: int, **kwargs: Any) -> Stream:
        """Runs many steps in one request, as `jax.lax.scan` would. The function returns `(state, y)`.

        Each step's state is the next one's positional argument number `carry`. Iterating over the stream gives each
        step's `y`, and its `kept` is the state.
        """
        if not isinstance(self._client, Context):
            raise TypeError("a stream needs a context: pass client.context() to hlod.jit")
        arguments = self._with_statics(args, kwargs)
        traced, carry = self._trace(arguments), range(len(args))[carry]
        parts = traced.out_tree.children()
        state: Any = jax.tree.structure(jax.tree.map(_without_keys, arguments[0][carry]))
        if len(parts) != 2 or parts[0] != state:
            raise TypeError(f"the function must return (state, y), with a state like its argument {carry}")
        first, kept = len(jax.tree.leaves(arguments[0][:carry])), range(state.num_leaves)
        inputs = [_concrete(leaf) for leaf in jax.tree.leaves(arguments)]
        feed = [(number, first + number) for number in kept]
        stream = self._client.stream(self._compiled(traced), inputs, steps=steps, keep=list(kept), feed=feed)
        with_stated_shardings(stream.kept, traced, arguments)
        stream._arrange(functools.partial(_as_tree, state), functools.partial(_as_tree, parts[1]))
        return stream

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Returns the executable for these arguments, which may be `jax.ShapeDtypeStruct`s.

        The executable takes their leaves, in order.
        """
        return self._compiled(self._trace(self._with_statics(args, kwargs)))

    def _with_statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._static.map(lambda value: _Static(value, type(value)), args, kwargs)

    def _trace(self, arguments: Any) -> Any:
        args, kwargs = jax.tree.map(_abstract, arguments)
        return self._traceable.trace(*args, **kwargs)

    def _compiled(self, traced: Any) -> Executable:
        """Compiles a trace once. JAX keeps its traces and knows when one is stale, so the jaxpr is the cache's key."""
        if traced.jaxpr not in self._executables:
            lowered = lower(traced)
            self._executables[traced.jaxpr] = self._client.compile(lowered, **self._options)
        return self._executables[traced.jaxpr]


def _on_plain_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        results = function(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})
        return jax.tree.map(_without_keys, results)

    call.__name__ = call.__qualname__ = getattr(function, "__name__", "function")  # it names the module
    with suppress(TypeError, ValueError):  # it names the parameters, where the function has one
        call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return call


def _plain(argument: Any) -> Any:
    return argument.value if isinstance(argument, _Static) else argument


def _as_tree(structure: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.map(_with_keys, jax.tree.unflatten(structure, leaves), is_leaf=lambda node: isinstance(node, _Keys))


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, Array):
        return _array_type(leaf.shape, leaf.dtype, sharding=leaf._sharding)
    return leaf.array if isinstance(leaf, Uploaded) else leaf


_array_type = functools.lru_cache(maxsize=1024)(jax.ShapeDtypeStruct)


def _concrete(leaf: Any) -> Any:
    """Converts an argument as JAX would. Without x64, for example, a float64 array goes as float32."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("hlod.jit must be outermost: apply jax.grad, jax.vmap and the like to the function inside it")
    if _is_keys(leaf):
        return jax.random.key_data(leaf)
    if isinstance(leaf, Uploaded | Array) and leaf.dtype == jax.dtypes.canonicalize_dtype(leaf.dtype):
        return leaf
    return np.asarray(leaf, jax.typeof(_abstract(leaf)).dtype)


def _is_keys(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(leaf: Any) -> Any:
    return _Keys(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if _is_keys(leaf) else leaf


def _with_keys(node: Any) -> Any:
    return (
        jax.random.wrap_key_data(jax.numpy.asarray(np.asarray(node.bits)), impl=node.impl)
        if isinstance(node, _Keys)
        else node
    )
