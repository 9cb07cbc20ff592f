"""What the PTX and the cubins are like."""

import re
import subprocess
import sys

import pytest

from hlod_compiler import backends
from hlod_compiler.backends import ptxas
from hlod_compiler.backends.translator import LIBRARY_FUNCTIONS
from hlod_ir.types import SCALARS
from hlod_targets import TARGETS, gpu_targets
from tests.backends.kernels import Kernel, elementwise, row_sums, shaped


def ptx_of(kernel):
    return backends.ptx(backends.llvm_ir(kernel, TARGETS["sm_90"]), TARGETS["sm_90"])


def instructions(kernel):
    return set(re.findall(r"^\s+([a-z][\w.]+)\s", ptx_of(kernel), re.MULTILINE))


@pytest.mark.parametrize(("element", "lanes"), [("i8", 16), ("bf16", 8), ("f32", 4), ("f32", 8), ("f64", 2)])
def test_vectors_move_in_128_bits(element, lanes):
    kernel = Kernel((element, 1024), (element, 1024), threads=32)
    at = kernel.position(lanes)
    kernel.store(kernel.load(kernel.arguments[0], at, lanes), kernel.arguments[1], at)
    moves = [name for name in instructions(kernel.finish()) if ".global" in name]
    assert {re.sub(r"v4.b32|v2.b64", "128", name) for name in moves} == {"ld.global.nc.128", "st.global.128"}


@pytest.mark.parametrize("noalias", [True, False])
def test_what_may_be_written_is_not_read_through_the_constant_cache(noalias):
    kernel = Kernel(("f32", 8), ("f32", 8), threads=4, noalias=noalias)
    (first, second), at = kernel.arguments, kernel.thread()
    target = kernel.add("memref.reinterpret_cast", first) if noalias else second
    kernel.store(kernel.load(first, at), target, kernel.add("arith.addi", at, 4))
    assert "ld.global.b32" in instructions(kernel.finish())


def test_division_and_roots_are_ieee():
    assert "div.rn.f32" in instructions(elementwise("arith.divf", ["f32", "f32"], "f32", 1))
    assert "sqrt.rn.f32" in instructions(elementwise("math.sqrt", ["f32"], "f32", 1))


@pytest.mark.parametrize(("attrs", "expected"), [({}, "add.rn.f32"), ({"fastmath": "contract"}, "fma.rn.f32")])
def test_only_marked_ops_contract(attrs, expected):
    kernel = Kernel(("f32", 1))
    x = kernel.load(kernel.arguments[0], kernel.thread())
    result = kernel.add("arith.addf", kernel.add("arith.mulf", x, x, **attrs), x, **attrs)
    kernel.store(result, kernel.arguments[0], kernel.thread())
    assert expected in instructions(kernel.finish())


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_narrow_floats_multiply_in_pairs(element):
    used = instructions(elementwise("arith.mulf", [element, element], element, 8, lanes=8))
    assert f"mul.rn.{element}x2" in used
    assert not any("f32" in name for name in used)


@pytest.mark.parametrize("target", [target.name for target in gpu_targets()])
def test_narrow_floats_assemble_for_every_target(target):
    narrow = ["f16", "bf16", "f8E4M3FN", "f8E5M2"]
    kernel = Kernel(*((element, 256) for element in narrow), threads=32)
    at = kernel.position(8)
    for element, buffer in zip(narrow, kernel.arguments, strict=True):
        value = kernel.add("arith.maximumf", kernel.add("arith.mulf", kernel.load(buffer, at, 8), 3.0), 0.0)
        wide = kernel.add("arith.extf", value, type=shaped("f32", 8))
        kernel.store(kernel.add("arith.truncf", kernel.add("math.exp", wide), type=shaped(element, 8)), buffer, at)
    for element, buffer in zip(narrow[:2], kernel.arguments, strict=False):
        kernel.do("memref.atomic_rmw", kernel.constant(1.0, SCALARS[element]), buffer, at, kind="addf")
    compiled = backends.compile_kernel(kernel.finish(), TARGETS[target])
    assert f".target {target}\n".encode() in compiled.files["kernels/kernel.ptx"]
    assert compiled.files["kernels/kernel.cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_resources_are_reported(target):
    compiled = backends.compile_kernel(row_sums(4, 4096, threads=256), TARGETS[target])
    assert (compiled.info.shared_bytes, compiled.info.spill_bytes) == (32, 0)
    assert 8 <= compiled.info.registers <= 64


def test_spills_are_reported():
    kernel = Kernel(("f32", 1 << 20), threads=1024)  # which leaves 64 registers a thread
    places = [kernel.add("arith.addi", kernel.thread(), 1024 * number) for number in range(96)]
    values = [kernel.load(kernel.arguments[0], at) for at in places]
    kernel.do("gpu.barrier")
    for value, at in zip(values, reversed(places), strict=True):
        kernel.store(value, kernel.arguments[0], at)
    assert backends.compile_kernel(kernel.finish(), TARGETS["sm_90"]).info.spill_bytes > 0


def test_bad_ptx_is_refused_with_the_assemblers_words():
    ptx = ptx_of(row_sums(1, 128)).replace("add.rn.f32", "sum.f32")
    with pytest.raises(ptxas.AssemblyError, match=r"(?s)kernel on sm_90.*sum"):
        ptxas.assemble({"kernel": ptx}, TARGETS["sm_90"])


@pytest.mark.parametrize("function", ["sin", "cos", "tan"])
def test_the_code_for_huge_angles_is_there_once_for_all_lanes(function):
    ptx = ptx_of(elementwise(f"math.{function}", ["f32"], "f32", 128, 4, 32))
    kernel, routine = ptx.partition(".entry")[2].split("\n.func")
    assert "madc.hi" in routine and "madc.hi" not in kernel  # the long product with the digits of 2 / pi
    assert len(re.findall(r"^\s+call", kernel, re.MULTILINE)) == 4


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_no_maths_function_gives_other_ptx_the_second_time(element):
    for name in LIBRARY_FUNCTIONS:
        op = {"fmod": "arith.remf", "pow": "math.powf"}.get(name, f"math.{name}")
        operands = [element] * (2 if name in ("fmod", "pow", "atan2", "hypot") else 1)
        first, second = (ptx_of(elementwise(op, operands, element, 128, 2, 32)) for _ in range(2))
        assert first == second, name


def compile_last(names, target):
    kernels = [elementwise(f"math.{name}", ["f32"], "f32", 128, 4, 1 if target == "host" else 32) for name in names]
    return [backends.compile_kernel(kernel, TARGETS[target]) for kernel in kernels][-1].to_bytes()


def test_a_kernel_has_the_same_bytes_in_any_process_and_any_company():
    script = f"from {__name__} import *; print(*(compile_last(['sin'], t).hex() for t in ('host', 'sm_90')))"
    alone = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert alone.split() == [compile_last(["cos", "exp", "sin"], target).hex() for target in ("host", "sm_90")]


def test_a_compiled_kernel_survives_the_cache_and_damage_shows():
    compiled = backends.compile_kernel(row_sums(1, 128), TARGETS["sm_90"])
    data = compiled.to_bytes()
    assert backends.CompiledKernel.from_bytes(data) == compiled
    for damaged in (data[:-1], data[1:], b"", b"[]\n"):
        with pytest.raises(ValueError):
            backends.CompiledKernel.from_bytes(damaged)
