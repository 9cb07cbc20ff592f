"""The `ccl` ops. They record transfers on a group's handle, and `ccl.execute` does them all at once.

The ranks meet on the host first and compare their transfers, since NCCL would hang on a mismatch. As in XLA, they
meet again after a transfer's first call. NCCL may allocate memory then, and that can deadlock in the driver if another
rank has gone ahead and is waiting on its GPU.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from hlod_ir.diagnostics import require
from hlod_runtime.devices.base import Communicator
from hlod_runtime.devices.calls import Buffer, Transfer
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.enums import choice
from hlod_runtime.errors import BadInputs
from hlod_runtime.program import memory
from hlod_runtime.program.binder import Binder, Fields, Handler

_TYPES = {
    **{f"nccl{name}{bits}": f"{kind}{bits}" for name, kind in (("Int", "s"), ("Uint", "u")) for bits in (8, 32, 64)},
    **{f"ncclFloat{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "ncclBfloat16": "bf16",
}
_REDUCTIONS = {f"nccl{name.title()}": name for name in ("sum", "prod", "min", "max")}
_COUNTERPART = {"send": "recv", "recv": "send"}


class _Letter(NamedTuple):
    summary: str
    offer: Any
    is_first: bool  # whether the sender has not done this transfer before


@dataclass
class _Group:
    members: tuple[int, ...]  # replicas, by rank
    rank: int
    communicator: Communicator
    recorded: list[Transfer] = field(default_factory=list)

    def partners(self, transfer: Transfer) -> Sequence[int]:
        return (transfer.peer,) if transfer.kind in _COUNTERPART else range(len(self.members))

    def box(self, sender: int, receiver: int, kind: str) -> Hashable:
        return self.members, sender, receiver, kind if kind in _COUNTERPART else "collective"

    def record_message(self, kind: Literal["send", "recv"], buffer: Buffer, peer: int, dtype: str) -> None:
        if not 0 <= peer < len(self.members):
            raise BadInputs(f"the program sends to or from rank {peer} of a group of {len(self.members)} replicas")
        self.record(Transfer(kind, buffer, buffer, dtype, peer=peer))

    def record(self, transfer: Transfer) -> None:
        sizes = transfer.source.size, transfer.target.size
        require(not any(size % DTYPES[transfer.dtype].itemsize for size in sizes), "a buffer ends within an element")
        if transfer.source.size:
            self.recorded.append(transfer)


def _group(binder: Binder, op: Fields) -> _Group:
    context, count = binder.context, len(binder.context.devices)
    groups = [tuple(member for member in group if member >= 0) for group in op.groups] or [tuple(range(count))]
    if sorted(member for group in groups for member in group) != list(range(count)):
        raise BadInputs(f"the program's replica groups {op.groups} do not divide up this run's {count} replicas")
    members = next(group for group in groups if context.replica in group)
    if members not in context.communicators:
        context.communicators[members] = binder.device.connect([context.devices[member] for member in members])
        binder.device.budget.take(sum(communicator.nbytes for communicator in context.communicators[members]))
    rank = members.index(context.replica)
    return _Group(members, rank, context.communicators[members][rank])


def _collective(kind: Literal["all_reduce", "reduce_scatter", "all_gather"], binder: Binder, op: Fields) -> None:
    ranks = len(op.ccl.members)
    source_parts, target_parts = {"all_reduce": (1, 1), "reduce_scatter": (ranks, 1), "all_gather": (1, ranks)}[kind]
    if op.source.size * target_parts != op.target.size * source_parts:
        raise BadInputs(f"{kind} cannot make {op.target.size} bytes of {op.source.size} among {ranks} replicas")
    reduction = "" if kind == "all_gather" else choice(op.reduction, _REDUCTIONS)
    op.ccl.record(Transfer(kind, op.source, op.target, choice(op.type, _TYPES), reduction))


def _all_to_all(binder: Binder, op: Fields) -> None:
    ranks, dtype = len(op.ccl.members), choice(op.type, _TYPES)
    require(op.source.size == op.target.size, "the source and the target must be of one size")
    if op.source.size % (ranks * DTYPES[dtype].itemsize):
        raise BadInputs(f"all_to_all cannot divide {op.source.size} bytes of {dtype} among {ranks} replicas")
    chunk = op.source.size // ranks
    for peer in range(ranks):
        op.ccl.record_message("send", op.source.view(peer * chunk, chunk), peer, dtype)
        op.ccl.record_message("recv", op.target.view(peer * chunk, chunk), peer, dtype)


def _permute(binder: Binder, op: Fields) -> None:
    dtype = choice(op.type, _TYPES)
    for sender, receiver in op.pairs:
        if sender == op.ccl.rank:
            op.ccl.record_message("send", op.source, receiver, dtype)
        if receiver == op.ccl.rank:
            op.ccl.record_message("recv", op.target, sender, dtype)
    if all(receiver != op.ccl.rank for _, receiver in op.pairs):
        memory.clear(binder, op.target)


def _execute(binder: Binder, op: Fields) -> None:
    group: _Group = op.ccl
    transfers, group.recorded = group.recorded, []
    state, me, communicator = binder.state, group.rank, group.communicator
    outboxes = [[group.box(me, rank, each.kind) for rank in group.partners(each)] for each in transfers]
    inboxes = [
        [group.box(rank, me, _COUNTERPART.get(each.kind, each.kind)) for rank in group.partners(each)]
        for each in transfers
    ]
    is_first = True

    def meet(letters: dict[int, _Letter | None]) -> list[list[Any]]:
        """Sends a letter for some of the transfers, by their numbers, and returns their partners' letters."""
        posted = ((box, letter) for number, letter in letters.items() for box in outboxes[number])
        boxes = [box for number in letters for box in inboxes[number]]
        replies = iter(state.rendezvous.exchange(group.members[me], posted, boxes))
        return [[next(replies) for _ in inboxes[number]] for number in letters]

    def run() -> None:
        nonlocal is_first
        letters = [_Letter(_summary(each), communicator.offer(each), is_first) for each in transfers]
        replies = meet(dict(enumerate(letters)))
        pairs = zip(transfers, replies, strict=True)
        communicator.complete(transfers, [[_offer_in(letter, mine) for letter in theirs] for mine, theirs in pairs])
        if new := [n for n, theirs in enumerate(replies) if is_first or any(letter.is_first for letter in theirs)]:
            meet(dict.fromkeys(new))
        is_first = False

    if transfers:
        binder.enqueue(run, mergeable=False)


def _summary(transfer: Transfer) -> str:
    """Returns what the two sides of a transfer must agree on."""
    kind = "message" if transfer.kind in _COUNTERPART else f"{transfer.kind} {transfer.reduction}".strip()
    return f"{kind} of {transfer.source.size} bytes of {transfer.dtype}"


def _offer_in(letter: _Letter, mine: Transfer) -> Any:
    summary, offer, _ = letter
    if summary != _summary(mine):
        raise BadInputs(f"the replicas took different paths: one's {_summary(mine)} met another's {summary}")
    return offer


def _replica_id(binder: Binder, op: Fields) -> None:
    binder.enqueue(binder.device.fill(op.target.holding(1, "u32"), binder.context.replica))


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.replica_id": _replica_id,
    "tfrt_gpu.ccl.group": _group,
    "tfrt_gpu.ccl.all_reduce": partial(_collective, "all_reduce"),
    "tfrt_gpu.ccl.reduce_scatter": partial(_collective, "reduce_scatter"),
    "tfrt_gpu.ccl.all_gather": partial(_collective, "all_gather"),
    "tfrt_gpu.ccl.all_to_all": _all_to_all,
    "tfrt_gpu.ccl.permute": _permute,
    "tfrt_gpu.ccl.send": lambda binder, op: op.ccl.record_message("send", op.source, op.peer, choice(op.type, _TYPES)),
    "tfrt_gpu.ccl.recv": lambda binder, op: op.ccl.record_message("recv", op.target, op.peer, choice(op.type, _TYPES)),
    "tfrt_gpu.ccl.execute": _execute,
}
