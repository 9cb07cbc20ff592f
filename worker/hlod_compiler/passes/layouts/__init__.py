"""Gives callers, library calls and collectives the layouts that they need."""

import itertools
from functools import partial

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, Module, postorder
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.options import Options
from hlod_compiler.passes.layouts.conversions import as_row_major, laid_out, lies_as
from hlod_compiler.passes.layouts.demands import MAY_DEMAND, demand_of
from hlod_compiler.passes.rewrite import rewrite
from hlod_ir.diagnostics import NOWHERE, Diagnostic, Fault, InvalidModule


def assign_layouts(module: Module, options: Options) -> None:
    if options.optimize:
        lay_out_signature(module)
        for computation in module.sequences():
            rewrite(computation, partial(_meet_demand, options), MAY_DEMAND | {"get-tuple-element"})
    else:
        _keep_declared(options, module.entry, module.parameter_shapes, module.result_shape)


def lay_out_signature(module: Module) -> None:
    """Gives an optimised module's parameters and results their layouts. Doing it again changes nothing."""
    entry = module.entry
    declared = zip(entry.parameters, module.parameter_shapes, strict=True)
    changed = {parameter: shape for parameter, shape in declared if not lies_as(parameter.shape, shape)}

    def receive(op: Instruction) -> Instruction | None:
        if op in changed:
            op.shape = changed[op]
            return build.map_leaves(op, as_row_major)
        return _forwarded(op)

    if changed:
        rewrite(entry, receive)
    module.result_shape = _chosen_results(module)
    _return_as(entry, module.result_shape, optimize=True)


def _chosen_results(module: Module) -> Shape:
    """Returns the results' layouts, which are row-major unless a result shares a parameter's buffer and layout.

    Callers get logical values whatever the layout, and JAX declares others by accident, after a transpose.
    """
    parameters, numbers = list(tuple_of(module.parameter_shapes).leaves()), itertools.count()
    shared = {result: parameters[parameter].layout for result, parameter in module.aliases.items()}

    def chosen(leaf: Shape) -> Shape:
        return leaf if shared.get(next(numbers)) == leaf.layout else leaf.with_layout(None)

    return module.result_shape.map_leaves(chosen)


def _forwarded(op: Instruction) -> Instruction | None:
    """Takes an element straight from its tuple, so that the arrays that nobody reads are not converted."""
    is_forwarded = op.opcode == "get-tuple-element" and op.operands[0].opcode == "tuple"
    return op.operands[0].operands[op.attrs["index"]] if is_forwarded else None


def _meet_demand(options: Options, op: Instruction) -> Instruction | None:
    try:
        demand, optimize = demand_of(op, options.target), options.optimize
    except Fault as fault:
        raise InvalidModule([Diagnostic(op.location, str(fault))]) from None
    if demand is None:
        return _forwarded(op) if optimize else None
    operands = tuple(laid_out(x, shape, optimize) for x, shape in zip(op.operands, demand.operands, strict=True))
    if operands == op.operands and lies_as(op.shape, demand.result):
        return None
    result = op.copy(operands, demand.result)
    return build.map_leaves(result, as_row_major) if optimize and demand.result != op.shape else result


def _keep_declared(options: Options, computation: Computation, parameters: tuple[Shape, ...], result: Shape) -> None:
    for parameter, shape in zip(computation.parameters, parameters, strict=True):
        parameter.shape = shape
    rewrite(computation, partial(_keep_consistent, options))
    _return_as(computation, result, optimize=False)


def _keep_consistent(options: Options, op: Instruction) -> Instruction | None:
    """Gives an op that only passes buffers on the layouts of those buffers. A loop keeps those that it starts with."""
    if op.opcode == "tuple":
        op.shape = tuple_of(operand.shape for operand in op.operands)
    elif op.opcode == "get-tuple-element":
        op.shape = op.operands[0].shape.elements[op.attrs["index"]]
    elif op.opcode in ("opt-barrier", "domain", "add-dependency"):
        op.shape = op.operands[0].shape
    elif op.opcode == "while":
        op.shape = op.operands[0].shape
        _keep_declared(options, op.attrs["condition"], (op.shape,), Shape("pred"))
        _keep_declared(options, op.attrs["body"], (op.shape,), op.shape)
    elif op.opcode == "conditional":
        for branch, argument in zip(op.callees, op.operands[1:], strict=True):
            _keep_declared(options, branch, (argument.shape,), op.shape)
    return _meet_demand(options, op)


def _return_as(computation: Computation, shape: Shape, optimize: bool) -> None:
    root = computation.root
    computation.root = laid_out(root, shape, optimize)
    if computation.root is not root:
        for made in postorder([computation.root]):
            made.location = root.location if made.location is NOWHERE else made.location
