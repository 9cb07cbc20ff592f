"""Reads the ops `gemm`, `gemm_bias` and `gemm_bias_activation`."""

from typing import NamedTuple

from hlod_compiler.hlo.attributes import DotDimensions
from hlod_compiler.hlo.rules.checks import check_dimensions
from hlod_compiler.hlo.strided import Grouping, Strided, dot_groupings
from hlod_compiler.lowering.fields import integer_list, shape_of
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import operands_of

GEMMS = ("lmhlo_gpu.gemm", "lmhlo_gpu.gemm_bias", "lmhlo_gpu.gemm_bias_activation")
_DIMENSION_FIELDS = ("lhs_batching", "rhs_batching", "lhs_contracting", "rhs_contracting")


class Matrices(NamedTuple):
    """A stack of matrices in a buffer. Its dimensions are (batch, rows, columns)."""

    buffer: Value
    stack: Strided

    @property
    def transposed(self) -> "Matrices":
        return Matrices(self.buffer, self.stack.transposed((0, 2, 1)))

    @property
    def stride(self) -> int:
        return self.stack.strides[0]


class Gemm(NamedTuple):
    """A product that computes output = activation(alpha lhs rhs + beta addend + bias)."""

    lhs: Matrices
    rhs: Matrices
    output: Matrices
    addend: Value | None
    bias: Value | None
    numbers: DotDimensions
    batch: int


def read_gemm(op: Op) -> Gemm:
    operands = operands_of(op)
    lhs, rhs, output = operands["lhs"], operands["rhs"], operands["output"]
    struct = op.attrs["dot_dimension_numbers"]
    numbers = DotDimensions(*(integer_list(struct, f"{name}_dimensions") for name in _DIMENSION_FIELDS))
    ranks = len(lhs.type.shape), len(rhs.type.shape)
    check_dimensions("lhs's batch and contracting dimensions", numbers.lhs_batch + numbers.lhs_contracting, ranks[0])
    check_dimensions("rhs's batch and contracting dimensions", numbers.rhs_batch + numbers.rhs_contracting, ranks[1])
    left, right, result = dot_groupings(numbers, *ranks)
    product = _matrices("output", output, result)
    if op.name == "lmhlo_gpu.gemm_bias_activation":
        require(len(operands["addend"]) <= 1, f"{op.name} takes at most one addend")
        addend, bias = next(iter(operands["addend"]), None), operands["bias"]
    else:
        addend, bias = operands.get("bias"), None
    return Gemm(
        _matrices("lhs", lhs, left, op.attrs.get("lhs_stride")),
        _matrices("rhs", rhs, right, op.attrs.get("rhs_stride")),
        product,
        addend,
        bias,
        numbers,
        op.attrs.get("batch_size", product.stack.dims[0]),
    )


def _matrices(name: str, buffer: Value, grouping: Grouping, stated_stride: int | None = None) -> Matrices:
    shape, rank = shape_of(buffer), sum(map(len, grouping))
    require(shape.rank == rank, f"the {name} must have {rank} dimensions, but is {shape}")
    stack = Strided.of(shape).matrices(grouping)
    if stack is None:
        raise Fault(
            f"cuBLAS cannot read the {name}, {shape.text()}, as matrices: the dimensions of its batch, of its rows "
            "and of its columns must each lie together in memory, and the batch cannot be the minor one"
        )
    packed = stack.strides[0] if stack.dims[0] > 1 else shape.size
    stride = packed if stated_stride is None else stated_stride
    return Matrices(buffer, Strided(stack.dims, (stride, *stack.strides[1:])))
