"""Finds the work after a product that its library call can do too.

The call computes activation(scale product + addend_scale addend + bias).

A step is absorbed only if it is the one reader of the step before, so nothing is computed twice.
"""

from dataclasses import dataclass

from hlod_compiler.hlo import build
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.ops import ELEMENTAL
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.gelu import gelu_of
from hlod_compiler.passes.library_calls.views import MOVES, uniform_value, view_of

_WRITTEN_ANYWAY = ("dot", "convolution", "reduce", "constant")
_SCALES = 2.0**-126, 2.0**127  # the libraries take them as f32, and do not read what they are to scale by 0


@dataclass
class Epilogue:
    last: Instruction  # what the call replaces. Only reshapes lie between the steps, so all are alike in memory
    scale: float = 1
    addend: Instruction | None = None
    addend_scale: float = 0
    bias: Instruction | None = None
    activation: str | None = None  # RELU or GELU

    def absorb_sums(self, editor: Editor, addend: bool, features: tuple[int, int, int] | None) -> None:
        """Takes in the scale, bias and addend that follow.

        A bias needs `features`, which are the result's sizes as (outer, features, inner).
        """
        while user := self._next_step(editor):
            step, other = user
            if step.opcode == "multiply" and not self.addend and not self.bias and _is_scale(other, self.scale):
                self.scale *= uniform_value(other) or 1
            elif step.opcode != "add":
                break
            elif features and not self.bias and (bias := _vector_in(other, features)):
                self.bias = bias
            elif addend and not self.addend and (term := _stored_term(editor, other)):
                self.addend, self.addend_scale = term
            else:
                break
            self.last = step

    def absorb_activation(self, editor: Editor, gelu: bool) -> None:
        step, other = self._next_step(editor) or (None, None)
        if step and other and step.opcode == "maximum" and uniform_value(other) == 0:
            self.last, self.activation = step, "RELU"
        elif gelu and (result := gelu_of(editor, self._after_reshapes(editor))):
            self.last, self.activation = result, "GELU"

    def bias_or_zeros(self, features: int) -> Instruction:
        """Returns the bias, or zeros, since the libraries have no activation without a bias."""
        return self.bias or build.full(self.last.dtype, (features,), 0)

    def _after_reshapes(self, editor: Editor) -> Instruction:
        x = self.last
        while (user := editor.sole_user(x)) and user.opcode == "reshape":
            x = user
        return x

    def _next_step(self, editor: Editor) -> tuple[Instruction, Instruction] | None:
        """Returns the binary op that reads the result so far, and its other operand."""
        x = self._after_reshapes(editor)
        step = editor.sole_user(x)
        if step is None or len(step.operands) != 2:
            return None
        return step, step.operands[step.operands[0] is x]


def _is_scale(x: Instruction, times: float = 1) -> bool:
    return _SCALES[0] <= abs((uniform_value(x) or 0) * times) <= _SCALES[1]


def _vector_in(x: Instruction, features: tuple[int, int, int]) -> Instruction | None:
    """Returns the vector that `x` repeats, if it has one element a feature."""
    source, strided = view_of(x, (*MOVES, "broadcast"))
    regrouped = strided.reshaped(features)
    if regrouped and regrouped.has_strides((0, 1, 0)) and source.shape.size == features[1]:
        return build.reshape(source, features[1:2])
    return None


def _stored_term(editor: Editor, x: Instruction) -> tuple[Instruction, float] | None:
    """Returns a term as an array and its scale, if the array is in memory anyway.

    If it is not, one kernel can both compute and add it.
    """
    if x.opcode == "multiply" and not editor.is_shared(x):
        for array, factor in (x.operands, x.operands[::-1]):
            if _is_scale(factor) and is_stored(editor, array):
                return array, uniform_value(factor) or 1
    return (x, 1) if is_stored(editor, x) else None


def is_stored(editor: Editor, x: Instruction) -> bool:
    while x.opcode == "reshape":
        x = x.operands[0]
    if x.opcode not in ELEMENTAL or x.opcode in _WRITTEN_ANYWAY:
        return True
    return editor.is_shared(x) and x.opcode not in ("broadcast", "iota")
