"""NumPy's type for each of HLO's element types."""

from typing import Any

import ml_dtypes
import numpy as np

from hlod_ir.floats import FORMATS

# Elements narrower than a byte take a whole one, in its low bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(np.bool_),
    **{f"s{bits}": np.dtype(getattr(ml_dtypes if bits < 8 else np, f"int{bits}")) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(getattr(ml_dtypes if bits < 8 else np, f"uint{bits}")) for bits in (2, 4, 8, 16, 32, 64)},
    **{
        small.dtype: np.dtype(getattr(ml_dtypes, f"float{small.bits}_{small.dtype[2:]}"))
        for small in FORMATS.values()
        if small.bits <= 8
    },
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": np.dtype(f"complex{bits}") for bits in (64, 128)},
}
