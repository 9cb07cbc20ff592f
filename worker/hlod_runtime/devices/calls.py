"""What a program asks of a device. Each description checks that it stays within its buffers, so devices need not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hlod_ir.diagnostics import Fault, require
from hlod_runtime.dtypes import DTYPES

# Work with all its arguments bound. Calling it puts the work on the device's stream.
Action = Callable[[], object]

LAPACK_PREFIXES = {"f32": "s", "f64": "d", "c64": "c", "c128": "z"}


def in_order(actions: Sequence[Action]) -> Action:
    def run() -> None:
        for action in actions:
            action()

    return actions[0] if len(actions) == 1 else run


@dataclass(frozen=True, slots=True)
class Buffer:
    address: int
    size: int
    owner: object = field(compare=False, repr=False)  # keeps the memory alive
    on_host: bool = False  # made by `allocate_host`

    def view(self, offset: int, size: int) -> "Buffer":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise Fault(f"it needs {size} bytes from offset {offset} of a buffer that has {self.size}")
        return replace(self, address=self.address + offset, size=size)

    def holding(self, count: int, dtype: str) -> "Buffer":
        """Returns the part of the buffer that its first `count` elements take."""
        return self.view(0, count * DTYPES[dtype].itemsize)


@dataclass(frozen=True, slots=True)
class Launch:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: tuple[Buffer | int, ...]


@dataclass(frozen=True, slots=True)
class Matrices:
    """A batch of column-major matrices. `ld` and `stride` are the elements between columns and between matrices."""

    buffer: Buffer
    dtype: str
    rows: int
    columns: int
    ld: int
    stride: int
    count: int

    def __post_init__(self) -> None:
        require(min(self.rows, self.columns, self.stride, self.count) >= 0, "a size is negative")
        if not self.empty:
            require(self.ld >= self.rows, f"the leading dimension {self.ld} is less than the {self.rows} rows")
            self.buffer.holding((self.count - 1) * self.stride + (self.columns - 1) * self.ld + self.rows, self.dtype)

    @classmethod
    def packed(cls, buffer: Buffer, dtype: str, rows: int, columns: int, count: int) -> "Matrices":
        return cls(buffer, dtype, rows, columns, max(rows, 1), rows * columns, count)

    @property
    def empty(self) -> bool:
        return 0 in (self.rows, self.columns, self.count)

    @property
    def buffers(self) -> list[Buffer]:
        """Gives a buffer for each matrix, which starts at that matrix's first element."""
        starts = (number * self.stride_bytes for number in range(self.count))
        return [self.buffer.view(start, self.buffer.size - start) for start in starts]

    @property
    def stride_bytes(self) -> int:
        return self.stride * DTYPES[self.dtype].itemsize

    def part(self, first: int, count: int) -> "Matrices":
        """Returns the `count` matrices from number `first` on."""
        start = first * self.stride_bytes
        return replace(self, buffer=self.buffer.view(start, self.buffer.size - start), count=count)


@dataclass(frozen=True, slots=True)
class Gemm:
    """c = activation(alpha op(a) op(b) + beta c + bias). No size is 0."""

    a: Matrices
    b: Matrices
    c: Matrices
    trans_a: str  # N, T or C
    trans_b: str
    alpha: complex
    beta: complex
    compute: str  # a cublasComputeType_t, without its prefix
    algorithm: int = -1
    bias: Matrices | None = None  # one column
    activation: str = "none"  # none, relu or gelu; only with a bias
    operand_scales: tuple[Matrices, ...] = ()  # of a and b, where they hold f8: one f32 each, on the device

    @property
    def k(self) -> int:
        return self.a.columns if self.trans_a == "N" else self.a.rows


@dataclass(frozen=True, slots=True)
class Trsm:
    """Overwrites b with the x of op(a) x = alpha b, or of x op(a) = alpha b."""

    a: Matrices
    b: Matrices
    left: bool
    lower: bool
    trans: str
    unit_diagonal: bool
    alpha: complex


@dataclass(frozen=True, slots=True)
class Svd:
    """a = u diag(values) vᴴ. The shapes of u and v say whether they are thin or full."""

    a: Matrices
    values: Matrices
    vectors: tuple[Matrices, Matrices] | None
    info: Matrices


@dataclass(frozen=True, slots=True)
class Fft:
    """Unscaled transforms of packed, row-major arrays. A real array's complex side has half of its last dimension."""

    source_dtype: str
    target_dtype: str
    batch: int
    dims: tuple[int, ...]

    def shape(self, dtype: str) -> tuple[int, ...]:
        halved = dtype.startswith("c") and self.source_dtype != self.target_dtype
        return (self.batch, *self.dims[:-1], self.dims[-1] // 2 + 1 if halved else self.dims[-1])

    @property
    def size(self) -> int:
        return self.batch * math.prod(self.dims)


@dataclass(frozen=True, slots=True)
class Transfer:
    """One rank's part in a collective, or one end of a message. A message's source and target are one buffer."""

    kind: Literal["all_reduce", "reduce_scatter", "all_gather", "send", "recv"]
    source: Buffer
    target: Buffer
    dtype: str
    reduction: str = ""  # sum, prod, min or max
    peer: int = -1


@dataclass(frozen=True, slots=True)
class _Loop:
    body: Sequence[Action]

    @property
    def bodies(self) -> Sequence[Sequence[Action]]:
        return [self.body]


@dataclass(frozen=True, slots=True)
class WhileLoop(_Loop):
    first: Buffer  # a byte that says whether there is a first turn
    again: Buffer  # a byte that says, after a turn, whether there is another
    stop: Buffer  # four bytes on the host, read between turns: the loop ends if they are not zero


@dataclass(frozen=True, slots=True)
class CountedLoop(_Loop):
    trips: int
    stop: Buffer


@dataclass(frozen=True, slots=True)
class Switch:
    """Runs one of its bodies, and the last if the index is out of range."""

    bodies: Sequence[Sequence[Action]]
    index: Buffer  # an i32, or a byte for which true is the first body and false the second

    @property
    def is_predicate(self) -> bool:
        return self.index.size == 1


Flow = WhileLoop | CountedLoop | Switch
