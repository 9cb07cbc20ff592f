"""Defines `Program`, which is one entry of the self-check's tables."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from hlod_runtime.bundle import TensorSpec
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array
from hlod_worker.self_check.comparison import widened

_RESULT = re.compile(r"^\s*(out\w*) = (\(.*?\)|\S+) ", re.MULTILINE)
_COMBINER = re.compile(r"to_apply=(add|multiply|maximum|minimum)_(\w+)")
_LARGEST_INTEGER = 1000


@dataclass(frozen=True)
class Program:
    """A small module, and the NumPy function that gives its results.

    `body` has the lines of the entry computation, with no ROOT: the results are those whose names start with `out`.
    A combiner that is named like `to_apply=add_f32` is written for it.

    `expected` takes the parameters and then the infeed, as 64-bit numbers. With several replicas it takes the
    replica's number first, and each parameter has a leading dimension for the replicas.
    """

    name: str
    body: str
    expected: Callable[..., Any]
    _: KW_ONLY
    inputs: Callable[..., Any] | None = None  # makes the parameters from the run's number and random ones
    observe: Callable[..., Any] | None = None  # turns results that are not unique, such as factors, into ones that are
    tolerance: float | None = None  # in place of the usual one for each floating-point result's type
    computations: str = ""
    header: str = ""  # attributes of the module
    infeed: tuple[str, ...] = ()  # shapes
    replicas: int = 1
    precision: str = "highest"
    through_cudnn: bool = False  # whether its attention is to run on cuDNN's engine, even if that is the slower
    essential: bool = True  # whether an error in it, and not only a wrong answer, makes the device unfit

    def module(self) -> str:
        """Returns the module's text.

        Adds a last parameter that is copied to a last result, since a lone step is not captured as a graph.
        """
        names, shapes = zip(*_RESULT.findall(self.body), ("echo", "s32[4]"), strict=True)
        combiners = [
            f"{op}_{dtype} {{\n a = {dtype}[] parameter(0)\n b = {dtype}[] parameter(1)\n"
            f" ROOT c = {dtype}[] {op}(a, b)\n}}"
            for op, dtype in dict.fromkeys(_COMBINER.findall(self.computations + self.body))
        ]
        header = ", ".join(filter(None, ["HloModule self_check", f"replica_count={self.replicas}", self.header]))
        echo = f"echo = s32[4] parameter({self.body.count(' parameter(')})"
        root = f"ROOT results = ({', '.join(shapes)}) tuple({', '.join(names)})"
        return "\n".join([header, *combiners, self.computations, "ENTRY main {", self.body, echo, root, "}"])

    def draw_inputs(self, specs: Sequence[TensorSpec], run: int, replica: int) -> list[Array]:
        generator = np.random.default_rng([run, replica])
        drawn = [_draw(spec, generator) for spec in specs]
        shaped = _arrays(self.inputs(run, *drawn)) if self.inputs else drawn
        return [array.astype(DTYPES[spec.dtype]) for array, spec in zip(shaped, specs, strict=True)]

    def draw_infeed(self, run: int) -> list[Array]:
        generator = np.random.default_rng([run, self.replicas])
        return [_draw(spec, generator).astype(DTYPES[spec.dtype]) for spec in map(TensorSpec.parse, self.infeed)]

    def observed(self, outputs: Sequence[Array]) -> list[Array]:
        return _arrays(self.observe(*outputs)) if self.observe else list(outputs)

    def answers(self, inputs: Sequence[Sequence[Array]], infeed: Sequence[Array], replica: int) -> list[Array]:
        """Returns NumPy's results for one replica. `inputs` has the parameters of every replica."""
        if self.replicas == 1:
            return _arrays(self.expected(*map(widened, [*inputs[0], *infeed])))
        return _arrays(self.expected(replica, *(widened(np.stack(each)) for each in zip(*inputs, strict=True))))


def shape(dtype: str, *dims: int) -> str:
    return f"{dtype}[{','.join(map(str, dims))}]"


def _draw(spec: TensorSpec, generator: np.random.Generator) -> Array:
    if spec.dtype[0] in "psu":
        low, high = (0, 2) if spec.dtype == "pred" else (-_LARGEST_INTEGER, _LARGEST_INTEGER)
        return np.asarray(generator.integers(low, high, spec.shape))
    real, imaginary = generator.standard_normal((2, *spec.shape))
    return np.asarray(real + 1j * imaginary if spec.dtype[0] == "c" else real)


def _arrays(values: Any) -> list[Array]:
    return [np.asarray(value) for value in (values if isinstance(values, tuple) else (values,))]
