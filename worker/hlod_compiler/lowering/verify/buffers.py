"""Checks the sources of buffers: arguments, globals, allocations and views.

The parser has refused layouts with gaps.
"""

from collections.abc import Mapping

from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.verify.checks import Check
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import FORMS, operands_of


def check_global(op: Op) -> None:
    type, values = op.attrs["type"], op.attrs["initial_value"].type
    shape_of(Value(type))
    require((type.shape, type.element) == (values.shape, values.element), f"{values} cannot fill {type}")


def check_get_global(op: Op, known: Mapping[str, Op]) -> None:
    name = op.attrs["name"].name
    require(name in known, f"there is no global @{name}")
    declared, written = known[name].attrs["type"], [result.type for result in op.results]
    require(written == [declared], f"@{name} is {declared}, but {', '.join(map(str, written))} is written")


def check_writable(op: Op) -> None:
    for inner in (op, *op.body.ops) if op.name == "lmhlo.fusion" else (op,):
        for buffer in _written(inner):
            origin = extent(buffer)[0].op
            if origin and origin.name == "memref.get_global" and buffer.type.size:
                raise Fault(f"{op.name} writes to the constant @{origin.attrs['name'].name}")


def _written(op: Op) -> list[Value]:
    roles = [role for role in FORMS[op.name].operands if role.written or role.scratch]
    operands = operands_of(op) if roles and op.name != "lmhlo.while" else {}
    groups = (operands[role.name] if role.variadic else [operands[role.name]] for role in roles if operands)
    return [buffer for group in groups for buffer in group]


def _constant(op: Op) -> None:
    sound = [result.type.kind for result in op.results] == ["index"]
    require(sound, "outside a fusion, a constant can only be an index")


def _allocation(op: Op) -> None:
    require(len(op.results) == 1, "memref.alloc gives one buffer")
    shape_of(op.result)


def _view(op: Op) -> None:
    require(len(op.results) == 1, "memref.view gives one buffer")
    shape_of(op.result)
    (source, offset), view = op.operands, op.result.type
    if offset.op is None or offset.op.name != "arith.constant":
        raise Fault("the offset of a view must be a constant")
    start = offset.op.attrs["value"]
    if not 0 <= start <= source.type.nbytes - view.nbytes:
        raise Fault(f"{view} needs {view.nbytes} bytes from offset {start}, but its source has {source.type.nbytes}")
    width = view.element.nbytes
    require(extent(op.result)[1] % width == 0, f"{view} must start at a multiple of {width} bytes")


CHECKS: dict[str, Check] = {
    "arith.constant": _constant,
    "memref.alloc": _allocation,
    "memref.dealloc": lambda op: None,
    "memref.view": _view,
}
