"""Runs the stages of this package in order, to make a module's memory plan."""

from collections.abc import Container
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction, Module
from hlod_compiler.lowering.memory.arena import Place, pack
from hlod_compiler.lowering.memory.coalesce import Group, coalesce
from hlod_compiler.lowering.memory.flatten import flatten
from hlod_compiler.lowering.memory.liveness import liveness
from hlod_compiler.lowering.memory.steps import FlatProgram, LogicalBuffer


class MemoryPlan(NamedTuple):
    program: FlatProgram
    arena: LogicalBuffer
    places: dict[LogicalBuffer, Place]
    groups: list[Group]


def plan_memory(
    module: Module, *, reduce_parameters_in_place: bool = False, unrolled: Container[Instruction] = ()
) -> MemoryPlan:
    program = flatten(module, reduce_parameters_in_place, unrolled)
    groups = coalesce(program.body, liveness(program.body))
    distinct = list(dict.fromkeys(groups.values()))
    arena, places = pack(distinct)
    return MemoryPlan(program, arena, {buffer: places[group] for buffer, group in groups.items()}, distinct)
