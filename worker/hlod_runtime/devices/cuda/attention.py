"""cuDNN's fused attention, through the package nvidia-cudnn-frontend. Whatever goes wrong in it is a refusal."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from cuda.pathfinder import load_nvidia_dynamic_lib

from hlod_runtime.devices.attention import Attention
from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.cuda import cudnn
from hlod_runtime.devices.cuda.resources import Handle
from hlod_runtime.devices.engines import PlanRefused

_DATA_TYPES = {"bf16": "BFLOAT16", "f16": "HALF", "f32": "FLOAT", "s32": "INT32"}
_TENSORS = ("q", "k", "v", "o", "bias", "q_lengths", "kv_lengths", "log_sum", "maximum", "total")
_UIDS = {name: number for number, name in enumerate(_TENSORS, 1)}
_KEYWORDS = {"q_lengths": "seq_len_q", "kv_lengths": "seq_len_kv", "maximum": "score_max", "total": "score_sum_exp"}
_KEPT_PLANS = 64

log = logging.getLogger(__name__)


class CudnnAttention:
    def __init__(self, stream: Handle, hardware: str) -> None:
        cudnn.library()  # first, so that the frontend finds the cuDNN that convolutions use
        load_nvidia_dynamic_lib("cudart")  # CuPy links its own, and the frontend looks only on the system's path
        self._frontend = frontend = import_module("cudnn")
        self.plan_device = f"{hardware}, {cudnn.version_name()}, frontend {frontend.__version__}"
        self._handle = Handle(frontend.create_handle(), frontend.destroy_handle, needs=stream)
        frontend.set_stream(self._handle.address, stream.address)
        self._plans = lru_cache(_KEPT_PLANS)(self._build)  # cuDNN compiles a kernel for each

    def build(self, attention: Attention) -> "_Plan":
        return self._plans(attention)

    def _build(self, attention: Attention) -> "_Plan":
        with _refusals():
            graph, modes = self._graph(attention), self._frontend.heur_mode
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([modes.A, modes.FALLBACK])
            graph.check_support()
            graph.build_plans()
            return _Plan(graph, self._handle, graph.get_workspace_size())

    def _graph(self, attention: Attention) -> Any:
        types = {dtype: getattr(self._frontend.data_type, name) for dtype, name in _DATA_TYPES.items()}
        graph = self._frontend.pygraph(
            io_data_type=types[attention.q.dtype],
            intermediate_data_type=types["f32"],
            compute_data_type=types["f32"],
            handle=self._handle.address,
        )
        tensors, given = attention.tensors, {}
        for name, (dtype, dims, strides) in tensors.items():
            if name not in ("o", "log_sum"):  # which the graph makes
                given[name] = graph.tensor([*dims], [*strides], data_type=types[dtype], name=name, uid=_UIDS[name])
        output, log_sum = graph.sdpa(
            **{_KEYWORDS.get(name, name): tensor for name, tensor in given.items()},
            **({"diagonal_band_left_bound": attention.window} if attention.window else {}),
            attn_scale=attention.scale,
            use_causal_mask=attention.causal,
            use_padding_mask=attention.lengths,
            generate_stats="log_sum" in tensors,
        )
        made = given | {"o": output, "log_sum": log_sum}
        for name in ("o", *attention.statistics):
            dtype, dims, strides = tensors[name]
            made[name].set_output(True).set_dim([*dims]).set_stride([*strides]).set_data_type(types[dtype])
            made[name].set_uid(_UIDS[name])
        return graph


class _Plan(NamedTuple):
    graph: Any
    handle: Handle
    workspace_bytes: int

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        def execute() -> None:
            addresses = {_UIDS[name]: buffer.address for name, buffer in buffers.items()}
            with _refusals():
                self.graph.execute(addresses, workspace.address, self.handle.address)

        return execute


def open_attention(stream: Handle, hardware: str) -> CudnnAttention | None:
    """Returns None where the frontend is not installed, or cannot start."""
    try:
        return CudnnAttention(stream, hardware)
    except Exception as error:
        level = logging.INFO if isinstance(error, ModuleNotFoundError) else logging.WARNING
        log.log(level, "attention is left to hlod's own kernels, since cuDNN's frontend does not load: %r", error)
        return None


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the frontend raises its own errors, and many of Python's
        raise PlanRefused(f"cuDNN refuses this attention: {error!r}") from error
