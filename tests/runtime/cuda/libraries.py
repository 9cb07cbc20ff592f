"""Stand-ins for cuBLAS, cuBLASLt, cuSOLVER and cuFFT, in NumPy, from the meanings that their manuals give."""

import ctypes
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt, cufft, cusolver, cusolverDn
from scipy.linalg import get_lapack_funcs, solve_triangular

from hlod_runtime.dtypes import DTYPES
from tests.runtime.cuda.machine import (
    allocations,
    create,
    destroy,
    enqueue,
    error_of,
    objects,
    on_device,
    on_host,
    replace,
    synchronize,
)
from tests.runtime.programs import CUDA_TYPES, exact

TYPES = {int(CudaDataType[name]): dtype for dtype, name in CUDA_TYPES.items()}
BYTE_TYPES = {"s8": "CUDA_R_8I", "f8e4m3fn": "CUDA_R_8F_E4M3", "f8e5m2": "CUDA_R_8F_E5M2"}
TYPES |= {int(CudaDataType[name]): dtype for dtype, name in {**BYTE_TYPES, "s32": "CUDA_R_32I"}.items()}
PREFIXES = {"s": ("f32", "f32"), "d": ("f64", "f64"), "c": ("c64", "f32"), "z": ("c128", "f64")}
OPS = (lambda a: a, lambda a: a.T, lambda a: a.conj().T)
WORKSPACE_LENGTH = 1234
EPILOGUES = {
    cublasLt.Epilogue.BIAS: lambda x: x,
    cublasLt.Epilogue.RELU_BIAS: lambda x: np.maximum(x, 0),
    # The real one is good to about 1e-8 whatever the type.
    cublasLt.Epilogue.GELU_BIAS: lambda x: x / 2 * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3))) * (1 + 1e-8),
}
REAL_LT = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
# cuBLASLt's algorithms, best first: the values of their config attributes, and what they need.
ALGORITHMS = {
    (21, 15, 1, 0, 0, 0, 12, 0, 0): SimpleNamespace(workspace=0, alignment=1),
    (66, 23, 4, 2, 1, 3, 35, 4, 5): SimpleNamespace(workspace=1 << 20, alignment=1),
    (66, 20, 1, 0, 0, 1, 35, 0, 3): SimpleNamespace(workspace=0, alignment=16),
}
algorithms_run = []


def matrix(address, dtype, rows, columns, ld):
    assert ld >= max(rows, 1)
    size = DTYPES[dtype].itemsize
    flat = on_device(address, dtype, (columns - 1) * ld + rows)
    return np.ndarray((rows, columns), flat.dtype, flat.view(np.uint8), strides=(size, ld * size))


def later(work):
    """Puts the work on the handle's stream."""

    def stand_in(*types_and_call):
        *types, call = types_and_call
        enqueue(objects[call.handle].stream, partial(work, *types, call))

    return stand_in


def value(scale, dtype):
    return on_host(scale, dtype)[0]


def scale_type(dtype):
    return "f32" if dtype in ("f16", "bf16") else dtype


@later
def gemm(c):
    dtype, batched = TYPES[c.ctype], hasattr(c, "batch_count")
    assert (c.compute_type == cublas.ComputeType.COMPUTE_64F) == (dtype in ("f64", "c128")) and c.algo >= -1

    def operand(name, number, trans, rows, columns):
        type = TYPES[getattr(c, f"{name}type")]
        start = getattr(c, name) + (number * getattr(c, f"stride_{name}") * DTYPES[type].itemsize if batched else 0)
        return OPS[trans](
            matrix(start, type, *((columns, rows) if trans else (rows, columns)), getattr(c, f"ld{name}"))
        )

    alpha, beta = value(c.alpha, scale_type(dtype)), value(c.beta, scale_type(dtype))
    for number in range(c.batch_count if batched else 1):
        a, b = operand("a", number, c.transa, c.m, c.k), operand("b", number, c.transb, c.k, c.n)
        out = operand("c", number, 0, c.m, c.n)
        out[:] = (alpha * exact(a) @ exact(b) + (beta * exact(out) if beta else 0)).astype(DTYPES[scale_type(dtype)])


def addresses(call, name, count_name):
    count = getattr(call, count_name, None)
    return [getattr(call, name)] if count is None else on_device(getattr(call, name), "u64", count).tolist()


@later
def trsm(dtype, c):
    left, lower = c.side == cublas.SideMode.LEFT, c.uplo == cublas.FillMode.LOWER
    order = c.m if left else c.n
    for a, b in zip(addresses(c, "a", "batch_count"), addresses(c, "b", "batch_count"), strict=True):
        a, b = OPS[c.trans](matrix(a, dtype, order, order, c.lda)), matrix(b, dtype, c.m, c.n, c.ldb)
        a, b, lower_now = (a, b, lower != bool(c.trans)) if left else (a.T, b.T, lower == bool(c.trans))
        b[:] = solve_triangular(
            a, value(c.alpha, dtype) * b, lower=lower_now, unit_diagonal=c.diag == cublas.DiagType.UNIT
        )


@later
def scal(types, c):
    dtype, scale = types or (TYPES[c.x_type], TYPES[c.alpha_type])
    assert types or TYPES[c.execution_type] == scale == scale_type(dtype)
    x = matrix(c.x, dtype, 1, c.n, c.incx)
    x[:] = exact(x) * value(c.alpha, scale)


def set_attribute(handle, call):
    objects[handle].attributes[call.attr] = on_host(call.buf, f"u{8 * call.size_in_bytes}")[0].item()


def set_layout_attribute(call):
    assert np.dtype(cublasLt.get_matrix_layout_attribute_dtype(call.attr)).itemsize == call.size_in_bytes
    set_attribute(call.mat_layout, call)


def really(function, *arguments):
    """Calls the real cuBLASLt, which reads and writes an algorithm's attributes with no GPU."""
    if status := getattr(REAL_LT, function)(*map(ctypes.c_size_t, arguments)):
        raise error_of(cublasLt.cuBLASLtError, status)


def config_at(address):
    config = []
    for attribute in cublasLt.MatmulAlgoConfigAttribute:
        value = np.zeros(1, cublasLt.get_matmul_algo_config_attribute_dtype(attribute))
        really("cublasLtMatmulAlgoConfigGetAttribute", address, attribute, value.ctypes.data, value.nbytes, 0)
        config.append(int(value[0]))
    return tuple(config)


def start_algorithm(address, id, operation, layouts):
    """The real one has its id first. The words that no attribute uses hold the types here."""
    on_host(address, "u64", 8)[:] = 0
    on_host(address, "s32")[0] = id
    on_host(address + 32, "u8", 6)[:] = operation.compute_type, operation.scale_type, *(each.type for each in layouts)


def init_algorithm(c):
    if c.algo_id not in [config[0] for config in ALGORITHMS]:
        raise error_of(cublasLt.cuBLASLtError, cublas.Status.INVALID_VALUE)
    layouts = [SimpleNamespace(type=getattr(c, f"{name}type")) for name in "abcd"]
    start_algorithm(c.algo, c.algo_id, c, layouts)


def layouts_of(call):
    return [objects[getattr(call, f"{name}desc")] for name in "abcd"]


def heuristic(c):
    wishes, size = objects[c.preference].attributes, cublasLt.matmul_heuristic_result_dtype.itemsize
    alignment = min(wishes[cublasLt.MatmulPreferenceAttribute[f"MIN_ALIGNMENT_{name}_BYTES"]] for name in "ABCD")
    configs = [config for config, needs in ALGORITHMS.items() if needs.alignment <= alignment][: c.requested_algo_count]
    for number, (id, *values) in enumerate(configs):
        start_algorithm(
            address := c.heuristic_results_array + number * size, id, objects[c.operation_desc], layouts_of(c)
        )
        for attribute, value in enumerate(values, 1):
            value = np.array(value, cublasLt.get_matmul_algo_config_attribute_dtype(attribute))
            really("cublasLtMatmulAlgoConfigSetAttribute", address, attribute, value.ctypes.data, value.nbytes)
    on_host(c.return_algo_count, "s32")[0] = len(configs)


def needs_of(address, operation, layouts):
    types = [operation.compute_type, operation.scale_type, *(each.type for each in layouts)]
    assert on_host(address + 32, "u8", 6).tolist() == types
    if config_at(address) not in ALGORITHMS:
        raise error_of(cublasLt.cuBLASLtError, cublas.Status.NOT_SUPPORTED)
    return ALGORITHMS[config_at(address)]


def check_algorithm(c):
    result = on_host(c.result, "u8", cublasLt.matmul_heuristic_result_dtype.itemsize)
    needs = needs_of(c.algo, objects[c.operation_desc], layouts_of(c))
    result.view(cublasLt.matmul_heuristic_result_dtype)["workspace_size"] = needs.workspace


def capability(c):
    assert cublasLt.MatmulAlgoCapAttribute(c.attr).name.startswith("MIN_ALIGNMENT") and c.size_in_bytes == 4
    on_host(c.buf, "u32")[0] = ALGORITHMS[config_at(c.algo)].alignment


def check_matmul_of_bytes(c, operation, layouts, settings):
    """Holds the call to the manual's conditions for its integer and its f8 kernels."""
    a, b, addend, out = (TYPES[layout.type] for layout in layouts)
    compute, scale = ("32I", "s32") if a == "s8" else ("32F", "f32")
    assert (operation.compute_type, TYPES[operation.scale_type]) == (cublas.ComputeType[f"COMPUTE_{compute}"], scale)
    assert (settings["TRANSA"], settings["TRANSB"]) == (cublas.Operation.T, cublas.Operation.N) and addend == out
    assert (b, out) == ("s8", "s32") if a == "s8" else "f8e4m3fn" in (a, b) and out in ("bf16", "f16", "f32")
    for name, layout in zip("abcd", layouts, strict=True):
        size = DTYPES[TYPES[layout.type]].itemsize
        assert getattr(c, name) % 16 == layout.ld * size % 16 == layout.rows * size % 16 == 0


def matmul(c):
    operation, layouts = objects[c.compute_desc], layouts_of(c)
    needs = needs_of(c.algo, operation, layouts)
    assert on_device(c.workspace, "u8", c.workspace_size_in_bytes).size >= needs.workspace
    assert not any(getattr(c, name) % needs.alignment for name in "abcd")
    settings = {cublasLt.MatmulDescAttribute(name).name: value for name, value in operation.attributes.items()}
    alpha, beta = (on_host(scale, TYPES[operation.scale_type])[0] for scale in (c.alpha, c.beta))
    (count,) = {layout.attributes.get(cublasLt.MatrixLayoutAttribute.BATCH_COUNT, 1) for layout in layouts}
    algorithms_run.append(config_at(c.algo))
    if TYPES[layouts[0].type] in BYTE_TYPES:
        check_matmul_of_bytes(c, operation, layouts, settings)

    def operand(name, layout, number):
        stride = layout.attributes.get(cublasLt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, 0)
        start = getattr(c, name) + number * stride * DTYPES[TYPES[layout.type]].itemsize
        return matrix(start, TYPES[layout.type], layout.rows, layout.cols, layout.ld)

    def work():
        for number in range(count):
            a, b, addend, out = map(operand, "abcd", layouts, [number] * 4)
            total = alpha * OPS[settings["TRANSA"]](exact(a)) @ OPS[settings["TRANSB"]](exact(b))
            for pointer in filter(None, map(settings.get, ("A_SCALE_POINTER", "B_SCALE_POINTER"))):
                total *= on_device(pointer, "f32", 1)[0]
            total += beta * exact(addend) if beta else 0
            if "EPILOGUE" in settings:
                bias = on_device(settings["BIAS_POINTER"], TYPES[layouts[3].type], len(out))
                total = EPILOGUES[settings["EPILOGUE"]](total + exact(bias)[:, None])
            out[:] = total

    enqueue(c.stream, work)


def solver(work):
    """The work gets the matrix, LAPACK, and the arguments under the same names for every routine. It gives `info`."""

    @later
    def stand_in(dtype, real, call):
        aliases = {"aarray": "a", "dev_info": "info", "info_array": "info", "workspace": "work", "dev_ipiv": "p"}
        c = SimpleNamespace(
            dtype=dtype, real=real, **{aliases.get(name, name): each for name, each in vars(call).items()}
        )
        if hasattr(c, "work"):
            assert on_device(c.work, dtype, WORKSPACE_LENGTH).size == getattr(c, "lwork", WORKSPACE_LENGTH)
        for number, start in enumerate(addresses(c, "a", "batch_size")):
            c.number = number
            a = matrix(start, dtype, getattr(c, "m", c.n), c.n, c.lda)
            on_device(c.info + 4 * c.number, "s32", 1)[:] = work(a, partial(get_lapack_funcs, dtype=a.dtype), c)

    return stand_in


@solver
def potrf(a, lapack, c):
    a[:], info = lapack("potrf")(a, lower=c.uplo == cublas.FillMode.LOWER)
    return info


@solver
def getrf(a, lapack, c):
    a[:], pivots, info = lapack("getrf")(a)
    on_device(c.p + 4 * c.number * c.n, "s32", pivots.size)[:] = pivots + 1
    return info


@solver
def geqrf(a, lapack, c):
    a[:], on_device(c.tau, c.dtype, min(a.shape))[:], _, info = lapack("geqrf")(a)
    return info


@solver
def orgqr(a, lapack, c):
    if not c.k:  # where LAPACK would give the identity
        return 0
    a[:], _, info = lapack("orgqr")(a, on_device(c.tau, c.dtype, c.k))
    return info


@later
def ormqr(dtype, real, c):
    left = c.side == cublas.SideMode.LEFT
    assert c.trans != (cublas.Operation.C if dtype == real else cublas.Operation.T) and c.lwork == WORKSPACE_LENGTH
    a, product = matrix(c.a, dtype, c.m if left else c.n, c.k, c.lda), matrix(c.c, dtype, c.m, c.n, c.ldc)
    flags = "L" if left else "R", cublas.Operation(c.trans).name
    product[:], *_ = get_lapack_funcs("ormqr", dtype=a.dtype)(
        *flags, a, on_device(c.tau, dtype, c.k), product, c.m + c.n
    )


def refusing_nans(solve):
    def stand_in(dtype, real, c):
        synchronize(objects[c.handle].stream)
        if np.isnan(matrix(c.a, dtype, getattr(c, "m", c.n), c.n, c.lda)).any():
            raise cusolver.cuSOLVERError(cusolver.Status.INVALID_VALUE)
        solve(dtype, real, c)

    return stand_in


@refusing_nans
@solver
def syevd(a, lapack, c):
    routine = lapack("heevd" if c.dtype != c.real else "syevd")
    on_device(c.w, c.real, c.n)[:], a[:], info = routine(a, compute_v=c.jobz, lower=c.uplo == cublas.FillMode.LOWER)
    return info


@refusing_nans
@solver
def gesvdj(a, lapack, c):
    u, on_device(c.s, c.real, min(a.shape))[:], vh, info = lapack("gesvd")(a, full_matrices=not c.econ)
    assert c.params in objects
    for address, ld, vectors in ((c.u, c.ldu, u), (c.v, c.ldv, vh.conj().T)):
        matrix(address, c.dtype, *vectors.shape, ld)[:] = vectors if c.jobz else np.nan
    return info


@later
def geqrf_batched(dtype, c):
    on_host(c.info, "s32")[0] = 0
    assert not any(0 <= c.info - start < memory.size for start, memory in allocations.items()), "info is the host's"
    for start, tau in zip(addresses(c, "aarray", "batch_size"), addresses(c, "tau_array", "batch_size"), strict=True):
        a = matrix(start, dtype, c.m, c.n, c.lda)
        a[:], on_device(tau, dtype, min(a.shape))[:], _, _ = get_lapack_funcs("geqrf", dtype=a.dtype)(a)


def packed(address, dtype, count, rows, columns, ld):
    """Returns the matrices of a batch that has no table of pointers."""
    assert ld >= rows
    return on_device(address, dtype, count * columns * ld).reshape(count, columns, ld).mT[:, :rows]


def iterative(work):
    """The worst that such a routine may do with a NaN is to fail after it has overwritten every matrix."""

    def stand_in(dtype, real, c):
        synchronize(objects[c.handle].stream)
        assert c.params in objects and c.batch_size > 0
        on_device(c.work, dtype, batch_workspace(c))[:] = np.nan
        assert c.lwork == batch_workspace(c)
        a = packed(c.a, dtype, c.batch_size, getattr(c, "m", c.n), c.n, c.lda)
        given, a[:] = a.copy(), np.nan
        if np.isnan(given).any():
            raise cusolver.cuSOLVERError(cusolver.Status.EXECUTION_FAILED)
        work(given, a, dtype, real, c)
        on_device(c.info, "s32", c.batch_size)[:] = 0

    return stand_in


def batch_workspace(c):
    return WORKSPACE_LENGTH * c.batch_size


@iterative
def syevj_batched(given, a, dtype, real, c):
    assert c.jobz == cusolver.EigMode.VECTOR
    values, a[:] = np.linalg.eigh(given, "L" if c.uplo == cublas.FillMode.LOWER else "U")
    on_device(c.w, real, values.size)[:] = values.ravel()


def xsyev_batched(c):
    dtype, real = TYPES[c.data_type_a], TYPES[c.data_type_w]
    assert (dtype, real) in PREFIXES.values() and c.compute_type == c.data_type_a
    assert (c.workspace_in_bytes_on_device, c.workspace_in_bytes_on_host) == xsyev_workspaces(c)
    on_host(c.buffer_on_host, "u8", c.workspace_in_bytes_on_host)[:] = 0xFF
    syevj_batched(dtype, real, SimpleNamespace(**vars(c), work=c.buffer_on_device, lwork=batch_workspace(c)))


def xsyev_workspaces(c):
    return batch_workspace(c) * DTYPES[TYPES[c.data_type_a]].itemsize, 99


@iterative
def gesvdj_batched(given, a, dtype, real, c):
    assert max(c.m, c.n) <= 32
    u, values, vh = np.linalg.svd(given)
    on_device(c.s, real, values.size)[:] = values.ravel()
    for address, ld, vectors in ((c.u, c.ldu, u), (c.v, c.ldv, vh.conj().mT)):
        packed(address, dtype, *vectors.shape, ld)[:] = vectors if c.jobz else np.nan


def dot(c):
    dtype = TYPES[c.x_type]
    assert c.y_type == c.result_type == c.x_type and TYPES[c.execution_type] == scale_type(dtype)
    synchronize(objects[c.handle].stream)  # since the result goes to the host
    x, y = matrix(c.x, dtype, 1, c.n, c.incx), matrix(c.y, dtype, 1, c.n, c.incy)
    with np.errstate(all="ignore"):
        on_host(c.result, dtype)[:] = exact(x[0]) @ exact(y[0])


def plan_fft(c):
    assert c.inembed == c.onembed == 0 and c.rank == len(c.n) and not objects[c.plan].allocates
    vars(objects[c.plan]).update(letters=cufft.Type(c.type).name[::2], dims=c.n, batch=c.batch)
    return WORKSPACE_LENGTH


def transform(c):
    plan, area = objects[c.plan], objects[c.plan].area
    dtypes = [{"R": "f32", "C": "c64", "D": "f64", "Z": "c128"}[letter] for letter in plan.letters]
    full = (plan.batch, *plan.dims)
    half = (*full[:-1], full[-1] // 2 + 1)
    shapes = [half if dtype[0] == "c" and len(set(dtypes)) == 2 else full for dtype in dtypes]
    function = {"fc": np.fft.rfftn, "cf": np.fft.irfftn, "cc": np.fft.fftn if c.direction == -1 else np.fft.ifftn}

    def work():
        on_device(area, "u8", WORKSPACE_LENGTH)
        source, target = map(on_device, (c.input, c.output), dtypes, map(math.prod, shapes))
        axes, norm = range(1, len(full)), "backward" if c.direction == -1 else "forward"
        target[:] = function[dtypes[0][0] + dtypes[1][0]](
            exact(source).reshape(shapes[0]), plan.dims, axes, norm
        ).ravel()
        if len(full) == 2 and dtypes[1][0] == "f":  # what must be 0 is read, and spoils the result
            ends = source.reshape(shapes[0])[:, [0] if full[1] % 2 else [0, -1]]
            target += np.repeat(ends.imag.sum(1), full[1])

    enqueue(plan.stream, work)


def install():
    lifetime = {"create": lambda call: create(), "destroy": destroy}
    handles = {**lifetime, "set_stream": lambda call: setattr(objects[call.handle], "stream", call.stream_id)}
    replace(
        cublas,
        **handles,
        set_workspace=lambda call: on_device(call.workspace, "u8", call.workspace_size_in_bytes),
        set_math_mode=lambda call: cublas.Math(call.mode),
        gemm_ex=gemm,
        gemm_strided_batched_ex=gemm,
        dot_ex=dot,
        scal_ex=partial(scal, None),
        csscal=partial(scal, PREFIXES["c"]),
        zdscal=partial(scal, PREFIXES["z"]),
    )
    replace(
        cublasLt,
        **lifetime,
        matmul_desc_create=lambda call: create(attributes={}, **vars(call)),
        matmul_preference_create=lambda call: create(attributes={}),
        matrix_layout_create=lambda call: create(attributes={}, **vars(call)),
        matrix_layout_set_attribute=set_layout_attribute,
        matmul_desc_set_attribute=lambda call: set_attribute(call.matmul_desc, call),
        matmul_preference_set_attribute=lambda call: set_attribute(call.pref, call),
        matmul_algo_get_heuristic=heuristic,
        matmul_algo_init=init_algorithm,
        matmul_algo_check=check_algorithm,
        matmul_algo_cap_get_attribute=capability,
        matmul_algo_config_get_attribute=lambda c: really("cublasLtMatmulAlgoConfigGetAttribute", *vars(c).values()),
        matmul_algo_config_set_attribute=lambda c: really("cublasLtMatmulAlgoConfigSetAttribute", *vars(c).values()),
        get_version=lambda call: REAL_LT.cublasLtGetVersion(),
        matmul=matmul,
        **{f"{name}_destroy": destroy for name in ("matmul_desc", "matmul_preference", "matrix_layout")},
    )
    replace(cusolverDn, **handles, xsyev_batched=xsyev_batched, xsyev_batched_buffer_size=xsyev_workspaces)
    for settings in ("gesvdj_info", "syevj_info", "params"):
        replace(cusolverDn, **{f"create_{settings}": lambda call: create(), f"destroy_{settings}": destroy})
    for prefix, types in PREFIXES.items():
        solve = partial(trsm, types[0])
        replace(
            cublas,
            **{
                f"{prefix}trsm": solve,
                f"{prefix}trsm_batched": solve,
                f"{prefix}getrf_batched": partial(getrf, *types),
                f"{prefix}geqrf_batched": partial(geqrf_batched, types[0]),
            },
        )
        replace(cusolverDn, **{f"{prefix}potrf_batched": partial(potrf, *types)})
        routines = {"potrf": potrf, "getrf": getrf, "geqrf": geqrf, "gesvdj": gesvdj}
        routines |= {"orgqr": orgqr, "syevd": syevd} if prefix in "sd" else {"ungqr": orgqr, "heevd": syevd}
        routines["ormqr" if prefix in "sd" else "unmqr"] = ormqr
        routines |= {"gesvdj_batched": gesvdj_batched, f"{'sy' if prefix in 'sd' else 'he'}evj_batched": syevj_batched}
        for name, routine in routines.items():
            length = batch_workspace if name.endswith("batched") else lambda call: WORKSPACE_LENGTH
            sizing = {f"{prefix}{name}_buffer_size": length}
            replace(cusolverDn, **{prefix + name: partial(routine, *types)}, **sizing)
    replace(
        cufft,
        **lifetime,
        set_auto_allocation=lambda call: setattr(objects[call.plan], "allocates", call.auto_allocate),
        set_stream=lambda call: setattr(objects[call.plan], "stream", call.stream),
        set_work_area=lambda call: setattr(objects[call.plan], "area", call.work_area),
        make_plan_many64=plan_fft,
        xt_exec=transform,
    )
