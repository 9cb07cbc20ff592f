"""Every schedule and every op of the runtime is reached by a program of the self-check.

When one of these fails after you have added a kernel or a library call, add an entry to a table in
worker/hlod_worker/self_check/programs.
"""

import inspect
import pkgutil
from importlib import import_module

import pytest

import hlod_compiler
from hlod_compiler.kernels import schedules
from hlod_compiler.kernels.schedules.attention.host import HostAttention
from hlod_compiler.kernels.schedules.config import WARP
from hlod_compiler.kernels.schedules.grid import Schedule
from hlod_ir.dialects import operands_of
from hlod_ir.library.calls import LIBRARY_CALLS, POTRF
from hlod_runtime import open_device, program
from hlod_runtime.enums import CUDA_TYPES
from hlod_runtime.problems import ACTIVATIONS, COMPUTE_TYPES, CONVOLUTION_KINDS
from hlod_runtime.program import fft
from hlod_worker.self_check.programs import PROGRAMS
from hlod_worker.self_check.runner import check_program, prepare


@pytest.fixture(scope="module")
def compiled():
    """Compiles each program for a GPU, and gives its kernels and its bundle."""
    prepared = {each.name: prepare(each, "sm_90") for each in PROGRAMS}
    bundles = {name: hlod_compiler.build(each).bundle for name, each in prepared.items()}
    return {name: (prepared[name].compilation.kernels, bundle) for name, bundle in bundles.items()}


@pytest.fixture(scope="module")
def ops(compiled):
    return [op for _, bundle in compiled.values() for op in program.parse(bundle).walk()]


def schedules_of(compiled, text=""):
    kernels = [kernel for name, (kernels, _) in compiled.items() if text in name for kernel in kernels]
    return [schedule for kernel in kernels for schedule in kernel.schedules]


def test_no_two_programs_share_a_name():
    assert len({each.name for each in PROGRAMS}) == len(PROGRAMS)


def test_every_schedule_is_reached(compiled):
    modules = [import_module(each.name) for each in pkgutil.walk_packages(schedules.__path__, f"{schedules.__name__}.")]
    classes = {each for module in modules for _, each in inspect.getmembers(module, inspect.isclass)}
    known = {
        each for each in classes if each.__module__.startswith(schedules.__name__) and hasattr(each, "alternatives")
    }
    known = {each for each in known if hasattr(each, "emit")}
    known -= {base for each in known for base in each.__bases__ if base.__name__.startswith("_")}
    assert known - {Schedule, HostAttention} == set(map(type, schedules_of(compiled)))


def test_each_program_takes_the_form_of_its_schedule_that_its_name_promises(compiled):
    def only(text):
        (schedule,) = schedules_of(compiled, text)
        return schedule

    assert only("short rows").team_size < WARP < only("long rows").team_size
    assert only("long rows").space.along_rows
    assert not any(each.space.along_rows for each in schedules_of(compiled, "reduction: columns"))
    assert len(schedules_of(compiled, "in two kernels")) == 2
    assert len(only("softmax").passes) == 3
    assert only("vectors and a broadcast").config.lanes == 4
    assert not only("unique indices").may_collide
    assert only("on one thread").in_turn
    for each in schedules_of(compiled, "atomic"):
        assert each.may_collide and each.atomic
    for each in schedules_of(compiled, "compare-and-swap"):
        assert each.may_collide and not each.atomic and not each.in_turn
    (kernel,), _ = compiled["several parts in one kernel"]
    assert len(kernel.schedules) > 1


def test_every_op_of_the_runtime_is_reached(ops):
    known = {name for name in program.HANDLERS if not name.startswith("tfrt.constant.")}
    # Only stored bundles hold these. They reach the devices by the same records as `library.call`.
    superseded = {f"tfrt_gpu.solver.{name}.batch" for name in ("getrf", "geqrf", "orgqr", "syevd", "gesvd")}
    assert known - {op.name for op in ops} == superseded


@pytest.mark.parametrize(
    ("op_name", "attribute", "known"),
    [
        ("tfrt_gpu.blas.gemm", "type_a", CUDA_TYPES),
        ("tfrt_gpu.blas.gemm", "compute", COMPUTE_TYPES),
        ("tfrt_gpu.blas.gemm.epilogue", "epilogue", ACTIVATIONS),
        ("tfrt_gpu.fft.create", "type", fft._TYPES),
        ("tfrt_gpu.fft.execute", "direction", fft._IS_INVERSE),
        ("tfrt_gpu.dnn.build_convolution", "operation", CONVOLUTION_KINDS),
    ],
)
def test_every_variant_of_a_library_op_is_reached(ops, op_name, attribute, known):
    assert {op.attrs[attribute] for op in ops if op.name == op_name} == set(known)


def test_every_library_call_takes_one_matrix_and_a_batch(ops):
    batched = {(op.attrs["target"], op.attrs["count"] > 1) for op in ops if op.name == "tfrt_gpu.library.call"}
    for op in ops:
        if op.name == "tfrt_gpu.solver.potrf.batch":
            batched.add((POTRF.target, operands_of(op)["count"].op.attrs["value"] > 1))
    assert batched == {(target, many) for target in LIBRARY_CALLS for many in (False, True)}


def test_every_blas_routine_takes_one_matrix_and_a_batch(monkeypatch):
    device, counts = open_device("host"), {}
    for name in ("gemm", "trsm"):

        def counting(call, *rest, name=name, routine=getattr(device.blas, name)):  # noqa: B008
            counts.setdefault(name, set()).add(call.a.count > 1)
            return routine(call, *rest)

        monkeypatch.setattr(device.blas, name, counting)
    for each in PROGRAMS:
        if each.name.startswith(("trsm", "gemm")):
            check_program(each, device)
    assert counts == {"gemm": {False, True}, "trsm": {False, True}}


def test_a_lone_kernel_or_library_call_is_captured_too(monkeypatch):
    """The CUDA device makes a graph only of two steps or more."""
    device, stretches = open_device("emulator"), []
    monkeypatch.setattr(device, "merge", lambda actions: stretches.append(len(actions)) or actions)
    for each in PROGRAMS:
        if each.name.startswith(("gemm: f32", "trsm", "fft", "convolution", "transpose")):
            stretches.clear()
            check_program(each, device)
            assert stretches[-1] > 1, each.name  # any earlier ones are those of tuning
