"""cuBLASLt's descriptors of a GEMM, and its algorithms, which can be taken apart into numbers and built again."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from hlod_runtime.devices.base import ALIGNMENT
from hlod_runtime.devices.calls import Action, Buffer, Gemm, Matrices
from hlod_runtime.devices.cuda.resources import DATA_TYPES, Argument, Call, Handle, scalar
from hlod_runtime.devices.engines import PlanRefused
from hlod_runtime.dtypes import DTYPES

Algorithm = np.ndarray[Any, Any]  # holds one cublasLtMatmulAlgo_t

WORKSPACE_BYTES = 32 << 20  # what cuBLAS's manual asks for from Hopper on
SCALED_IN = {"f16": "f32", "bf16": "f32"}

# The types of cublasLtMatmulAlgoConfigAttributes_t: the algorithm's id, tile, splits of k, reduction scheme,
# swizzling, custom option, stages, inner shape and cluster shape.
CONFIG_TYPES = dict(enumerate([np.int32, np.uint32, np.int32, *[np.uint32] * 4, np.uint16, np.uint16]))
_ID, _REDUCTION_SCHEME = 0, 3
_FULL_PRECISION = (cublasLt.ReductionScheme.NONE, cublasLt.ReductionScheme.COMPUTE_TYPE)
_EPILOGUES = {"none": cublasLt.Epilogue.BIAS, "relu": cublasLt.Epilogue.RELU_BIAS, "gelu": cublasLt.Epilogue.GELU_BIAS}


class Matmul:
    """Describes one GEMM to cuBLASLt. A GELU in f64 is left out, since the library's is good to only about 1e-8."""

    def __init__(self, handle: Handle, call: Gemm) -> None:
        self._handle, self._call = handle, call
        self._operands = {"A": call.a, "B": call.b, "C": call.c, "D": call.c}
        self._operation, self._layouts = _operation(call), [*map(_layout, self._operands.values())]

    def suggestions(self, count: int) -> list[Algorithm]:
        """Returns up to `count` algorithms, in the order of the time that the library's heuristic expects of them."""
        results, found = np.zeros(count, cublasLt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        question = self._handle, self._operation, *self._layouts, self._preference()
        try:
            Call(cublasLt.matmul_algo_get_heuristic, *question, count, results, found)()
        except cublasLt.cuBLASLtError as error:
            if error.status != cublas.Status.NOT_SUPPORTED:  # its other way to say that there is none
                raise
        return [results["algo"][n : n + 1].copy() for n in range(found[0]) if not results["state"][n]]

    def algorithm(self, config: Mapping[int, int]) -> Algorithm:
        """Builds an algorithm from what `config_of` gave. It raises an error unless the algorithm can do this GEMM."""
        if config.keys() != CONFIG_TYPES.keys() or config[_REDUCTION_SCHEME] not in _FULL_PRECISION:
            raise PlanRefused(f"{config} is not the config of a cuBLASLt algorithm that sums in full precision")
        algorithm = np.zeros(1, cublasLt.matmul_algo_dtype)
        result = np.zeros(1, cublasLt.matmul_heuristic_result_dtype)
        types = [DATA_TYPES[name] for name in (_scale_type(self._call), *(x.dtype for x in self._operands.values()))]
        values = {attribute: np.array(value, CONFIG_TYPES[attribute]) for attribute, value in config.items()}
        identity = compute_type(self._call), *types, int(values.pop(_ID))
        Call(cublasLt.matmul_algo_init, self._handle, *identity, algorithm)()
        for attribute, value in values.items():
            Call(cublasLt.matmul_algo_config_set_attribute, algorithm, attribute, value, value.nbytes)()
        Call(cublasLt.matmul_algo_check, self._handle, self._operation, *self._layouts, algorithm, result)()
        if not self._is_aligned_for(algorithm) or result["workspace_size"][0] > WORKSPACE_BYTES:
            raise PlanRefused(f"cuBLASLt's algorithm {config} needs more alignment or workspace than it would get")
        return algorithm

    def bind(self, algorithm: Algorithm, workspace: Buffer, stream: Handle) -> Action:
        call, (alpha, beta), (a, b, c, d) = self._call, scales(self._call), self._layouts
        return Call(
            cublasLt.matmul,
            *(self._handle, self._operation, alpha, call.a, a, call.b, b, beta, call.c, c, call.c, d),
            *(algorithm, workspace, workspace.size, stream),
        )

    def _preference(self) -> Handle:
        """Returns the limits for the heuristic, which would assume 256-byte alignment and allow sums in halves."""
        return _configured(
            Handle(cublasLt.matmul_preference_create(), cublasLt.matmul_preference_destroy),
            cublasLt.matmul_preference_set_attribute,
            cublasLt.MatmulPreferenceAttribute,
            MAX_WORKSPACE_BYTES=np.uint64(WORKSPACE_BYTES),
            REDUCTION_SCHEME_MASK=np.uint32(cublasLt.ReductionScheme.COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{name}_BYTES": np.uint32(_alignment(each)) for name, each in self._operands.items()},
        )

    def _is_aligned_for(self, algorithm: Algorithm) -> bool:
        """Says whether the operands are aligned as the algorithm needs. The library's own check sees no addresses."""
        ask, names = cublasLt.matmul_algo_cap_get_attribute, cublasLt.MatmulAlgoCapAttribute
        return all(
            _read(ask, algorithm, names[f"MIN_ALIGNMENT_{name}_BYTES"], np.uint32) <= _alignment(matrices)
            for name, matrices in self._operands.items()
        )


def config_of(algorithm: Algorithm) -> dict[int, int]:
    """Returns the algorithm's attributes by their numbers."""
    ask = cublasLt.matmul_algo_config_get_attribute
    return {attribute: _read(ask, algorithm, attribute, type) for attribute, type in CONFIG_TYPES.items()}


def version_name() -> str:
    version = cublasLt.get_version()
    return f"cuBLAS {version // 10000}.{version // 100 % 100}.{version % 100}"


def compute_type(call: Gemm) -> int:
    return int(cublas.ComputeType[f"COMPUTE_{call.compute}"])


def scales(call: Gemm) -> list[Argument]:
    return [scalar(value, _scale_type(call)) for value in (call.alpha, call.beta)]


def _scale_type(call: Gemm) -> str:
    return SCALED_IN.get(call.c.dtype, call.c.dtype)


def _layout(matrices: Matrices) -> Handle:
    created = cublasLt.matrix_layout_create(DATA_TYPES[matrices.dtype], matrices.rows, matrices.columns, matrices.ld)
    batch: dict[str, Any] = {"BATCH_COUNT": np.int32(matrices.count), "STRIDED_BATCH_OFFSET": np.int64(matrices.stride)}
    return _configured(
        Handle(created, cublasLt.matrix_layout_destroy),
        cublasLt.matrix_layout_set_attribute,
        cublasLt.MatrixLayoutAttribute,
        **(batch if matrices.count > 1 else {}),
    )


def _operation(call: Gemm) -> Handle:
    conjugate = "C" if call.a.dtype.startswith("c") else "T"
    settings: dict[str, np.generic] = {
        name: np.int32(cublas.Operation[trans.replace("C", conjugate)])
        for name, trans in (("TRANSA", call.trans_a), ("TRANSB", call.trans_b))
    }
    if call.bias:
        activation = "none" if (call.activation, call.c.dtype) == ("gelu", "f64") else call.activation
        settings |= {"EPILOGUE": np.uint32(_EPILOGUES[activation]), "BIAS_POINTER": np.uint64(call.bias.buffer.address)}
    for name, scale in zip("AB", call.operand_scales, strict=False):
        settings[f"{name}_SCALE_POINTER"] = np.uint64(scale.buffer.address)
    created = cublasLt.matmul_desc_create(compute_type(call), DATA_TYPES[_scale_type(call)])
    return _configured(
        Handle(created, cublasLt.matmul_desc_destroy, needs=(call.bias, call.operand_scales)),
        cublasLt.matmul_desc_set_attribute,
        cublasLt.MatmulDescAttribute,
        **settings,
    )


def _alignment(matrices: Matrices) -> int:
    between_matrices = matrices.stride_bytes if matrices.count > 1 else 0
    return math.gcd(ALIGNMENT, matrices.buffer.address, matrices.ld * DTYPES[matrices.dtype].itemsize, between_matrices)


def _configured(handle: Handle, setter: Callable[..., None], names: Any, **values: np.generic) -> Handle:
    for name, value in values.items():
        Call(setter, handle, names[name], np.array(value), value.nbytes)()
    return handle


def _read(getter: Callable[..., None], algorithm: Algorithm, attribute: int, type: Any) -> int:
    value, bytes_written = np.zeros(1, type), np.zeros(1, np.uint64)
    Call(getter, algorithm, attribute, value, value.nbytes, bytes_written)()
    return int(value[0])
