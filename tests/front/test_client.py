import gzip
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hlod
from hlod_schemas.tensors import DTYPES
from tests.front.helpers import CONV, FAULTY, SOFTMAX, SOFTMAX_OF_X, X, doubling, module
from tests.service import programs


@pytest.fixture
def evict(url, request):
    """Removes files from the store, as its size limit would."""
    store = request.getfixturevalue("service").data if url else Path(os.environ["HLOD_DATA"])

    def remove(name):
        files = [path for path in store.rglob(f"*{name[-32:]}*") if path.is_file()]
        assert files
        for path in files:
            path.unlink()

    return remove


def test_the_public_names_exist():
    assert all(getattr(hlod, name) for name in hlod.__all__)
    assert not hasattr(hlod, "Remote")


def test_an_executable_is_called_with_arrays_and_gives_a_tuple(client):
    executable = client.compile(SOFTMAX)
    (y,) = executable(X)
    np.testing.assert_allclose(y, SOFTMAX_OF_X, rtol=1e-6)
    y += 1  # results are the caller's own
    assert repr(executable).startswith("<hlod.Executable softmax(f32[2,4]) -> (f32[2,4]) for host")


def test_every_form_of_a_source_is_the_same_module(client, tmp_path):
    text = SOFTMAX.read_text()
    (tmp_path / "m.hlo.gz").write_bytes(gzip.compress(text.encode()))
    long = text + "// padding, past the size at which a body is packed\n" * 2000
    forms = [text, text.encode(), SOFTMAX, tmp_path / "m.hlo.gz", long]
    assert len({client.compile(form).id for form in forms}) == 1
    with pytest.raises(TypeError, match="Path"):
        client.compile("softmax.hlo")


def test_every_dtype_comes_back_as_it_went(client):
    shapes = [f"{name}[2]" for name in DTYPES]
    parameters = [f"p{number} = {shape} parameter({number})" for number, shape in enumerate(shapes)]
    root = f"ROOT all = ({', '.join(shapes)}) tuple({', '.join(f'p{number}' for number in range(len(shapes)))})"
    arrays = [np.array([1, 0]).astype(dtype) for dtype in DTYPES.values()]
    outputs = client.compile(module(*parameters, root))(*arrays)
    assert [(each.dtype, each.tobytes()) for each in outputs] == [(each.dtype, each.tobytes()) for each in arrays]


def test_python_numbers_take_the_parameters_type_and_arrays_are_never_cast(client):
    (y,) = client.compile(doubling("bf16[2]"))([1.5, 2])
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [3, 4])
    integers = client.compile(doubling("s8[]"))
    assert integers(21) == (42,)
    for bad, complaint in [(1.5, "whole numbers"), (300, "to 127"), (np.int64(1), r"must be s8\[\]"), ("x", "numbers")]:
        with pytest.raises(hlod.InvalidInputs, match=complaint):
            integers(bad)
    with pytest.raises(hlod.InvalidInputs, match=r"tree\.leaves"):
        integers({"weights": 1})


def test_byte_order_and_strides_do_not_matter(client):
    (y,) = client.compile(doubling("f32[4,2]"))(X.astype(">f4").T)
    np.testing.assert_array_equal(y, 2 * X.T)


def test_a_gpu_target_runs_only_when_emulated(client):
    executable = client.compile(SOFTMAX, target="sm_90")
    with pytest.raises(hlod.NoDevice, match="emulate"):
        executable(X)
    np.testing.assert_allclose(executable(X, emulate=True)[0], SOFTMAX_OF_X, rtol=1e-6)
    with pytest.raises(hlod.InvalidRequest, match="emulate"):
        client.compile(SOFTMAX, target="host")(X, emulate=True)


def test_run_reports_the_device_and_each_kernel(client):
    result = client.run(SOFTMAX, "random", emulate=True, repeat=2, profile=True)
    assert result.device == "emulator"
    assert {kernel.name for kernel in client.compile(SOFTMAX, target="sm_90").kernels} <= set(result.kernel_ms)
    np.testing.assert_allclose(result.outputs[0].sum(axis=1), 1, rtol=1e-6)


def test_replicas_and_feeds(client):
    replicated = doubling("f32[]", name="m, replica_count=2")
    assert client.compile(replicated).run(replica_inputs=[[1], [5]]).replica_outputs == ((2,), (10,))
    echo = module(
        "t = token[] after-all()",
        "got = (f32[2,4], token[]) infeed(t)",
        "x = f32[2,4] get-tuple-element(got), index=0",
        "ROOT sent = token[] outfeed(x, t), outfeed_shape=f32[2,4]",
    )
    for inputs in ((), "random"):
        np.testing.assert_array_equal(client.compile(echo).run(inputs, infeed=[X]).outfeed, [X])


def test_lower_keeps_the_callers_names_and_ir_is_canonical(client):
    assert ".target sm_80" in client.lower(SOFTMAX, "ptx", target="sm_80")
    assert "shifted" in client.lower(SOFTMAX, "hlo", optimize=False)
    assert "shifted" not in client.compile(SOFTMAX, optimize=False).ir("hlo")
    assert "tfrt_gpu.function.launch" in client.compile(SOFTMAX).ir("tfrt_gpu")


def test_a_bad_module_raises_with_every_fault(client):
    with pytest.raises(hlod.InvalidModule, match=r"line 4: .*\nline 5: ") as raised:
        client.compile(FAULTY)
    fault = pickle.loads(pickle.dumps(raised.value)).diagnostics[0]
    assert (fault.line, fault.column, fault.instruction) == (4, 3, "y")


@pytest.mark.parametrize("options", [{"target": "sm_1"}, {"optimise": False}])
def test_a_bad_option_is_named(client, options):
    with pytest.raises(hlod.InvalidRequest, match=next(iter(options))):
        client.compile(SOFTMAX, **options)


def test_an_uploaded_tensor_travels_once(service):
    weights = np.random.default_rng().standard_normal(1000, np.float32)
    before = service.metric("hlod_http_request_seconds_count", route="/v1/tensors")
    with hlod.Client(service.url) as client:
        executable = client.compile(doubling("f32[1000]"))
        for _ in range(3):
            np.testing.assert_array_equal(executable(client.upload(weights))[0], 2 * weights)
    assert service.metric("hlod_http_request_seconds_count", route="/v1/tensors") == before + 1


def test_what_the_store_has_dropped_is_sent_again(client, evict):
    weights = np.random.default_rng().standard_normal(7, np.float32)
    expected = 2 * weights
    executable, uploaded = client.compile(doubling("f32[7]")), client.upload(weights)
    weights[:] = 0
    evict(executable.id)
    evict(uploaded.ref)
    np.testing.assert_array_equal(executable(uploaded)[0], expected)


def test_a_saved_bundle_loads_and_runs(client):
    compiled = client.compile(SOFTMAX, target="sm_90", precision="highest")
    compiled.save("softmax.hlod")
    loaded = hlod.load("softmax.hlod")
    assert (loaded.id, loaded.kernels, loaded.options.precision) == (compiled.id, compiled.kernels, "highest")
    np.testing.assert_allclose(loaded(client.upload(X), emulate=True)[0], SOFTMAX_OF_X, rtol=1e-6)
    with pytest.raises(hlod.NoDevice, match="emulate"):
        loaded(X)
    with pytest.raises(hlod.InvalidModule, match="not an hlod bundle"):
        hlod.load(compiled.bundle()[:100])


def test_plans_are_found_listed_and_imported(client):
    executable = client.compile(CONV)
    (problem,) = executable.convolutions
    executable.run("random")
    plan = client.find_plan(problem)
    assert plan.problem == problem
    assert client.find_plan(problem, "an abacus") is None

    unrelated = problem.model_dump() | {"stride": [9, 9]}
    client.import_plans(plan.model_dump() | {"problem": unrelated, "device": f"card {n}"} for n in range(1001))
    assert sum(each.device.startswith("card") for each in client.plans()) == 1001


def test_plans_of_other_kinds_are_asked_for_by_kind(client):
    given = [programs.gemm_plan("Comptometer"), programs.kernel_plan("Comptometer")]
    assert client.import_plans(given).added == client.import_plans(given, keep="faster").kept == 2
    assert client.plans(device="Comptometer") == [] and len(client.plans("all", "Comptometer")) == 2
    (plan,) = client.plans("kernel", "Comptometer")
    assert client.find_plan(plan.problem, plan.device) == client.find_plan(given[1]["problem"], plan.device) == plan
    with pytest.raises(hlod.InvalidRequest, match="kind"):
        client.plans("fft")


def test_threads_share_a_client(client):
    executable = client.compile(doubling("s32[]"))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(executable, range(12))) == [(2 * number,) for number in range(12)]


def test_progress_hears_the_stages_and_changes_no_answer(url):
    stages = []
    with hlod.Client(url, progress=stages.append) as client:
        assert client.run(doubling("s32[]", name="watched"), [4]).outputs == (8,)
        assert "watched" in client.lower(doubling("s32[]", name="watched"), "hlo")
        with pytest.raises(hlod.InvalidModule):
            client.compile(FAULTY)
    assert stages.index("parse") < stages.index("lmhlo") < stages.index("run")


def test_the_key_and_the_server_come_from_arguments_or_the_environment(locked_service, monkeypatch):
    for key in (None, "guess"):
        with pytest.raises(hlod.Unauthorized):
            hlod.Client(locked_service.url, api_key=key).upload(X)
    assert hlod.Client(locked_service.url, api_key="sesame").plans() == []
    monkeypatch.setenv("HLOD_SERVER", locked_service.url.removeprefix("http://"))
    with pytest.raises(hlod.Unauthorized):
        hlod.Client().plans()
    monkeypatch.setenv("HLOD_API_KEY", "sesame\n")
    assert hlod.Client().plans() == []


def test_the_time_limit_reaches_the_service(service):
    with pytest.raises(hlod.TimedOut):
        hlod.Client(service.url, timeout=1e-6).compile(doubling("f32[3]", name="late"))


@pytest.mark.parametrize("timeout", [1e12, float("inf"), "60"])
def test_any_time_limit_that_the_api_takes_works(service, timeout):
    with hlod.Client(service.url, timeout=timeout) as client:
        assert client.run(doubling("f32[]"), [2]).outputs[0] == 4


def test_a_lone_surrogate_is_a_diagnostic(client):
    with pytest.raises(hlod.InvalidRequest, match="line 2: this is not UTF-8"):
        client.compile("HloModule m\n// \udcff")
