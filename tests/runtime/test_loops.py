"""Loops and branches that the device runs by itself, and how an endless one is stopped."""

import _thread
import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from hlod_runtime import Stopped
from tests.runtime.loops import NEST_CASES, Program, nest, product, queue, times
from tests.runtime.programs import CARRIED, function, scal


def test_loops_and_branches_nest():
    executable = nest()
    for answers, expected in NEST_CASES:
        assert product(executable, *answers) == expected


def test_a_profile_has_the_steps_inside_a_loop():
    result = nest().run([queue(1, 0, 0, 0, 0)], profile=True)
    assert result.outputs[0].view(np.float32)[0] == 98 and {"blas.gemm", "mem.set"} <= result.kernel_ms.keys()


@pytest.mark.parametrize(("branches", "expected"), [((2, 3), 2 * 3 * 2), ((2,), 8), ((2, 3, 5), 2 * 3 * 2)])
def test_true_takes_the_first_branch_and_false_the_second(branches, expected):
    program = Program()
    executable = program.load(program.repeat(3, program.switch("i1", *map(times, branches))))
    assert product(executable, 1, 0, 255) == expected


def test_an_index_that_is_used_again_is_still_read():
    program = Program()
    twice = program.ask("n", "i32") + program.case("n", times(2), times(3)) + program.case("n", times(5), times(7))
    assert product(program.load(program.repeat(2, twice)), 1, 0) == 3 * 7 * 2 * 5


def test_a_counter_that_is_read_after_its_loop_is_still_counted():
    program, types = Program(), f"({CARRIED}, i64) -> ({CARRIED}, i64)"
    body = f"{times(2)} %next = tfrt.add.i64 %i, i64(1) %more = tfrt.less.i64 %next, i64(5)"
    returns = "%ch, %stream, %x, %next, %more", f"{CARRIED}, i64, i1"
    program.functions.append(function("body", ["x"], body, ", %i: i64", returns))
    loop = f"tfrt.while i1(1) @body(%ch, %stream, %x, i64(2)) parallel_iterations(1) : {types}"
    assert product(program.load(loop), 0) == 8
    main = f"%c, %s, %b, %end = {loop} %few = tfrt.less.i64 %end, i64(5) {program.case('few', times(3), times(5))}"
    assert product(program.load(main), 0) == 8 * 5


def test_a_step_that_needs_the_host_keeps_its_loop_there():
    program = Program()
    drain = 'tfrt_gpu.outfeed %stream, %x, %ch {shape = "f32[1]{0}"}\n'
    executable = program.load(program.loop(program.loop(times(2)) + drain))
    assert np.ravel(executable.run([queue(1, 1, 1, 0, 1, 1, 0, 0)]).outfeed).tolist() == [4, 8]


@contextmanager
def python_calls():
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def test_host_loops_call_no_python_between_their_turns():
    program = Program()
    executable = program.load(program.repeat(5000, program.loop(program.switch("i32", times(1), "")) + times(-1)))
    product(executable, 0)
    with python_calls() as calls:
        assert product(executable, 1, 0, 1, 1, 0) == 1
    assert len(calls) < 2000


ENDLESS = {  # each ends at once if every answer is 0, and never if every answer is 1
    "a loop": lambda program: program.loop(times(1)),
    "a counted loop in a loop": lambda program: program.loop(program.repeat(2**62, times(1))),
    "a loop in a loop that the host drives": lambda program: program.loop(program.loop(times(1)) + scal(1)),
}


@contextmanager
def soon(action, executable):
    """Acts from another thread, once the executable's run has had time to reach its loop."""

    def wait_and_act():
        while not executable._rendezvous:
            time.sleep(0.01)
        time.sleep(0.1)
        action()

    thread = threading.Thread(target=wait_and_act, daemon=True)
    thread.start()
    yield
    thread.join()


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", ENDLESS)
@pytest.mark.parametrize("error", [Stopped, KeyboardInterrupt])
def test_an_endless_loop_is_stopped_and_can_run_again(name, error, interruptible):
    program = Program()
    executable = program.load(times(3) + ENDLESS[name](program))
    executable.stop()  # there is no run to stop, and the next is not affected
    assert product(executable, 0) == 3
    action = executable.stop if error is Stopped else _thread.interrupt_main
    with soon(action, executable), pytest.raises(error):
        product(executable, 1, repeat=2)
    assert product(executable, 0) == 3


def test_a_loop_runs_in_full_after_a_run_that_was_stopped():
    program = Program()
    executable = program.load(program.loop(program.repeat(3, times(2))))
    product(executable, 0)
    with soon(executable.stop, executable), pytest.raises(Stopped):
        product(executable, 1)
    assert product(executable, 1, 1, 0) == 64
