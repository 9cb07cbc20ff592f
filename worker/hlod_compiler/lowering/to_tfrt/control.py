"""Lowers loops and branches. Each region becomes a function of the chain, the stream and the buffers that it uses."""

from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.attributes import Symbol
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require
from hlod_ir.dialects import tfrt
from hlod_ir.types import I64


def _while(f: FunctionBuilder, op: Op) -> None:
    roots = _captured(f, op)
    body = FunctionBuilder(f.program, roots, f.rng_state)
    body.lower(op.regions[1])
    if "trip_count" in op.attrs:
        _counted_loop(f, body, roots, op.attrs["trip_count"])
        return
    test = FunctionBuilder(f.program, roots, f.rng_state)
    test.lower(op.regions[0])
    holds = _read_scalar(test, op.operands[0])
    condition = f.program.define_helper("while_condition", test.body, [test.chain, holds])
    body.chain, again = body.call("tfrt.call", condition, _state(body, roots))
    f.chain, first = f.call("tfrt.call", condition, _state(f, roots))
    _loop(f, first, _state(f, roots), body, [*_state(body, roots), again])


def _counted_loop(f: FunctionBuilder, body: FunctionBuilder, roots: list[Value], trips: int) -> None:
    """Lowers a loop with a trip count. The host counts, so it need never wait for the device."""
    body.body.arguments.append(counter := Value(I64))
    following = body.value("tfrt.add.i64", counter, body.constant("i64", 1))
    again = body.value("tfrt.less.i64", following, body.constant("i64", trips))
    first, start = f.constant("i1", int(trips > 0)), f.constant("i64", 0)
    _loop(f, first, [*_state(f, roots), start], body, [*_state(body, roots), following, again])


def _loop(f: FunctionBuilder, first: Value, initial: list[Value], body: FunctionBuilder, returned: list[Value]) -> None:
    callee = _symbol(f.program.define_helper("while_body", body.body, returned))
    loop = f.body.add("tfrt.while", [first, *initial], [value.type for value in initial], {"callee": callee})
    f.chain = loop.results[0]


def _case(f: FunctionBuilder, op: Op) -> None:
    require(op.regions, "lmhlo.case needs a branch")
    roots, branches = _captured(f, op), []
    for region in op.regions:
        branch = FunctionBuilder(f.program, roots, f.rng_state)
        branch.lower(region)
        branches.append(_symbol(f.program.define_helper("branch", branch.body, [branch.chain])))
    index = _read_scalar(f, op.operands[0])
    f.chain = f.body.add("tfrt.case", [index, *_state(f, roots)], [tfrt.CHAIN], {"branches": branches}).result


def _captured(f: FunctionBuilder, op: Op) -> list[Value]:
    used = (operand for inner in (op, *op.walk()) for operand in inner.operands if operand.type.kind == "memref")
    roots = dict.fromkeys([*(extent(memref)[0] for memref in used), f.rng_state])
    return [root for root in roots if root in f.roots]


def _state(f: FunctionBuilder, roots: list[Value]) -> list[Value]:
    return [f.chain, f.stream, *f.buffers(roots)]


def _symbol(function: Op) -> Symbol:
    return Symbol(function.attrs["sym_name"])


def _read_scalar(f: FunctionBuilder, memref: Value) -> Value:
    """Brings a value to the host, which waits for it."""
    staged = f.value("tfrt_gpu.mem.allocate_host", f.context, f.shared_constant("i64", memref.type.nbytes), f.chain)
    f.copy(staged, f.buffer(memref))
    f.effect("tfrt_gpu.stream.synchronize", f.stream)
    return f.body.add("tfrt_gpu.mem.load", [staged, f.chain], [memref.type.element]).result


LOWERINGS: dict[str, Lowering] = {
    "lmhlo.while": _while,
    "lmhlo.case": _case,
    **dict.fromkeys(("lmhlo.terminator", "func.return"), lambda f, op: None),
}
