"""A GPU widens small integers and f8 to halves by bit operations. Every byte must come out as NumPy has it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_same, hlo_of, run

WIDE = (jnp.bfloat16, jnp.float16, jnp.float32)


def unpackings(u):
    s, words = lax.bitcast_convert_type(u, jnp.int8), u.astype(jnp.uint32) * 0x01010101
    whole = [u, s, u.astype(jnp.uint4), s.astype(jnp.int4), s.astype(jnp.int2), s.astype(jnp.int32)]
    fields = [u & 15, u >> 4, u >> 2 & 3, s >> 4, s << 4 >> 4, s << 2 >> 5, s << 5 >> 2, words >> 12 & 15, words & 255]
    offset = [(u & 15).astype(jnp.int8) - 8, (s & 127) - 128, (words & 15).astype(jnp.int32) - 8, (u & 127) + 128]
    wrapping = [
        (u & 15) - 8,
        (s & 127) + 1,
        (s >> 4).astype(jnp.uint8),
        (words & 15) + 250,
        (words & 255).astype(np.int8),
    ]
    return [*whole, *fields, *offset, *wrapping]


@pytest.mark.parametrize("dtype", WIDE)
def test_every_integer(dtype):
    def widened(u):
        return [x.astype(dtype) for x in unpackings(u)]

    u = np.tile(np.arange(256, dtype=np.uint8), 512)  # enough for the kernel to take vectors
    assert_same(run(hlo_of(widened, u), [u], "emulator"), [np.asarray(x) for x in widened(u)], rtol=0, atol=0)


@pytest.mark.parametrize("narrow", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_f8(narrow):
    codes = np.arange(256, dtype=np.uint8).view(narrow)
    for got in run(hlo_of(lambda x: [x.astype(each) for each in WIDE], codes), [codes], "emulator"):
        wide, wanted = got.astype(np.float32), codes.astype(np.float32)
        np.testing.assert_array_equal(wide, wanted)
        np.testing.assert_array_equal(np.signbit(wide[wide == 0]), np.signbit(wanted[wanted == 0]))
