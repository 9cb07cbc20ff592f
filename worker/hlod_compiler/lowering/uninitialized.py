"""Zeroes the bytes that a hand-written function may read, or return, before it has written them.

Buffers are reused from run to run, so those bytes would be an earlier run's. All others are left alone, so a function
that writes before it reads gains no op.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from hlod_compiler.lowering.buffers_of import extent
from hlod_compiler.lowering.library_ops.dynamic import fed_shapes, size_offsets
from hlod_compiler.lowering.signature import results_and_scratch
from hlod_ir.core import Op, Region, Value
from hlod_ir.dialects import FORMS, operands_of
from hlod_ir.types import I8, INDEX, memref

_Span = tuple[int, int]  # from a byte, up to another
_Access = tuple[Value, int, int]  # a memref that is not a view, an offset and a size


def zero_uninitialized(function: Op) -> None:
    """Adds fills to a verified function: at its start for arguments, and after an allocation for that."""
    results, scratch = results_and_scratch(function)
    allocations = [op.result for op in function.walk() if op.name == "memref.alloc"]
    flow = _Dataflow([*results, *scratch, *allocations])
    flow.visit(function.body)
    flow.read(map(extent, results))
    for region in [function.body, *(region for op in function.walk() for region in op.regions)]:
        ops, region.ops = region.ops, []
        _zero(region, region.arguments, flow.exposed)
        for op in ops:
            region.ops.append(op)
            _zero(region, op.results, flow.exposed)


class _Spans:
    """A set of bytes."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # starts and ends in turn

    def __iter__(self) -> Iterator[_Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def add(self, start: int, end: int) -> None:
        if start < end:
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)

    def within(self, start: int, end: int, *, held: bool) -> list[_Span]:
        """Returns the parts of a span that are in the set, or those that are not."""
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, end)
        edges = [start, *self._edges[first:last], end][(first + held) % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))


_Bytes = defaultdict[Value, _Spans]


class _Dataflow:
    """Follows which bytes are written on every path. One turn of a loop is enough, since later ones have more."""

    def __init__(self, roots: Iterable[Value]) -> None:
        self._roots = set(roots)
        self._written = [_Bytes(_Spans)]  # for each region that is being visited
        self.exposed = _Bytes(_Spans)  # what may be read first

    def visit(self, region: Region) -> None:
        for op in region.ops:
            if op.name == "lmhlo.while":
                self._loop(op)
            elif op.name == "lmhlo.case":
                self.read(map(extent, op.operands))
                for root, spans in reduce(_common, map(self._written_by, op.regions)).items():
                    self._write((root, start, end - start) for start, end in spans)
            elif op.name not in ("memref.view", "memref.dealloc"):
                self.read(_accesses(op, written=False))
                self._write(_accesses(op, written=True))

    def read(self, accesses: Iterable[_Access]) -> None:
        for root, start, size in accesses:
            spans = [(start, start + size)] if root in self._roots else []
            for written in self._written:
                spans = [gap for span in spans for gap in written[root].within(*span, held=False)]
            for span in spans:
                self.exposed[root].add(*span)

    def _write(self, accesses: Iterable[_Access]) -> None:
        for root, start, size in accesses:
            self._written[-1][root].add(start, start + size)

    def _loop(self, op: Op) -> None:
        condition, body = op.regions
        if "trip_count" not in op.attrs:
            self.visit(condition)
            self.read(map(extent, op.operands))
            self._written_by(body)
        elif op.attrs["trip_count"]:  # the condition of a counted loop never runs
            self.visit(body)

    def _written_by(self, region: Region) -> _Bytes:
        """Visits a region that may not run."""
        self._written.append(_Bytes(_Spans))
        self.visit(region)
        return self._written.pop()


def _common(first: _Bytes, second: _Bytes) -> _Bytes:
    both = _Bytes(_Spans)
    for root, spans in first.items():
        for span in spans:
            for part in second[root].within(*span, held=True):
                both[root].add(*part)
    return both


def _accesses(op: Op, *, written: bool) -> Iterator[_Access]:
    """Yields what the op reads, or what it writes in full. A library's scratch is neither."""
    for inner in op.body.ops if op.name == "lmhlo.fusion" else (op,):
        for role, group in zip(FORMS[inner.name].operands, operands_of(inner).values(), strict=True):
            if role.written == written and not role.scratch:
                yield from (extent(x) for x in (group if role.variadic else [group]) if x.type.kind == "memref")
    for array in _dynamic_arrays(op, written):
        (root, start, _), sizes = extent(array), size_offsets(array)
        yield root, start + sizes.start, sizes.stop - sizes.start


def _dynamic_arrays(op: Op, written: bool) -> Sequence[Value]:
    """Returns the operands whose sizes the op reads or writes too. Those lie past the memref's end."""
    if op.name == ("lmhlo.infeed" if written else "lmhlo.outfeed"):
        return [array for array, shape in zip(op.operands, fed_shapes(op), strict=True) if shape.dynamic]
    if op.name == "lmhlo.custom_call" and op.attrs["call_target_name"] == ("PadToStatic", "SliceToDynamic")[written]:
        return op.operands[-1:] if written else op.operands[:1]
    return ()


def _zero(region: Region, roots: Iterable[Value], exposed: _Bytes) -> None:
    for root in roots:
        for start, end in exposed.get(root, ()):
            offset = region.add("arith.constant", [], [INDEX], {"value": start}).result
            view = region.add("memref.view", [root, offset], [memref((end - start,), I8)]).result
            region.add("gpu.memset", [view], attrs={"bits": 0})
