"""Computes the reductions before a product, such as a norm's. Each block does so for itself, into shared memory."""

import dataclasses
from collections.abc import Mapping, Sequence

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.kernels.buffers import Buffer
from hlod_compiler.kernels.emitter import Emitter
from hlod_compiler.kernels.indices import Index
from hlod_compiler.kernels.numbers import Element
from hlod_compiler.kernels.positions import repeat
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Thread, power_of_two_above, power_of_two_below
from hlod_compiler.kernels.schedules.products.operands import RULES
from hlod_compiler.kernels.schedules.reduction import TeamReduction
from hlod_compiler.passes.fusion.spaces import keeps_order, reduction_of

_MOST_ROWS = 32
_UNROLL = 4


class Statistics:
    """Finds the values with one element a row that are computed from a reduce, and then spread along the rows."""

    def __init__(self, machine: Machine, roots: Sequence[Instruction]) -> None:
        order = postorder(roots)
        spaces = [space for op in order if op.shape.is_array and (space := reduction_of(op))]
        self.machine = machine
        self.space = next((space for space in spaces if space.along_rows and space.kept <= _MOST_ROWS), None)
        derived: dict[Instruction, None] = {}
        for op in order if self.space else ():
            is_reduce = op.shape.is_array and reduction_of(op) == self.space
            if is_reduce or (keeps_order(op) and any(x in derived and x.dims == op.dims for x in op.operands)):
                derived[op] = None
        spread = {x for op in order if op not in derived for x in op.operands}
        self.values = [op for op in derived if op in spread]

    def computed(self, thread: Thread, buffers: Sequence[Buffer]) -> Thread:
        """Fills a buffer for each value, and gives the thread with an emitter that reads them from there."""
        if not self.space:
            return thread
        lanes = self.machine.lanes(self.values, self.space.result_sizes[0], self.space.sizes[-1], at_least=8)
        team = min(thread.block_size // power_of_two_above(self.space.kept), self.space.reduced // lanes)
        config = Config(thread.block_size, lanes, _UNROLL, power_of_two_below(max(team, 1)))
        reduction = TeamReduction(self.machine, self.space, [(op, n) for n, op in enumerate(self.values)], config)
        repeat(
            thread.builder,
            reduction.blocks,
            lambda block: reduction.emit(dataclasses.replace(thread, outputs=buffers, block=block)),
        )
        thread.barrier()
        return dataclasses.replace(
            thread, emitter=_Reader(thread.emitter, dict(zip(self.values, buffers, strict=True)))
        )


class _Reader(Emitter):
    def __init__(self, emitter: Emitter, stored: Mapping[Instruction, Buffer]) -> None:
        super().__init__(emitter.builder, RULES, emitter.read_parameter)
        self._stored = stored

    def _compute(self, op: Instruction, position: Index) -> Element | list[Element]:
        return self._stored[op].load(position) if op in self._stored else super()._compute(op, position)
