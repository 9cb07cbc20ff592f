"""Turns a convolution into a cuDNN call, which absorbs the scale, bias, side input and ReLU after a forward one."""

import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import ConvConfig, DimLabels, WindowDimension
from hlod_compiler.hlo.custom_calls import CONV_BACKWARD_FILTER, CONV_FORWARD, CONV_FUSED
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import REAL_PART, Shape, inverse, pick, tuple_of
from hlod_compiler.passes.library_calls.convolution_forms import Form, Ordered, recognise
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.element_types import HALVES, library_types
from hlod_compiler.passes.library_calls.epilogue import Epilogue
from hlod_compiler.passes.library_calls.gemm import dot_to_library
from hlod_targets import HOST

_NO_SCRATCH = Shape("u8", (0,))  # the runtime gives a plan the workspace that it asks for


def convolution_to_library(editor: Editor, convolution: Instruction) -> None:
    if not (types := library_types(convolution)) or not all(x.shape.size for x in (convolution, *convolution.operands)):
        return
    dtype, rank = types[1], len(convolution.attrs["window"])
    form = recognise(convolution, *(build.convert(x, dtype) for x in convolution.operands))
    epilogue = _epilogue(editor, convolution, form)
    supported = 1 <= rank <= 3 and dtype not in REAL_PART
    if _is_pointwise(convolution) and not (supported and epilogue):
        _pointwise_to_library(editor, convolution)
    elif supported:
        result = _call(editor, form, convolution, epilogue)
        last = epilogue.last if epilogue else convolution
        editor.replace(last, build.reshape(build.convert(result, last.dtype), last.dims), convolution)


def _epilogue(editor: Editor, convolution: Instruction, form: Form) -> Epilogue | None:
    """Returns the ops after a convolution that its call can absorb.

    cuDNN's fused engines take neither f64 nor, at any speed, depthwise filters.
    """
    kernel = form.operands[1]
    depthwise = form.groups > 1 and kernel.dims[1] == 1
    if form.target != CONV_FORWARD or depthwise or not convolution.dtype == kernel.array.dtype in (*HALVES, "f32"):
        return None
    dims, d = convolution.dims, form.order[1]
    epilogue = Epilogue(convolution)
    features = math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :])
    in_place = form.order == inverse(_storage_order(form))  # or else a side input would need a transpose
    epilogue.absorb_sums(editor, addend=in_place, features=features)
    epilogue.absorb_activation(editor, gelu=False)
    return epilogue if epilogue.bias or epilogue.activation else None


def _storage_order(form: Form) -> tuple[int, ...]:
    """Chooses the order of the images' dimensions.

    cuDNN wants the channels of all three arrays first, or last. Tensor cores read halves with channels last.
    """
    image = form.operands[0]
    channels_first = tuple(range(len(image.order)))
    if image.order == channels_first and image.array.dtype not in HALVES:
        return channels_first
    return (0, *channels_first[2:], 1)


def _filter_order(form: Form, target: str) -> tuple[int, ...]:
    """Chooses the order of the filter's dimensions.

    It is that of the images, except that the host also reads HWIO, which is how JAX and TensorFlow keep filters.
    """
    stored = _storage_order(form)
    given = form.order if form.target == CONV_BACKWARD_FILTER else form.operands[1].order
    hwio = (*range(2, len(stored)), 1, 0)
    return hwio if target == HOST and stored[-1] == 1 and inverse(given) == hwio else stored


def _call(editor: Editor, form: Form, convolution: Instruction, epilogue: Epilogue | None) -> Instruction:
    """Makes the cuDNN call, and gives its result with the convolution's dimensions."""
    image, kernel = _storage_order(form), _filter_order(form, editor.options.target)
    second, stored = (image, kernel) if form.target == CONV_BACKWARD_FILTER else (kernel, image)
    operands = [form.operands[0].stored_as(image), form.operands[1].stored_as(second)]
    shape, target, config = Shape(operands[0].dtype, pick(form.dims, stored)), form.target, ConvConfig()
    if epilogue:
        operands.append(epilogue.bias_or_zeros(form.dims[1]))
        if epilogue.addend:
            operands.append(build.reshape(epilogue.addend, shape.dims))
        scales = float(epilogue.scale), float(epilogue.addend_scale)
        target, config = CONV_FUSED, ConvConfig(*scales, relu=bool(epilogue.activation))
    call = build.op(
        "custom-call",
        *operands,
        shape=tuple_of((shape, _NO_SCRATCH)),
        custom_call_target=target,
        backend_config=config,
        dim_labels=DimLabels(_labels("bf", image), _labels("oi", kernel), _labels("bf", image)),
        window=form.window,
        feature_group_count=form.groups,
        operand_precision=editor.precision(convolution)[:1] * len(operands),
    )
    result = Ordered(build.element(call, 0), inverse(stored))
    return (result.padded(form.trim) if form.trim else result).stored_as(inverse(form.order))


def _labels(leading: str, order: tuple[int, ...]) -> str:
    return "".join(f"{leading}012"[d] for d in order)


def _is_pointwise(convolution: Instruction) -> bool:
    """Says whether a convolution is just a matrix product over features that are the minor dimension."""
    attrs = convolution.attrs
    ungrouped = attrs["feature_group_count"] == attrs["batch_group_count"] == 1
    minor = attrs["dim_labels"].input[-1] == attrs["dim_labels"].output[-1] == "f"
    return ungrouped and minor and all(part == WindowDimension() for part in attrs["window"])


def _pointwise_to_library(editor: Editor, convolution: Instruction) -> None:
    """Turns a 1x1 convolution into a GEMM.

    cuBLAS reads the filter in either order, where cuDNN would need it transposed.
    """
    (lhs, rhs), (input_order, kernel_order, order) = convolution.operands, convolution.attrs["dim_labels"].orders()
    image = build.transpose(lhs, pick(input_order, inverse(order)))
    matrix_order = sorted(kernel_order[:2])
    matrix = build.reshape(rhs, pick(rhs.dims, matrix_order))
    dot = build.op(
        "dot",
        image,
        matrix,
        shape=convolution.shape,
        lhs_contracting_dims=(order[1],),
        rhs_contracting_dims=(matrix_order.index(kernel_order[1]),),
        operand_precision=convolution.attrs["operand_precision"],
    )
    editor.replace(convolution, dot, convolution)
    dot_to_library(editor, convolution)
