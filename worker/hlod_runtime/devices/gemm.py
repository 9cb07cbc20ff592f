"""A GEMM apart from its buffers, which is what a plan is chosen for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hlod_ir.diagnostics import require
from hlod_runtime.devices.calls import Buffer, Gemm, Matrices
from hlod_runtime.devices.engines import Engine, Library
from hlod_runtime.dtypes import DTYPES

UNTUNED = Engine(0, {})  # on every device, the call that is made where there is no plan
TF32 = "32F_FAST_TF32"
_COMPUTE_TYPES = {
    **dict.fromkeys(("f16", "bf16"), ("32F",)),
    **dict.fromkeys(("f32", "c64"), ("32F", TF32)),
    **dict.fromkeys(("f64", "c128"), ("64F",)),
}


@dataclass(frozen=True, slots=True)
class GemmShape:
    """Describes c = activation(alpha op(a) op(b) + beta c + bias), for column-major matrices, as cuBLAS does.

    op(a) is m by k, and op(b) is k by n. `ld` and `strides` are those of a, b and c, in elements.
    """

    dtype: str  # of a and b
    result_dtype: str
    compute: str  # a cublasComputeType_t, without its prefix
    m: int
    n: int
    k: int
    trans_a: str  # N, T or C
    trans_b: str
    ld: tuple[int, int, int]
    alpha: complex
    beta: complex
    batch: int = 1
    strides: tuple[int, int, int] = (0, 0, 0)
    bias: bool = False
    activation: str = "none"  # none, relu or gelu; only with a bias

    def __post_init__(self) -> None:
        results = (self.dtype, "f32") if self.dtype in ("f16", "bf16") else (self.dtype,)
        require(self.result_dtype in results, f"no gemm makes {self.result_dtype} of {self.dtype}")
        require(self.compute in _COMPUTE_TYPES[self.dtype], f"{self.dtype} is not multiplied in {self.compute}")
        require(not (self.bias and self.dtype.startswith("c")), "there is no epilogue for complex numbers")

    @property
    def has_products(self) -> bool:
        return min(self.m, self.n, self.k, self.batch) > 0

    @property
    def dtypes(self) -> dict[str, str]:
        """Gives the type of each array that is read or written, by its name."""
        bias = {"bias": self.result_dtype} if self.bias else {}
        return {"a": self.dtype, "b": self.dtype, "c": self.result_dtype, **bias}

    def nbytes(self, name: str) -> int:
        """Returns the bytes from the first element of one of the arrays to its last."""
        rows, columns, ld, stride, count = self._layout(name)
        return ((count - 1) * stride + (columns - 1) * ld + rows) * DTYPES[self.dtypes[name]].itemsize

    def on(self, buffers: Mapping[str, Buffer]) -> Gemm:
        """Returns the call on these buffers, and raises Fault if it would reach outside them."""
        arrays = {name: Matrices(buffers[name], dtype, *self._layout(name)) for name, dtype in self.dtypes.items()}
        a, b, c = (arrays[name] for name in "abc")
        form = self.trans_a, self.trans_b, self.alpha, self.beta, self.compute
        return Gemm(a, b, c, *form, bias=arrays.get("bias"), activation=self.activation)

    def at(self, address: int) -> Gemm:
        """Returns the call as if all its arrays began at one address. It is for questions to a library, not to run."""
        return self.on({name: Buffer(address, self.nbytes(name), None) for name in self.dtypes})

    def _layout(self, name: str) -> tuple[int, int, int, int, int]:
        if name == "bias":
            return self.m, 1, max(self.m, 1), self.m, 1
        number = "abc".index(name)
        rows, columns = ((self.m, self.k), (self.k, self.n), (self.m, self.n))[number]
        if (self.trans_a, self.trans_b, "N")[number] != "N":
            rows, columns = columns, rows
        return rows, columns, self.ld[number], self.strides[number], self.batch


class GemmLibrary(Library[GemmShape], Protocol):
    """Its first candidate is always UNTUNED."""

    @property
    def plan_device(self) -> str:
        """Names the hardware, and whatever else decides which engine is fastest or what its knobs mean."""
