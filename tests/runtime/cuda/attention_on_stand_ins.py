"""cuDNN's attention on the CUDA device. test_cuda_libs.py runs this file, with the stand-ins installed.

The frontend is the real one, which takes each tensor and option, validates the graph and has cuDNN finalize it.
It plans nothing without a card, so a plan is stood in for: NumPy works from what the frontend was given.
Our own kernels run in the emulator, in their turn on the stream.
"""

import ctypes
import os
import sys
from dataclasses import replace
from functools import partial

import cudnn
import numpy as np
import pytest
from cupy.cuda import runtime

import hlod
import hlod_compiler
from hlod_runtime import Executable, open_device
from hlod_runtime.devices.engines import PlanRefused
from hlod_runtime.problems import ATTENTION_OP, read_attention
from hlod_runtime.program import parse
from hlod_worker.self_check.programs.cudnn_attention import PROGRAMS
from hlod_worker.self_check.runner import check_program, prepare
from tests.runtime.attention import attend, strided
from tests.runtime.cuda import machine
from tests.runtime.plans import Store

REAL_GRAPH, TYPES = cudnn.pygraph, cudnn.data_type
DTYPES = {TYPES.BFLOAT16: "bf16", TYPES.HALF: "f16", TYPES.FLOAT: "f32", TYPES.INT32: "s32"}
NAMES = {"seq_len_q": "q_lengths", "seq_len_kv": "kv_lengths", "score_max": "maximum", "score_sum_exp": "total"}
WORKSPACE_BYTES = 1000
graphs = []


class Graph:
    def __init__(self, handle, **types):
        assert machine.objects[handle].stream
        self.real, self.stages, self.executions = REAL_GRAPH(**types, sm_version=90), [], 0
        self.tensor, self.validate = self.real.tensor, self.real.validate
        self.build_operation_graph = self.real.build_operation_graph
        graphs.append(self)

    def sdpa(self, **options):
        output, log_sum = self.real.sdpa(**options)
        self.options = options
        self.tensors = {NAMES.get(name, name): x for name, x in options.items() if hasattr(x, "get_uid")}
        self.tensors |= {"o": output} | ({"log_sum": log_sum} if options["generate_stats"] else {})
        return output, log_sum

    def create_execution_plans(self, modes):
        with pytest.raises(cudnn.cudnnGraphNotSupportedError):  # and not a TypeError
            self.real.create_execution_plans(modes)
        self.stages.append("created")

    def check_support(self):
        self.stages.append("checked")

    def build_plans(self):
        self.stages.append("built")

    def get_workspace_size(self):
        assert self.stages == ["created", "checked", "built"]
        return WORKSPACE_BYTES

    def execute(self, addresses, workspace, handle):
        arrays, options, self.executions = {}, self.options, self.executions + 1
        assert addresses.keys() == {tensor.get_uid() for tensor in self.tensors.values()}
        for name, tensor in self.tensors.items():
            dims, strides, address = tensor.get_dim(), tensor.get_stride(), addresses[tensor.get_uid()]
            assert type(address) is int and address % 16 == 0 and not tensor.get_is_virtual()
            extent = 1 + int(np.dot(np.subtract(dims, 1), strides))
            arrays[name] = strided(machine.on_device(address, DTYPES[tensor.get_data_type()], extent), dims, strides)
        assert options["use_padding_mask"] == ("q_lengths" in arrays)
        masks = options["use_causal_mask"], options.get("diagonal_band_left_bound", 0)
        stream = machine.objects[handle].stream
        machine.enqueue(stream, lambda: machine.on_device(workspace, "u8", WORKSPACE_BYTES).fill(0))
        machine.enqueue(stream, partial(attend, arrays, options["attn_scale"], *masks))


@pytest.fixture
def gpu(monkeypatch):
    device, emulator = open_device("cuda:0"), open_device("emulator")
    device.load_kernel = emulator.load_kernel
    device.launch = lambda *given: partial(machine.enqueue, device.stream.address, emulator.launch(*given))
    monkeypatch.setattr(cudnn, "pygraph", Graph)
    monkeypatch.setattr(cudnn, "create_handle", lambda: machine.create(stream=None))
    monkeypatch.setattr(cudnn, "set_stream", lambda handle, stream: setattr(machine.objects[handle], "stream", stream))
    monkeypatch.setattr(cudnn, "destroy_handle", machine.objects.pop)
    graphs.clear()
    return device


@pytest.fixture(scope="module")
def bundle():
    return hlod_compiler.build(prepare(PROGRAMS[1], "sm_90")).bundle


def run(bundle, device, store):
    inputs = PROGRAMS[1].draw_inputs(bundle.manifest.parameters[:-1], 0, 0)
    output, _ = Executable(bundle, device, store).run([*inputs, np.zeros(4, np.int32)]).outputs
    np.testing.assert_allclose(output.astype(np.float32), *PROGRAMS[1].answers([inputs], [], 0), atol=0.03)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_cudnn_agrees_with_our_kernel_and_is_captured_with_the_kernels_around_it(gpu, program, caplog):
    result, _ = check_program(program, gpu)
    assert (result.status, result.detail) == ("ok", "") and "hlod_runtime" not in caplog.text
    (graph,) = graphs
    assert graph.executions > 2


def test_a_plan_names_the_card_and_both_versions(gpu, bundle):
    run(bundle, gpu, store := Store())
    assert store.only["device"] == f"{gpu.plan_device}, frontend {cudnn.__version__}"
    assert gpu.plan_counters.candidates_timed == 2


def test_autotune_stores_the_plan_in_the_services_form_and_a_second_compile_times_nothing(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("hlod_worker.devices.open_device", lambda name: gpu if name == "cuda:0" else open_device(name))
    for name, value in {"DATA": tmp_path, "DEVICE": "cuda:0", "MAX_RUN_BYTES": "1GiB", "TUNING_SECONDS": 0.1}.items():
        monkeypatch.setenv(f"HLOD_{name}", str(value))
    with hlod.Client() as client:
        first = client.compile(PROGRAMS[1].module(), target="sm_90", autotune=True)
        (plan,), executions = client.plans(kind="attention"), graphs[0].executions
        assert plan.device == gpu.attention.plan_device and executions > 0
        assert client.compile(PROGRAMS[1].module(), target="sm_90", autotune=True).id == first.id
        assert [graph.executions for graph in graphs] == [executions]


def test_the_frontend_takes_a_window_in_f16_and_refuses_heads_that_cudnn_lacks(gpu, bundle):
    attention = read_attention(next(op for op in parse(bundle).walk() if op.name == ATTENTION_OP)).attention
    halves = {name: getattr(attention, name)._replace(dtype="f16") for name in "qkvo"}
    gpu.attention.build(replace(attention, **halves, bias=None, causal=True, window=5))
    assert graphs[0].options["diagonal_band_left_bound"] == 5
    with pytest.raises(PlanRefused, match="multiple of 8"):
        gpu.attention.build(replace(attention, **{n: x._replace(dims=(*x.dims[:3], 12)) for n, x in halves.items()}))


@pytest.mark.parametrize("step", ["sdpa", "build_plans", "execute"])
def test_any_exception_in_the_frontend_leaves_our_kernel(gpu, bundle, monkeypatch, step):
    monkeypatch.setattr(Graph, step, lambda *_, **__: {}["a fault"])
    run(bundle, gpu, store := Store())
    assert store.only["engine"] == 0


@pytest.mark.parametrize("lacking", ["the package", "a handle"])
def test_without_the_frontend_our_kernel_runs_and_no_plan_is_stored(gpu, bundle, monkeypatch, lacking):
    if lacking == "the package":
        monkeypatch.setitem(sys.modules, "cudnn", None)
    else:
        monkeypatch.setattr(cudnn, "create_handle", cudnn._compiled_module.create_handle)  # the real one needs a card
    run(bundle, gpu, store := Store())
    assert not store.plans and check_program(PROGRAMS[0], gpu)[0].status == "skipped"


def test_the_frontend_finds_the_extras_cuda_runtime_by_its_plain_name(gpu):
    """That is how the frontend opens it, when it first validates a graph. The extra's folder is on no search path."""
    assert gpu.attention
    major = runtime.runtimeGetVersion() // 1000
    assert ctypes.CDLL(f"libcudart.so.{major}", os.RTLD_NOLOAD).cudaGetDevice
