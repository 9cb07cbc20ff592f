"""MLIR's own dialects: buffers at the LMHLO level, and the bodies of kernels.

Modules, functions, globals, `scf.for` and `scf.if` bind names in their headers, so the printer writes them itself.
"""

from hlod_ir.attributes import Dense, Symbol
from hlod_ir.forms import Form
from hlod_ir.types import I1, INDEX, Type

_BINARY = (
    "addf subf mulf divf remf maximumf minimumf "
    "addi subi muli divsi divui remsi remui andi ori xori shli shrsi shrui maxsi maxui minsi minui"
)
_CASTS = "extf truncf extsi extui trunci sitofp uitofp fptosi_sat fptoui_sat bitcast index_cast index_castui"
_MATH = (
    "absf ceil floor round roundeven sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p erf copysign fma powf atan2 hypot "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh ctlz ctpop"
)
_SAME_TYPE = Form("%operands*<attrs> : <result>", None)
_CAST = Form("%source : <type source> to <result>", None)

FORMS = {
    "builtin.module": Form(regions=1),
    "func.func": Form(regions=1, attrs={"sym_name": str, "result_types": list, "arg_attrs": list}),
    "func.return": Form(),
    "memref.global": Form(attrs={"sym_name": str, "type": Type, "initial_value": Dense}),
    "memref.get_global": Form("$name : <result>", None, {"name": Symbol}),
    "memref.alloc": Form("()<attrs> : <result>", None),
    "memref.dealloc": Form("%memref:memref : <type memref>"),
    "memref.view": Form("%source:memref[%offset:index][] : <type source> to <result>", None),
    "memref.tensor_store": Form("%tensor:tensor, %memref!:memref<attrs> : <type memref>"),
    "bufferization.to_tensor": Form("%memref:memref<attrs> : <type memref>", None),
    "arith.constant": Form("<value> : <result>", None, {"value": int | float}),
    # The host side of the gpu stage.
    "gpu.module": Form(regions=1),
    "gpu.func": Form(regions=1),
    "gpu.launch_func": Form(
        "$kernel blocks in $blocks threads in $threads args(%arguments*)<attrs> : (<type arguments>)",
        attrs={"dynamic_shared_memory_size?": int, "attention?": dict},
    ),
    "gpu.memcpy": Form("%target!, %source : <type target>, <type source>"),
    "gpu.memset": Form("%target!, $bits : <type target>"),
    # Kernels.
    **{f"arith.{name}": _SAME_TYPE for name in (*_BINARY.split(), "negf", "select")},
    **{f"arith.{name}": _CAST for name in _CASTS.split()},
    **{f"math.{name}": _SAME_TYPE for name in _MATH.split()},
    "arith.cmpi": Form("$predicate, %lhs, %rhs : <type lhs>", None),
    "arith.cmpf": Form("$predicate, %lhs, %rhs : <type lhs>", None),
    "gpu.thread_id": Form("x", (INDEX,)),
    "gpu.block_id": Form("x", (INDEX,)),
    "gpu.barrier": Form(),
    "gpu.shuffle": Form("xor %value, %offset, $width : <result>", None),
    "gpu.workgroup_buffer": Form(": <result>", None),
    "gpu.dynamic_shared_memory": Form(": <result>", None),
    "gpu.return": Form(),
    "memref.reinterpret_cast": _CAST,
    "memref.load": Form("%memref[%index] : <type memref>", None),
    "memref.store": Form("%value, %memref![%index] : <type memref>"),
    "memref.atomic_rmw": Form("$kind %value, %memref![%index] : <type memref>"),
    "memref.generic_atomic_rmw": Form("%memref! %index", regions=1, generic=True),
    "vector.load": Form("%memref[%index]<attrs> : <type memref>, <result>", None),
    "vector.store": Form("%value, %memref![%index] : <type memref>, <type value>"),
    "vector.broadcast": _CAST,
    "vector.extract": Form("%vector[$position] : <result> from <type vector>", None),
    "vector.from_elements": _SAME_TYPE,
    "scf.for": Form(results=None, regions=1),
    "scf.if": Form(results=None, regions=None),
    "scf.yield": Form("%values* : <type values>"),
    # Tiles. Each has one shape: a product is m16n8k16, a load is of four matrices, and a copy is of 16 bytes.
    "nvvm.mma.sync": Form("A[%a0, %a1, %a2, %a3] B[%b0, %b1] C[%c0, %c1] : <signature>", None),
    "nvgpu.ldmatrix": Form("%memref[%index]<attrs> : <signature>", None, {"transpose?": bool}),
    "nvvm.cp.async.shared.global": Form("%target![%at], %source[%index], %bytes_read : <type target>, <type source>"),
    "nvvm.cp.async.commit.group": Form(),
    "nvvm.cp.async.wait.group": Form("$pending", attrs={"pending": int}),
    "nvvm.barrier0.or": Form("%condition", (I1,)),
}
