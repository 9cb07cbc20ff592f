"""What only the stand-ins can show of the CUDA device. test_cuda_libs.py runs this file, with them installed."""

import gc
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from cupy.cuda import driver, runtime
from nvmath.bindings import cublas, cublasLt, cusolver, cusolverDn
from nvmath.bindings._internal.utils import FunctionNotFoundError

from hlod_runtime import (
    BadInputs,
    DeviceFailure,
    DeviceMemory,
    DeviceUnavailable,
    Executable,
    ResidentExecutable,
    open_device,
    tune_bundle,
)
from hlod_runtime.devices.cuda import batched_solver, cudnn, staging
from tests.runtime import programs, test_blas, test_plans, test_replicas, test_solver
from tests.runtime.convolutions import Case
from tests.runtime.cuda import libraries, machine
from tests.runtime.plans import Product, Store
from tests.runtime.programs import BUFFER, bundle, counted_loop, device, gemm, nans, random, run, scal

ONE = np.float32([1])
LAUNCH = f"""
    %module = tfrt_gpu.module.load %context {{file = "kernels/k.cubin"}}
    %k = tfrt_gpu.module.get_function %module {{name = "k"}}
    %second = tfrt_gpu.mem.view %x, ui64(16), ui64(16)
    tfrt_gpu.function.launch %stream, %k, blocks in (ui64(2), ui64(3), ui64(5)),
        threads in (ui64(7), ui64(11), ui64(13)), ui32(17), %ch, args(%second, %x) : ({BUFFER}, {BUFFER})"""


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def fail(monkeypatch, module, name, error):
    def failing(*arguments):
        raise error

    monkeypatch.setattr(module, name, failing)


@pytest.mark.parametrize("cubin", [b"sm_90", b"sm_80", b"lazy sm_80", b"too new"])
def test_a_launch_has_its_sizes_and_arguments_and_a_foreign_cubin_gives_way_to_ptx(cubin):
    loaded = cubin if cubin == b"sm_90" else b"ptx"
    run(LAUNCH, files={"kernels/k.cubin": cubin, "kernels/k.ptx": b"ptx"}, x=np.zeros(8, np.float32))
    image, name, call, (second, first) = machine.launches[-1]
    sizes = [getattr(call, f"{what}_dim_{axis}") for what in ("grid", "block") for axis in "xyz"]
    assert (image, name, sizes, call.shared_mem_bytes) == (loaded, "k", [2, 3, 5, 7, 11, 13], 17)
    assert (first % 256, second - first) == (0, 16)


def test_a_launch_opts_in_to_as_much_shared_memory_as_the_gpu_has():
    def launch(size):
        run(LAUNCH.replace("ui32(17)", f"ui32({size})"), files={"kernels/k.cubin": b"sm_90"}, x=np.zeros(8, np.float32))

    launch(232448)
    assert machine.launches[-1][2].shared_mem_bytes == 232448
    with pytest.raises(DeviceUnavailable, match=r"232448 bytes of shared memory, not 232449.*own target, sm_90"):
        launch(232449)


def test_a_gpu_runs_its_own_target_and_older_ones():
    assert (device().target, device().targets) == ("sm_90", ("sm_80", "sm_86", "sm_89", "sm_90"))
    assert device().plan_device.startswith("NVIDIA H100 80GB HBM3 (sm_90), cuDNN 9.")
    with pytest.raises(DeviceUnavailable, match="5 replicas need a GPU each, and there are 4"):
        device().for_replicas(5)


def test_a_counted_loop_is_a_graph_launch_an_iteration_and_never_waits(monkeypatch):
    body, loop = counted_loop("body", 10, f"{scal(4)} {scal(0.5)}")
    executable = Executable(bundle(loop, {"x": ONE}, body), device())
    scals, graphs = count_calls(monkeypatch, cublas, "scal_ex"), count_calls(monkeypatch, runtime, "graphLaunch")
    assert executable.run([ONE]).outputs[0] == 1024
    scals.clear()
    graphs.clear()
    waits = count_calls(monkeypatch, runtime, "streamSynchronize")
    assert executable.run([ONE]).outputs[0] == 1024
    assert (len(scals), len(graphs), len(waits)) == (0, 10, 2)  # one wait for the input, and one for the output


def test_work_that_cannot_be_captured_still_runs(monkeypatch, caplog):
    own, scal_ex = open_device("cuda:1"), cublas.scal_ex

    def refusing(*arguments):
        if machine.objects[own.stream.address].captured is not None:
            raise runtime.CUDARuntimeError(900)
        scal_ex(*arguments)

    monkeypatch.setattr(cublas, "scal_ex", refusing)
    assert Executable(bundle(f"{scal(2)} {scal(3)}", {"x": ONE}), own).run([ONE], repeat=2).outputs[0] == 6
    assert "cannot be captured" in caplog.text


@pytest.mark.parametrize("error", [cublas.cuBLASError.__new__(cublas.cuBLASError), runtime.CUDARuntimeError(700)])
def test_a_librarys_error_is_a_device_failure(monkeypatch, error):
    fail(monkeypatch, cublas, "scal_ex", error)
    with pytest.raises(DeviceFailure, match=r"cuda:0 failed: .*(cuBLASError|IllegalAddress)"):
        run(scal(2), x=ONE)


def test_an_epilogue_that_cublaslt_lacks_is_no_failure_of_the_device(monkeypatch):
    refusal = machine.error_of(cublasLt.cuBLASLtError, cublas.Status.NOT_SUPPORTED)
    fail(monkeypatch, cublasLt, "matmul_algo_get_heuristic", refusal)
    body = gemm("f32", (1, 1, 1), sizes=(1, 1, 1), op=".epilogue", tail="%bias, CUBLASLT_EPILOGUE_BIAS")
    with pytest.raises(DeviceUnavailable, match="no f32 gemm of 1 x 1 x 1"):
        run(body, a=ONE, b=ONE, c=ONE, bias=ONE)


PRODUCT = Product(sizes=(8, 4, 12), padding=0)
SPLIT_K, ALIGNED = list(libraries.ALGORITHMS)[1:]


def with_plan(config, product=PRODUCT):
    """Returns a store whose plan for the product is cuBLASLt's algorithm with this config."""
    store = Store()
    tune_bundle(product.bundle(), open_device("cuda:0"), store)
    store.only.update(engine=1, knobs={str(attribute): value for attribute, value in enumerate(config)})
    libraries.algorithms_run.clear()
    return store


def test_each_of_cublaslts_suggestions_is_built_again_from_its_knobs_and_timed():
    own, store = open_device("cuda:0"), Store()
    libraries.algorithms_run.clear()
    tune_bundle(PRODUCT.bundle(), own, store)
    assert set(libraries.algorithms_run) == set(libraries.ALGORITHMS) and own.plan_counters.candidates_timed == 4
    assert re.fullmatch(r"NVIDIA H100 80GB HBM3 \(sm_90\), cuBLAS 1\d\.\d+\.\d+", store.only["device"])
    PRODUCT.check(Executable(PRODUCT.bundle(), open_device("cuda:0"), with_plan(SPLIT_K)))
    assert set(libraries.algorithms_run) == {SPLIT_K}


@pytest.mark.parametrize(
    ("config", "needs"),
    [
        ((99, *SPLIT_K[1:]), None),
        ((*SPLIT_K[:-1], 9), None),
        ((*SPLIT_K[:-1], 1 << 16), None),
        (SPLIT_K[:-1], None),
        ((*SPLIT_K[:3], 4, *SPLIT_K[4:]), {}),
        (SPLIT_K, {"workspace": 1 << 30}),
        (SPLIT_K, {"alignment": 32}),
    ],
    ids=["id", "cluster", "out of range", "a knob short", "sums in the result's type", "workspace", "alignment"],
)
def test_an_algorithm_that_is_refused_or_unsafe_is_never_run(monkeypatch, caplog, config, needs):
    store = with_plan(config)
    if needs is not None:
        monkeypatch.setitem(libraries.ALGORITHMS, config, SimpleNamespace(**{"workspace": 0, "alignment": 1} | needs))
    PRODUCT.check(Executable(PRODUCT.bundle(), open_device("cuda:0"), store))
    assert not libraries.algorithms_run and "a plan is refused" in caplog.text


def test_an_algorithm_that_fails_only_as_it_runs_gives_way_to_the_untuned_call(monkeypatch, caplog):
    store = with_plan(SPLIT_K)
    fail(monkeypatch, cublasLt, "matmul", machine.error_of(cublasLt.cuBLASLtError, cublas.Status.NOT_SUPPORTED))
    PRODUCT.check(Executable(PRODUCT.bundle(), open_device("cuda:0"), store))
    assert caplog.text.count("the untuned call is made") == 1


def test_buffers_that_are_less_aligned_than_a_plans_take_the_untuned_call():
    store, buffers = with_plan(ALIGNED), PRODUCT.buffers()
    body = f"%view = tfrt_gpu.mem.view %a, ui64(4), ui64({buffers['a'].nbytes}) " + PRODUCT.body().replace(
        "%a,", "%view,"
    )
    shifted = buffers | {"a": np.append(ONE, buffers["a"])}
    found = Executable(bundle(body, shifted), open_device("cuda:0"), store).run(list(shifted.values())).outputs[2]
    programs.assert_close(found, PRODUCT.answer(), "f32")
    assert not libraries.algorithms_run


def test_a_gemm_that_cublaslt_does_not_take_keeps_the_untuned_call(monkeypatch):
    error = machine.error_of(cublasLt.cuBLASLtError, cublas.Status.INVALID_VALUE)
    fail(monkeypatch, cublasLt, "matmul_algo_get_heuristic", error)
    tune_bundle(PRODUCT.bundle(), open_device("cuda:0"), store := Store())
    assert (store.only["engine"], store.only["knobs"]) == (0, {})


def test_short_work_is_timed_as_a_graph_on_buffers_that_are_not_in_the_cache(monkeypatch):
    own = open_device("cuda:0")
    monkeypatch.setattr(runtime, "eventElapsedTime", lambda start, end: 0.05)
    products, graphs = count_calls(monkeypatch, cublas, "gemm_ex"), count_calls(monkeypatch, runtime, "graphLaunch")
    clears = count_calls(monkeypatch, runtime, "memsetAsync")
    tune_bundle(PRODUCT.bundle(), own)
    assert len({call[7] for call in products}) == 4  # the addresses of `a`, one for each of the 0.2 ms's repeats
    assert len(graphs) == sum(size == own.cache_bytes for _, _, size, _ in clears) > 0


def test_a_matrix_too_large_for_cusolver_is_no_failure_of_the_device(monkeypatch):
    fail(monkeypatch, cusolverDn, "sgeqrf_buffer_size", cusolver.cuSOLVERError(cusolver.Status.INVALID_VALUE))
    body = "tfrt_gpu.solver.geqrf.batch %solver, %stream, i32(1), i32(1), CUDA_R_32F, %a, %tau, i32(1), %ch"
    with pytest.raises(DeviceUnavailable, match="geqrf cannot take 1 x 1 of f32"):
        run(body, a=ONE, tau=ONE)


def eigh(count, n, dtype="f32", fill="LOWER"):
    test_solver.test_syevd_gives_ascending_values_and_their_vectors(dtype, count, n, fill)


def svd(m, n, vectors):
    test_solver.test_gesvd_gives_v_and_not_its_adjoint("f32", m, n, vectors)


def qr():
    test_solver.test_geqrf_gives_lapacks_reflectors("f32", 7, 4)


def lu(n=5):
    test_solver.test_getrf_pivots_count_from_one("f32", 3, n, n)


def cholesky():
    test_solver.test_potrf_factors_the_triangle_that_it_is_given("f32", 3, "LOWER")


BATCHES = {  # what is solved and checked, the batched routine, and the routine for one matrix
    "eigh": (lambda: eigh(50, 32), cusolverDn, "ssyevj_batched", "ssyevd"),
    "large eigh": (lambda: eigh(5, 33), cusolverDn, "xsyev_batched", "ssyevd"),
    "lower c64 eigh": (lambda: eigh(5, 33, "c64"), cusolverDn, "cheevj_batched", "cheevd"),
    "full svd": (lambda: svd(32, 32, "full"), cusolverDn, "sgesvdj_batched", "sgesvdj"),
    "thin svd": (lambda: svd(4, 9, "thin"), cusolverDn, "sgesvdj_batched", "sgesvdj"),
    "singular values": (lambda: svd(9, 4, "none"), cusolverDn, "sgesvdj_batched", "sgesvdj"),
    "qr": (qr, cublas, "sgeqrf_batched", "sgeqrf"),
    "lu": (lu, cublas, "sgetrf_batched", "sgetrf"),
    "large lu": (lambda: lu(130), cublas, "sgetrf_batched", "sgetrf"),
    "cholesky": (cholesky, cusolverDn, "spotrf_batched", "spotrf"),
}
RUNS = 2  # a first run on a GPU begins with a warm-up


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_one_call(monkeypatch, name):
    solve, library, batched, single = BATCHES[name]
    calls = count_calls(monkeypatch, library, batched), count_calls(monkeypatch, cusolverDn, single)
    solve()
    assert list(map(len, calls)) == [RUNS, 0]


@pytest.mark.parametrize("name", [name for name in BATCHES if name != "cholesky"])
def test_a_batch_that_is_refused_is_solved_a_matrix_at_a_time(monkeypatch, name):
    solve, library, batched, _ = BATCHES[name]
    if library is cublas:
        fail(monkeypatch, library, batched, machine.error_of(cublas.cuBLASError, cublas.Status.NOT_SUPPORTED))
    else:
        fail(monkeypatch, library, batched, cusolver.cuSOLVERError(cusolver.Status.NOT_SUPPORTED))
    solve()


@pytest.mark.parametrize("lacking", ["the bindings", "the library", "a workspace"])
def test_a_missing_batched_routine_is_done_without(monkeypatch, lacking):
    if lacking == "the bindings":
        monkeypatch.delattr(cusolverDn, "xsyev_batched")
    elif lacking == "the library":
        fail(monkeypatch, cusolverDn, "xsyev_batched_buffer_size", FunctionNotFoundError("not found"))
    else:
        fail(
            monkeypatch, cusolverDn, "xsyev_batched_buffer_size", cusolver.cuSOLVERError(cusolver.Status.INVALID_VALUE)
        )
    calls = count_calls(monkeypatch, cusolverDn, "ssyevd")
    eigh(5, 33)
    assert len(calls) == 5 * RUNS


@pytest.mark.parametrize("excess", ["refused", "overflows", "is too large"])
def test_a_batch_is_halved_while_its_workspace_is_out_of_reach(monkeypatch, excess):
    def length(*arguments):
        if arguments[-1] <= 3:
            return libraries.WORKSPACE_LENGTH * arguments[-1]
        if excess == "refused":
            raise cusolver.cuSOLVERError(cusolver.Status.INVALID_VALUE)
        return -5 if excess == "overflows" else batched_solver.MOST_SCRATCH_BYTES

    monkeypatch.setattr(cusolverDn, "ssyevj_batched_buffer_size", length)
    calls = count_calls(monkeypatch, cusolverDn, "ssyevj_batched")
    eigh(11, 4)
    assert [call[-1] for call in calls] == [3, 3, 3, 2] * RUNS


def test_a_long_batch_goes_in_slices_and_a_nan_slows_only_its_own(monkeypatch):
    monkeypatch.setattr(batched_solver, "MOST_MATRICES", 3)
    calls, a = count_calls(monkeypatch, cusolverDn, "sgesvdj"), random("f32", 8, 6, 4)
    a[4, 1, 2], sound = np.nan, np.arange(8) != 4
    outputs = {"values": nans("f32", 8, 4), "u": nans("f32", 8, 4, 6), "v": nans("f32", 8, 4, 4)}
    found = test_solver.solve("gesvd", "thin, i32(6), i32(4), CUDA_R_32F, %a, %values, %u, %v, %info", a, **outputs)
    assert found["info"].tolist() == [0, 0, 0, 0, 1, 0, 0, 0] and len(calls) == 3 * RUNS
    programs.assert_close((found["u"] * found["values"][:, None] @ found["v"].mT)[sound], a[sound], "f32")


def test_batching_keeps_to_the_memory_limit():
    buffers = {"a": np.tile(np.eye(4, dtype=np.float32), (64, 1, 1)), "w": nans("f32", 64, 4), "info": nans("f32", 64)}
    body = """tfrt_gpu.solver.syevd.batch %solver, %stream, CUBLAS_FILL_MODE_LOWER, i32(4), CUDA_R_32F,
        %a, %w, %info, i32(64), %ch"""
    executable = Executable(bundle(body, buffers), device(), memory_limit=50_000)  # one call would take 320,000
    assert (executable.run(list(buffers.values())).outputs[1] == 1).all()


def test_gelu_in_f64_is_a_kernel_that_is_captured_with_its_product(caplog):
    machine.launches.clear()
    x = random("f64", 3)
    body = gemm("f64", (3, 1, 3), sizes=(3, 1, 1), op=".epilogue", tail="%bias, CUBLASLT_EPILOGUE_GELU_BIAS")
    c = run(f"{body} {scal(2)}", a=x, b=np.zeros(1), c=x, bias=x, x=ONE)["c"]
    programs.assert_close(c, test_blas.ACTIVATIONS["GELU_BIAS"](x), "f64")
    assert [name for _, name, _, _ in machine.launches] == ["gelu_f64"] * RUNS and not caplog.text


def test_gelu_in_f64_is_right_where_the_driver_cannot_compile_ptx(monkeypatch, caplog):
    fail(monkeypatch, driver, "moduleLoadData", machine.error_of(driver.CUDADriverError, 221))
    monkeypatch.setattr(programs, "device", cache(lambda: open_device("cuda:0")))
    test_blas.test_gelu_in_f64_is_right_over_its_whole_range_and_keeps_to_its_matrix()
    assert "done on the host" in caplog.text


def test_tuning_goes_on_past_an_engine_that_fails_as_it_runs(monkeypatch):
    execute, errors = cudnn.library().cudnnBackendExecute, [cudnn.CudnnError(5000, "CUDNN_STATUS_EXECUTION_FAILED")]

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        execute(*arguments)

    monkeypatch.setattr(cudnn.library(), "cudnnBackendExecute", failing_once)
    Case().check(Executable(Case().bundle(), open_device("cuda:0")))
    assert not errors


def test_tuning_moves_no_whole_tensor_to_or_from_the_host(monkeypatch):
    own = open_device("cuda:0")
    case = Case(dtype="bf16", batch=16, inputs=32, outputs=32, image=(32, 32))  # x and y have a megabyte each
    reads, writes = count_calls(monkeypatch, own, "read"), count_calls(monkeypatch, own, "write")
    tune_bundle(case.bundle(), own)
    assert len(reads) == own.plan_counters.candidates_timed > 0 and len(writes) == 2
    assert max(buffer.size for (buffer,) in reads) < 10_000 and max(data.size for _, data in writes) < 40_000


def test_an_unwritten_element_is_found_where_cublas_cannot_look_for_it(monkeypatch):
    fail(monkeypatch, cublas, "dot_ex", machine.error_of(cublas.cuBLASError, cublas.Status.NOT_SUPPORTED))
    test_plans.test_a_sample_of_a_large_result_shows_an_engines_usual_faults("one element unwritten")
    test_plans.test_a_sample_of_a_large_result_passes_a_right_engine(test_plans.LARGE)


def test_a_run_that_fails_leaves_no_work_on_its_stream():
    with pytest.raises(BadInputs, match="no infeed"):
        run(f"{scal(2)} {test_replicas.INFEED}", x=test_replicas.X[0])
    assert not machine.objects[device().stream.address].pending


def test_dropping_an_executable_frees_what_it_held():
    run(scal(2), x=ONE)
    gc.collect()
    before = set(machine.allocations), set(machine.objects)
    run(f"{scal(2)} {scal(3)}", x=ONE)
    assert (set(machine.allocations), set(machine.objects)) == before


@pytest.mark.parametrize("is_pinned", [True, False])
@pytest.mark.parametrize("size", [0, 1, 64, 65, 200])
def test_transfers_go_through_pinned_memory_in_chunks_if_there_is_any(monkeypatch, size, is_pinned):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 64)
    if not is_pinned:
        fail(monkeypatch, runtime, "hostAlloc", runtime.CUDARuntimeError(2))
    own, data = open_device("cuda:0"), np.arange(size, dtype=np.uint8)
    copies = count_calls(monkeypatch, runtime, "memcpyAsync")
    with own.in_use():
        own.write(buffer := own.allocate(size), data)
        assert own.read(buffer).tolist() == data.tolist()
    assert len(copies) == 2 * (-(-size // 64) if is_pinned else min(size, 1))


def test_a_donated_array_keeps_its_graph_from_step_to_step_and_the_first_step_runs_once(monkeypatch):
    memory = DeviceMemory(device())
    executable = ResidentExecutable(bundle(f"{scal(2)} {scal(3)}", {"x": ONE}), memory)
    scals, graphs = count_calls(monkeypatch, cublas, "scal_ex"), count_calls(monkeypatch, runtime, "graphLaunch")
    result = executable.run([ONE], keep=[0])
    for _ in range(3):
        result = executable.run([result.kept[0]], donate=[0], keep=[0], fetch=[0])
    assert (result.fetched[0], len(scals), len(graphs)) == (6**4, 4, 3)  # two of the calls are the capture
