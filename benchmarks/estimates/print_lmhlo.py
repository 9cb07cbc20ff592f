"""Runs under the compiler that was measured on the H100. It reads HLO, and prints its LMHLO and its kernels' names.

Each name comes with the line of the LMHLO op that it was made for, in the order of the launches.
"""

import json
import sys

from hlod_compiler import Limits, Options, lower
from hlod_compiler.stages import STAGES, read_module

lmhlo = lower(sys.stdin.read(), "lmhlo", Options("sm_90"), canonical=True)
work = read_module(lmhlo, Options("sm_90", language="lmhlo"), Limits(), canonical=False, must_run=True)
STAGES["gpu"].run(work)
launches = [(op.location.line, op.attrs["kernel"].name) for op in work.mlir.walk() if op.name == "gpu.launch_func"]
json.dump({"lmhlo": lmhlo, "launches": launches}, sys.stdout)
