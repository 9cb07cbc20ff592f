"""Tells a module that is only meant for several devices from one that XLA has already split among them."""

from hlod_compiler.hlo.graph import Instruction, Module

ALREADY_SPLIT = (
    "this is one partition of a module that was split for several devices (num_partitions={count}). "
    'Send it as it was before XLA compiled it: jax.jit(f).lower(*args).as_text("hlo"), without .compile()'
)
NOT_SPLIT = (
    "the module says num_partitions={count}, but it is not partitioned yet. "
    "It is compiled for one device, with whole arrays, and its shardings are ignored"
)


def talks_across_partitions(module: Module) -> bool:
    return any(_crosses_partitions(op) for computation in module.computations() for op in computation.instructions())


def _crosses_partitions(op: Instruction) -> bool:
    """Says whether an op involves other partitions. In XLA, a collective without a channel stays in its own."""
    return op.opcode == "partition-id" or op.attrs.get("channel_id") is not None
