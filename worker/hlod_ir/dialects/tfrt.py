"""tfrt and tfrt_gpu: the program that runs. docs/dialects.md says what each op does, and which ones are ours."""

import re
from typing import Any

from hlod_ir.attributes import Symbol
from hlod_ir.forms import Form
from hlod_ir.types import I1, I64, SCALARS, Type, opaque

CHAIN = opaque("tfrt.chain")
CONTEXT = opaque("tfrt_gpu.context")
STREAM = opaque("tfrt_gpu.stream")
ALLOCATOR = opaque("tfrt_gpu.allocator")
BUFFER = opaque("tfrt_gpu.buffer")
MODULE = opaque("tfrt_gpu.module")
FUNCTION = opaque("tfrt_gpu.function")
BLAS = opaque("tfrt_gpu.blas.handle")
GEMM_ALGO = opaque("tfrt_gpu.blas.gemm.algo")
DNN = opaque("tfrt_gpu.dnn.handle")
PLAN = opaque("tfrt_gpu.dnn.convolution.plan")
SOLVER = opaque("tfrt_gpu.solver.handle")
FFT = opaque("tfrt_gpu.fft.handle")
CCL = opaque("tfrt_gpu.ccl.handle")

CONSTANT_TYPES = {
    **{name: SCALARS[name] for name in ("i1", "i32", "i64", "ui32", "ui64", "f32", "f64")},
    "complex64": SCALARS["complex<f32>"],
    "complex128": SCALARS["complex<f64>"],
}

# An operand's name gives its type, unless the syntax does. Scales (`%alpha`) take the type of the computation.
_TYPE_BY_NAME = {
    "chain": CHAIN,
    "context": CONTEXT,
    "stream": STREAM,
    "allocator": ALLOCATOR,
    "module": MODULE,
    "function": FUNCTION,
    "blas": BLAS,
    "algo": GEMM_ALGO,
    "dnn": DNN,
    "plan": PLAN,
    "solver": SOLVER,
    "fft": FFT,
    "ccl": CCL,
    **dict.fromkeys("a b c x y z w u v bias buffer source target workspace info pivots tau values".split(), BUFFER),  # noqa: SIM905
    **dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc", "count", "increment", "peer"), SCALARS["i32"]),
    **dict.fromkeys(("stride_a", "stride_b", "stride_c"), I64),
}


def _op(syntax: str, result: Type | None = CHAIN, attrs: dict[str, Any] | None = None) -> Form:
    def typed(operand: re.Match[str]) -> str:
        return f"{operand[0]}:{_TYPE_BY_NAME[operand[1]]}" if operand[1] in _TYPE_BY_NAME else operand[0]

    return Form(re.sub(r"%(\w+)\b(?![:*])", typed, syntax), (result,) if result else None, attrs)


_CALLEE = {"callee": Symbol}
_GEMM_HEAD = "%blas, %stream, $trans_a, $trans_b, %m, %n, %k, %alpha"
_GEMM = f"{_GEMM_HEAD}, %a, $type_a, %lda, %b, $type_b, %ldb, %beta, %c, $type_c, %ldc, $compute"
_TENSORS = "$x_dims, $x_strides, $y_dims, $y_strides, $w_dims, $w_strides"
_WINDOW = "$mode, $rank, $dilation, $padding, $stride, $operation"
_ENGINE = "$engine, $knob_ids, $knob_values<attrs>"
_GEMM_PLAN = {"engine?": int, "knob_ids?": list, "knob_values?": list, "plan_device?": str}
_ATTENTION = {
    **{"tensors": dict, "scale": float, "causal": bool, "window": int, "places": dict},
    **{"kernels": dict, "operands": list, "results": list, "digest": str, "target": str},
}
_TF32 = {"allow_tf32?": bool}

FORMS = {
    **{f"tfrt.constant.{name}": _op("<value>", scalar) for name, scalar in CONSTANT_TYPES.items()},
    "tfrt.add.i64": _op("%lhs:i64, %rhs:i64", I64),
    "tfrt.less.i64": _op("%lhs:i64, %rhs:i64", I1),
    "tfrt.return": Form("%values* : <type values>"),
    "tfrt.call": _op("$callee(%arguments*) : (<type arguments>) -> (<result>)", None, _CALLEE),
    "tfrt.once": _op("$callee(%arguments*) : (<type arguments>) -> (<result>)", None, _CALLEE),
    "tfrt.while": _op(
        "%condition:i1 $callee(%arguments*) parallel_iterations(1) : (<type arguments>) -> (<result>)", None, _CALLEE
    ),
    "tfrt.case": _op("%index $branches (%arguments*) : (<type arguments>) -> (<result>)", None, {"branches": list}),
    "tfrt_gpu.stream.get_context": _op("%stream", CONTEXT),
    "tfrt_gpu.stream.synchronize": _op("%stream, %chain"),
    "tfrt_gpu.allocator.create": _op("%context", ALLOCATOR),
    "tfrt_gpu.mem.allocate": _op("%allocator, %stream, %size:i64, %chain", BUFFER),
    "tfrt_gpu.mem.allocate_host": _op("%context, %size:i64, %chain", BUFFER),
    "tfrt_gpu.mem.upload": _op("%context<attrs>", BUFFER, {"file": str}),
    "tfrt_gpu.mem.view": _op("%buffer, %offset:ui64, %size:ui64", BUFFER),
    "tfrt_gpu.mem.copy": _op("%target, %source, %stream, %chain : <type target>, <type source>"),
    "tfrt_gpu.mem.set": _op("%target, %value:ui32, %stream, %chain : <type value>"),
    "tfrt_gpu.mem.increment": _op("%target, $delta, %stream, %chain"),
    "tfrt_gpu.mem.load": _op("%buffer, %chain : <result>", None),
    "tfrt_gpu.module.load": _op("%context<attrs>", MODULE, {"file": str}),
    "tfrt_gpu.module.get_function": _op("%module<attrs>", FUNCTION, {"name": str}),
    "tfrt_gpu.function.launch": _op(
        "%stream, %function, blocks in (%grid_x:ui64, %grid_y:ui64, %grid_z:ui64), "
        "threads in (%block_x:ui64, %block_y:ui64, %block_z:ui64), %shared_bytes:ui32, %chain, "
        "args(%arguments*) : (<type arguments>)"
    ),
    "tfrt_gpu.infeed": _op("%stream, %target, %chain<attrs>", attrs={"shape": str}),
    "tfrt_gpu.outfeed": _op("%stream, %source, %chain<attrs>", attrs={"shape": str}),
    "tfrt_gpu.replica_id": _op("%stream, %target, %chain"),
    "tfrt_gpu.blas.create": _op("%stream", BLAS),
    "tfrt_gpu.blas.gemm.algo": _op("$name", GEMM_ALGO),
    "tfrt_gpu.blas.gemm": _op(f"{_GEMM}, %algo, %chain<attrs>", attrs=_GEMM_PLAN),
    "tfrt_gpu.blas.gemm.batch": _op(
        f"{_GEMM_HEAD}, %a, $type_a, %lda, %stride_a, %b, $type_b, %ldb, %stride_b, %beta, "
        "%c, $type_c, %ldc, %stride_c, %count, $compute, %algo, %chain<attrs>",
        attrs=_GEMM_PLAN,
    ),
    "tfrt_gpu.blas.gemm.epilogue": _op(f"{_GEMM}, %bias, $epilogue, %chain<attrs>", attrs=_GEMM_PLAN),
    "tfrt_gpu.blas.trsm.batch": _op(
        "%blas, %stream, $side, $fill, $trans, $diag, %m, %n, $type, %alpha, %a, %lda, %b, %ldb, %count, %chain"
    ),
    "tfrt_gpu.blas.scal": _op("%blas, %stream, %n, %alpha, $alpha_type, %x, $type, %increment, $compute, %chain"),
    "tfrt_gpu.library.call": _op(
        f"%stream, %chain, args(%buffers*:{BUFFER})<attrs>",
        attrs={"target": str, "type": str, "count": int, "parameters": dict},
    ),
    "tfrt_gpu.solver.create": _op("%context", SOLVER),
    "tfrt_gpu.solver.potrf.batch": _op("%solver, %stream, $fill, %n, $type, %a, %lda, %info, %count, %chain"),
    "tfrt_gpu.solver.getrf.batch": _op("%solver, %stream, %m, %n, $type, %a, %pivots, %info, %count, %chain"),
    "tfrt_gpu.solver.geqrf.batch": _op("%solver, %stream, %m, %n, $type, %a, %tau, %count, %chain"),
    "tfrt_gpu.solver.orgqr.batch": _op("%solver, %stream, %m, %n, %k, $type, %a, %tau, %count, %chain"),
    "tfrt_gpu.solver.syevd.batch": _op("%solver, %stream, $fill, %n, $type, %a, %values, %info, %count, %chain"),
    "tfrt_gpu.solver.gesvd.batch": _op(
        "%solver, %stream, $vectors, %m, %n, $type, %a, %values, %u, %v, %info, %count, %chain"
    ),
    "tfrt_gpu.fft.create": _op("%context, $type, $batch, $dims, $in_strides, $out_strides", FFT),
    "tfrt_gpu.fft.get_workspace_size": _op("%fft", I64),
    "tfrt_gpu.fft.execute": _op("%stream, %fft, %source, %target, %workspace, $direction, %chain"),
    "tfrt_gpu.ccl.group": _op("%context, $groups", CCL),
    "tfrt_gpu.ccl.all_reduce": _op("%ccl, %source, %target, $type, $reduction, %chain"),
    "tfrt_gpu.ccl.reduce_scatter": _op("%ccl, %source, %target, $type, $reduction, %chain"),
    "tfrt_gpu.ccl.all_gather": _op("%ccl, %source, %target, $type, %chain"),
    "tfrt_gpu.ccl.all_to_all": _op("%ccl, %source, %target, $type, %chain"),
    "tfrt_gpu.ccl.permute": _op("%ccl, %source, %target, $type, $pairs, %chain"),
    "tfrt_gpu.ccl.send": _op("%ccl, %source, %peer, $type, %chain"),
    "tfrt_gpu.ccl.recv": _op("%ccl, %target, %peer, $type, %chain"),
    "tfrt_gpu.ccl.execute": _op("%stream, %ccl, %chain"),
    "tfrt_gpu.dnn.create": _op("%context", DNN),
    "tfrt_gpu.dnn.build_convolution": _op(
        f"%dnn, $input_type, $output_type, {_TENSORS}, {_WINDOW}, {_ENGINE}", PLAN, _TF32
    ),
    "tfrt_gpu.dnn.build_fused_convolution": _op(
        f"%dnn, $input_type, $output_type, $bias_type, {_TENSORS}, $bias_dims, $bias_strides, {_WINDOW}, "
        f"%alpha:f64, %alpha2:f64, $activation, {_ENGINE}",
        PLAN,
        _TF32,
    ),
    "tfrt_gpu.dnn.attention": _op(f"%stream, %chain, args(%arguments*:{BUFFER})<attrs>", attrs=_ATTENTION | _GEMM_PLAN),
    "tfrt_gpu.dnn.run_convolution": _op("%dnn, %stream, %plan, %x, %y, %w, %workspace, %chain"),
    "tfrt_gpu.dnn.run_fused_convolution": _op("%dnn, %stream, %plan, %x, %y, %w, %z, %bias, %workspace, %chain"),
}
