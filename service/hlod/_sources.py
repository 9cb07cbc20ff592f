"""Turns each kind of source that a client takes into the bytes to send."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Protocol

from hlod._files import decompressed

_SUFFIXES = (".hlo", ".gz", ".txt", ".mlir", ".mlirbc", ".stablehlo", ".pb", ".bin", ".export")


class _Lowered(Protocol):
    """The object that JAX's `lower` returns."""

    def as_text(self, dialect: str, /) -> str: ...


class _Exported(Protocol):
    """The object that `jax.export` returns."""

    def serialize(self) -> bytearray: ...


Source = str | bytes | bytearray | os.PathLike[str] | _Lowered | _Exported


def bytes_of(source: Source) -> bytes:
    if isinstance(source, str):
        if source.endswith(_SUFFIXES) and "\n" not in source:
            raise TypeError(f"a str is a module's text. For a file, pass pathlib.Path({source!r})")
        return source.encode(errors="surrogatepass")  # which gets a diagnostic, with its line
    if isinstance(source, bytes | bytearray):
        return decompressed(bytes(source))
    if isinstance(source, os.PathLike):
        return decompressed(Path(source).read_bytes())
    if hasattr(source, "compiler_ir"):
        return _text_of(source).encode()
    if hasattr(source, "mlir_module_serialized"):
        return _serialized(source)
    raise TypeError(
        f"a module is text, bytes, a Path, or the result of JAX's `lower` or `export`, not a {type(source).__name__}"
    )


def _text_of(lowered: Any) -> str:
    """Prints HLO, which needs no extra to compile. HLO cannot hold the symbolic sizes of an export that is called."""
    functions = (op.attributes for op in lowered.compiler_ir("stablehlo").body)
    if any("arg_attrs" in each and "jax.global_constant" in str(each["arg_attrs"]) for each in functions):
        return str(lowered.as_text("stablehlo", debug_info=True))
    return str(lowered.as_text("hlo"))


def _serialized(exported: Any) -> bytes:
    """Serialises an export with flat arguments and results, so that the classes of its pytrees need no registering."""
    import jax

    in_tree = jax.tree.structure(((0,) * len(exported.in_avals), {}))
    out_tree = jax.tree.structure((0,) * len(exported.out_avals))
    return bytes(dataclasses.replace(exported, in_tree=in_tree, out_tree=out_tree).serialize())
