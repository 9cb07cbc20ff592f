"""Offers cuDNN as a second engine for the forward attention that it has. A plan chooses between them on the card.

`match` decides whether a fusion is exactly such attention. cuDNN's call may then need a kernel of ours on either side:

    lengths   computes each sequence's numbers of queries and keys, and clamps them so that cuDNN stays in its arrays
    repair    computes again the rows that are masked whole, to which cuDNN gives zeros and a softmax does not
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import Slice
from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.kernels.cudnn_attention.match import ALIGNMENT, Match
from hlod_compiler.kernels.function import Argument, Kernel
from hlod_compiler.kernels.planning import Fusion
from hlod_compiler.kernels.schedules import launches_for_parts
from hlod_compiler.kernels.schedules.attention.form import Form
from hlod_compiler.kernels.schedules.attention.repair import Repair
from hlod_compiler.kernels.schedules.config import Machine
from hlod_compiler.kernels.schedules.grid import Schedule
from hlod_compiler.passes.attention.axes import Mismatch
from hlod_compiler.passes.attention.forward import SCHEDULE


class Candidate(NamedTuple):
    attrs: dict[str, Any]  # of the op `tfrt_gpu.dnn.attention`, but for its kernels
    kernels: dict[str, Kernel]  # `lengths` and `repair`, where they are needed

    def attrs_beside(self, own: Kernel) -> dict[str, Any]:
        fields = ("name", "blocks", "threads", "shared_bytes")
        kernels = {"own": own, **self.kernels}
        return self.attrs | {"kernels": {role: {x: getattr(each, x) for x in fields} for role, each in kernels.items()}}


def candidate_for(fusion: Fusion) -> Candidate | None:
    arguments = [*fusion.inputs, *fusion.outputs]
    if fusion.schedule != SCHEDULE or fusion.target.is_host or not all(map(_is_plain, arguments)):
        return None
    try:
        match = Match(Form(fusion.computation), len(fusion.inputs))
    except Mismatch:
        return None
    scores = match.scores
    attrs = {
        "tensors": match.tensors,
        "places": match.places,
        **{name: getattr(scores, name) for name in ("scale", "causal", "window")},
        **{name: fusion.problem[name] for name in ("operands", "results", "digest", "target")},
    }
    kernels = {"lengths": _lengths_kernel(fusion, match)} if scores.lengths else {}
    return Candidate(attrs, kernels | ({"repair": _repair_kernel(fusion, match)} if match.may_mask_whole_rows else {}))


def _is_plain(argument: Argument) -> bool:
    return argument.exclusive and argument.alignment >= ALIGNMENT and not argument.shape.layout


def _lengths_kernel(fusion: Fusion, match: Match) -> Kernel:
    """Takes the fusion's operands, and gives the two s32[sequences] that cuDNN reads."""
    limits = {"q_lengths": match.dimensions.queries.size, "kv_lengths": match.form.columns}
    roots = [_clamped_lengths(match, name, limit) for name, limit in limits.items()]
    body = Computation("lengths", fusion.computation.parameters, build.make_tuple(roots))
    ((schedule,),) = launches_for_parts(Machine(fusion.target, True), [[(roots[0], 0), (roots[1], 1)]], None)
    outputs = [Argument(root.shape, ALIGNMENT, True) for root in roots]
    return _kernel("attention_lengths", fusion, fusion.inputs, outputs, schedule, body)


def _clamped_lengths(match: Match, name: str, limit: int) -> Instruction:
    count, strides = match.dimensions.sequences
    if name not in match.scores.lengths:
        return build.full("s32", (count,), limit)
    (source, offset, _), addend = match.scores.lengths[name]
    taken = Slice(offset, offset + strides[name] * (count - 1) + 1, strides[name] or 1)
    values = build.op("slice", build.reshape(source, (source.shape.size,)), slice=(taken,))
    values = values if strides[name] else build.broadcast(build.reshape(values, ()), (count,))
    return build.convert(build.apply("add", build.apply("clamp", -addend, values, limit - addend), addend), "s32")


def _repair_kernel(fusion: Fusion, match: Match) -> Kernel:
    """Takes the fusion's operands, then cuDNN's statistics of the rows, and then the fusion's results."""
    shape = Shape("f32", tuple(factor.size for factor in match.dimensions))
    statistics = build.parameter(len(fusion.inputs), shape)
    order = sorted(range(shape.rank), key=lambda d: -match.dimensions[d].strides["row"])
    by_row = build.reshape(build.transpose(statistics, order), match.form.dims[:2])
    # Where the fusion gives its maximum, the statistics are that very buffer.
    inputs = [*fusion.inputs, Argument(shape, ALIGNMENT, False)]
    outputs = [output._replace(exclusive=False) for output in fusion.outputs]
    schedule = Repair(Machine(fusion.target, True), match.form, by_row)
    return _kernel("attention_repair", fusion, inputs, outputs, schedule, fusion.computation)


def _kernel(
    name: str,
    fusion: Fusion,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument],
    schedule: Schedule,
    body: Computation,
) -> Kernel:
    digest = hashlib.sha256(repr((name, fusion.digest, schedule.config)).encode()).hexdigest()
    return Kernel(name, digest, Machine(fusion.target, True), inputs, outputs, [schedule], body, fusion.location)
