"""hlod's Python client. The names in `__all__` are the public interface, and docs/client.md is their manual.

Every other module and package of this distribution is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hlod._errors import (
    ContextLost,
    Error,
    InvalidInputs,
    InvalidModule,
    InvalidRequest,
    NoDevice,
    NotFound,
    ServiceError,
    TimedOut,
    Unauthorized,
    Unavailable,
    Unreachable,
)
from hlod._missing_packages import advice_on_missing_packages

if TYPE_CHECKING:
    from hlod._bundles import load
    from hlod._client import Client
    from hlod._contexts import Array, Context, Stream
    from hlod._executable import Executable, Result
    from hlod._inputs import Uploaded
    from hlod._jit import jit

__all__ = [
    "Array",
    "Client",
    "Context",
    "ContextLost",
    "Error",
    "Executable",
    "InvalidInputs",
    "InvalidModule",
    "InvalidRequest",
    "NoDevice",
    "NotFound",
    "Result",
    "ServiceError",
    "Stream",
    "TimedOut",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
    "Uploaded",
    "jit",
    "load",
]

# Imported at first use: `hlod --help` should not wait for NumPy, and only `jit` needs JAX.
_MODULE_BY_NAME = {
    "Array": "_contexts",
    "Client": "_client",
    "Context": "_contexts",
    "Executable": "_executable",
    "Result": "_executable",
    "Stream": "_contexts",
    "Uploaded": "_inputs",
    "jit": "_jit",
    "load": "_bundles",
}

if not TYPE_CHECKING:  # or a type checker would let any misspelt name through

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'hlod' has no attribute {name!r}")
        with advice_on_missing_packages():
            return getattr(import_module(f"hlod.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
