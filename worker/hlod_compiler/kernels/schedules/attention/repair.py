"""Computes attention again after cuDNN's, for just the rows that are masked whole.

Take a batch whose third sequence has no keys. cuDNN writes zeros there, and statistics of -inf. Each block of this
kernel reads the statistics of its own rows. Those of the third sequence go on as usual, and all others end at once.
"""

from functools import reduce
from operator import or_

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.numbers import when
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.attention.gpu import GpuAttention
from hlod_compiler.kernels.schedules.attention.layout import Layout
from hlod_compiler.kernels.schedules.config import Machine
from hlod_compiler.kernels.schedules.grid import Thread

# A mask's score is -1,000 or less, so in a row with a score above this, no masked key has any weight.
_LOWEST_TRUSTED = -500.0


class Repair(GpuAttention):
    """Redoes rows by their `statistics`, f32[batch, rows]: each row's highest score, or its softmax's log sum."""

    def __init__(self, machine: Machine, form: Form, statistics: Instruction) -> None:
        configs = GpuAttention(machine, form).alternatives()
        # It seldom has work, so it takes the config that compiles fastest.
        super().__init__(machine, form, min(configs, key=lambda config: config.unroll * config.tile))
        self.layout = Layout(form, self.config, may_skip=False)  # in a row that is masked whole, every key counts
        self.shared_bytes, self._statistics = self.layout.shared_bytes, statistics

    def emit(self, thread: Thread) -> None:
        block, rows = self.block(thread), self.form.rows
        found = [thread.emitter.number(self._statistics, block.batch * rows + row.confined(rows)) for row in block.rows]
        with when(tiles.any_in_block(reduce(or_, [~(value > _LOWEST_TRUSTED) for value in found]))):
            block.emit()
