"""A `ragged-dot` of halves becomes a fusion, which reads the groups' matrices as they are stored."""

from hlod_compiler.hlo.graph import Computation, Instruction
from hlod_compiler.passes.fusion.scheduled import absorb_producers, scheduled_fusion
from hlod_compiler.passes.matrices import RAGGED, RaggedProduct
from hlod_compiler.passes.products.neighbours import is_per_element

_VIEWS = frozenset(("reshape", "transpose", "slice", "dynamic-slice"))
_FEW_ROWS = 128  # in a group on average; with no more, a block or two read each of its weights
_MOST_WEIGHT = 16


def fuse_ragged_dots(computation: Computation) -> None:
    users = computation.users()

    def is_view(op: Instruction) -> bool:
        return op.opcode in _VIEWS

    def widens(op: Instruction) -> bool:
        return is_per_element(op) and (len(users[op]) == 1 or op.opcode in ("constant", "broadcast"))

    for op in computation.instructions():
        if op.opcode == "ragged-dot" and (product := RaggedProduct.of(op)):
            (fusion,) = scheduled_fusion(RAGGED, [op], op.operands)
            weights = None if product.is_ragged_sum else product.rhs.array
            test = widens if product.length <= _FEW_ROWS * product.groups else is_view
            absorb_producers(fusion, [test if x is weights else _never for x in fusion.operands], _MOST_WEIGHT)
            op.become(fusion)


def _never(_: Instruction) -> bool:
    return False
