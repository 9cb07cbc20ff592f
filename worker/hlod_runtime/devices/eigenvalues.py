"""Finds the eigenvalues and eigenvectors of general matrices, for every device.

The work is done by LAPACK on the CPU, as in jaxlib's own `cuhybrid_eig` calls, so a GPU's matrices go there and back.
"""

import numpy as np
import scipy.linalg

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Matrices
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array


def eig(device: Device, a: Matrices, left: bool, right: bool, **results: Matrices | None) -> Action:
    """Writes whichever of `w`, `wr`, `wi`, `vl`, `vr` and `info` the call has."""
    source, sides = a.buffer.holding(a.count * a.stride, a.dtype), ["vl"] * left + ["vr"] * right

    def run() -> None:
        matrices = device.read(source).view(DTYPES[a.dtype]).reshape(a.count, a.columns, a.rows).swapaxes(1, 2)
        w, vectors, info = _solve(matrices, left, right)
        found = {"w": w, "wr": w.real, "wi": w.imag, "info": info}
        for side, each in zip(sides, vectors, strict=True):
            wanted = results[side]
            found[side] = (_packed(each, w) if wanted and wanted.dtype[0] == "f" else each).swapaxes(1, 2)
        for name, result in results.items():
            if result:
                device.write(result.buffer, found[name].astype(DTYPES[result.dtype]).ravel().view(np.uint8))

    return run


def _solve(matrices: Array, left: bool, right: bool) -> tuple[Array, Array, Array]:
    """A matrix that is not finite, or on which the iteration does not converge, gets NaNs and an `info` of 1."""
    dtype = np.result_type(matrices.dtype, np.complex64)
    w, vectors = np.full(matrices.shape[:2], np.nan, dtype), np.full((left + right, *matrices.shape), np.nan, dtype)
    info = np.zeros(len(matrices), np.int32)
    for number, matrix in enumerate(matrices):
        try:
            found = scipy.linalg.eig(matrix, left=left, right=right)
        except (ValueError, scipy.linalg.LinAlgError):
            info[number] = 1
            continue
        if left or right:
            w[number], vectors[:, number] = found[0], found[1:]
        else:
            w[number] = found
    return w, vectors, info


def _packed(vectors: Array, w: Array) -> Array:
    """In LAPACK's real form, the two columns of a conjugate pair hold the first vector's real and imaginary parts."""
    return np.where(w.imag[:, None] < 0, -vectors.imag, vectors.real)
