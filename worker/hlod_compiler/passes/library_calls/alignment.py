"""Pads a matrix product whose rows do not start on 16-byte boundaries.

cuBLAS's fast kernels need that alignment. Without it, a product with GPT-2's 50,257 columns takes five times as long on
an H100. Only a size that is some array's minor dimension matters, since every stride is a multiple of that one.
"""

import math

from hlod_compiler.hlo import build
from hlod_compiler.hlo.attributes import GemmConfig, Padding, Slice
from hlod_compiler.hlo.custom_calls import GEMM, GEMM_EPILOGUE
from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.hlo.ops import ELEMENTAL
from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape, pick
from hlod_compiler.passes.library_calls.element_types import HALVES
from hlod_compiler.passes.library_calls.padded_regions import work_on_padded_arrays
from hlod_ir.diagnostics import NOWHERE
from hlod_targets import Target

_UNALIGNED_BANDWIDTH, _UNALIGNED_RATE = 1 / 3, 1 / 7  # the share of each that an unaligned product reached on an H100

Sizes = dict[str, int]  # of b, m, n and k


def pad_products(computation: Computation, target: Target) -> None:
    products = [(op, sizes) for op in computation.find("custom-call") if (sizes := _padded_sizes(op, target))]
    if not products:
        return
    users, known = computation.users(), set(computation.instructions())
    pads: list[Instruction] = []
    slices: list[Instruction] = []
    for product, sizes in products:
        operands = [
            _padded(x, names, sizes, pads)
            for x, names in zip(product.operands, _dimension_names(product), strict=False)
        ]
        dims = tuple(sizes[name] for name in _result_names(product))
        call = product.copy(operands, product.shape._replace(dims=dims))
        result = _in_memory_order(call)
        if dims != product.dims:
            limits = pick(product.dims, product.shape.minor_to_major[::-1])
            result = build.op("slice", result, slice=tuple(Slice(0, limit) for limit in limits))
        # A result that is not row-major is only ever read through a bitcast.
        for old in users[product] if product.shape.layout else [product]:
            new = build.op("reshape", result, shape=old.shape.plain)
            old.become(build.op("bitcast", new, shape=old.shape) if old.shape.layout else new)
        slices += [result] if dims != product.dims else []
        for made in postorder([result], known):
            known.add(made)
            made.location = product.location if made.location is NOWHERE else made.location
    work_on_padded_arrays(computation, slices, pads)


def _padded_sizes(op: Instruction, target: Target) -> Sizes | None:
    """Returns a product's padded sizes, or None unless it is our own call for the tensor cores and padding it pays."""
    if op.attrs.get("custom_call_target") not in (GEMM, GEMM_EPILOGUE) or op.attrs["operand_layout_constraints"]:
        return None
    dtype = op.operands[0].dtype
    if dtype not in HALVES and (dtype != "f32" or "highest" in op.attrs["backend_config"].precision):
        return None
    arrays = [*zip(op.operands, _dimension_names(op), strict=False), (op, _result_names(op))]
    sizes = {name: size for x, names in arrays for name, size in zip(names, x.dims, strict=True)}
    multiple = target.vector_bytes // ELEMENT_TYPES[dtype].nbytes
    minor = {names[x.shape.minor_to_major[0]] for x, names in arrays}
    padded = {name: size + -size % multiple * (name in minor) for name, size in sizes.items()}
    if padded == sizes or 1 in (sizes["m"], sizes["n"]) or max(padded.values()) >= 1 << 31:
        return None
    return padded if _pays(arrays, sizes, padded, target) else None


def _pays(arrays: list[tuple[Instruction, str]], sizes: Sizes, padded: Sizes, target: Target) -> bool:
    def nbytes(x: Instruction, names: str, sizes: Sizes) -> int:
        return math.prod(sizes[name] for name in names) * ELEMENT_TYPES[x.dtype].nbytes

    def seconds(sizes: Sizes, bandwidth: float, rate: float) -> float:
        return max(sum(nbytes(*array, sizes) for array in arrays) / bandwidth, 2 * math.prod(sizes.values()) / rate)

    rate = target.rates.half if arrays[0][0].dtype in HALVES else target.rates.tf32
    # An operand that a kernel writes anyway is padded by that kernel, and the result is cut by its readers.
    copied = [x for x, names in arrays[:-1] if nbytes(x, names, padded) != x.shape.nbytes and not _is_computed(x)]
    copying = sum(2 * x.shape.nbytes / target.bandwidth + target.launch_seconds for x in copied) + target.launch_seconds
    before = seconds(sizes, target.bandwidth * _UNALIGNED_BANDWIDTH, rate * _UNALIGNED_RATE)
    return seconds(padded, target.bandwidth, rate) + copying < before


def _is_computed(x: Instruction) -> bool:
    while x.opcode in ("bitcast", "reshape"):
        x = x.operands[0]
    return x.opcode in ELEMENTAL and x.opcode != "constant"


def _dimension_names(product: Instruction) -> list[str]:
    """Names each dimension of each operand by the product's size that it has: b, m, n or k."""
    config: GemmConfig = product.attrs["backend_config"]
    numbers = config.dimensions

    def of(x: Instruction, batch: tuple[int, ...], contracting: tuple[int, ...], free: str) -> str:
        return "".join("b" if d in batch else "k" if d in contracting else free for d in range(x.shape.rank))

    lhs = of(product.operands[0], numbers.lhs_batch, numbers.lhs_contracting, "m")
    rhs = of(product.operands[1], numbers.rhs_batch, numbers.rhs_contracting, "n")
    return [lhs, rhs, *[_result_names(product)] * bool(config.beta), "n"]


def _result_names(product: Instruction) -> str:
    return "bmn"[-product.shape.rank :]


def _padded(x: Instruction, names: str, sizes: Sizes, pads: list[Instruction]) -> Instruction:
    dims, order = tuple(sizes[name] for name in names), x.shape.minor_to_major[::-1]
    if dims == x.dims:
        return x
    padding = {place: Padding(0, dims[d] - x.dims[d]) for place, d in enumerate(order)}
    pads.append(build.pad(_in_memory_order(x), build.constant(x.dtype, 0), padding))
    return build.op("bitcast", pads[-1], shape=x.shape._replace(dims=dims)) if x.shape.layout else pads[-1]


def _in_memory_order(x: Instruction) -> Instruction:
    """Gives the same bytes as a row-major array, by a reshape if it can, since a bitcast does not fuse."""
    dims = pick(x.dims, x.shape.minor_to_major[::-1])
    source = x.operands[0] if x.opcode == "bitcast" else x
    return (
        build.op("bitcast", source, shape=Shape(x.dtype, dims)) if source.shape.layout else build.reshape(source, dims)
    )
