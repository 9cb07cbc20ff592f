"""Kernels as a kind of plan. The engine is always 0, and its knobs are a config, which the compiler makes code for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, Launch, in_order
from hlod_runtime.devices.engines import Engine, Plan, PlanRefused
from hlod_runtime.plans.comparison import Comparison
from hlod_runtime.plans.trial_data import TOLERANCES
from hlod_runtime.problems import Problem

Config = Mapping[str, int]


class Variant(Protocol):
    """The code of a kernel under one config."""

    @property
    def files(self) -> Mapping[str, bytes]: ...

    @property
    def launches(self) -> Sequence[tuple[str, str, int, int, int]]:
        """Gives each one's file, function, blocks, threads and shared bytes. It takes the operands and results."""


class TunableConfigs:
    """A kernel and its candidate configs, the default first. `compile` is called only for those that are run."""

    def __init__(
        self, device: Device, problem: Problem, configs: Sequence[Config], compile: Callable[[Config], Variant]
    ) -> None:
        self.device, self.problem = device, problem
        self._engines = [Engine(0, dict(config)) for config in configs]
        self._plans = [_Plan(device, config, compile) for config in configs]

    @property
    def default(self) -> Engine:
        return self._engines[0]

    @property
    def nbytes(self) -> dict[str, int]:
        return {name: spec.nbytes for name, spec in self._arrays.items()}

    def candidates(self) -> list[Engine]:
        return self._engines

    def build(self, engine: Engine) -> Plan:
        if engine not in self._engines:
            raise PlanRefused(f"{engine.knobs} is not among the configs of this {self.problem['op']}")
        return self._plans[self._engines.index(engine)]

    def trial(self, buffers: Mapping[str, Buffer]) -> Comparison:
        """A result may have been through the narrowest float among the arrays, so that type sets the tolerance.

        Integers may be indices. They range over the longest leading dimension, as those of a lookup in a table do.
        """
        dtypes = {name: spec.dtype for name, spec in self._arrays.items()}
        results = [name for name in dtypes if name.startswith("results")]
        tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in dtypes.values())
        rows = max((spec.shape[0] for spec in self._arrays.values() if spec.shape), default=0)
        return Comparison(self.device, self._plans[0], buffers, dtypes, results, tolerance, max(rows - 1, 1))

    @cached_property
    def _arrays(self) -> dict[str, TensorSpec]:
        return {
            f"{side} {number}": TensorSpec.parse(shape)
            for side in ("operands", "results")
            for number, shape in enumerate(self.problem[side])
        }


class _Plan:
    workspace_bytes = 0

    def __init__(self, device: Device, config: Config, compile: Callable[[Config], Variant]) -> None:
        self._device, self._config, self._compile = device, config, compile

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        arguments = tuple(buffers.values())
        return in_order(
            [
                self._device.launch(kernel, Launch((blocks, 1, 1), (threads, 1, 1), shared_bytes, arguments))
                for kernel, blocks, threads, shared_bytes in self._launches
            ]
        )

    @cached_property
    def _launches(self) -> list[tuple[Any, int, int, int]]:
        variant = self._compile(self._config)
        functions = dict.fromkeys((path, name) for path, name, *_ in variant.launches)
        loaded = {function: self._device.load_kernel(variant.files, *function) for function in functions}
        return [
            (loaded[path, name], blocks, threads, shared)
            for path, name, blocks, threads, shared in variant.launches
            if blocks
        ]
