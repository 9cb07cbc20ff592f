"""Attention as a kind of plan. Our own kernel is the default, and the one other candidate is the library's call."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from hlod_ir.diagnostics import require
from hlod_runtime.devices.attention import CUDNN, OWN_KERNEL, AttentionKernel
from hlod_runtime.devices.base import ALIGNMENT, Device
from hlod_runtime.devices.calls import Action, Buffer, Launch, in_order
from hlod_runtime.devices.engines import Engine, Plan, PlanRefused
from hlod_runtime.plans.comparison import Comparison
from hlod_runtime.plans.trial_data import NANS, TOLERANCES
from hlod_runtime.problems import attention_problem
from hlod_runtime.tensors import Array

ATTENTION_SECONDS = 2.0  # for tuning one
_LIBRARY_ALIGNMENT = 16
_LOWEST = {"f16": -65504, "bf16": -3.38e38, "f32": -3.4e38}  # about the lowest finite numbers, which masks often are


class TunableAttention:
    """A plan is bound to our kernel's arguments, in their order. `files` are those of the bundle."""

    default = OWN_KERNEL

    def __init__(self, device: Device, kernel: AttentionKernel, files: Mapping[str, bytes]) -> None:
        self.device, self.problem, self.kernel = device, attention_problem(kernel), kernel
        self.arguments = {str(number): spec for number, spec in enumerate((*kernel.operands, *kernel.results))}
        self.own = _OwnPlan(_Launcher(device, kernel, files))

    @property
    def nbytes(self) -> dict[str, int]:
        return {name: spec.nbytes for name, spec in self.arguments.items()}

    def candidates(self) -> list[Engine]:
        return [OWN_KERNEL, CUDNN]

    def build(self, engine: Engine) -> Plan:
        if engine == OWN_KERNEL:
            return self.own
        if engine != CUDNN or not self.device.attention:
            raise PlanRefused(
                f"{self.device.name} has no engine {engine.id} with the knobs {engine.knobs} for attention"
            )
        library_plan = self.device.attention.build(self.kernel.attention)
        return _LibraryPlan(self.device, self.kernel, self.own.launcher, library_plan)

    def trial(self, buffers: Mapping[str, Buffer]) -> "_Trial":
        return _Trial(self, buffers)


class _Launcher:
    """Loads each of the kernels when it is first launched."""

    def __init__(self, device: Device, kernel: AttentionKernel, files: Mapping[str, bytes]) -> None:
        def load(name: str) -> object:
            path = f"kernels/{name}.cubin"
            require(path in files, f"the bundle has no file {path!r}")
            return device.load_kernel(files, path, name)

        self._device, self._launches, self._load = device, kernel.launches, cache(load)

    def launch(self, role: str, *arguments: Buffer) -> Action:
        name, blocks, threads, shared_bytes = self._launches[role]
        return self._device.launch(self._load(name), Launch((blocks, 1, 1), (threads, 1, 1), shared_bytes, arguments))


class _OwnPlan:
    workspace_bytes = 0

    def __init__(self, launcher: _Launcher) -> None:
        self.launcher = launcher

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer | None = None) -> Action:
        return self.launcher.launch("own", *buffers.values())


class _LibraryPlan:
    """The call and the kernels around it. Its tensors that are not among the arguments lie in the workspace."""

    def __init__(self, device: Device, kernel: AttentionKernel, launcher: _Launcher, call: Plan) -> None:
        self._device, self._kernel, self._launcher, self._call = device, kernel, launcher, call
        self._offsets, self.workspace_bytes = {}, call.workspace_bytes
        for name, tensor in kernel.attention.tensors.items():
            if name not in kernel.places:
                self._offsets[name] = math.ceil(self.workspace_bytes / ALIGNMENT) * ALIGNMENT
                self.workspace_bytes = self._offsets[name] + tensor.nbytes

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        kernel, arguments, launch = self._kernel, list(buffers.values()), self._launcher.launch
        operands, results = arguments[: len(kernel.operands)], arguments[len(kernel.operands) :]
        places = {name: (arguments[number], offset) for name, (number, offset) in kernel.places.items()}
        places |= {name: (workspace, offset) for name, offset in self._offsets.items()}
        tensors = {
            name: places[name][0].view(places[name][1], x.nbytes) for name, x in kernel.attention.tensors.items()
        }
        if any(buffer.address % _LIBRARY_ALIGNMENT for buffer in tensors.values()):
            raise PlanRefused(f"the library needs arrays that start at multiples of {_LIBRARY_ALIGNMENT} bytes")
        actions = [self._call.bind(tensors, workspace)]
        if "lengths" in kernel.launches:
            actions.insert(0, launch("lengths", *operands, tensors["q_lengths"], tensors["kv_lengths"]))
        if "repair" in kernel.launches:
            statistics = tensors[kernel.attention.statistics[0]]
            actions.insert(0, self._device.fill(statistics, NANS))  # so that a row that the library skips is repaired
            actions.append(launch("repair", *operands, statistics, *results))
        return in_order(actions)


class _Trial:
    """The library must agree with our kernel on usual inputs, which are then timed, and where rows are masked whole."""

    def __init__(self, tunable: TunableAttention, buffers: Mapping[str, Buffer]) -> None:
        self._tunable, self._buffers, self._kernel = tunable, buffers, tunable.kernel
        self._integers = [name for name, spec in tunable.arguments.items() if spec.dtype.startswith(("s", "u"))]
        attention = self._kernel.attention
        # One range serves for all lengths, so they lie between half of the keys and all of them, the first at 3/4.
        self._usual = dict.fromkeys(self._integers, np.array([12, 16, 9, 14, 11]) * attention.k.dims[2] // 16 - 1)
        self._comparison = self._compared_on(self._usual)

    def reset(self) -> None:
        self._comparison.reset()

    def is_right(self) -> bool:
        if not self._comparison.is_right():
            return False
        if not (cases := list(self._masking_whole_rows())):
            return True
        plan = self._tunable.build(CUDNN)
        action = plan.bind(self._buffers, self._tunable.device.allocate(plan.workspace_bytes))
        for given in cases:
            comparison = self._compared_on(self._usual | given)
            comparison.reset()
            action()
            if not comparison.is_right():
                return False
        self._comparison = self._compared_on(self._usual)
        return True

    def _masking_whole_rows(self) -> Iterator[dict[str, Array]]:
        attention = self._kernel.attention
        if attention.lengths:
            yield dict.fromkeys(self._integers, np.array([-1]))
        if attention.bias:
            for low in (-math.inf, _LOWEST[attention.bias.dtype]):
                yield {str(self._kernel.places["bias"][0]): np.array([low])}

    def _compared_on(self, given: Mapping[str, Array]) -> Comparison:
        tunable = self._tunable
        dtypes = {name: spec.dtype for name, spec in tunable.arguments.items()}
        results, tolerance = list(dtypes)[len(self._kernel.operands) :], TOLERANCES[self._kernel.attention.q.dtype]
        return Comparison(tunable.device, tunable.own, self._buffers, dtypes, results, tolerance, given=given)
