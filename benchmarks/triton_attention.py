"""Compiles flash attention with Triton, for a card that need not be there. It runs in the peer's Python.

    python triton_attention.py HEAD_SIZE CUBIN...

It prints a JSON list of disassemblies: Triton's kernel under each of its usual configs, and then each given cubin.
The kernel is algorithm 1 of Dao (2023) for the tiles that need no mask, in base 2 as Triton's tutorial has it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

CONFIGS = [(128, 64, 4), (128, 64, 8), (64, 64, 4), (128, 32, 4)]  # queries, keys and warps


@triton.jit
def attention(q, k, v, out, scale, tiles, size: tl.constexpr, queries: tl.constexpr, keys: tl.constexpr):
    features = tl.arange(0, size)[None, :]
    own = (tl.program_id(0) * queries + tl.arange(0, queries))[:, None] * size + features
    held = tl.load(q + own)
    highest, total = tl.full([queries], float("-inf"), tl.float32), tl.zeros([queries], tl.float32)
    result = tl.zeros([queries, size], tl.float32)
    tile = tl.arange(0, keys)[:, None] * size + features
    k, v = k + tile, v + tile
    for _ in range(tiles):
        scores = tl.dot(held, tl.trans(tl.load(k)))
        raised = tl.maximum(highest, tl.max(scores, 1) * scale)
        weights, factor = tl.exp2(scores * scale - raised[:, None]), tl.exp2(highest - raised)
        result = tl.dot(weights.to(tl.bfloat16), tl.load(v), result * factor[:, None])
        highest, total = raised, total * factor + tl.sum(weights, 1)
        k, v = k + keys * size, v + keys * size
    tl.store(out + own, (result / total[:, None]).to(tl.bfloat16))


def compiled(size, queries, keys, warps):
    constants = {"size": size, "queries": queries, "keys": keys}
    signature = dict.fromkeys(("q", "k", "v", "out"), "*bf16") | {"scale": "fp32", "tiles": "i32"}
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(4)}
    source = triton.compiler.ASTSource(attention, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "num_stages": 3}).asm["cubin"]


def disassembled(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


if __name__ == "__main__":
    cubins = [compiled(int(sys.argv[1]), *config) for config in CONFIGS]
    print(json.dumps([disassembled(cubin) for cubin in cubins + [Path(path).read_bytes() for path in sys.argv[2:]]]))
