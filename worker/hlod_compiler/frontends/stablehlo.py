"""Converts StableHLO, as text or as bytecode, to HLO text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlod_compiler.frontends import mlir
from hlod_compiler.frontends.protos import text_of
from hlod_compiler.frontends.refinement import refined
from hlod_compiler.frontends.translation import OP_FILE, Request, Translation, check_sizes, origin_of, refusal
from hlod_ir.diagnostics import NOWHERE, InvalidModule, Location

_GLOBAL_CONSTANT = "jax.global_constant"  # marks an argument that is a symbolic size, or the platform's index
_TAKES_A_SHAPE = re.compile(r"stablehlo\.(real_dynamic_slice|dynamic_(broadcast_in_dim|conv|gather|iota|pad|reshape))")
_DIALECTS = ("stablehlo", "chlo", "mhlo", "sdy", "builtin", "func", "arith", "tensor")
_COUNTS = (("replica_count", "mhlo.num_replicas"), ("num_partitions", "mhlo.num_partitions"))
_ERROR = re.compile(rf"(?:{OP_FILE}:(\d+):\d+: )?error: (.*)")
_NO_VALUES = "this constant's values were left out, or are a resource in bytecode. Send text that has all its values"
_STATUS = re.compile(r"^[A-Z_]+: ")


class Parameter(NamedTuple):
    """A parameter that the entry function is to have."""

    type: Any
    replaces: int | None  # the number of the argument that it stands for; None if the function does not use it


def convert(request: Request) -> Translation:
    with mlir.context():
        module, origins = mlir.parse(request.data, request.limits)
        main = entry_of(module, request.entry)
        if takes_platform_index(main):
            raise refusal(
                "this module is for several platforms, and does not name them. "
                "Send the export itself, exported.serialize(), or export it for cuda alone"
            )
        parameters = _sized(list(main.type.inputs), request.sizes)
        return to_hlo(module, origins, set_parameters(main, parameters))


def entry_of(module: Any, name: str | None) -> Any:
    """Finds the function to compile, and names it `main`, which is the one that XLA takes."""
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func" and not op.is_external}
    public = [each for each, op in functions.items() if "private" not in str(op.sym_visibility)]
    name = name or (public[0] if len(public) == 1 and "main" not in functions else "main")
    if name not in functions:
        others = f"; set `entry` to one of: {', '.join(public or functions)}" if functions else ""
        raise refusal(f"there is no function @{name}{others}")
    if name != "main":
        if "main" in functions:
            _rename(module, functions["main"], max(functions, key=len) + "_main")
        _rename(module, functions[name], "main")
        functions[name].attributes["sym_visibility"] = ir.StringAttr.get("public")
    return functions[name]


def takes_platform_index(function: Any) -> bool:
    return any("_platform_index" in str(each.get(_GLOBAL_CONSTANT)) for each in _argument_attributes(function)[:1])


def set_parameters(function: Any, parameters: Sequence[Parameter], platform_index: int | None = None) -> bool:
    """Gives a function these parameters, and says whether that changed it. Donation and shardings stay with them.

    With `platform_index`, that constant replaces the first argument.
    """
    block, attributes = function.entry_block, _argument_attributes(function)
    old = list(block.arguments)
    if list(parameters) == [Parameter(argument.type, number) for number, argument in enumerate(old)]:
        return False
    with ir.InsertionPoint.at_block_begin(block), function.location:
        if platform_index is not None:
            index = ir.IntegerAttr.get(old[0].type.element_type, platform_index)
            old[0].replace_all_uses_with(stablehlo.constant(ir.DenseElementsAttr.get_splat(old[0].type, index)))
        for new_type, number in parameters:
            value = block.add_argument(new_type, function.location if number is None else old[number].location)
            if number is not None:
                old_type = old[number].type
                old[number].replace_all_uses_with(value if new_type == old_type else stablehlo.convert(old_type, value))
    for _ in old:
        block.erase_argument(0)
    signature = ir.FunctionType.get([each.type for each in parameters], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.arg_attrs = [ir.DictAttr.get({} if number is None else attributes[number]) for _, number in parameters]
    return True


def to_hlo(module: Any, origins: Sequence[Location], is_specialised: bool) -> Translation:
    """Converts a module whose entry has fixed sizes. The sizes of all other arrays are worked out from those."""
    ops = mlir.operations(module)
    for op in ops:
        if op.name.partition(".")[0] not in _DIALECTS:
            raise refusal(f"{op.name} is not an op of StableHLO", origin_of(origins, str(op.location.start_line)))
    try:
        data = refined(module) if is_specialised or any(map(_is_polymorphic, ops)) else mlir.bytecode(module)
        computation = _jax.mlir.mlir_module_to_xla_computation(data, use_tuple_args=False, return_tuple=False)
        return Translation(text_of(computation.as_hlo_module(), **_device_counts(module)), origins)
    except (RuntimeError, ValueError) as error:
        raise _refusal_of(str(error), origins) from None


def _device_counts(module: Any) -> dict[str, int]:
    """Returns the module's numbers of replicas and partitions, by their names in HLO. The conversion drops them."""
    stated = module.operation.attributes
    return {name: ir.IntegerAttr(stated[mlir_name]).value for name, mlir_name in _COUNTS if mlir_name in stated}


def _sized(types: Sequence[Any], sizes: Mapping[str, int]) -> list[Parameter]:
    """Fills in each `?` of the arguments. The one in dimension 1 of argument 0 has the name `arg0.1`."""
    names = {
        (number, dimension): f"arg{number}.{dimension}"
        for number, each in enumerate(types)
        if isinstance(each, ir.RankedTensorType) and each.encoding is None  # a size with a bound stays dynamic
        for dimension in range(each.rank)
        if each.is_dynamic_dim(dimension)
    }
    check_sizes(sizes, list(names.values()), [f"%arg{number}: {types[number]}" for number, _ in names])
    sized = list(types)
    for (number, dimension), name in names.items():
        shape = list(sized[number].shape)
        shape[dimension] = sizes[name]
        sized[number] = ir.RankedTensorType.get(shape, sized[number].element_type)
    return [Parameter(each, number) for number, each in enumerate(sized)]


def _is_polymorphic(op: Any) -> bool:
    if op.name == "func.func":
        return any(_GLOBAL_CONSTANT in each for each in _argument_attributes(op))
    return bool(_TAKES_A_SHAPE.fullmatch(op.name))


def _argument_attributes(function: Any) -> list[dict[str, Any]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.attributes["function_type"].value.inputs]
    return [{named.name: named.attr for named in each} for each in function.attributes["arg_attrs"]]


def _rename(module: Any, function: Any, name: str) -> None:
    for op in module.body:
        ir.SymbolTable.replace_all_symbol_uses(function.name.value, name, op)
    ir.SymbolTable.set_symbol_name(function, name)


def _refusal_of(message: str, origins: Sequence[Location]) -> InvalidModule:
    found = _ERROR.search(message)
    where = origin_of(origins, found[1] or "") if found else NOWHERE
    message = _STATUS.sub("", found[2] if found else message)
    return refusal(_NO_VALUES if message.startswith("Only dense elements") else message, where)
