"""The estimate's counts, on programs that are small enough to count by hand. Few need machine code."""

import pytest

from benchmarks.compiling import estimate_of
from hlod_compiler.estimate.kernels import kernel_cost
from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from hlod_schemas.estimates import Estimate
from hlod_targets import TARGETS
from tests.support import compile_bundle, executable, lower, normal

H100 = TARGETS["sm_90"]


def module(body, before="", header=""):
    return f"HloModule m{header}\n{before}\nENTRY main {{\n{body}\n}}"


def product(m, n, k, dtype="bf16", more=""):
    return module(f"""a = {dtype}[{m},{k}] parameter(0)
        b = {dtype}[{k},{n}] parameter(1)
        ROOT c = {dtype}[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}{more}""")


def loop(limit):
    state = "(s32[], f32[4096])"
    return module(
        f"""x = f32[4096] parameter(0)
        n = s32[] parameter(1)
        zero = s32[] constant(0)
        start = {state} tuple({"zero" if limit else "n"}, x)
        end = {state} while(start), condition=test, body=turn
        ROOT y = f32[4096] get-tuple-element(end), index=1""",
        f"""test {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant({limit or 9})
            ROOT more = pred[] compare(i, n), direction=LT }}
        turn {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
            x = f32[4096] get-tuple-element(s), index=1  y = f32[4096] tanh(x)  j = s32[] add(i, one)
            ROOT t = {state} tuple(j, y) }}""",
    )


def test_a_kernel_moves_each_operand_and_result_once():
    found = estimate_of(module("x = f32[100000000] parameter(0)  y = add(x, x)  ROOT z = multiply(y, x)"))
    assert (found["bytes_moved"], found["flops"], found["steps"]) == (8e8, 2e8, 1)
    assert found["ms"] == round(2.5e-3 + 8e8 / 3e9, 6)


@pytest.mark.parametrize(
    ("body", "nbytes"),
    [
        ("s = f32[10,1000] slice(x), slice={[0:10], [0:1000]}  ROOT y = negate(s)", 2 * 40_000),
        ("t = tanh(x)  u = add(t, x)  ROOT s = f32[10,1000] slice(u), slice={[0:10], [0:1000]}", 2 * 40_000),
        (
            "s = f32[10,1000] slice(x), slice={[0:10], [0:1000]}  t = f32[10,1000] slice(x), slice={[10:20], [0:1000]}"
            "  ROOT y = add(s, t)",
            3 * 40_000,
        ),
        ("i = s32[] parameter(1)  ROOT s = f32[5,5] dynamic-slice(x, i, i), dynamic_slice_sizes={5,5}", 2 * 100 + 4),
        (
            "i = s32[8,1] parameter(1)  ROOT g = f32[8,1000] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, "
            "start_index_map={0}, index_vector_dim=1, slice_sizes={1,1000}",
            2 * 32_000 + 32,
        ),
    ],
)
def test_only_the_part_that_is_read_counts(body, nbytes):
    assert estimate_of(module(f"x = f32[1000,1000] parameter(0)  {body}"))["bytes_moved"] == nbytes


def test_an_update_counts_its_window_and_any_copy_of_the_array():
    body = "x = f32[9000] parameter(0)  u = f32[10] parameter(1)  i = s32[] parameter(2)"
    body += "  ROOT y = f32[9000] dynamic-update-slice(x, u, i)"
    in_place = estimate_of(module(body, header=", input_output_alias={ {}: (0, {}, may-alias) }"))
    assert (in_place["bytes_moved"], in_place["steps"]) == (84, 1)
    copy, _ = estimate_of(module(body))["by_step"]
    assert (copy["name"], copy["bytes_moved"]) == ("mem.copy", 72_000)


def test_a_large_product_runs_at_its_types_rate():
    flops = 2 * 8192**3
    half, tf32 = estimate_of(product(8192, 8192, 8192)), estimate_of(product(8192, 8192, 8192, "f32"))
    exact = estimate_of(product(8192, 8192, 8192, "f32"), precision="highest")
    assert (half["flops"], half["bytes_moved"]) == (flops, 6 * 8192**2)
    assert [each["ms"] for each in (half, tf32, exact)] == pytest.approx(
        [flops / rate * 1e3 for rate in (800e12, 400e12, 54e12)], rel=0.01
    )
    assert estimate_of(product(8192, 8192, 8192), "sm_80")["ms"] == pytest.approx(flops / 250e9, rel=0.01)


def test_a_kernels_dot_on_tensor_cores_counts_at_two_fifths_of_the_rate():
    body = parse(product(8192, 8192, 8192), Limits()).entry
    with_them, without = (kernel_cost(body, H100, tensor_cores=flag).seconds for flag in (True, False))
    assert with_them == pytest.approx(2 * 8192**3 / 320e12, rel=0.01)
    assert without > 5 * with_them


def test_a_loop_counts_by_its_trip_count_or_once():
    for limit, count in ((70, 70), (None, 1)):
        (step,) = (step for step in estimate_of(loop(limit))["by_step"] if step["flops"] >= 4096)
        assert (step["count"], step["flops"] // count // 4096) == (count, 1)


def test_only_the_slowest_branch_counts():
    branches = """few { x = f32[999] parameter(0)  ROOT y = negate(x) }
        many { x = f32[999] parameter(0)  f = c64[500] fft(x), fft_type=RFFT, fft_length={999}
            ROOT y = f32[999] fft(f), fft_type=IRFFT, fft_length={999} }"""
    body = "i = s32[] parameter(0)  x = f32[999] parameter(1)"
    body += "  ROOT y = f32[999] conditional(i, x, x), branch_computations={few, many}"
    names = [step["name"].split()[0] for step in estimate_of(module(body, branches))["by_step"]]
    assert sorted(names) == ["blas.scal", "fft.execute", "fft.execute", "mem.copy"]


def test_each_launch_of_a_long_sort_passes_over_the_array():
    less = """less { a = s32[] parameter(0)  b = s32[] parameter(1)  d = s32[] subtract(a, b)  z = s32[] constant(0)
        ROOT c = pred[] compare(d, z), direction=LT }"""  # no comparison of keys, so it takes a bitonic network
    text = module("x = s32[65536] parameter(0)  ROOT y = s32[65536] sort(x), dimensions={0}, to_apply=less", less)
    found = estimate_of(text)
    assert found["steps"] > 4 and found["bytes_moved"] == found["steps"] * 8 * 65536
    assert found["flops"] == 2 * 65536 // 2 * 16 * 17 // 2  # the comparator has two ops


def test_printed_lmhlo_has_the_same_estimate():
    text = loop(5)
    assert estimate_of(lower(text, "lmhlo"), language="lmhlo") == estimate_of(text)


def test_steps_have_a_profiles_names_and_point_to_their_problems():
    window = "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"
    text = module(f"""x = f32[1,8,8,4] parameter(0)  w = f32[3,3,4,4] parameter(1)  v = f32[3,3,4,16] parameter(2)
        a = f32[1,8,8,4] convolution(x, w), {window}
        b = f32[1,8,8,4] convolution(a, w), {window}
        c = f32[1,8,8,16] convolution(b, v), {window}
        ROOT d = tanh(c)""")
    loaded = executable(text)
    found = Estimate.model_validate(loaded.manifest.estimate)
    profile = loaded.run([normal(1, 8, 8, 4), normal(3, 3, 4, 4), normal(3, 3, 4, 16)], profile=True).kernel_ms
    assert {step.name.split()[0] for step in found.by_step} == set(profile)
    wide, narrow = (step for step in found.by_step if step.name.startswith("dnn."))
    assert (wide.count, wide.flops, narrow.count, narrow.flops) == (1, 2 * 64 * 36 * 16, 2, 2 * 2 * 64 * 36 * 4)
    assert [loaded.manifest.problems[step.problem]["y"]["dims"][1] for step in (wide, narrow)] == [16, 4]
    (tanh,) = (step for step in found.by_step if step.name.startswith("tanh"))
    assert loaded.manifest.problems[tanh.problem]["op"] == "tanh"
    assert "f32[1,8,8,16]" in wide.name
    assert sum(step.ms for step in found.by_step) == pytest.approx(found.ms, abs=1e-5)
    assert [step.ms for step in found.by_step] == sorted((step.ms for step in found.by_step), reverse=True)


def test_a_program_with_no_step_costs_nothing():
    text = module("ROOT x = f32[0] parameter(0)")
    assert compile_bundle(text).manifest.estimate == {"bytes_moved": 0, "flops": 0, "ms": 0, "steps": 0, "by_step": []}
