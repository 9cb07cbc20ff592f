"""Reads LMHLO's five convolution ops."""

from typing import NamedTuple

from hlod_compiler.hlo.attributes import DimLabels, Window, WindowDimension
from hlod_compiler.hlo.rules.reductions import check_labels
from hlod_compiler.hlo.shapes import Shape, pick
from hlod_compiler.lowering.fields import integer_list, integers, laid_out, rows, shape_of
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import require
from hlod_ir.dialects import operands_of

# The operands that are the x, w and y of the forward convolution.
CONVOLUTIONS = {
    "lmhlo_gpu.conv_forward": ("input", "filter", "output"),
    "lmhlo_gpu.conv_backwardinput": ("d_input", "filter", "d_output"),
    "lmhlo_gpu.conv_backwardfilter": ("input", "d_filter", "d_output"),
    "lmhlo_gpu.conv_forward_fused": ("input", "filter", "output"),
    "lmhlo_gpu.conv_forward_fused_with_side_input": ("input", "filter", "output"),
}


class ConvolutionOperand(NamedTuple):
    name: str
    buffer: Value
    shape: Shape  # with the layout that the backend_config gives it, which overrides the buffer's


class Convolution(NamedTuple):
    x: ConvolutionOperand
    w: ConvolutionOperand
    y: ConvolutionOperand
    written: ConvolutionOperand
    bias: Value | None
    side_input: Value | None
    scratch: Value
    labels: DimLabels
    window: Window


def read_convolution(op: Op) -> Convolution:
    operands = operands_of(op)
    first, second, *_, written, _ = operands
    tensors = {
        name: _tensor(op, name, operands[name], f"{position}_layout")
        for name, position in ((first, "operand_0"), (second, "operand_1"), (written, "result"))
    }
    x, w, y = (tensors[name] for name in CONVOLUTIONS[op.name])
    numbers = op.attrs["dimension_numbers"]
    labels = DimLabels(numbers.input, numbers.kernel, numbers.output)
    check_labels(labels, (x.shape.rank, w.shape.rank, y.shape.rank))
    require(3 <= x.shape.rank <= 5, f"cuDNN takes 1 to 3 spatial dimensions, not {x.shape.rank - 2}")
    window = _window(op, pick(w.shape.dims, labels.orders()[1][2:]))
    bias, side_input = operands.get("bias"), operands.get("side_input")
    return Convolution(x, w, y, tensors[written], bias, side_input, operands["scratch"], labels, window)


def _tensor(op: Op, name: str, buffer: Value, field: str) -> ConvolutionOperand:
    layout, shape = integer_list(op.attrs["backend_config"], field), shape_of(buffer)
    return ConvolutionOperand(name, buffer, laid_out(shape, layout, field) if layout else shape)


def _window(op: Op, taps: tuple[int, ...]) -> Window:
    def each(name: str, default: int) -> tuple[int, ...]:
        values = integers(op, name) if name in op.attrs else (default,) * len(taps)
        require(len(values) == len(taps), f"{name} has {len(values)} entries for {len(taps)} spatial dimensions")
        return values

    padding = rows(op, "padding") if "padding" in op.attrs else ((0, 0),) * len(taps)
    require([len(ends) for ends in padding] == [2] * len(taps), f"pad must cover {len(taps)} spatial dimensions")
    lows, highs = zip(*padding, strict=True)
    reversal = [bool(flag) for flag in each("window_reversal", 0)]
    dilations = each("lhs_dilation", 1), each("rhs_dilation", 1)
    parts = zip(taps, each("window_strides", 1), lows, highs, *dilations, reversal, strict=True)
    return tuple(map(WindowDimension._make, parts))
