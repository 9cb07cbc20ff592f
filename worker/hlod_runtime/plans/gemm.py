"""GEMMs as a kind of plan. The device's library has the candidates, and its untuned call is the default."""

from collections.abc import Iterable, Mapping

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.engines import Engine, Plan
from hlod_runtime.devices.gemm import TF32, UNTUNED, GemmShape
from hlod_runtime.plans.comparison import Comparison
from hlod_runtime.plans.trial_data import TOLERANCES
from hlod_runtime.problems import gemm_problem


class TunableGemm:
    default = UNTUNED

    def __init__(self, device: Device, gemm: GemmShape) -> None:
        self.device, self.problem, self._gemm = device, gemm_problem(gemm), gemm

    @property
    def nbytes(self) -> dict[str, int]:
        return {name: self._gemm.nbytes(name) for name in self._gemm.dtypes}

    def candidates(self) -> Iterable[Engine]:
        return self.device.gemms.candidates(self._gemm)

    def build(self, engine: Engine) -> Plan:
        return self.device.gemms.build(self._gemm, engine)

    def trial(self, buffers: Mapping[str, Buffer]) -> Comparison:
        gemm = self._gemm
        tolerance = TOLERANCES["tf32" if gemm.compute == TF32 else gemm.result_dtype]
        return Comparison(self.device, self.build(UNTUNED), buffers, gemm.dtypes, ["c"], tolerance)
