"""Computes attention, forward or backward, a tile of scores at a time (Dao, 2023). `form` says which kinds it takes.

A block owns some rows of one batch, and walks along their columns. For each tile of columns it multiplies to get the
scores, has the per-element emitter do whatever the program does to them, and adds their products with the values to
its running results. The scores never leave the block.
"""

from hlod_compiler.hlo.graph import Computation
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.attention.gpu import GpuAttention
from hlod_compiler.kernels.schedules.attention.host import HostAttention
from hlod_compiler.kernels.schedules.config import Config, Machine
from hlod_compiler.kernels.schedules.grid import Schedule


def attention_schedules(machine: Machine, computation: Computation, config: Config | None) -> list[Schedule]:
    form = Form(computation)
    return [HostAttention(machine, form, config) if machine.is_host else GpuAttention(machine, form, config)]
