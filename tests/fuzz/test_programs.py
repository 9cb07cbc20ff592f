import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from tests.fuzz.programs import Program
from tests.fuzz.settings import examples
from tests.ops.xla import assert_equal, run_on_xla
from tests.support import run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("optimize", [True, False])
@examples(quick=12)
@given(random=st.randoms(use_true_random=True), steps=st.sampled_from([1, 2, 4, 8, 12, 16]))
def test_a_random_program_agrees_with_xla(device, optimize, random, steps):
    program = Program(random, steps)
    text = program.text(layouts=True)
    note(text)
    outputs = run(text, program.inputs, device=device, optimize=optimize)
    assert_equal(outputs, run_on_xla(program.text(), program.inputs))
