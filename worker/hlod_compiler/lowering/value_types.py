"""Converts between HLO's shapes and MLIR's types."""

from functools import lru_cache

from hlod_compiler.hlo.shapes import ELEMENT_TYPES, Shape
from hlod_ir.diagnostics import Fault
from hlod_ir.types import Type, memref, order_of, tensor

_DTYPES = {element.mlir: name for name, element in ELEMENT_TYPES.items()}


@lru_cache(4096)
def tensor_of(shape: Shape) -> Type:
    return tensor(shape.dims, ELEMENT_TYPES[shape.dtype].mlir)


@lru_cache(4096)
def memref_of(shape: Shape) -> Type:
    return memref(shape.dims, ELEMENT_TYPES[shape.dtype].mlir, shape.strides if shape.layout else None)


@lru_cache(4096)
def shape_of_type(type: Type) -> Shape:
    if type.kind not in ("tensor", "memref") or type.element not in _DTYPES:
        raise Fault(f"{type} is not an array of one of HLO's element types")
    shape = Shape(_DTYPES[type.element], type.shape)
    return shape.with_layout(order_of(type.shape, type.strides)) if type.strides else shape
