"""Turns a module with manual computations into the program that each of its devices runs.

The body of a `shard_map` is that already. What lies around it works on whole arrays, and every device computes those
alike. So entering the body is a slice, and leaving it an all-gather. Most of these are never done: an array stays in
shards from one body to the next and through elementwise ops, and the runtime splits and joins parameters and results.
"""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.custom_calls import ANNOTATIONS, SHARD_TO_WHOLE, WHOLE_TO_SHARD
from hlod_compiler.hlo.graph import Instruction, Module, postorder
from hlod_compiler.hlo.shardings import read_placement, split_list
from hlod_compiler.passes.expand.forms import element_of_tuple
from hlod_compiler.passes.partition import transfers
from hlod_compiler.passes.partition.propagation import Shards, join, split
from hlod_compiler.passes.partition.signature import shard_signature
from hlod_compiler.passes.rewrite import by_opcode, rewrite


def partition(module: Module) -> None:
    """Calls must have been inlined."""
    if not module.has_whole_arrays:
        return
    for computation in module.computations():
        rewrite(computation, _ARRAY_BY_ARRAY)
        shards = Shards(through_elementwise=not module.has_dynamic_shapes)
        rewrite(computation, shards.simplified)
        if computation is module.entry:
            shard_signature(module, shards)
        rewrite(computation, transfers.RULE)
        # A new collective is an effect, and so is a loop or a branch that has come to hold one.
        computation.effects = [op for op in postorder([*computation.effects, computation.root]) if op.has_effect]


def _boundary(op: Instruction) -> Instruction:
    enters, arrays = op.attrs["custom_call_target"] in WHOLE_TO_SHARD, []
    for x, text in zip(op.operands, split_list(op.attrs["backend_config"]), strict=True):
        if not (x.shape.is_array and (placement := read_placement(text))):
            arrays.append(x)
        elif enters:
            arrays.append(transfers.as_summands(split(x, placement.sharding), placement.summands))
        else:
            arrays.append(join(transfers.summed(x, placement.summands), placement.sharding))
    return build.one_or_tuple(arrays)


_ARRAY_BY_ARRAY = by_opcode(
    {
        " ".join(WHOLE_TO_SHARD + SHARD_TO_WHOLE): _boundary,
        " ".join(ANNOTATIONS): lambda op: op.operands[0],
        "get-tuple-element": element_of_tuple,
    }
)
