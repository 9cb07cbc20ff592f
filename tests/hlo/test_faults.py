import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlod_compiler.hlo.parser import parse
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import InvalidModule

PRELUDE = """HloModule m
plus { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[2,3] parameter(0)  i = s32[2,1] parameter(1)  n = s32[] parameter(2)  s = f32[] parameter(3)
"""


def faults(text, **limits):
    with pytest.raises(InvalidModule) as raised:
        parse(text, Limits(**limits), must_run=True)
    return raised.value.diagnostics


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("f32[2,3] add(x, i)", "f32[2,3] and s32[2,1]"),
        ("f32[3,2] negate(x)", "gives f32[2,3], but f32[3,2] is written"),
        ("f32[2,3] negate(x, x)", "takes 1 operands"),
        ("s32[2,1] sine(i)", "float or complex"),
        ("f32[2,3] multipy(x, x)", "did you mean multiply"),
        ("f32[2,3] negate(z)", "'z' is not defined"),
        ("f32[2,3] negate(x), colour=red", "no attribute colour"),
        ("f32[3,2] transpose(x)", "needs the attribute dimensions"),
        ("f32[3,3] transpose(x), dimensions={1,1}", "distinct"),
        ("f32[2,4] slice(x), slice={[0:2], [0:4]}", "does not fit"),
        ("f32[2,3] slice(x), slice={0:2;0:3}", "should look like"),
        ("f32[7] reshape(x)", "6 elements"),
        ("f32[64] bitcast(x)", "24 bytes"),
        ("f32[2,0] pad(x, s), padding=0_0x-2_-2", "more than all"),
        ("f32[3,3] dynamic-slice(x, n, n), dynamic_slice_sizes={3,3}", "does not fit"),
        ("f32[2] reduce(x, n), dimensions={1}, to_apply=plus", "s32[] and f32[]"),
        ("f32[2] reduce(x, s), dimensions={1}, to_apply=main", "none may call itself"),
        ("f32[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "disagree"),
        ("f32[2,3] all-reduce(x), replica_groups={{0,2}}, to_apply=plus", "each of the replicas"),
        ("f32[2,3] copy-done(x)", "takes a copy-start"),
        ("f32[3] constant({1, 2})", "do not have the shape"),
        ("s8[] constant(128)", "outside -128 to 127"),
        ("f32[64] constant({...})", "print_large_constants"),
        ("f5e2m2[2,3] convert(x)", "element type f5e2m2"),
        ("f32[?,3] negate(x)", "a bound such as <=8"),
        ("f32[2,3]{1,0:T(8,128)} negate(x)", "tiled layouts"),
        ("f32[4294967296,4294967296] broadcast(s)", "too large"),
        ('f32[2,3] custom-call(x), custom_call_target="system"', "only the custom calls in its own table"),
    ],
)
def test_a_fault_names_its_line_its_instruction_and_its_cause(instruction, message):
    (fault,) = faults(f"{PRELUDE}  ROOT y = {instruction}\n}}")
    assert (fault.location.line, fault.location.instruction) == (5, "y")
    assert message in fault.message


def test_every_fault_is_listed_and_users_of_a_broken_value_are_not_blamed():
    found = faults(f"{PRELUDE} a = f32[2,3] frob(x)\n b = f32[2,3] negate(a)\n ROOT c = f32[9] reshape(b)\n}}")
    assert [fault.location.instruction for fault in found] == ["a", "c"]


def lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",))


def test_stablehlo_that_is_sent_as_hlo_is_told_of_the_option():
    assert "leave out the option `language`" in faults(lowered(jnp.sin, 1.0).as_text())[0].message


def test_a_lapack_call_that_no_gpu_has_is_not_told_to_lower_for_cuda():
    (fault,) = faults(jax.jit(jax.scipy.linalg.schur).lower(np.eye(3, dtype=np.float32)).as_text("hlo"))
    assert "only for a CPU" in fault.message


def test_a_lapack_call_is_told_how_to_lower_for_cuda():
    text = lowered(jnp.linalg.cholesky, np.eye(3, dtype=np.float32)).as_text("hlo")
    assert 'lowering_platforms=("cuda",)' in faults(text)[0].message


def test_a_callback_is_traced_to_the_users_own_line():
    text = lowered(lambda x: jax.debug.print("{}", x), 1.0).as_text("hlo", debug_info=True)
    (fault,) = faults(text)
    assert "jax.debug.print" in fault.message
    assert "test_faults.py:" in fault.message


def test_deep_tuples_are_over_the_limit():
    assert "limit of 200" in faults(f"x = {'(' * 5000}f32[]{')' * 5000} parameter(0)")[0].message


@pytest.mark.parametrize(("operands", "message"), [("t{0}", "limit of 200"), ("t{0}, t{0}", "needs its shape written")])
def test_tuples_with_no_written_shape_have_limits_too(operands, message):
    lines = [f"t{n + 1} = tuple({operands.format(n)})" for n in range(300)]
    assert message in faults("\n".join(["t0 = f32[] parameter(0)", *lines]))[0].message


def test_too_many_lines_are_refused_before_any_is_read():
    (fault,) = faults("x = f32[] parameter(0)\n" + "y = nonsense\n" * 20, instructions=10)
    assert "limit of 10 instructions" in fault.message


def calls(levels, each):
    lines = ["f0 { x = f32[] parameter(0)  y = f32[] negate(x) }"]
    for level in range(1, levels):
        body = "  ".join(f"x{n + 1} = f32[] call(x{n}), to_apply=f{level - 1}" for n in range(each))
        lines.append(f"f{level} {{ x0 = f32[] parameter(0)  {body} }}")
    return "\n".join(lines)


def test_deep_calls_are_over_the_limit():
    assert "limit of 200" in faults(calls(levels=300, each=1))[0].message


def test_calls_that_double_are_refused_before_they_are_inlined():
    assert "limit of 1000000 instructions" in faults(calls(levels=60, each=2))[0].message


@pytest.mark.parametrize(
    "body", ["model.hlo", "../models/my-model.hlo\n", '------abc123\r\nContent-Disposition: form-data; name="f"\r\n']
)
def test_a_slip_with_curl_is_named(body):
    assert "--data-binary @FILE" in faults(body)[0].message
