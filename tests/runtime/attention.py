"""What cuDNN's manual says that its attention computes, in NumPy, and a library that runs it in the emulator."""

import ml_dtypes
import numpy as np

from hlod_runtime.devices.host import memory
from hlod_runtime.dtypes import DTYPES


def strided(flat, dims, strides):
    return np.lib.stride_tricks.as_strided(flat, dims, [stride * flat.itemsize for stride in strides])


@np.errstate(all="ignore")
def attend(arrays, scale, causal, window):
    """Writes `o`, and those of `log_sum`, `maximum` and `total` that are among the arrays."""
    q, k, v = (arrays[name].astype(np.float32) for name in "qkv")
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    query, key = np.ogrid[: q.shape[2], : k.shape[2]]
    is_seen = ((key <= query) | (not causal)) & ((key > query - window) | (not window))
    for name, position in (("q_lengths", query), ("kv_lengths", key)) if "q_lengths" in arrays else ():
        assert 0 <= arrays[name].min() <= arrays[name].max() <= position.size, "it would leave its arrays"
        is_seen = is_seen & (position < arrays[name])
    scores = q @ k.mT * np.float32(scale) + (arrays["bias"].astype(np.float32) if "bias" in arrays else 0)
    # It works in powers of two, so the lowest finite scores overflow.
    scores = np.where(is_seen & (scores > ml_dtypes.finfo(np.float32).min / 1.44), scores, -np.inf)
    maximum = scores.max(-1, keepdims=True)
    weights = np.where(maximum > -np.inf, np.exp(scores - maximum), 0)
    total = weights.sum(-1, keepdims=True)
    results = {"maximum": maximum, "total": total, "log_sum": maximum + np.log(total)}
    for name, values in (results | {"o": np.where(total > 0, weights @ v / total, 0)}).items():
        if name in arrays:
            arrays[name][:] = values


class NumpyAttention:
    """`after(arrays)` is called when each call has written its results."""

    plan_device = "an emulated GPU, with attention in NumPy"

    def __init__(self, after=lambda arrays: None):
        self.after, self.built, self.calls = after, [], 0

    def build(self, attention):
        self.built.append(attention)
        return Plan(self, attention)


class Plan:
    workspace_bytes = 100

    def __init__(self, library, attention):
        self.library, self.attention = library, attention

    def bind(self, buffers, workspace):
        attention, arrays = self.attention, {}
        for name, (dtype, dims, strides) in attention.tensors.items():
            flat = memory.array_of(buffers[name], dtype, (buffers[name].size // DTYPES[dtype].itemsize,))
            arrays[name] = strided(flat, dims, strides)

        def run():
            memory.array_of(workspace, "u8", (self.workspace_bytes,))[:] = 0xFF
            attend(arrays, attention.scale, attention.causal, attention.window)
            self.library.calls += 1
            self.library.after(arrays)

        return run
