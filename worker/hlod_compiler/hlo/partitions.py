"""Works out how many devices a module takes, and whether its shapes are those of whole arrays or of shards.

| The module | Its shapes | It runs |
|---|---|---|
| has a manual computation, from `shard_map` or `pmap` | whole | on each device of its mesh |
| has been partitioned by XLA | shards | on each of its partitions |
| only states shardings | whole | on one device, with a warning |
"""

import re
from dataclasses import dataclass, field
from typing import Any

from hlod_compiler.hlo import shardy
from hlod_compiler.hlo.collective_groups import GroupMode, device_groups, group_mode, groups_of, needs_several, renumber
from hlod_compiler.hlo.custom_calls import SHARD_TO_WHOLE, WHOLE_TO_SHARD
from hlod_compiler.hlo.graph import Instruction, Module
from hlod_compiler.hlo.meshes import Mesh
from hlod_compiler.hlo.ops import OPS
from hlod_compiler.hlo.shardings import read_placement, split_list
from hlod_ir.diagnostics import NOWHERE, Diagnostic, Faults, Location, require

MOST_PARTITIONED_DEVICES = 1024  # no run takes more
_DEVICE_OPS = {"replica-id", "partition-id", *(name for name, op in OPS.items() if "channel_id" in op.attrs)}
_SEVERAL_DEVICES = re.compile(r"devices=\[|mesh\[")
_ONE_DEVICE = "It is compiled for one device, with whole arrays, and its shardings are ignored"
_NOT_PARTITIONED = "the module says num_partitions={count}, but it is not partitioned yet. " + _ONE_DEVICE
_ONLY_SHARDINGS = (
    f"the module states shardings, but it is not partitioned. {_ONE_DEVICE}. "
    "To use several devices, write it with shard_map or pmap, or send it as XLA has compiled it"
)
_ONE_PARTITION = (
    "with a channel_id this {opcode} names partitions, and the module has only one. {outcome}. "
    "Without its channel_id it would name replicas"
)


@dataclass
class Partitioning:
    """Collects what a module's header and instructions say about its devices, while it is parsed."""

    replicas: int | None = None
    partitions: int | None = None
    partitions_location: Location = NOWHERE
    is_scheduled: bool = False
    meshes: dict[str, Mesh] = field(default_factory=dict)
    first_sharding: Location | None = None
    _has_device_ops: bool = False
    _is_manual: bool = False
    _manual_devices: int | None = None
    _annotations: dict[Instruction, str] = field(default_factory=dict)

    def read_meshes(self, attributes: str, location: Location) -> None:
        self.meshes = shardy.read_meshes(attributes)
        if any(mesh.devices.size > 1 for mesh in self.meshes.values()):
            self.first_sharding = location

    def note(self, op: Instruction, written: dict[str, str]) -> None:
        """Takes note of an instruction, and brings the attributes that its shape depends on into one form."""
        self._has_device_ops |= op.opcode in _DEVICE_OPS
        sharding = written.get("sharding", "")
        if sharding and not self.first_sharding and _SEVERAL_DEVICES.search(sharding):
            self.first_sharding = op.location
        if op.opcode == "custom-call":
            if sharding:
                self._annotations[op] = sharding
            if op.attrs["custom_call_target"] in WHOLE_TO_SHARD + SHARD_TO_WHOLE:
                op.attrs = op.attrs | self._boundary(op, written)
        elif self.partitions and group_mode(op.opcode, op.attrs) is GroupMode.CROSS_REPLICA_AND_PARTITION:
            _check_count((self.replicas or 1) * self.partitions)
            groups = device_groups(op, self.replicas or 1, self.partitions)
            op.attrs = op.attrs | {"replica_groups": groups, "use_global_device_ids": True}

    def note_repeat(self, op: Instruction, template: Instruction) -> None:
        """Takes note of an annotation that is written just as `template` is."""
        if template in self._annotations:
            self._annotations[op] = self._annotations[template]

    def _boundary(self, op: Instruction, written: dict[str, str]) -> dict[str, Any]:
        """Puts the shardings of a call that enters or leaves a manual computation in its `backend_config`."""
        target = op.attrs["custom_call_target"]
        enters = target in WHOLE_TO_SHARD
        shardings = split_list(op.attrs["backend_config"])  # they are there already in text that hlod has printed
        if not shardings and target.startswith("xla.sdy."):
            name = "xla.sdy.in_shardings" if enters else "xla.sdy.out_shardings"
            shardings = shardy.manual_shardings(written.get("frontend_attributes", ""), name, self.meshes)
        elif not shardings:  # GSPMD states the sharding on the whole array
            whole = op.operands[0] if enters and op.operands else op
            require(whole in self._annotations, f"{target} needs a `sharding` on the call that gives the whole array")
            shardings = split_list(self._annotations[whole])
        self._is_manual = True
        for placement in filter(None, map(read_placement, dict.fromkeys(shardings))):
            count = placement.sharding.devices
            _check_count(count)
            self._manual_devices = self._manual_devices or count
            require(count == self._manual_devices, f"this has {count} devices, and another {self._manual_devices}")
        return {"backend_config": ", ".join(shardings), "custom_call_has_side_effect": False}

    def apply_to(self, module: Module) -> None:
        """Gives the module its number of devices, and has its collectives name devices. Raises InvalidModule."""
        computations = module.computations() if self._has_device_ops else []
        ops = [op for computation in computations for op in computation.find(*_DEVICE_OPS)]
        module.replicas, module.has_whole_arrays = self.replicas, self._is_manual
        partitions = self._partitions_that_run(ops)
        if not self._is_manual and partitions == 1:
            self._warn(module, ops)
        if partitions > 1 or self._is_manual:
            module.replicas = (self.replicas or 1) * partitions
            _check_count(module.replicas)
        elif self.replicas:
            ops = [op for op in ops if group_mode(op.opcode, op.attrs) is GroupMode.CROSS_PARTITION]
            if self.replicas > 1:
                module.warnings.extend(map(_settle_channel, ops))
        else:
            _number_partitions_as_replicas(ops)
            return
        faults = Faults()
        for op in ops:
            with faults.at(op.location):
                renumber(op, self.replicas or 1, partitions)
        faults.raise_any()

    def _partitions_that_run(self, ops: list[Instruction]) -> int:
        if not self._is_manual:
            return (self.partitions or 1) if self._is_partitioned(ops) else 1
        named = (member for op in ops if "channel_id" in op.attrs for group in groups_of(op) for member in group)
        stated = (self.replicas or 1) * (self.partitions or 1)
        devices = self._manual_devices or (stated if stated > 1 else max(named, default=0) + 1)
        require(stated in (1, devices), f"the module's header asks for {stated} devices, but its mesh has {devices}")
        return devices // (self.replicas or 1)

    def _is_partitioned(self, ops: list[Instruction]) -> bool:
        # XLA schedules a module only after it has partitioned it.
        return self.is_scheduled or any(map(_crosses_partitions, ops))

    def _warn(self, module: Module, ops: list[Instruction]) -> None:
        if self.partitions:
            message = _NOT_PARTITIONED.format(count=self.partitions)
            module.warnings.append(Diagnostic(self.partitions_location, message))
        elif self.first_sharding and not self._is_partitioned(ops):
            module.warnings.append(Diagnostic(self.first_sharding, _ONLY_SHARDINGS))


def _check_count(devices: int) -> None:
    require(devices <= MOST_PARTITIONED_DEVICES, f"{devices} devices are over the limit of {MOST_PARTITIONED_DEVICES}")


def _crosses_partitions(op: Instruction) -> bool:
    """Says whether an op involves other partitions. In XLA, a collective without a channel stays in its own."""
    return op.opcode == "partition-id" or op.attrs.get("channel_id") is not None


def _settle_channel(op: Instruction) -> Diagnostic:
    """Handles a collective across partitions in a module that has only replicas, and returns the warning."""
    outcome = "So, as in XLA, the replicas exchange nothing"
    if needs_several(op):
        op.attrs, outcome = op.attrs | {"channel_id": None}, "XLA would refuse it; hlod runs it across the replicas"
    return Diagnostic(op.location, _ONE_PARTITION.format(opcode=op.opcode, outcome=outcome))


def _number_partitions_as_replicas(ops: list[Instruction]) -> None:
    """Handles a module that states no counts, which runs on as many devices as it is given inputs for.

    If its collectives name partitions and it never asks for its replica, then those devices are partitions.
    """
    modes = {group_mode(op.opcode, op.attrs) for op in ops}
    if modes & {GroupMode.CROSS_PARTITION, GroupMode.FLATTENED_ID} and all(op.opcode != "replica-id" for op in ops):
        for op in ops:
            if op.opcode == "partition-id":
                op.opcode = "replica-id"
