"""How the benchmarks count XLA's modules, and pair a profile's rows with steps."""

import pytest

from benchmarks import disk_cache
from benchmarks.compiling import estimate_of, lowered
from benchmarks.estimates.matching import Row, match
from benchmarks.estimates.xla_steps import xla_estimate
from hlod_targets import TARGETS

DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
NUMBERS = '"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}'
MATRICES = "a = bf16[4096,4096] parameter(0)  b = bf16[4096,4096] parameter(1)"


def module(body, before=""):
    return f"HloModule m\n{before}\nENTRY main {{\n{body}\n}}"


def counted(body, before=""):
    return xla_estimate(module(body, before), TARGETS["sm_90"])


def figures(cost):
    return {
        "bytes_moved": cost.bytes_moved,
        "flops": cost.flops,
        "steps": cost.steps,
        "ms": round(cost.seconds * 1e3, 6),
    }


def ours(body):
    return {name: value for name, value in estimate_of(module(body)).items() if name != "by_step"}


def test_a_product_costs_the_same_in_hlod_in_cublas_and_in_triton():
    product = f"{MATRICES}  ROOT c = bf16[4096,4096] dot(a, b), {DOT}"
    call = f"""{MATRICES}  ROOT c = (bf16[4096,4096], s8[33554432]) custom-call(a, b),
        custom_call_target="__cublas$lt$matmul", backend_config={{"gemm_backend_config":{{{NUMBERS}}}}}"""
    fusion = f"{MATRICES}  ROOT c = bf16[4096,4096] fusion(a, b), kind=kCustom, calls=gemm"
    assert figures(counted(call).cost) == figures(counted(fusion, f"gemm {{ {product} }}").cost) == ours(product)


def test_a_fusion_costs_the_same_inside_a_command_buffer_or_an_asynchronous_pair():
    body = "x = f32[99999] parameter(0)  y = tanh(x)  ROOT z = add(y, x)"
    wrapped = f"f {{ {body} }}  w {{ x = f32[99999] parameter(0)  ROOT y = f32[99999] fusion(x), kind=kLoop, calls=f }}"
    for use in (
        "ROOT y = f32[99999] call(x), to_apply=w",
        "s = ((f32[99999]), f32[99999]) async-start(x), calls=w  ROOT y = f32[99999] async-done(s)",
        "s = ((f32[99999]), f32[99999]) fusion-start(x), kind=kLoop, calls=f  ROOT y = f32[99999] fusion-done(s)",
    ):
        assert figures(counted(f"x = f32[99999] parameter(0)  {use}", wrapped).cost) == ours(body)


def test_an_update_behind_a_bitcast_is_in_place_and_a_copy_is_not_free():
    parameters = "x = f32[9000] parameter(0)  u = f32[10] parameter(1)  i = s32[] parameter(2)"
    update = f"f {{ {parameters}  y = f32[9000] dynamic-update-slice(x, u, i)  ROOT z = f32[90,100] bitcast(y) }}"
    found = counted(f"{parameters}  c = copy(x)  ROOT y = f32[90,100] fusion(c, u, i), kind=kLoop, calls=f", update)
    assert [step.cost.bytes_moved for step in found.steps] == [72_000, 84]


def test_a_loop_counts_by_the_trip_count_that_xla_found():
    parts = """test { s = f32[9] parameter(0)  ROOT more = pred[] constant(true) }
        turn { s = f32[9] parameter(0)  ROOT t = f32[9] copy(s) }"""
    loop = "x = f32[9] parameter(0)\n  ROOT %loop.1 = f32[9] while(x), condition=test, body=turn"
    known, unknown = counted(loop + ', backend_config={"known_trip_count":{"n":"70"}}', parts), counted(loop, parts)
    assert [(each.cost.steps, each.has_unknown_loop) for each in (known, unknown)] == [(70, False), (1, True)]


@pytest.mark.parametrize(
    ("target", "operands", "result"),
    [
        ("Forward", "x, w", "f32[2,8,8,32]"),
        ("BackwardInput", "y, w", "f32[2,8,8,16]"),
        ("BackwardFilter", "x, y", "f32[32,3,3,16]"),
    ],
)
def test_a_convolution_and_its_gradients_take_the_same_operations(target, operands, result):
    found = counted(f"""x = f32[2,8,8,16] parameter(0)  w = f32[32,3,3,16] parameter(1)  y = f32[2,8,8,32] parameter(2)
        ROOT c = ({result}, u8[999]) custom-call({operands}), window={{size=3x3 pad=1_1x1_1}},
        dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv{target}" """)
    assert (found.cost.flops, found.cost.bytes_moved) == (2 * 128 * 32 * 144, 4 * (128 * 48 + 32 * 144))


def test_a_sort_takes_the_launches_of_its_algorithm():
    less = "less { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }"
    keys = "x = s32[16384] parameter(0)  ROOT y ="
    bitonic = counted(f"{keys} s32[16384] sort(x), dimensions={{0}}, to_apply=less", less).cost
    radix = counted(f'{keys} (s32[16384], u8[999]) custom-call(x), custom_call_target="xla.gpu.ext.cub_sort_keys"').cost
    assert (bitonic.steps, bitonic.flops) == (6, 8192 * 14 * 15 // 2)
    assert (radix.steps, radix.bytes_moved) == (5, 9 * 65536)


def test_rows_are_paired_by_their_names_and_counts():
    steps = lowered(
        module(f"""{MATRICES}  c = bf16[4096,4096] dot(a, b), {DOT}  d = tanh(c)
        e = bf16[4096,4096] dot(d, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
        f = bf16[4096,4096] dot(e, b), {DOT}  ROOT g = sine(f)""")
    ).steps()
    first, tanh, transposed, last, sine = steps
    rows = [
        Row(tanh.name, 1, 20),
        Row("sort_0123456789ab", 1, 30),  # a name that the profiler kept from another program
        Row("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 1, 170),
        Row("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT", 1, 100),
        Row("nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNN", 1, 300),
        Row("Memset (Unknown)", 3, 2),
        Row("a_stranger", 1, 50),
    ]
    found = {each.measured_us: each.steps for each in match(rows, steps)}
    assert found == {20: [tanh], 30: [sine], 170: [transposed], 200: [first, last], 50: []}


def test_the_cache_keeps_an_answer_for_one_version_and_one_text(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "FOLDER", tmp_path / "cache")
    answers = iter([b"first", b"second", b"third"])
    keys = [("1", "a"), ("1", "a"), ("2", "a"), ("1", "b")]
    assert [disk_cache.cached(*key, answers.__next__) for key in keys] == ["first", "first", "second", "third"]
