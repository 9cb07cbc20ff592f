"""What the stand-ins show of loops on the CUDA device: that they stay there, and what happens where they cannot."""

import gc

import pytest
from cuda.bindings import driver as cuda
from cupy.cuda import driver, runtime
from nvmath.bindings import cublas

from tests.runtime.cuda import graphs, machine
from tests.runtime.cuda.on_stand_ins import count_calls, fail
from tests.runtime.loops import NEST_CASES, Program, nest, product, times
from tests.runtime.programs import device


@pytest.fixture(autouse=True)
def nothing_crashes():
    yield
    gc.collect()
    assert not graphs.crashes and machine.objects[device().stream.address].captured is None


def waits_in(monkeypatch, executable, *answers):
    """Returns how often a run after the first waits for the GPU, besides for its input and its output."""
    product(executable, *answers)
    waits = count_calls(monkeypatch, runtime, "streamSynchronize")
    product(executable, *answers)
    return len(waits) - 2


def assert_the_nest_is_right():
    executable = nest()
    assert [product(executable, *answers) for answers, _ in NEST_CASES] == [expected for _, expected in NEST_CASES]
    return executable


def test_a_nest_of_loops_is_one_launch_and_one_wait(monkeypatch, caplog):
    launches = count_calls(monkeypatch, runtime, "graphLaunch")
    executable = assert_the_nest_is_right()
    launches.clear()
    assert waits_in(monkeypatch, executable, *NEST_CASES[-1][0]) == 1
    assert len(launches) == 2 * 2 and not caplog.text  # in each run, the first question and the loop


def test_a_counted_loop_stays_on_the_gpu_if_its_body_asks_a_question(monkeypatch):
    program = Program()
    assert waits_in(monkeypatch, program.load(program.repeat(9, program.switch("i1", times(2), ""))), 1) == 1


@pytest.mark.parametrize(("version", "plain", "branching"), [(12020, 8, 10), (12040, 1, 10), (12080, 1, 1)])
def test_an_older_driver_keeps_on_the_gpu_what_it_can(monkeypatch, caplog, version, plain, branching):
    """The host waits twice for each answer that it reads."""
    monkeypatch.setattr(graphs, "driver_version", version)
    program = Program()
    assert waits_in(monkeypatch, program.load(program.loop(times(2))), 1, 1, 1, 0) == plain
    assert waits_in(monkeypatch, program.load(program.loop(program.switch("i1", "", ""))), 1, 0, 1, 1, 0) == branching
    assert_the_nest_is_right()
    assert not caplog.text


@pytest.mark.parametrize("name", graphs.STAND_INS)
@pytest.mark.parametrize("sound_calls", [0, 2])
def test_a_failure_at_any_step_leaves_the_loop_to_the_host(monkeypatch, caplog, name, sound_calls):
    calls, binding = [], getattr(cuda, name)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) <= sound_calls:
            return binding(*arguments)
        if name == "cuStreamEndCapture":
            machine.objects[arguments[0]].is_invalid = True
            return binding(*arguments)
        raise RuntimeError(f"{name} was not found")

    monkeypatch.setattr(cuda, name, failing)
    executable = nest()
    assert [product(executable, *answers) for answers, _ in NEST_CASES[::-1]] == [each for _, each in NEST_CASES[::-1]]
    assert "driven from the host" in caplog.text


@pytest.mark.parametrize(("module", "name"), [(driver, "moduleLoadData"), (runtime, "graphInstantiate")])
def test_a_driver_that_refuses_the_kernels_or_the_graph_leaves_the_loop_to_the_host(monkeypatch, caplog, module, name):
    fail(monkeypatch, module, name, machine.error_of(driver.CUDADriverError, 221))
    assert_the_nest_is_right()
    assert "driven from the host" in caplog.text


def test_a_driver_that_refuses_only_the_launch_leaves_the_loop_to_the_host(monkeypatch, caplog):
    launch = runtime.graphLaunch

    def plain_graphs_only(instance, stream):
        if machine.objects[instance].graph:
            raise runtime.CUDARuntimeError(801)  # cudaErrorNotSupported
        launch(instance, stream)

    monkeypatch.setattr(runtime, "graphLaunch", plain_graphs_only)
    assert_the_nest_is_right()
    assert "cannot be launched" in caplog.text


@pytest.mark.parametrize("fault", ["it allocates", "it invalidates the capture"])
def test_a_library_call_that_a_body_cannot_hold_never_reaches_one(monkeypatch, fault):
    stream, gemm_ex = device().stream.address, cublas.gemm_ex

    def allocation():
        pass

    def unruly(*arguments):
        allocation.kind = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_ALLOC
        if fault == "it allocates":
            machine.enqueue(stream, allocation)
        machine.objects[stream].is_invalid = fault != "it allocates"
        gemm_ex(*arguments)

    monkeypatch.setattr(cublas, "gemm_ex", unruly)
    captures = count_calls(monkeypatch, cuda, "cuStreamBeginCaptureToGraph")
    assert_the_nest_is_right()
    assert not captures


def test_dropping_an_executable_frees_its_graphs():
    assert_the_nest_is_right()
    gc.collect()
    before = set(machine.allocations), set(machine.objects)
    assert_the_nest_is_right()
    left = [machine.objects[each] for each in machine.objects.keys() - before[1]]
    assert set(machine.allocations) <= before[0]
    assert all(hasattr(each, "module") and each.module not in machine.objects for each in left)  # unloaded kernels
