"""Works out which of a kernel's results may lie in an operand's buffer."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.passes.fusion.spaces import Reduction, broadcast_space, keeps_order, reduction_of, scan_of

UPDATERS = frozenset(("sort", "scatter", "dynamic-update-slice"))


def results_of(computation: Computation) -> Sequence[Instruction]:
    return computation.root.operands if computation.root.opcode == "tuple" else [computation.root]


def updater_of(computation: Computation) -> Instruction | None:
    """Returns the op that gives all the results by updating its first operands, if there is one."""
    results = results_of(computation)
    root = results[0].operands[0] if results and results[0].opcode == "get-tuple-element" else computation.root
    if root is not computation.root:
        picked = [(result.attrs.get("index"), *result.operands) for result in results]
        if picked != [(index, root) for index in range(len(root.shape.elements))]:
            return None
    return root if updated_count(root) else None


def updated_values(computation: Computation, parts: Sequence[int]) -> dict[int, Instruction]:
    """Gives, for each result that is an update, the value that its buffer must hold before the kernel starts.

    Among several independent parts, any that is a lone dynamic-update-slice counts.
    """
    if updater := updater_of(computation):
        return dict(enumerate(updater.operands[: updated_count(updater)]))
    results, firsts = results_of(computation), accumulate(parts, initial=0)
    lone = [first for first, count in zip(firsts, parts, strict=False) if count == 1]
    return {n: results[n].operands[0] for n in lone if results[n].opcode == "dynamic-update-slice"}


def updated_count(op: Instruction) -> int:
    """Says how many of its first operands the op updates to make its results."""
    if op.opcode not in UPDATERS:
        return 0
    return len(op.operands) if op.opcode == "sort" else len(op.operands) // 2 if op.opcode == "scatter" else 1


def updated_operands(op: Instruction) -> dict[int, int]:
    """Maps each result to the operand whose buffer it should share.

    Where it does not share it, the operand is copied first.
    """
    if op.opcode == "fusion":
        body: Computation = op.attrs["calls"]
        if not (updated := updated_values(body, op.attrs["parts"]).items()):
            return {}
        reads = [operand for inner in body.instructions() for operand in inner.operands]
        pairs = {n: x.attrs["number"] for n, x in updated if x.opcode == "parameter" and reads.count(x) == 1}
    else:
        pairs = {n: n for n in range(updated_count(op))}
    shapes = list(op.shape.leaves())
    return {
        result: operand
        for result, operand in pairs.items()
        if op.operands.count(op.operands[operand]) == 1 and have_same_layout(shapes[result], op.operands[operand].shape)
    }


def reusable_operands(op: Instruction) -> dict[int, list[int]]:
    """Maps each result to the operands that it may overwrite, since a thread reads just the elements that it writes."""
    if op.opcode in ELEMENTWISE:
        return {0: [n for n, operand in enumerate(op.operands) if have_same_layout(op.shape, operand.shape)]}
    if op.opcode != "fusion" or op.attrs["schedule"] or updater_of(op.attrs["calls"]):
        return {}
    parts = parts_of(op.attrs["calls"], op.attrs["parts"])
    readings = [read_in_order(part) for part in parts]
    readers = Counter(number for reading in readings for number in reading)
    copies = Counter(op.operands)
    free = [
        [n for n, in_order in reading.items() if in_order and readers[n] == copies[op.operands[n]] == 1]
        for part, reading in zip(parts, readings, strict=True)
        for _ in part
    ]
    return {
        result: [n for n in numbers if have_same_layout(shape, op.operands[n].shape)]
        for result, (shape, numbers) in enumerate(zip(op.shape.leaves(), free, strict=False))
    }


def parts_of(computation: Computation, counts: Sequence[int]) -> list[Sequence[Instruction]]:
    """Returns the results of each independent part of a fusion."""
    results = iter(results_of(computation))
    return [[next(results) for _ in range(count)] for count in counts] or [list(results)]


def read_in_order(results: Sequence[Instruction]) -> dict[int, bool]:
    """Says for each parameter that the results need whether only the thread that writes an element reads it."""
    order = postorder(results)
    spaces = {space for op in order if (space := reduction_of(op))}
    rows = spaces.pop() if len(spaces) == 1 else None
    size = rows.result_sizes[0] if rows else results[0].shape.size
    simple = not spaces and (not rows or (rows.along_rows and len(rows.sizes) <= 2))
    simple &= all(x.shape.size in (rows.result_sizes if rows else [size]) and not x.shape.is_tuple for x in results)
    out_of_order = {
        size: needed_through(order, lambda op: not (keeps_order(op) or scan_of(op) or _follows_rows(op, rows)))
    }
    if rows:  # one thread writes a row's total, so what it adds to that total may be overwritten too
        out_of_order[rows.kept] = needed_through(order, lambda op: not keeps_order(op))
    return {
        op.attrs["number"]: simple and op.shape.size in out_of_order and op not in out_of_order[op.shape.size]
        for op in order
        if op.opcode == "parameter"
    }


def needed_through(order: Sequence[Instruction], is_chosen: Callable[[Instruction], bool]) -> set[Instruction]:
    """Returns all that the chosen ops read, directly or not. `order` has operands before their users."""
    needed: set[Instruction] = set()
    for op in reversed(order):
        if op in needed or (op.operands and is_chosen(op)):
            needed.update(op.operands)
    return needed


def _follows_rows(op: Instruction, rows: Reduction | None) -> bool:
    if op.opcode == "broadcast":
        return rows is not None and broadcast_space(op) == rows
    return rows is not None and reduction_of(op) == rows


def have_same_layout(result: Shape, operand: Shape) -> bool:
    same_order = result.layout == operand.layout and (result.layout is None or result.dims == operand.dims)
    return same_order and result.size == operand.size and result.nbytes == operand.nbytes
