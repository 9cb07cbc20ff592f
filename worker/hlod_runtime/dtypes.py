"""NumPy's type for each of HLO's element types."""

from typing import Any

import ml_dtypes
import numpy as np

# Elements narrower than a byte take a whole one, in its low bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(np.bool_),
    **{f"s{bits}": np.dtype(getattr(ml_dtypes if bits < 8 else np, f"int{bits}")) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(getattr(ml_dtypes if bits < 8 else np, f"uint{bits}")) for bits in (2, 4, 8, 16, 32, 64)},
    "f8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": np.dtype(f"complex{bits}") for bits in (64, 128)},
}
