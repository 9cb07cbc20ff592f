"""Writes and reads the attributes that say what an LMHLO function takes and gives.

Ours say so in their arguments' attributes. In any other, an argument that is only read is a parameter, one that is
written is a result, and one that serves only as a library's scratch is neither.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hlod_compiler.hlo.graph import Shardings
from hlod_compiler.hlo.shardings import read_placement, sharding_text
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.memory.plan import MemoryPlan
from hlod_compiler.lowering.memory.steps import LogicalBuffer
from hlod_compiler.lowering.value_types import shape_of_type
from hlod_ir.attributes import Typed
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, Faults, require
from hlod_ir.dialects import FORMS
from hlod_ir.types import INDEX
from hlod_runtime.bundle import Argument, BadBundle, TensorSpec

REPLICAS = "hlod.replicas"
_PARAMETER, _RESULT, _RESULT_INDEX, _SCRATCH = "hlod.parameter", "hlod.result", "hlod.result_index", "hlod.scratch"
_SHARDINGS = "hlod.parameter_shardings", "hlod.result_shardings"
_WRITERS = {name for name, form in FORMS.items() if any(x.written or x.scratch for x in form.operands)}


class Signature(NamedTuple):
    arguments: tuple[Argument, ...]
    parameters: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    temp_bytes: int
    replicas: int | None


def argument_attributes(plan: MemoryPlan) -> dict[LogicalBuffer, dict[str, Any]]:
    """Returns the attributes of each of the function's arguments, in their order."""
    attributes: dict[LogicalBuffer, dict[str, Any]] = defaultdict(dict)
    for number, (buffer, shape) in plan.program.parameters:
        attributes[buffer] |= {"lmhlo.params": Typed(number, INDEX), _PARAMETER: shape.text()}
    for index, (buffer, shape) in enumerate(plan.program.results):
        attributes[buffer] |= {_RESULT: shape.text(), _RESULT_INDEX: index}
    if any(place.root is plan.arena for place in plan.places.values()):
        attributes[plan.arena] = {_SCRATCH: True}
    return attributes


def sharding_attributes(shardings: Shardings) -> dict[str, list[str]]:
    return {name: list(map(sharding_text, each)) for name, each in zip(_SHARDINGS, shardings, strict=True)}


def read_signature(function: Op) -> Signature:
    """Returns a function's parameters, results and arguments. The forms of its ops must have been verified."""
    faults = Faults()
    with faults.at(function.location):
        signature = _signature(function)
    faults.raise_any()
    return signature


def results_and_scratch(function: Op) -> tuple[list[Value], list[Value]]:
    """Returns the arguments that the caller does not fill: those that are results, and the others."""
    pairs = zip(function.body.arguments, _attributes(function, *_written_roots(function)), strict=True)
    is_result = {value: _RESULT in attrs for value, attrs in pairs if _PARAMETER not in attrs}
    return [x for x in is_result if is_result[x]], [x for x in is_result if not is_result[x]]


def _attributes(function: Op, written: set[Value], scratch: set[Value]) -> Any:
    declared = function.attrs["arg_attrs"]
    if any(name in attrs for attrs in declared for name in (_PARAMETER, _RESULT, _SCRATCH)):
        return declared
    return _inferred_attributes(function.body.arguments, written, scratch)


def _signature(function: Op) -> Signature:
    written, scratch = _written_roots(function)
    values, declared = function.body.arguments, _attributes(function, written, scratch)
    parameters: list[TensorSpec] = []
    results: dict[int, TensorSpec] = {}
    arguments = []
    for position, (value, attrs) in enumerate(zip(values, declared, strict=True)):
        parameter = result = None
        if _PARAMETER in attrs:
            read_only = value not in written and value not in scratch
            require(read_only or _RESULT in attrs, f"argument {position} is a parameter, but the function writes it")
            parameter = len(parameters)
            parameters.append(_spec(attrs[_PARAMETER], value))
        if _RESULT in attrs:
            result = attrs.get(_RESULT_INDEX)
            require(type(result) is int and result not in results, f"each result needs its own {_RESULT_INDEX}")
            results[result] = _spec(attrs[_RESULT], value)
        arguments.append(Argument(value.type.nbytes, parameter, result))
    require(sorted(results) == list(range(len(results))), f"{_RESULT_INDEX} must count the results from 0")
    temp_bytes = sum(argument.nbytes for argument in arguments if argument.parameter is argument.result is None)
    ordered = tuple(results[index] for index in range(len(results)))
    taken, given = (_sharded(function, *pair) for pair in zip(_SHARDINGS, (parameters, ordered), strict=True))
    return Signature(tuple(arguments), taken, given, temp_bytes, _replicas(function))


def _sharded(function: Op, name: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    if function.attrs.keys().isdisjoint(_SHARDINGS):
        return tuple(specs)
    texts, devices, sharded = function.attrs.get(name), _replicas(function) or 1, []
    if not isinstance(texts, list | tuple) or len(texts) != len(specs):
        raise Fault(f"{name} must list a sharding for each of {len(specs)} arrays")
    for spec, text in zip(specs, texts, strict=True):
        placement = read_placement(str(text))
        if not placement or placement.summands or placement.sharding.devices != devices:
            raise Fault(f"each of {name} must list the function's {devices} devices, and none can be unreduced")
        tiles = placement.sharding.tiles
        fits = len(tiles) == len(spec.shape) and not (spec.dynamic and max(tiles) > 1)
        require(fits, f"{list(tiles)} tiles do not fit an array of the shape {list(spec.shape)}")
        sharded.append(replace(spec, sharding=placement.sharding))
    return tuple(sharded)


def _written_roots(function: Op) -> tuple[set[Value], set[Value]]:
    """Returns the underlying memrefs that ops write results to, and those that they use as scratch."""
    written: set[Value] = set()
    scratch: set[Value] = set()
    for op in function.walk():
        if op.name in _WRITERS:
            form = FORMS[op.name]
            for operand, group in zip(form.operands, form.group(op).values(), strict=True):
                if operand.written or operand.scratch:
                    roots = [extent(memref)[0] for memref in (group if operand.variadic else [group])]
                    (written if operand.written else scratch).update(roots)
    return written, scratch


def _inferred_attributes(values: list[Value], written: set[Value], scratch: set[Value]) -> list[dict[str, Any]]:
    indices = {value: index for index, value in enumerate(value for value in values if value in written)}
    attributes: list[dict[str, Any]] = []
    for value in values:
        text = shape_of_type(value.type).text()
        if value in indices:
            attributes.append({_RESULT: text, _RESULT_INDEX: indices[value]})
        else:
            attributes.append({_SCRATCH: True} if value in scratch else {_PARAMETER: text})
    return attributes


def _spec(text: Any, argument: Value) -> TensorSpec:
    try:
        spec = TensorSpec.parse(text)
    except (BadBundle, TypeError, ValueError):
        raise Fault(f'{text!r} is not a shape such as "f32[2,3]{{1,0}}"') from None
    require(sorted(spec.layout) == list(range(len(spec.shape))), f"the layout of {text} must name each dimension once")
    require(spec.nbytes == argument.type.nbytes, f"{text} takes {spec.nbytes} bytes, which {argument.type} is not")
    return spec


def _replicas(function: Op) -> int | None:
    replicas = function.attrs.get(REPLICAS)
    require(replicas is None or (type(replicas) is int and replicas > 0), f"{REPLICAS} must be a positive integer")
    return replicas
