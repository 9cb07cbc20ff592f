"""Refuses a kernel in which one thread may read or write what another writes.

The rules are those by which the compiler itself reuses a buffer, in `passes/fusion/in_place.py`.
"""

from collections.abc import Sequence
from itertools import combinations

from hlod_compiler.hlo.graph import Instruction, postorder
from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.regions import KernelSource, is_kernel, read_kernel
from hlod_compiler.lowering.value_types import shape_of_type
from hlod_compiler.passes.fusion import in_place
from hlod_compiler.passes.fusion.spaces import keeps_order
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, Faults


def refuse_races(parent: Op) -> None:
    """Checks each kernel of a verified function or module."""
    faults = Faults()
    for op in filter(is_kernel, parent.walk()):
        with faults.at(op.location):
            _check(read_kernel(op))
    faults.raise_any()


def _check(kernel: KernelSource) -> None:
    for first, second in combinations(kernel.outputs, 2):
        if _overlap(first, second):
            raise Fault(f"the outputs {first.type} and {second.type} overlap")
    for result, output in enumerate(kernel.outputs):
        shared = {number for number, given in enumerate(kernel.inputs) if _overlap(given, output)}
        if shared and not _may_share(kernel, result, shared):
            raise Fault(
                f"this kernel writes {output.type} while it may read those bytes at another index, which is a race. "
                "Write to another buffer: only elementwise ops and updates can work in place"
            )


def _overlap(first: Value, second: Value) -> bool:
    (root, start, size), (other_root, other_start, other_size) = extent(first), extent(second)
    return root is other_root and max(start, other_start) < min(start + size, other_start + other_size)


def _may_share(kernel: KernelSource, result: int, shared: set[int]) -> bool:
    """Says whether a result may be written over the inputs with these numbers."""
    body, output = kernel.computation, kernel.outputs[result]
    aligned = {number for number in shared if _coincide(kernel.inputs[number], output)}
    parts = in_place.parts_of(body, kernel.parts)
    updater = in_place.updater_of(body)
    own = [part for part in parts for _ in part][0 if updater else result]
    if any(shared & _inputs_of(part) for part in parts if part is not own and not updater):
        return False
    if (before := in_place.updated_values(body, kernel.parts).get(result)) is None:
        return not shared & _inputs_of(own) if kernel.schedule else _is_in_order(own, shared, aligned)
    # The output is first filled with the value to be updated, and only then are the other operands read.
    others = list((updater or own[0]).operands)
    del others[result if updater else 0]
    if not shared & _inputs_of(others):
        return _is_in_order([before], shared, aligned) and not (kernel.schedule and before.opcode != "parameter")
    is_in_place = before.opcode == "parameter" and before.attrs["number"] in aligned
    return is_in_place and _reads_only_its_window(kernel, updater or own[0], shared, aligned)


def _coincide(given: Value, output: Value) -> bool:
    shapes = shape_of_type(output.type), shape_of_type(given.type)
    return extent(given) == extent(output) and in_place.have_same_layout(*shapes)


def _inputs_of(values: Sequence[Instruction]) -> set[int]:
    return {op.attrs["number"] for op in postorder(values) if op.opcode == "parameter"}


def _is_in_order(results: Sequence[Instruction], shared: set[int], aligned: set[int]) -> bool:
    reading = in_place.read_in_order(results)
    return all(reading[number] and number in aligned for number in shared & reading.keys())


def _reads_only_its_window(kernel: KernelSource, update: Instruction, shared: set[int], aligned: set[int]) -> bool:
    """Says whether this is an update such as `y[i:i+n] += x`, in which each element reads only its old value."""
    if update.opcode != "dynamic-update-slice" or kernel.schedule:
        return False
    _, window, *starts = update.operands
    order = postorder([window])
    moved = in_place.needed_through(order, lambda op: not keeps_order(op))

    def source(start: Instruction) -> object:
        if start.opcode == "parameter":
            return extent(kernel.inputs[start.attrs["number"]]), start.shape
        return (start.attrs["literal"], start.shape) if start.opcode == "constant" else start

    def is_old_window(op: Instruction) -> bool:
        if op.opcode != "dynamic-slice" or op in moved or op.dims != window.dims:
            return False
        whole, *others = op.operands
        is_output = whole.opcode == "parameter" and whole.attrs["number"] in aligned and whole.dims == update.dims
        return is_output and [*map(source, others)] == [*map(source, starts)]

    read = [window, *(operand for op in order if not is_old_window(op) for operand in op.operands)]
    return not shared & (_inputs_of(starts) | {op.attrs["number"] for op in read if op.opcode == "parameter"})
