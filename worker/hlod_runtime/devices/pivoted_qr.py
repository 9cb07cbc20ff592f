"""Factors matrices by QR with column pivoting, for every device.

cuSOLVER's dense API has no such routine, so as in jaxlib a GPU's matrices go to LAPACK on the CPU and back.
"""

import numpy as np
from scipy.linalg import get_lapack_funcs

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Matrices
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array


def geqp3(device: Device, a: Matrices, order: Matrices, tau: Matrices) -> Action:
    def read(stack: Matrices) -> Array:
        data = device.read(stack.buffer.holding(stack.count * stack.stride, stack.dtype))
        return data.view(DTYPES[stack.dtype]).reshape(stack.count, stack.columns, stack.rows).copy()

    def run() -> None:
        matrices, orders, scales = read(a), read(order), np.empty((a.count, tau.rows), DTYPES[a.dtype])
        for transposed, (columns,), each in zip(matrices, orders, scales, strict=True):
            columns[:] = _factor(transposed.T, np.flatnonzero(columns), each) + 1
        for result, values in ((a, matrices), (order, orders), (tau, scales)):
            device.write(result.buffer, values.ravel().view(np.uint8))

    return run


def _factor(a: Array, leading: Array, tau: Array) -> Array:
    """Overwrites `a` and `tau`, and returns the columns' order. The `leading` ones go first, and are not pivoted."""
    geqrf, ormqr, geqp3 = get_lapack_funcs(("geqrf", "ormqr", "geqp3"), dtype=a.dtype)
    order, done = np.arange(a.shape[1]), min(leading.size, tau.size)
    for place, column in enumerate(leading):
        order[[place, column]] = order[[column, place]]
    if done:  # SciPy's geqp3 cannot be told of them
        a[:] = a[:, order]
        a[:, :done], tau[:done], *_ = geqrf(a[:, :done])
        if done < order.size:
            a[:, done:], *_ = ormqr(
                "L", "C" if a.dtype.kind == "c" else "T", a[:, :done], tau[:done], a[:, done:], order.size
            )
    if done < tau.size:
        a[done:, done:], pivots, tau[done:], *_ = geqp3(a[done:, done:])
        a[:done, done:], order[done:] = a[:done, done:][:, pivots - 1], order[done:][pivots - 1]
    return order
