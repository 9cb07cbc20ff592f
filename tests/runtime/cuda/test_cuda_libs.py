"""The CUDA device against the real bindings and the real cuDNN, with no GPU. It needs the `cuda` extra."""

import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pytest

from hlod_compiler.backends import toolkit
from hlod_runtime import DeviceFailure, program
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.problems import CONVOLUTION_OPS, read_convolution
from hlod_targets import gpu_targets
from tests.runtime.convolutions import Case
from tests.runtime.cuda.h100 import H100

pytestmark = pytest.mark.cuda_libs
HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def cuda_extra():
    if not find_spec("cupy"):
        absent = pytest.fail if os.environ.get("HLOD_TEST_ALL_TOOLS") else pytest.skip
        absent("the `cuda` extra is not installed; `make test-cuda` installs it and runs these tests")


@pytest.fixture
def cudnn():
    return import_module("hlod_runtime.devices.cuda.cudnn")


def library():
    return import_module("hlod_runtime.devices.cuda.convolution").CudaConvolutions(None, described=H100)


def convolution(case, attributes=""):
    module = program.parse(case.bundle(f"-1, [], [] {attributes}"))
    return read_convolution(next(op for op in module.walk() if op.name in CONVOLUTION_OPS))


def buildable(problem):
    own = library()
    for engine in own.candidates(problem):
        try:
            yield engine, own.build(problem, engine).workspace_bytes
        except PlanRefused:
            continue


@pytest.mark.parametrize("group", ["convolutions", "attention", "the rest"])  # as one, they would take too long
def test_the_runtimes_tests_pass_on_the_cuda_device_with_stand_ins_behind_its_bindings(group):
    every = [*sorted(HERE.parent.glob("test_*.py")), *sorted(HERE.glob("*on_stand_ins.py"))]
    paths = [path for path in every if (path.stem in ("test_convolution", "test_plans")) == (group == "convolutions")]
    paths = [HERE / "attention_on_stand_ins.py"] if group == "attention" else paths
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "tests.runtime.cuda.stand_in", *paths]
    options = {"cwd": HERE.parents[2], "env": os.environ | {"HLOD_TEST_DEVICE": "cuda:0"}, "text": True}
    done = subprocess.run(
        [*command, "-k", "not host_ and not a_stored_bundle_still_runs"], capture_output=True, check=False, **options
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-5000:] + done.stderr[-2000:]


def test_a_failure_of_the_real_nccl_comes_with_its_reason():
    nccl = import_module("hlod_runtime.devices.cuda.nccl")
    with pytest.raises(DeviceFailure, match=r"ncclCommGetAsyncError: invalid argument.*comm argument is NULL"):
        nccl.call("ncclCommGetAsyncError", None, None)


def test_the_cuda_device_needs_neither_llvm_nor_the_compiler():
    code = "import sys, hlod_runtime.devices.cuda; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "cupy" in loaded and not {"llvmlite", "hlod_compiler"} & set(loaded)


@pytest.mark.parametrize("target", [target.name for target in gpu_targets()])
@pytest.mark.parametrize(("file", "kernel"), [("gelu.ptx", b"gelu_f64"), ("conditions.ptx", b"on_flag")])
def test_the_runtimes_own_kernels_assemble(target, file, kernel, tmp_path):
    source = files("hlod_runtime.devices.cuda") / file
    command = [toolkit.path(toolkit.PTXAS), "--warning-as-error", "-arch", target, source, "-o", tmp_path / "cubin"]
    subprocess.run(command, check=True)
    assert kernel in (tmp_path / "cubin").read_bytes()


def test_our_numbers_are_those_of_cudnns_header(cudnn):
    header = Path(cudnn.library()._name).parents[1] / "include" / "cudnn_graph.h"
    theirs = {
        name: int(value) for name, value in re.findall(r"CUDNN_(\w+) +(?:CUDNN_\w+ +)?= (\d+)", header.read_text())
    }
    ours = cudnn.ENUMS | {f"TYPE_{name}": number for name, (number, _) in cudnn.TYPES.items()}
    for kind, (number, attributes) in cudnn.DESCRIPTORS.items():
        ours[f"BACKEND_{kind}_DESCRIPTOR"] = number
        ours |= {f"ATTR_{kind.replace('BACKWARD', 'BWD')}_{name}": each for name, (each, _) in attributes.items()}
    assert {name: theirs.get(name) for name in ours} == ours


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("kind", ["forward", "backward_input", "backward_filter"])
def test_an_engine_and_its_knobs_are_enough_to_build_a_plan_again(kind, dtype):
    case = Case(kind, dtype, batch=8, inputs=64, outputs=128, image=(14, 14), taps=(3, 3), padding=(1, 1))
    problem = convolution(case, "{allow_tf32 = true}")
    plans = list(buildable(problem))
    assert len(plans) > 1 and any(engine.knobs for engine, _ in plans)
    for engine, workspace_bytes in plans[:4]:
        assert library().build(problem, Engine(engine.id, dict(engine.knobs))).workspace_bytes == workspace_bytes


def test_tensor_cores_take_f32_only_where_tf32_is_allowed():
    case = Case(batch=8, inputs=64, outputs=64, image=(14, 14))
    fastest, _ = next(buildable(convolution(case, "{allow_tf32 = true}")))
    with pytest.raises(PlanRefused, match="TENSOR_CORE"):
        library().build(convolution(case), fastest)


@pytest.mark.parametrize(
    "engine", [Engine(99999, {}), Engine(0, {999: 1}), Engine(0, {0: 1 << 40}), Engine(1 << 70, {})]
)
def test_cudnn_refuses_an_engine_or_a_knob_that_it_lacks(engine):
    with pytest.raises(PlanRefused):
        library().build(convolution(Case()), engine)
