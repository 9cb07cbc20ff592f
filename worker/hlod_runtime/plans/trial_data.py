"""What the trials of all kinds share: how a buffer is filled, and how far apart two right results may be."""

from hlod_ir.floats import FORMATS
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.tensors import Bytes

# As a share of an element's size plus the typical size. They leave room for sums in another order, and for the
# rounding of a convolution by Winograd's method or the FFT.
TOLERANCES = {
    **{"f64": 1e-9, "c128": 1e-9, "f32": 5e-4, "c64": 5e-4},
    **{"tf32": 1e-2, "f16": 1e-2, "bf16": 5e-2},
    **{small.dtype: 2.0**-small.fraction for small in FORMATS.values() if small.bits <= 8},
}
NANS = 0xFFFFFFFF  # a word that holds NaNs in every float type that a library takes


def fill(device: Device, buffer: Buffer, block: Bytes) -> None:
    """Fills the buffer with copies of the block. The device makes them by doubling, so only the block is sent."""
    filled = min(block.size, buffer.size)
    device.write(buffer, block[:filled])
    while size := min(filled, buffer.size - filled):
        device.copy(buffer.view(filled, size), buffer.view(0, size))()
        filled += size
