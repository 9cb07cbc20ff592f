"""Converts what a caller passes for a tensor to an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hlod._errors import error_of
from hlod_schemas.executables import Executable, TensorType
from hlod_schemas.problems import Diagnostic, ErrorCode
from hlod_schemas.tensors import DTYPE_NAMES, DTYPES, Array, Tensor, tensor_ref


@dataclass(frozen=True, eq=False)
class Uploaded:
    """An array that runs pass by reference. It keeps the array, to send again if the service lets go of it."""

    ref: str
    array: Array = field(repr=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        array = as_array(value, "the tensor")
        if array.flags.writeable:  # a later change must not part it from its reference
            array = array.copy()
            array.flags.writeable = False
        return cls(tensor_ref(array), array)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.array, dtype, copy=copy)


def in_order(inputs: Any, executable: Executable) -> Sequence[Any]:
    """Returns a list of inputs as it is, and puts a mapping from the parameters' names in their order."""
    if isinstance(inputs, list | tuple):
        return inputs
    if not isinstance(inputs, Mapping):
        raise error_of(ErrorCode.INVALID_INPUTS.problem("the inputs must be a list, or a mapping from names"))
    names = [parameter.name for parameter in executable.parameters]
    if None in names or len(set(names)) < len(names):
        raise error_of(ErrorCode.INVALID_INPUTS.problem("the parameters do not each have a name, so pass a list"))
    faults = [f"there is no parameter {name!r}" for name in inputs.keys() - set(names)]
    faults += [f"the parameter {name!r} has no input" for name in names if name not in inputs]
    if faults:
        raise error_of(ErrorCode.INVALID_INPUTS.problem(faults[0], [Diagnostic(message=each) for each in faults[:100]]))
    return [inputs[name] for name in names]


def as_inputs(values: Sequence[Any], types: Sequence[TensorType] = (), what: str = "input") -> list[Array | Uploaded]:
    dtypes = {number: each.dtype for number, each in enumerate(types)}
    return [
        value if isinstance(value, Uploaded) else as_array(value, f"{what} {number}", dtypes.get(number))
        for number, value in enumerate(values)
    ]


def as_array(value: Any, what: str, dtype: str | None = None) -> Array:
    """Converts a value to an array. Python's numbers and lists become `dtype` if they fit, but no array is cast."""
    try:
        array = np.asarray(value)
        if array.dtype.newbyteorder("=") not in DTYPE_NAMES:
            hint = "; pass a pytree as *jax.tree.leaves(tree)" if array.dtype == object else ""
            raise ValueError(f"this {type(value).__name__} is not an array of numbers that HLO has{hint}")
        if dtype is None or hasattr(value, "dtype"):
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        if DTYPES[dtype].kind == "c":
            return array.astype(DTYPES[dtype])
        return Tensor(dtype=dtype, shape=list(array.shape), values=array.tolist()).to_array()
    except (TypeError, ValueError) as error:
        raise error_of(ErrorCode.INVALID_INPUTS.problem(f"{what}: {error}")) from None
