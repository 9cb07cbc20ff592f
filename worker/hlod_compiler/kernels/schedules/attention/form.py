"""Takes apart the body of an attention fusion, and refuses one that the schedules could not compute.

The body has arrays of scores, f32[batch, rows, columns], which start in *sources* and end in *sinks*:

    source    dot(half[batch, rows, d], half[batch, columns, d])
    sink      dot(half scores, half[batch, columns, e]), or a sum or the maximum over the columns

Only elementwise ops lie between the two. The results are elementwise functions of the sinks, which may then be
reshaped, transposed and converted. Where there is a maximum, every other sink sums a multiple of the *weights*,
exp(scores - max(maximum, lowest finite float)), and nothing else reads the maximum.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTWISE
from hlod_compiler.kernels.tiles import HALVES
from hlod_compiler.passes.attention import masks
from hlod_compiler.passes.attention.canonical import row_values
from hlod_compiler.passes.attention.masks import Condition
from hlod_compiler.passes.attention.region import LARGEST_HEAD
from hlod_compiler.passes.attention.softmax import LOWEST, offset_of
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_compiler.passes.simplify.constants import splat_value
from hlod_ir.diagnostics import require

_IDENTITIES = {"add": 0, "maximum": float("-inf")}


class Result(NamedTuple):
    value: Instruction  # [batch, rows] or [batch, rows, features]
    moves: list[Instruction]  # from the value to what is stored
    spread: list[Instruction]  # the broadcasts in it of a value for each row
    products: list[Instruction]


class Form:
    def __init__(self, computation: Computation) -> None:
        ops = computation.instructions()
        self._inputs: set[Instruction] = set()  # what the per-element emitter can compute alone
        for op in ops:
            if op.opcode not in ("dot", "reduce") and self._inputs.issuperset(op.operands):
                self._inputs.add(op)
        dots, reduces = ([op for op in ops if op.opcode == opcode] for opcode in ("dot", "reduce"))
        self.sources = [dot for dot in dots if dot.attrs["rhs_contracting_dims"] == (2,)]
        self.products = [dot for dot in dots if dot not in self.sources]
        self._check_dots()
        self.dims = self.batch, self.rows, self.columns = self.sources[0].dims
        self._check_reduces(reduces)
        self.sums = [op for op in reduces if op.attrs["to_apply"].lone_opcode == "add"]
        self.maximum = next((op for op in reduces if op not in self.sums), None)
        self.sinks = [*self.sums, *self.products]  # all but the maximum

        summands = [sink.operands[0] for sink in self.sinks]
        self.weights = self._weights_in(summands, self.maximum) if self.maximum else None
        known = {*self._inputs, *self.sources, *filter(None, [self.weights])}
        self.elementwise = postorder([op.operands[0] for op in (*reduces, *self.products)], known)
        require(all(op.opcode in ELEMENTWISE for op in self.elementwise), "only elementwise ops may change the scores")
        # Where the maximum is known already, these are the weights, and may be as approximate as `weights` are.
        exponentials = [op for op in self.elementwise if (op.opcode, op.dtype) == ("exponential", "f32")]
        self.exponentials = [] if self.maximum else exponentials
        self.results = [self._result(root) for root in results_of(computation)]

        # A tile may be skipped where one of the conditions fails throughout, until a row's maximum is at most `floor`.
        self.conditions, self.floor = self._conditions(summands)

    @property
    def usual_conditions(self) -> list[Condition]:
        """Lists the conditions that hold where nothing is masked. A tile in which they all hold need not test them."""
        found = []
        for op in postorder(self.elementwise, {op for op in self._inputs if op.opcode != "select"} | set(self.sources)):
            if op.opcode == "select" and op.dims == self.dims and op.operands[0] in self._inputs:
                then, otherwise = (splat_value(side) for side in op.operands[1:])
                if then is not None or otherwise is not None:
                    found.append(
                        Condition(op.operands[0], then is None or (otherwise is not None and then > otherwise))
                    )
        return list(dict.fromkeys(found))

    def scale_where(self, assumed: Sequence[Condition]) -> float | None:
        """Gives c, if the conditions make the scores just c > 0 times the only source."""
        assert self.maximum
        x, scale = self.maximum.operands[0], 1.0

        def chosen(op: Instruction) -> Instruction:
            values = [value for predicate, value in assumed if op.opcode == "select" and predicate is op.operands[0]]
            return chosen(op.operands[1 if values[0] else 2]) if values else op

        while (x := chosen(x)).opcode in ("add", "multiply"):
            numbers = [splat_value(chosen(operand)) for operand in x.operands]
            if numbers.count(None) != 1 or (x.opcode == "add" and any(numbers)):
                return None
            scale *= numbers[numbers[0] is None] if x.opcode == "multiply" else 1
            x = x.operands[numbers.index(None)]
        return scale if [x] == self.sources and 0 < scale < 1e30 else None

    def _check_dots(self) -> None:
        require(self.sources, "attention needs a product over the last dimension of both its operands")
        for dot in (*self.sources, *self.products):
            (lhs, rhs), is_source = dot.operands, dot in self.sources
            numbers = [dot.attrs[f"{side}_{role}_dims"] for role in ("batch", "contracting") for side in ("lhs", "rhs")]
            is_stack = lhs.shape.rank == rhs.shape.rank == 3 and numbers == [(0,), (0,), (2,), (2 if is_source else 1,)]
            require(is_stack and lhs.shape.size and rhs.shape.size, "attention multiplies stacks of matrices")
            require(lhs.dtype == rhs.dtype in HALVES and dot.dtype == "f32", "attention multiplies halves, to f32")
            require(rhs.dims[2] <= LARGEST_HEAD, f"attention takes heads of up to {LARGEST_HEAD} features")
            require(
                (dot if is_source else lhs).dims == self.sources[0].dims, "all scores must have the same dimensions"
            )
            require(self._inputs.issuperset(dot.operands[not is_source :]), "only scores may come from a product")

    def _check_reduces(self, reduces: Sequence[Instruction]) -> None:
        opcodes = [op.attrs["to_apply"].lone_opcode for op in reduces]
        for op, opcode in zip(reduces, opcodes, strict=True):
            is_plain = (
                op.dtype == "f32" and opcode in _IDENTITIES and splat_value(op.operands[1]) == _IDENTITIES[opcode]
            )
            is_by_row = op.operands[0].dims == self.dims and op.attrs["dimensions"] == (2,)
            require(is_plain and is_by_row, "attention reduces only to the f32 sum or maximum of each row")
        require(opcodes.count("maximum") <= 1, "attention takes at most one maximum")

    def _weights_in(self, summands: Iterable[Instruction], maximum: Instruction) -> Instruction | None:
        weights, dependent = None, set[Instruction]()  # the weights, and the ops that read them
        for op in postorder(summands, self._inputs):
            offset = offset_of(op, maximum.operands[0])
            if not weights and offset and offset.opcode == "maximum" and offset.operands[0] is maximum:
                require(
                    splat_value(offset.operands[1]) == LOWEST, "the maximum must be raised to the lowest finite f32"
                )
                weights = op
            if op is weights or dependent.intersection(op.operands):
                is_multiple = op.opcode in ("multiply", "convert") and sum(x in dependent for x in op.operands) == 1
                require(op is weights or (is_multiple and op.shape.kind == "float"), "weights may only be multiplied")
                dependent.add(op)
        require(dependent.issuperset(summands), "beside a maximum, attention sums only multiples of the weights")
        return weights

    def _result(self, root: Instruction) -> Result:
        value, moves = root, list[Instruction]()
        while value.opcode in ("reshape", "transpose", "convert"):
            value, moves = value.operands[0], [value, *moves]
        ends = {*self._inputs, *self.sinks, *filter(None, [self.maximum])}
        ops = postorder([value], ends)
        spread = [op for op in ops if row_values(op) and op.shape.rank == 3]
        products = [op for op in self.products if op is value or any(op in user.operands for user in ops)]
        is_elementwise = all(op.opcode in ELEMENTWISE or op in spread for op in ops)
        is_by_row = value.dims[:2] == self.dims[:2] and value.shape.rank == (3 if products else 2)
        require(is_elementwise and is_by_row, "attention's results must be elementwise functions of its sums")
        return Result(value, moves, spread, products)

    def _conditions(self, summands: Sequence[Instruction]) -> tuple[list[Condition], float | None]:
        if self.maximum:
            found = [mask for mask in masks.masks_of(self.maximum.operands[0]) if mask.condition[0] in self._inputs]
            has_weight = any(mask.score > float("-inf") for mask in found)
            return [mask.condition for mask in found], masks.lowest_safe_maximum(found) if has_weight else None
        known: dict[Instruction, list[Condition]] = {}
        first, *others = [masks.nonzero_only_if(x, known) for x in summands] or [[]]
        return [each for each in first if each.predicate in self._inputs and all(each in rest for rest in others)], None
