"""Defines tensors in JSON, and converts them to and from NumPy arrays."""

import base64
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

import ml_dtypes
import numpy as np
from pydantic import AfterValidator, Field, model_validator

from hlod_schemas.base import Digest, RequestModel, ResponseModel, Size, is_absent
from hlod_schemas.problems import ErrorCode, Failure

Array = np.ndarray[Any, np.dtype[Any]]
Encoding = Literal["b64", "values"]

MAX_VALUES = 1 << 24  # numbers and lists, over all the tensors of one answer

_SMALL_FLOATS = {
    4: ("e2m1fn",),
    6: ("e2m3fn", "e3m2fn"),
    8: ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"),
}
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, numpy_name, numpy_name))
    for name, numpy_name in [
        ("pred", "bool"),
        *((f"s{bits}", f"int{bits}") for bits in (2, 4, 8, 16, 32, 64)),
        *((f"u{bits}", f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64)),
        *((f"f{bits}{name}", f"float{bits}_{name}") for bits, names in _SMALL_FLOATS.items() for name in names),
        ("bf16", "bfloat16"),
        *((f"f{bits}", f"float{bits}") for bits in (16, 32, 64)),
        *((f"c{bits}", f"complex{bits}") for bits in (64, 128)),
    ]
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_NARROW_MASKS = {"s2": 0x3, "u2": 0x3, "s4": 0xF, "u4": 0xF, "f4e2m1fn": 0xF, "f6e2m3fn": 0x3F, "f6e3m2fn": 0x3F}
# JSON has no such numbers, so they travel as the strings that both JavaScript and Python read back.
_NOT_FINITE: dict[str, Callable[[Array], Array]] = {"NaN": np.isnan, "Infinity": np.isposinf, "-Infinity": np.isneginf}


def _known_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"must be one of {', '.join(DTYPES)}")
    return name


DType = Annotated[str, AfterValidator(_known_dtype), Field(json_schema_extra={"enum": list(DTYPES)})]
Handle = Annotated[str, Field(min_length=1, max_length=64)]


class Tensor(RequestModel):
    """An array, with its elements in row-major order as either `b64` or `values`."""

    dtype: DType = Field(description="The element type, such as `f32`")
    shape: list[Size] = Field(
        max_length=64, description="The size of each dimension"
    )  # NumPy's limit, and the compiler's
    b64: str | None = Field(default=None, exclude_if=is_absent, description="Little-endian bytes, in base64")
    values: Any = Field(
        default=None,
        exclude_if=is_absent,
        description='Nested lists. A complex number is [real, imaginary]. "NaN" and "[-]Infinity" are strings',
    )
    full_shape: list[Size] | None = Field(
        default=None, exclude_if=is_absent, description="Of a result that `preview` has cut down to its first elements"
    )

    @model_validator(mode="after")
    def _has_one_encoding(self) -> Self:
        if (self.b64 is None) == (self.values is None):
            raise ValueError("a tensor has either b64 or values")
        return self

    @classmethod
    def from_array(cls, array: Array, encoding: Encoding = "b64") -> "Tensor":
        dtype, shape = DTYPE_NAMES[array.dtype], list(array.shape)
        if encoding == "b64":
            return cls(dtype=dtype, shape=shape, b64=base64.b64encode(raw_bytes(array).data).decode())
        check_values([(dtype, shape)])
        return cls(dtype=dtype, shape=shape, values=to_values(array, dtype))

    def to_array(self) -> Array:
        """Decodes the tensor. Raises ValueError if the elements do not fit the dtype and the shape."""
        if self.full_shape is not None:
            raise ValueError(f"this is only a preview of {_shape_text(self.dtype, self.full_shape)}")
        if self.b64 is None:
            return _from_values(self.values, self.dtype, self.shape)
        try:
            data = base64.b64decode("".join(self.b64.split()), validate=True)  # the base64 command breaks lines
        except ValueError as error:
            raise ValueError(f"b64 is not base64: {error}") from None
        return from_raw_bytes(data, self.dtype, self.shape)


class TensorRef(RequestModel):
    """A tensor that was uploaded to /v1/tensors."""

    ref: Digest = Field(description="What its upload was answered with")


class TensorHandle(RequestModel):
    """A tensor that a run has left in a context. The type and the shape of a result may be sent back with it."""

    handle: Handle = Field(description="Its name within the context")
    dtype: DType | None = Field(default=None, description="The element type, such as `f32`")
    shape: list[Size] | None = Field(default=None, description="The size of each dimension")


class StoredTensor(ResponseModel):
    name: str | None = Field(default=None, exclude_if=is_absent, description="Its name in the uploaded file")
    ref: Digest = Field(description='Pass `{"ref": ...}` to a run in place of the tensor')
    dtype: DType = Field(description="The element type, such as `f32`")
    shape: list[int] = Field(description="The size of each dimension")


class StoredTensors(ResponseModel):
    items: list[StoredTensor] = Field(description="One for each tensor that was sent")


class PartialUpload(ResponseModel):
    """A tensor that is being uploaded in pieces."""

    ref: Digest = Field(description="The reference that it will have")
    nbytes: int = Field(description="The size of the whole tensor")
    missing: list[tuple[int, int]] = Field(description="The ranges that have not arrived, each with its last byte")


def ref_digest(dtype: str, shape: Sequence[int]) -> "hashlib._Hash":
    """Returns the hash that gives a tensor's reference once it has been fed the tensor's bytes."""
    return hashlib.sha256(_shape_text(dtype, shape).encode())


def canonical_bytes(data: bytes | memoryview, dtype: str) -> memoryview:
    """Returns any part of a tensor's bytes, with the unused bits of narrow elements cleared."""
    return _canonical(np.frombuffer(data, np.uint8), dtype).data


def tensor_ref(array: Array) -> str:
    """Returns the array's reference: the SHA-256 of a header such as `f32[2,3]` followed by its bytes."""
    digest = ref_digest(DTYPE_NAMES[array.dtype], array.shape)
    digest.update(raw_bytes(array).data)
    return digest.hexdigest()


def raw_bytes(array: Array) -> Array:
    """Returns the elements in row-major order, as a flat array of bytes. It is a view where it can be."""
    return _canonical(np.ascontiguousarray(array).reshape(-1).view(np.uint8), DTYPE_NAMES[array.dtype])


def from_raw_bytes(data: bytes | bytearray | memoryview, dtype: str, shape: Sequence[int]) -> Array:
    if len(data) != (needed := math.prod(shape) * DTYPES[dtype].itemsize):
        raise ValueError(f"{_shape_text(dtype, shape)} takes {needed} bytes, and there are {len(data)}")
    return _canonical(np.frombuffer(data, np.uint8), dtype).view(DTYPES[dtype]).reshape(shape)


def count_values(dtype: str, shape: Sequence[int]) -> int:
    """Counts the numbers and the lists in a tensor's `values`. An empty array may still have many lists."""
    return sum(accumulate([*shape, 2] if dtype[0] == "c" else shape, operator.mul, initial=1))


def check_values(types: Iterable[tuple[str, Sequence[int]]], preview: int | None = None) -> None:
    """Refuses tensors of these dtypes and shapes if what `preview` leaves of them is too much to spell as `values`."""
    count = 0
    for dtype, shape in types:
        size = math.prod(shape)
        count += count_values(dtype, shape if preview is None or 0 < size <= preview else [min(size, preview)])
    if count > MAX_VALUES:
        detail = f"as `values`, the result has {count:,} numbers and lists, and the limit is {MAX_VALUES:,}"
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"{detail}. Ask for b64, safetensors or a `preview`")


def _canonical(data: Array, dtype: str) -> Array:
    """Clears the bits that an element narrower than its byte does not use."""
    if dtype == "pred":
        return np.minimum(data, np.uint8(1))
    return data & np.uint8(_NARROW_MASKS[dtype]) if dtype in _NARROW_MASKS else data


def _shape_text(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def to_values(array: Array, dtype: str) -> Any:
    if dtype[0] in "psu":
        return array.tolist()
    if dtype[0] == "c":
        pairs = to_values(np.stack([array.real.ravel(), array.imag.ravel()], axis=-1), "f64")
        return np.fromiter(pairs, object).reshape(array.shape).tolist()  # there may be no dimension to spare
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        reals = array.astype(np.float64)
    values = reals.astype(object)
    for spelling, matches in _NOT_FINITE.items():
        values[matches(reals)] = spelling
    return values.tolist()


def _from_values(values: Any, dtype: str, shape: list[int]) -> Array:
    is_complex = dtype[0] == "c"
    elements = [values]
    for size in [*shape, 2] if is_complex else shape:
        if not all(type(row) is list and len(row) == size for row in elements):
            pairs = " of [real, imaginary] pairs" if is_complex else ""
            raise ValueError(f"values must be nested lists{pairs} in the shape {shape}")
        elements = [element for row in elements for element in row]
    flat = _integers(elements, dtype) if dtype[0] in "psu" else _reals(elements)
    with np.errstate(over="ignore", invalid="ignore"):  # a number past the type's range becomes what a convert gives
        return (flat.view(np.complex128) if is_complex else flat).astype(DTYPES[dtype]).reshape(shape)


def _integers(elements: list[Any], dtype: str) -> Array:
    bits, signed = 1 if dtype == "pred" else int(dtype[1:]), dtype[0] == "s"
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    for element in elements:
        whole = isinstance(element, int) or (isinstance(element, float) and element.is_integer())
        if not whole or not low <= element <= high:
            raise ValueError(f"{dtype} holds whole numbers from {low} to {high}, not {element!r:.40}")
    return np.array(elements, np.int64 if signed else np.uint64)


def _reals(elements: list[Any]) -> Array:
    try:
        return np.array([float(element) for element in elements], np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError('values must be numbers, "NaN", "Infinity" or "-Infinity"') from None
