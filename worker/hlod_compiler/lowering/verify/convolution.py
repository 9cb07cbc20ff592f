"""Checks convolutions. x, w and y must be those of one forward convolution, whichever of them is written."""

from hlod_compiler.hlo.attributes import Window
from hlod_compiler.hlo.conventions import CONVOLUTION
from hlod_compiler.hlo.rules.reductions import convolution_result
from hlod_compiler.hlo.shapes import Shape
from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.library_ops.convolution import CONVOLUTIONS, Convolution, read_convolution
from hlod_compiler.lowering.verify.checks import Check, expect, expect_aliasing, expect_exactly
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require


def _convolution(op: Op) -> None:
    convolution = read_convolution(op)
    require(op.attrs.get("batch_group_count", 1) == 1, "cuDNN has no batch groups: use feature_group_count")
    _check_window(convolution.window)
    _check_sizes(convolution, op.attrs.get("feature_group_count", 1))
    x, w, y, written, bias, side_input, *_ = convolution
    if bias:
        features = y.shape.dims[convolution.labels.output.index("f")]
        expect("the bias", shape_of(bias), Shape(y.shape.dtype, (features,)))
        require(x.shape.size and w.shape.size, "a fused convolution cannot have an empty input or filter")
    if side_input:
        expect_exactly("the side input", shape_of(side_input), shape_of(y.buffer))
    read = [tensor.buffer for tensor in (x, w, y) if tensor is not written]
    expect_aliasing(CONVOLUTION, [*read, *filter(None, (bias, side_input))], [written.buffer])


def _check_window(window: Window) -> None:
    for part in window:
        require(part.low == part.high >= 0, f"cuDNN pads both ends alike, and not by {part.low} and {part.high}")
        require(part.base_dilation == 1, "cuDNN has no lhs_dilate: a backward-input convolution does that")
        require(part.reversed == window[0].reversed, "cuDNN reverses all of a window's dimensions, or none")


def _check_sizes(convolution: Convolution, groups: int) -> None:
    x, w, y = convolution.x, convolution.w, convolution.y
    both = f"the {x.name} {x.shape} and the {w.name} {w.shape}"
    require(x.shape.dtype == w.shape.dtype, f"{both} must have one type")
    try:
        dims = convolution_result(x.shape.dims, w.shape.dims, convolution.labels, convolution.window, groups, 1)
    except Fault as fault:
        raise Fault(f"{both} disagree: {fault}") from None
    expect(f"with {both}, the {y.name}", y.shape, Shape(x.shape.dtype, dims))


CHECKS: dict[str, Check] = dict.fromkeys(CONVOLUTIONS, _convolution)
