"""Rewrites batch normalisation as reductions and elementwise ops, in f32 or wider."""

from hlod_compiler.hlo import build
from hlod_compiler.hlo.build import apply
from hlod_compiler.hlo.graph import Instruction
from hlod_compiler.hlo.shapes import other_dimensions
from hlod_compiler.passes.rewrite import Rule


class _Features:
    def __init__(self, op: Instruction) -> None:
        self.op, self.dimension, self.dims = op, op.attrs["feature_index"], op.operands[0].dims
        dtype = "f64" if op.operands[0].dtype == "f64" else "f32"
        self.operands = [build.convert(operand, dtype) for operand in op.operands]

    def spread(self, per_feature: Instruction) -> Instruction:
        return build.broadcast(per_feature, self.dims, [self.dimension])

    def total(self, x: Instruction) -> Instruction:
        return build.total(x, other_dimensions(len(self.dims), [self.dimension]))

    def averaged(self, total: Instruction) -> Instruction:
        return apply("divide", total, self.op.operands[0].shape.size // max(total.shape.size, 1))

    def inverse_deviation(self, variance: Instruction) -> Instruction:
        return apply("rsqrt", apply("add", variance, self.op.attrs["epsilon"]))

    def normalized(self, centred: Instruction, variance: Instruction) -> Instruction:
        scale, offset = self.operands[1:3]
        factor = self.spread(apply("multiply", scale, self.inverse_deviation(variance)))
        return apply("add", apply("multiply", centred, factor), self.spread(offset))

    def results(self, *values: Instruction) -> Instruction:
        dtypes = (shape.dtype for shape in self.op.shape.leaves())
        return build.assemble(self.op.shape, map(build.convert, values, dtypes))


def _inference(op: Instruction) -> Instruction:
    features = _Features(op)
    x, _, _, mean, variance = features.operands
    return features.results(features.normalized(apply("subtract", x, features.spread(mean)), variance))


def _training(op: Instruction) -> Instruction:
    features = _Features(op)
    x = features.operands[0]
    mean = features.averaged(features.total(x))
    centred = apply("subtract", x, features.spread(mean))
    variance = features.averaged(features.total(apply("multiply", centred, centred)))
    return features.results(features.normalized(centred, variance), mean, variance)


def _gradient(op: Instruction) -> Instruction:
    features = _Features(op)
    x, scale, mean, variance, gradient = features.operands
    inverse_deviation = features.inverse_deviation(variance)
    standard = apply("multiply", apply("subtract", x, features.spread(mean)), features.spread(inverse_deviation))
    of_scale, of_offset = features.total(apply("multiply", gradient, standard)), features.total(gradient)
    centred = apply("subtract", gradient, features.spread(features.averaged(of_offset)))
    residual = apply("subtract", centred, apply("multiply", standard, features.spread(features.averaged(of_scale))))
    of_x = apply("multiply", residual, features.spread(apply("multiply", scale, inverse_deviation)))
    return features.results(of_x, of_scale, of_offset)


RULES: dict[str, Rule] = {
    "batch-norm-inference": _inference,
    "batch-norm-training": _training,
    "batch-norm-grad": _gradient,
}
