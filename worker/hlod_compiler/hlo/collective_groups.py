"""Renumbers a module's collectives so that they name devices, which is all that later stages know.

In XLA a group names replicas, partitions or both, depending on the op, its `channel_id` and `use_global_device_ids`.
Partition p of replica r is the device `r * partitions + p`. Afterwards each device counts as a replica.
"""

from enum import Enum, auto
from typing import Any

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.hlo.meshes import Groups
from hlod_ir.diagnostics import Fault, require

_CHANNEL_MEANS_PARTITIONS = ("all-to-all", "collective-permute", "collective-broadcast")


class GroupMode(Enum):
    CROSS_REPLICA = auto()  # it names replicas, and there is a group for each partition
    CROSS_PARTITION = auto()  # it names partitions, and there is a group for each replica
    CROSS_REPLICA_AND_PARTITION = auto()  # it names replicas, and has all of their partitions
    FLATTENED_ID = auto()  # it names devices


def group_mode(opcode: str, attrs: dict[str, Any]) -> GroupMode | None:
    """Says what the op's groups name, or returns None if it has none."""
    if "channel_id" not in attrs:
        return None
    if attrs["channel_id"] is None:
        return GroupMode.CROSS_REPLICA
    if attrs.get("use_global_device_ids"):
        return GroupMode.FLATTENED_ID
    if opcode.removesuffix("-start") in _CHANNEL_MEANS_PARTITIONS:
        return GroupMode.CROSS_PARTITION
    return GroupMode.CROSS_REPLICA_AND_PARTITION


def groups_of(op: Instruction) -> Groups:
    groups: Groups = op.attrs[_groups_name(op.attrs)]
    return groups


def needs_several(op: Instruction) -> bool:
    """Says whether a collective makes no sense in a group of one."""
    has_operand_for_each = op.opcode.startswith("all-to-all") and not op.attrs["dimensions"]
    return any(map(any, groups_of(op))) or (has_operand_for_each and len(op.operands) > 1)


def device_groups(op: Instruction, replicas: int, partitions: int) -> Groups:
    """Returns the devices of each of a collective's groups, or of each of its pairs."""
    mode, groups = group_mode(op.opcode, op.attrs), groups_of(op)
    noun, count = {
        GroupMode.CROSS_PARTITION: ("partitions", partitions),
        GroupMode.FLATTENED_ID: ("devices", replicas * partitions),
    }.get(mode or GroupMode.CROSS_REPLICA, ("replicas", replicas))
    named = [member for group in groups for member in group]
    if max(named, default=0) >= count:
        advice = ". Without its channel_id it would name replicas" * (mode is GroupMode.CROSS_PARTITION)
        raise Fault(f"this {op.opcode} names {noun} up to {max(named)}, but the module has {count}{advice}")
    if "replica_groups" in op.attrs:
        require(len(named) in (0, count), f"the groups must name each of the module's {count} {noun}")
        groups = groups or (tuple(range(count)),)
    if mode is GroupMode.CROSS_REPLICA:
        return tuple(tuple(r * partitions + p for r in group) for group in groups for p in range(partitions))
    if mode is GroupMode.CROSS_PARTITION:
        return tuple(tuple(r * partitions + p for p in group) for r in range(replicas) for group in groups)
    if mode is GroupMode.CROSS_REPLICA_AND_PARTITION:
        return tuple(tuple(r * partitions + p for r in group for p in range(partitions)) for group in groups)
    return groups


def renumber(op: Instruction, replicas: int, partitions: int) -> None:
    """Rewrites a collective or an id, in place, for a module whose devices are all replicas."""
    if op.opcode in ("replica-id", "partition-id"):
        op.become(_own_id(op, replicas, partitions))
    elif group_mode(op.opcode, op.attrs):
        plain = {"channel_id": None} | ({"use_global_device_ids": False} if "replica_groups" in op.attrs else {})
        op.attrs = {**op.attrs, _groups_name(op.attrs): device_groups(op, replicas, partitions), **plain}


def _own_id(op: Instruction, replicas: int, partitions: int) -> Instruction:
    own, others = (partitions, replicas) if op.opcode == "partition-id" else (replicas, partitions)
    if own == 1:
        return build.constant("u32", 0)
    value = build.op("replica-id")
    if others > 1:
        value = build.apply("remainder" if op.opcode == "partition-id" else "divide", value, partitions)
    for made in postorder([value]):
        made.location = op.location
    return value


def _groups_name(attrs: dict[str, Any]) -> str:
    return "replica_groups" if "replica_groups" in attrs else "source_target_pairs"
