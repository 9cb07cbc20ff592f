import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlod_ir.parser import parse_module
from hlod_ir.printer import print_module
from hlod_ir.verifier import verify_forms
from tests.library.stages import arrays
from tests.support import hlo_of, lower, run, spec

CASES = sorted((Path(__file__).parent / "cases").glob("*.mlir"))


def program_of(case, **options):
    source = "\n".join(line for line in case.read_text().splitlines() if not line.startswith("//"))
    return lower(source, "tfrt_gpu", language="lmhlo", **options)


def assert_parses_back(program):
    module = parse_module(program)
    verify_forms(module)
    assert print_module(module) == program


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_lowers_as_its_checks_say(case):
    program = program_of(case)
    checked = subprocess.run([sys.executable, "-m", "filecheck", case], input=program, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert_parses_back(program)


def test_the_program_of_a_model_parses_back():
    def model(x, w):
        x = jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w + jnp.arange(4.0) ** np.arange(4)), x)
        return jnp.linalg.svd(x), jnp.linalg.qr(x), jnp.linalg.eigh(w), jnp.linalg.inv(w), jnp.fft.fft(x)

    assert_parses_back(lower(hlo_of(model, *arrays((6, 4), (4, 4))), "tfrt_gpu"))


@pytest.mark.parametrize("name", ["gemm", "convolution"])
def test_highest_precision_overrides_what_an_op_allows(name):
    (case,) = (case for case in CASES if case.stem == name)
    assert "tf32" in program_of(case).lower()
    assert "tf32" not in program_of(case, precision="highest").lower()


def test_the_random_state_advances_through_a_loop_and_carries(device):
    text = """HloModule draws
    step {
      state = (s32[], u64[2]) parameter(0)
      i = s32[] get-tuple-element(state), index=0
      one = s32[] constant(1)
      next = s32[] add(i, one)
      drawn = u64[2] rng-get-and-update-state(), delta=900000000000000000
      ROOT result = (s32[], u64[2]) tuple(next, drawn)
    }
    more {
      state = (s32[], u64[2]) parameter(0)
      i = s32[] get-tuple-element(state), index=0
      trips = s32[] constant(30)
      ROOT less = pred[] compare(i, trips), direction=LT
    }
    ENTRY main {
      zero = s32[] constant(0)
      first = u64[2] rng-get-and-update-state(), delta=7
      start = (s32[], u64[2]) tuple(zero, first)
      loop = (s32[], u64[2]) while(start), condition=more, body=step
      last = u64[2] get-tuple-element(loop), index=1
      ROOT both = (u64[2], u64[2]) tuple(first, last)
    }"""
    first, last = (int.from_bytes(state.tobytes(), "little") for state in run(text, [], device))
    assert last - first == 7 + 29 * 9 * 10**17


def test_a_later_call_shares_an_earlier_ones_constants():
    def program(*scales):
        def layers(x, w):
            return functools.reduce(lambda x, scale: x @ w * scale, scales, x)

        return lower(hlo_of(layers, spec(64, 64), spec(64, 64)), "tfrt_gpu")

    one, three = program(2.0), program(2.0, 2.0, 2.0)
    assert three.count("blas.gemm ") == 3
    for op in ("constant.i32", "constant.f32", "blas.create", "gemm.algo"):
        assert three.count(op) == one.count(op) > 0
