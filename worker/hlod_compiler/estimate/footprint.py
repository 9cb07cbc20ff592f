"""How much of each value in a fusion its results need, which for a parameter is the part that the kernel reads."""

from collections import defaultdict
from collections.abc import Sequence

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.passes.fusion.in_place import updated_count
from hlod_compiler.passes.fusion.spaces import domain_of

_SLICING = frozenset(("slice", "dynamic-slice", "gather"))

# Elements, by the slicing op through which they are read. Reads through one op are taken to be of the same elements,
# and reads through different ops of different ones. The key None stands for the whole array.
_Parts = dict[Instruction | None, int]


def needed_elements(
    order: Sequence[Instruction], results: Sequence[Instruction], in_place: Sequence[Instruction]
) -> dict[Instruction, int]:
    """Gives the number of distinct elements that the results need of each op. `order` has operands before users.

    The ops of `in_place` write into their first operands, and so need nothing of them.
    """
    parts: dict[Instruction, _Parts] = defaultdict(dict, {op: {None: domain_of(op)} for op in results})
    needed = {}
    for op in reversed(order):
        if op not in parts:
            continue
        size, own = domain_of(op), parts.pop(op)
        count = needed[op] = min(sum(own.values()), size)
        if op.opcode in _SLICING:
            own = {op: count}
        for operand in op.operands[updated_count(op) if op in in_place else 0 :]:
            whole, known = domain_of(operand), parts[operand]
            if op.opcode in _SLICING and operand is op.operands[0]:
                known[op] = count
            elif count == size:
                known[None] = whole
            elif None not in known:
                for key, elements in own.items():
                    known[key] = max(known.get(key, 0), elements * max(whole, size) // size)
    return needed
