"""Convolutions as cuDNN's operation graphs: its heuristics name engines and knobs, and a plan is built from those."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from hlod_ir.diagnostics import require
from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.convolution import Convolution
from hlod_runtime.devices.cuda import cudnn, memsets
from hlod_runtime.devices.cuda.cudnn import ENUMS, CudnnError, Descriptor
from hlod_runtime.devices.cuda.resources import Call, Handle, one_by_one
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.enums import CUDNN_DTYPES

_ALIGNMENT = 16  # of every buffer that the compiler lays out
_MOST_RESULTS = 64  # of a heuristic, or an engine's knobs or notes
_DATA_TYPES = {dtype: name.removeprefix("CUDNN_") for name, dtype in CUDNN_DTYPES.items()}
_VIRTUAL = ("product", "sum", "biased")
_IDS = {name: number for number, name in enumerate(("x", "w", "y", "z", "bias", *_VIRTUAL), 1)}
_OPERATIONS = {  # cuDNN's names for the kind, and for x, w and y in it
    "forward": ("OPERATION_CONVOLUTION_FORWARD", "X", "W", "Y"),
    "backward_input": ("OPERATION_CONVOLUTION_BACKWARD_DATA", "DX", "W", "DY"),
    "backward_filter": ("OPERATION_CONVOLUTION_BACKWARD_FILTER", "X", "DW", "DY"),
}
_NEVER = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC")


class CudaConvolutions:
    def __init__(self, stream: Handle, described: dict[str, Any] | None = None) -> None:
        """With `described`, a GPU's properties as cuDNN spells them, plans are chosen and built with no GPU."""
        self.stream = stream
        self._described = {"DEVICEPROP": _properties(described)} if described else {}

    def candidates(self, convolution: Convolution) -> Iterator[Engine]:
        seen = []
        for mode in ("HEUR_MODE_A", "HEUR_MODE_FALLBACK"):
            for engine in self._suggestions(convolution, mode):
                if engine not in seen:
                    seen.append(engine)
                    yield engine

    def build(self, convolution: Convolution, engine: Engine) -> "_Plan":
        try:
            graph = self._graph(convolution)
            chosen = Descriptor("ENGINE", OPERATION_GRAPH=graph, GLOBAL_INDEX=engine.id, **self._described)
            if note := _forbidden_note(chosen, convolution):
                raise PlanRefused(f"cuDNN's engine {engine.id} is marked {note}")
            knobs = [
                Descriptor("KNOB_CHOICE", KNOB_TYPE=knob, KNOB_VALUE=value) for knob, value in engine.knobs.items()
            ]
            config = Descriptor("ENGINECFG", ENGINE=chosen, KNOB_CHOICES=knobs)
            plan = Descriptor("EXECUTION_PLAN", ENGINE_CONFIG=config, **self._real, **self._described)
            return _Plan(self, plan, takes_z=_scales(convolution))
        except (CudnnError, OverflowError) as error:
            raise PlanRefused(f"cuDNN refuses engine {engine.id} with the knobs {engine.knobs}: {error}") from error

    @cached_property
    def handle(self) -> Handle:
        return cudnn.create_handle(self.stream)

    @property
    def _real(self) -> dict[str, Handle]:
        return {} if self._described else {"HANDLE": self.handle}

    def _graph(self, convolution: Convolution) -> Descriptor:
        return Descriptor("OPERATIONGRAPH", OPS=_Operations(convolution).all, **self._real)

    def _suggestions(self, convolution: Convolution, mode: str) -> list[Engine]:
        try:
            graph = self._graph(convolution)
            heuristic = Descriptor("ENGINEHEUR", OPERATION_GRAPH=graph, MODE=mode, **self._described)
            return [_choice_in(config) for config in heuristic.descriptors("RESULTS", "ENGINECFG", _MOST_RESULTS)]
        except CudnnError as error:
            if error.is_refusal:
                return []
            raise


class _Plan:
    def __init__(self, library: CudaConvolutions, plan: Descriptor, takes_z: bool) -> None:
        self._library, self._plan, self._takes_z = library, plan, takes_z
        (self.workspace_bytes,) = plan.numbers("WORKSPACE_SIZE")

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        if self._takes_z and "z" not in buffers:  # y stands in, and an engine may read it: 0 times NaN is NaN
            y = buffers["y"]
            return one_by_one([memsets.clear(y, self._library.stream), self.bind({**buffers, "z": y}, workspace)])
        for name, buffer in buffers.items():
            require(buffer.address % _ALIGNMENT == 0, f"cuDNN needs {name} aligned to {_ALIGNMENT} bytes")
        ids, pointers = [_IDS[name] for name in buffers], list(buffers.values())
        pack = Descriptor("VARIANT_PACK", UNIQUE_IDS=ids, DATA_POINTERS=pointers, WORKSPACE=workspace)
        return Call(_execute, self._library.handle, self._plan, pack)


class _Operations:
    """A fused convolution is a chain of them, with virtual tensors between."""

    def __init__(self, convolution: Convolution) -> None:
        self._convolution = convolution
        self._wide = "f64" if convolution.x.dtype == "f64" else "f32"
        self._scale = DTYPES[self._wide].type
        self._last = self._tensor("product" if convolution.bias else "y")
        self.all = [self._convolve()]
        if _scales(convolution):
            self._add_pointwise("POINTWISE_ADD", "sum", "z", convolution.alpha, convolution.alpha2)
        if convolution.bias:
            self._add_pointwise("POINTWISE_ADD", "biased" if convolution.relu else "y", "bias")
        if convolution.relu:
            self._add_pointwise("POINTWISE_RELU_FWD", "y")

    def _convolve(self) -> Descriptor:
        convolution = self._convolution
        window = Descriptor(
            "CONVOLUTION",
            COMP_TYPE=_DATA_TYPES[self._wide],
            CONV_MODE="CONVOLUTION" if convolution.reversed else "CROSS_CORRELATION",
            SPATIAL_DIMS=len(convolution.stride),
            DILATIONS=convolution.dilation,
            FILTER_STRIDES=convolution.stride,
            PRE_PADDINGS=convolution.padding,
            POST_PADDINGS=convolution.padding,
        )
        kind, x, w, y = _OPERATIONS[convolution.kind]
        tensors = {x: self._tensor("x"), w: self._tensor("w"), y: self._last}
        return Descriptor(kind, ALPHA=self._scale(1), BETA=self._scale(0), CONV_DESC=window, **tensors)

    def _add_pointwise(
        self, mode: str, result: str, other: str | None = None, alpha: float = 1, alpha2: float = 1
    ) -> None:
        nans = {"NAN_PROPAGATION": "PROPAGATE_NAN"} if mode == "POINTWISE_RELU_FWD" else {}
        function = Descriptor("POINTWISE", MODE=mode, MATH_PREC=_DATA_TYPES[self._wide], **nans)
        operands: dict[str, Any] = {"XDESC": self._last, "ALPHA1": self._scale(alpha)}
        if other:
            operands |= {"BDESC": self._tensor(other), "ALPHA2": self._scale(alpha2)}
        self._last = self._tensor(result)
        self.all.append(Descriptor("OPERATION_POINTWISE", PW_DESCRIPTOR=function, YDESC=self._last, **operands))

    def _tensor(self, name: str) -> Descriptor:
        y = self._convolution.y
        tensor = replace(y, dtype=self._wide) if name in _VIRTUAL else self._convolution.tensors.get(name, y)
        return Descriptor(
            "TENSOR",
            DATA_TYPE=_DATA_TYPES[tensor.dtype],
            DIMENSIONS=tensor.dims,
            STRIDES=tensor.strides,
            UNIQUE_ID=_IDS[name],
            BYTE_ALIGNMENT=_ALIGNMENT,
            IS_VIRTUAL=name in _VIRTUAL,
        )


def _execute(handle: int, plan: int, pack: int) -> None:
    """Runs a plan. Some engines refuse or fail only now, and tuning then goes on to the next.

    If the GPU itself is broken, the next call fails too.
    """
    try:
        cudnn.library().cudnnBackendExecute(handle, plan, pack)
    except CudnnError as error:
        raise PlanRefused(f"cuDNN cannot run the plan: {error}") from error


def _scales(convolution: Convolution) -> bool:
    """cuDNN has engines for a scale only on the sum with z. With no side input, y stands in for z, times 0."""
    return convolution.alpha != 1 or convolution.alpha2 != 0


def _properties(described: dict[str, Any]) -> Descriptor:
    return Descriptor("DEVICEPROP", JSON_REPRESENTATION=json.dumps(described).encode())


def _choice_in(config: Descriptor) -> Engine:
    (engine,) = config.descriptors("ENGINE", "ENGINE")
    knobs = config.descriptors("KNOB_CHOICES", "KNOB_CHOICE", _MOST_RESULTS)
    values = {knob.numbers("KNOB_TYPE")[0]: knob.numbers("KNOB_VALUE")[0] for knob in knobs}
    return Engine(engine.numbers("GLOBAL_INDEX")[0], values)


def _forbidden_note(engine: Descriptor, convolution: Convolution) -> str | None:
    """Returns a numerical note that rules the engine out, if it has one. On f32, tensor cores mean TF32."""
    notes = engine.numbers("NUMERICAL_NOTE", _MOST_RESULTS)
    forbidden = (*_NEVER, "TENSOR_CORE") if convolution.x.dtype == "f32" and not convolution.tf32 else _NEVER
    return next((note for note in forbidden if ENUMS[f"NUMERICAL_NOTE_{note}"] in notes), None)
