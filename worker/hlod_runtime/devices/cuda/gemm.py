"""A GPU's choices for a GEMM: the untuned call, and the algorithms that cuBLASLt's heuristic ranks first."""

import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from nvmath.bindings import cublasLt

from hlod_runtime.devices.calls import Action, Buffer
from hlod_runtime.devices.cuda.blas import CudaBlas
from hlod_runtime.devices.cuda.cublas_lt import Algorithm, Matmul, config_of, version_name
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.devices.gemm import UNTUNED, GemmShape

CUBLAS_LT = 1  # the engine whose knobs are an algorithm's config attributes, with the algorithm's id as knob 0
_SUGGESTIONS = 8
_ALIGNMENT = 16  # of every buffer that the compiler lays out, and so all that a plan may rely on

log = logging.getLogger(__name__)


class CudaGemms:
    def __init__(self, blas: CudaBlas, hardware: str) -> None:
        self._blas, self._hardware = blas, hardware

    @cached_property
    def plan_device(self) -> str:
        return f"{self._hardware}, {version_name()}"

    def candidates(self, gemm: GemmShape) -> Iterator[Engine]:
        yield UNTUNED
        try:
            configs = [config_of(algorithm) for algorithm in self._described(gemm).suggestions(_SUGGESTIONS)]
        except cublasLt.cuBLASLtError as error:  # cuBLAS takes some GEMMs that cuBLASLt does not
            log.warning("cuBLASLt suggests no algorithm for %s: %r", gemm, error)
        else:
            yield from (Engine(CUBLAS_LT, config) for config in configs)

    def build(self, gemm: GemmShape, engine: Engine) -> "_Plan":
        if engine == UNTUNED:
            return _Plan(self._blas, gemm, None)
        if engine.id != CUBLAS_LT:
            raise PlanRefused(f"a GPU has no engine {engine.id} with the knobs {engine.knobs} for a GEMM")
        try:
            return _Plan(self._blas, gemm, self._described(gemm).algorithm(engine.knobs))
        except (cublasLt.cuBLASLtError, OverflowError) as error:
            raise PlanRefused(f"cuBLASLt refuses the algorithm {engine.knobs}: {error!r}") from error

    def _described(self, gemm: GemmShape) -> Matmul:
        return Matmul(self._blas.lt_handle, gemm.at(_ALIGNMENT))


class _Plan(NamedTuple):
    blas: CudaBlas
    gemm: GemmShape
    algorithm: Algorithm | None
    workspace_bytes: int = 0  # every algorithm works in the workspace that the device keeps for cuBLAS

    def bind(self, buffers: Mapping[str, Buffer], workspace: Buffer) -> Action:
        is_aligned = all(buffer.address % _ALIGNMENT == 0 for buffer in buffers.values())
        return self.blas.gemm(self.gemm.on(buffers), self.algorithm if is_aligned else None)
