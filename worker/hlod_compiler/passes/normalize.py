"""Brings any module that verifies down to the few ops and forms that the rest of the compiler knows."""

from hlod_compiler.hlo.graph import CALLERS, CONTROL_FLOW, Computation, Instruction, Module
from hlod_compiler.hlo.memo import memoized
from hlod_compiler.hlo.shapes import Shape, tuple_of
from hlod_compiler.options import Limits, Options
from hlod_compiler.passes.elided_constants import pass_elided_constants
from hlod_compiler.passes.expand import (
    batch_norm,
    collectives,
    empty,
    fmha,
    forms,
    linalg,
    ragged,
    rng,
    scaled_dots,
    scans,
    solvers,
    sorts,
)
from hlod_compiler.passes.expand.dynamic_shapes import make_static
from hlod_compiler.passes.expand.given_layouts import spell_out_layouts
from hlod_compiler.passes.expand.scalars import scalarized
from hlod_compiler.passes.inline import flattened
from hlod_compiler.passes.rewrite import by_opcode, rewrite, rules_by_opcode
from hlod_ir.diagnostics import Fault, Faults

_EXPANSIONS = (
    forms.RULES,
    batch_norm.RULES,
    fmha.RULES,
    linalg.RULES,
    rng.RULES,
    scans.RULES,
    sorts.RULES,
    solvers.RULES,
    scaled_dots.RULES,
)
_SET_SIZES = frozenset(("set-dimension-size", "dynamic-reshape"))
_TAKE_COMBINERS = frozenset(("reduce", "reduce-window", "select-and-scatter", "scatter", "sort"))


def inline_calls(module: Module, options: Options) -> None:
    computations = module.computations()
    for computation in computations:
        spell_out_layouts(computation)
    module.has_dynamic_shapes = any(map(_has_dynamic_shapes, computations))
    module.entry = flattened(module.entry, keep_fusions=not options.optimize and not module.has_dynamic_shapes)


def make_shapes_static(module: Module) -> None:
    """Replaces each dynamic array by one that is padded to its bounds, and by its real sizes."""
    if module.has_dynamic_shapes:
        make_static(module)


def expand_ops(module: Module, options: Options, limits: Limits) -> None:
    """Writes each op that has no kernel and no library call in terms of those that have."""
    expander = _Expander(module, options, limits)
    expander.expand(module.entry)
    expander.faults.raise_any()
    pass_elided_constants(module)


def _has_dynamic_shapes(computation: Computation) -> bool:
    ops = computation.instructions()
    if not _SET_SIZES.isdisjoint([op.opcode for op in ops]):
        return True
    return any(
        leaf.dynamic for shape in {op.shape for op in ops} if shape is not shape.plain for leaf in shape.leaves()
    )


class _Expander:
    def __init__(self, module: Module, options: Options, limits: Limits) -> None:
        tables = *_EXPANSIONS, collectives.rules(module.replicas), ragged.rules(options)
        self.expansion = by_opcode(*tables)
        self.opcodes = {*rules_by_opcode(*tables), *CALLERS}  # that may have a rule or a callee
        self.keep_layouts, self.limits = not options.optimize, limits
        self.combiners: dict[Computation, Computation] = {}
        self.faults = Faults()

    def expand(self, computation: Computation) -> Computation:
        rewrite(computation, self.rule)
        return computation

    def rule(self, op: Instruction) -> Instruction | None:
        if op.shape is not op.shape.plain and not self.keep_layouts:
            op.shape = _row_major(op.shape)
        if op.opcode not in self.opcodes:
            return empty.without_empty_arrays(op)
        try:
            if op.opcode in _TAKE_COMBINERS:
                op.map_callees(self.combiner)
            if replacement := empty.without_empty_arrays(op) or self.expansion(op):
                return replacement
            if op.opcode in CONTROL_FLOW or op.opcode == "fusion":
                op.map_callees(self.expand)
        except Fault as fault:
            self.faults.add(op.location, str(fault))
        return None

    def combiner(self, computation: Computation) -> Computation:
        if computation not in self.combiners:
            scalar = scalarized(computation, self.limits)
            self.combiners[computation] = self.combiners[scalar] = scalar
        return self.combiners[computation]


@memoized
def _row_major(shape: Shape) -> Shape:
    if shape.elements:
        return tuple_of(map(_row_major, shape.elements))
    return shape._replace(layout=None) if shape.layout else shape
