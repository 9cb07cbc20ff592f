import os
import shutil

import numpy as np
import pytest

from tests.service.processes import ROOT

EXAMPLES = ROOT / "examples"
SOFTMAX, CONV = EXAMPLES / "softmax.hlo", EXAMPLES / "conv.hlo"
X = np.arange(8, dtype=np.float32).reshape(2, 4) ** 0.5
SOFTMAX_OF_X = np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)

# Read on import, since each test runs with no HLOD_* variable.
_NEEDS_ALL_TOOLS = bool(os.environ.get("HLOD_TEST_ALL_TOOLS"))


def module(*lines, name="m"):
    """Returns the text of a module whose first instruction is on line 3."""
    return "\n".join([f"HloModule {name}", "ENTRY main {", *(f"  {line}" for line in lines), "}", ""])


def doubling(shape, name="m"):
    return module(f"x = {shape} parameter(0)", f"ROOT y = {shape} add(x, x)", name=name)


FAULTY = module("x = f32[4] parameter(0)", "y = f32[5] negate(x)", "ROOT z = f32[6] abs(x)")


def tool(*names):
    """Returns the path of a program that `make test` can do without."""
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools" / names[0] / "bin")])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    return (pytest.fail if _NEEDS_ALL_TOOLS else pytest.skip)(f"{names[0]} is not installed")


TWO_PRODUCTS = """HloModule products
ENTRY main {
  x = f32[64,8] parameter(0)
  w = f32[8,512] parameter(1)
  wide = f32[64,512] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0},\
 metadata={source_file="net.py" source_line=7}
  ROOT narrow = f32[64,8] dot(wide, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}
"""
