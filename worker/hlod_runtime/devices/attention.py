"""Forward attention as a library sees it, and as a program gives it beside our own kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.engines import Engine, Plan
from hlod_runtime.dtypes import DTYPES

OWN_KERNEL, CUDNN = Engine(0, {}), Engine(1, {})


class StridedTensor(NamedTuple):
    """Dimensions go sequences, heads, tokens, features. Strides are in elements, and may leave gaps."""

    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.dims, self.strides, strict=True))
        return (last + 1) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Attention:
    """o = softmax(scale q kᵀ + bias) v, over the keys that the masks leave. With none left, o is 0."""

    q: StridedTensor
    k: StridedTensor
    v: StridedTensor
    o: StridedTensor
    bias: StridedTensor | None  # of sequences, heads, queries and keys; it repeats where it has a size of 1
    scale: float
    causal: bool
    window: int  # how many keys a query sees, with its own; 0 for no limit
    lengths: bool  # whether `q_lengths` and `kv_lengths` are given
    statistics: tuple[str, ...]  # those that are written for each row: `log_sum`, or `maximum` and `total`, or none

    @property
    def tensors(self) -> dict[str, StridedTensor]:
        """Gives all that is read or written, by the names of its buffers."""
        sequences, heads, queries, _ = self.q.dims
        lengths = StridedTensor("s32", (sequences, 1, 1, 1), (1, 1, 1, 1))
        by_row = StridedTensor("f32", (sequences, heads, queries, 1), (heads * queries, queries, 1, 1))
        return {
            **{name: tensor for name in ("q", "k", "v", "o", "bias") if (tensor := getattr(self, name))},
            **dict.fromkeys(("q_lengths", "kv_lengths") if self.lengths else (), lengths),
            **dict.fromkeys(self.statistics, by_row),
        }


class AttentionLibrary(Protocol):
    plan_device: str  # the hardware and the library's versions

    def build(self, attention: Attention) -> Plan:
        """Returns the library's plan, or raises PlanRefused. So does its work, if that fails as it is enqueued."""


class KernelLaunch(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int


class AttentionKernel(NamedTuple):
    """Our kernel, and the library's call that gives the same results from the same arguments."""

    attention: Attention
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    places: Mapping[str, tuple[int, int]]  # of the call's tensors: an argument's number, and an offset in bytes
    launches: Mapping[str, KernelLaunch]  # `own`; and any `lengths` before the call, and `repair` after it
    digest: str  # of the fusion that our kernel computes
    target: str
