"""Turns a fusion and its buffers into the kernels that compute it, under any of its configs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.schedules import (
    Launch,
    candidates,
    launches_by_name,
    launches_for_parts,
    launches_for_update,
)
from hlod_compiler.kernels.schedules.config import BUFFER_ALIGNMENT, Config, Machine
from hlod_compiler.passes.fusion.in_place import parts_of, results_of, updater_of
from hlod_compiler.passes.fusion.spaces import reduction_of, scan_of
from hlod_ir.diagnostics import Location, require
from hlod_targets import Target

_MOST_BLOCKS = (1 << 31) - 1


@dataclass(frozen=True)
class Fusion:
    """A computation that becomes one kernel or, as a long sort does, several that run one after the other."""

    target: Target
    computation: Computation
    structure: str  # a hash of the computation
    parts: tuple[int, ...]  # how many results each independent part has
    schedule: str  # the name of the one that it was made for, if any
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    location: Location = field(compare=False)

    @cached_property
    def digest(self) -> str:
        """Gives the hash that a tuned config is stored under.

        It leaves out which buffers overlap, which changes no candidate.
        """
        arguments = [(argument.shape, argument.alignment) for argument in (*self.inputs, *self.outputs)]
        return hashlib.sha256(repr((self.structure, self.parts, self.schedule, arguments)).encode()).hexdigest()

    @cached_property
    def configs(self) -> list[Config]:
        """Gives the candidate configs, with the best guess first."""
        return candidates(self._default) if self._default else []

    @property
    def grids(self) -> tuple[tuple[str, Config, int], ...]:
        """Gives the name, the default config and the blocks of each schedule."""
        return tuple((each.name, each.config, each.blocks) for launch in self._default for each in launch)

    @property
    def problem(self) -> dict[str, Any]:
        """Describes the kernel as a problem that can have a plan, in the API's spelling."""
        return {
            "kind": "kernel",
            "digest": self.digest,
            "target": self.target.name,
            "op": self._dominant_op.opcode,
            "schedule": self._default[0][0].name,
            "operands": [argument.shape.text() for argument in self.inputs],
            "results": [argument.shape.text() for argument in self.outputs],
        }

    def kernels(self, chosen: Mapping[str, int] | None = None) -> list[Kernel]:
        """Returns the kernels to launch, in order, under the default config or a chosen candidate."""
        config = None if chosen is None else next((each for each in self.configs if each._asdict() == chosen), None)
        if chosen is not None and config is None:
            raise ValueError(f"{chosen} is not among the configs of this {self._dominant_op.opcode}")
        launches = self._launches(config) if config else self._default
        distinct: dict[Launch, Kernel] = {}
        for launch in dict.fromkeys(launches):
            overlaps = [argument.exclusive for argument in (*self.inputs, *self.outputs)]
            identity = self.digest, overlaps, self.target.is_host, [each.config for each in launch], len(distinct)
            digest = hashlib.sha256(repr(identity).encode()).hexdigest()
            arguments = self.inputs, self.outputs, launch, self.computation, self.location
            distinct[launch] = Kernel(self.schedule or self._dominant_op.opcode, digest, self._machine, *arguments)
            require(distinct[launch].blocks <= _MOST_BLOCKS, "this array is too large for one kernel's grid")
        return [distinct[launch] for launch in launches]

    @cached_property
    def _default(self) -> list[Launch]:
        return self._launches(None)

    def _launches(self, config: Config | None) -> list[Launch]:
        if self.schedule:
            return launches_by_name(self._machine, self.schedule, self.computation, config)
        if updater := updater_of(self.computation):
            return launches_for_update(self._machine, updater, config)
        outputs = iter(range(len(self.outputs)))
        parts = [[(op, next(outputs)) for op in part] for part in parts_of(self.computation, self.parts)]
        return launches_for_parts(self._machine, parts, config)

    @property
    def _machine(self) -> Machine:
        return Machine(self.target, all(each.alignment == BUFFER_ALIGNMENT for each in (*self.inputs, *self.outputs)))

    @cached_property
    def _dominant_op(self) -> Instruction:
        reductions = (op for op in postorder([self.computation.root]) if reduction_of(op) or scan_of(op))
        return updater_of(self.computation) or next(reductions, results_of(self.computation)[0])
