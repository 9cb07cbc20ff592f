"""Builds the fusions that a pass makes for one particular schedule, which their `schedule` attribute names."""

from collections.abc import Callable, Container, Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.passes.fusion.costs import weight


def scheduled_fusion(schedule: str, roots: Sequence[Instruction], inputs: Container[Instruction]) -> list[Instruction]:
    """Gives the results of a new fusion that computes the roots from the inputs."""
    body, operands = _outlined(build.one_or_tuple(roots), inputs)
    fusion = build.op("fusion", *operands, shape=body.root.shape, kind="kCustom", calls=body, schedule=schedule)
    return build.leaves(fusion)


def absorb_producers(fusion: Instruction, takes: Sequence[Callable[[Instruction], bool]], most_weight: int) -> None:
    """Copies the ops that make a fusion's operands into its body. For each operand, `takes` says which ops may come."""
    inputs: set[Instruction] = set()
    absorbed = [_copied(x, test, most_weight, inputs) for x, test in zip(fusion.operands, takes, strict=True)]
    root, _ = fusion.attrs["calls"].cloned_onto(absorbed)
    body, operands = _outlined(root, inputs)
    fusion.operands, fusion.attrs = tuple(operands), fusion.attrs | {"calls": body}


def producers_of(
    root: Instruction, takes: Callable[[Instruction], bool], room: int
) -> tuple[set[Instruction], set[Instruction]]:
    """Takes the nearest ops first, while their weights fit the room. Gives those, and the other ops that they read."""
    taken: set[Instruction] = set()
    reached = [root]
    for op in reached:
        if op not in taken and takes(op) and weight(op) <= room:
            taken.add(op)
            room -= weight(op)
            reached += op.operands
    return taken, set(reached) - taken


def drop_unused_results(fusion: Instruction, users: Sequence[Instruction]) -> None:
    if not fusion.shape.is_tuple or not users or any(user.opcode != "get-tuple-element" for user in users):
        return
    body, used = fusion.attrs["calls"], sorted({user.attrs["index"] for user in users})
    root = build.make_tuple(body.root.operands[index] for index in used)
    fusion.shape, fusion.attrs = root.shape, fusion.attrs | {"calls": Computation(body.name, body.parameters, root)}
    for user in users:
        user.attrs = {"index": used.index(user.attrs["index"])}


def _copied(
    root: Instruction, takes: Callable[[Instruction], bool], room: int, inputs: set[Instruction]
) -> Instruction:
    """Copies the root with its producers, and adds what the copies read to `inputs`."""
    left = producers_of(root, takes, room)[1]
    inputs |= left
    copies: dict[Instruction, Instruction] = {}
    for op in postorder([root], left):
        copies[op] = op.copy(map(copies.get, op.operands, op.operands))
    return copies.get(root, root)


def _outlined(root: Instruction, inputs: Container[Instruction]) -> tuple[Computation, list[Instruction]]:
    parameters: dict[Instruction, Instruction] = {}
    copies: dict[Instruction, Instruction] = {}
    for op in postorder([root], inputs):
        for x in op.operands:
            if x not in copies:
                copies[x] = parameters[x] = build.parameter(len(parameters), x.shape)
        copies[op] = op.copy(map(copies.__getitem__, op.operands))
    return Computation("fused", list(parameters.values()), copies[root]), list(parameters)
