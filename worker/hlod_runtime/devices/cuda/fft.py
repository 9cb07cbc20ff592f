"""cuFFT."""

from nvmath.bindings import cufft

from hlod_runtime.devices.calls import Action, Buffer, Fft
from hlod_runtime.devices.cuda import memsets
from hlod_runtime.devices.cuda.resources import Call, Handle, one_by_one
from hlod_runtime.dtypes import DTYPES

_TYPES = {
    ("c64", "c64"): cufft.Type.C2C,
    ("f32", "c64"): cufft.Type.R2C,
    ("c64", "f32"): cufft.Type.C2R,
    ("c128", "c128"): cufft.Type.Z2Z,
    ("f64", "c128"): cufft.Type.D2Z,
    ("c128", "f64"): cufft.Type.Z2D,
}
_FORWARD, _INVERSE = -1, 1
_PACKED = (0, 1, 0)  # with no array of bounds, cuFFT ignores the stride and the distance


class CudaFftPlan:
    def __init__(self, fft: Fft, stream: Handle) -> None:
        self._fft, self._stream = fft, stream
        self._plan = Handle(cufft.create(), cufft.destroy, needs=stream)
        plan, type = self._plan.address, _TYPES[fft.source_dtype, fft.target_dtype]
        cufft.set_auto_allocation(plan, 0)
        self.workspace_bytes: int = cufft.make_plan_many64(
            plan, len(fft.dims), list(fft.dims), *_PACKED, *_PACKED, type, fft.batch
        )
        cufft.set_stream(plan, stream.address)

    def bind(self, source: Buffer, target: Buffer, workspace: Buffer, inverse: bool) -> Action:
        """Transforms of one size share the plan, so each sets its own work area."""
        transform = Call(cufft.xt_exec, self._plan, source, target, _INVERSE if inverse else _FORWARD)
        return one_by_one([*self._make_ends_real(source), Call(cufft.set_work_area, self._plan, workspace), transform])

    def _make_ends_real(self, source: Buffer) -> list[Action]:
        """Clears the imaginary parts of the first and middle frequencies, which cuFFT reads at some lengths."""
        fft, length = self._fft, self._fft.dims[-1]
        if len(fft.dims) > 1 or fft.target_dtype.startswith("c"):
            return []
        part = DTYPES[fft.target_dtype].itemsize
        ends = (0,) if length % 2 else (0, length // 2)
        imaginary_parts = (source.view((2 * end + 1) * part, part) for end in ends)
        return [
            memsets.clear_column(each, source.size // fft.batch, fft.batch, self._stream) for each in imaginary_parts
        ]
