"""Sees an array through the transposes, reshapes and broadcasts that made it, as strides into their source."""

from collections.abc import Sequence
from typing import NamedTuple

from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.literals import array_of
from hlod_compiler.hlo.shapes import inverse
from hlod_compiler.hlo.strided import Strided
from hlod_compiler.passes.library_calls.editor import Editor

MOVES = ("transpose", "reshape")
_LONGEST_CHAIN = 16  # keeps the pass linear; simplified chains are far shorter


class View(NamedTuple):
    source: Instruction
    strided: Strided


def view_of(x: Instruction, through: Sequence[str] = MOVES) -> View:
    chain: list[Instruction] = []
    while x.opcode in through and len(chain) < _LONGEST_CHAIN:
        chain.append(x)
        x = x.operands[0]
    view = View(x, Strided.of(x.shape))
    for move in reversed(chain):
        moved = _moved(view.strided, move)
        view = View(view.source, moved) if moved else View(move, Strided.of(move.shape))
    return view


def _moved(strided: Strided, move: Instruction) -> Strided | None:
    if move.opcode == "reshape":
        return strided.reshaped(move.dims)
    if move.opcode == "transpose":
        return strided.transposed(move.attrs["dimensions"])
    kept = {d: stride for d, size, stride in zip(move.attrs["dimensions"], *strided, strict=True) if size > 1}
    return Strided(move.dims, tuple(kept.get(d, 0) for d in range(move.shape.rank)))


def moves_after(editor: Editor, x: Instruction) -> tuple[list[Instruction], Strided]:
    """Returns the moves that alone read `x`, as far as strides can follow them, and where its elements then lie."""
    moves: list[Instruction] = []
    destination = Strided.of(x.shape)
    while (user := editor.sole_user(x)) and user.opcode in MOVES and len(moves) < _LONGEST_CHAIN:
        if not (further := _seen_from_before([*moves, user])):
            break
        moves, destination, x = [*moves, user], further, user
    return moves, destination


def _seen_from_before(moves: Sequence[Instruction]) -> Strided | None:
    strided: Strided | None = Strided.of(moves[-1].shape)
    for move in reversed(moves):
        if strided and move.opcode == "reshape":
            strided = strided.reshaped(move.operands[0].dims)
        elif strided:
            strided = strided.transposed(inverse(move.attrs["dimensions"]))
    return strided


def uniform_value(x: Instruction) -> float | None:
    """Returns the one real number that an array holds, if it is a broadcast constant."""
    while x.opcode in ("broadcast", "reshape"):
        x = x.operands[0]
    if x.opcode != "constant" or x.shape.size != 1:
        return None
    number = complex(array_of(x.attrs["literal"], x.shape).item())
    return None if number.imag else number.real
