"""Converts what `jax.export.Exported.serialize` writes to HLO text.

`jax.export.deserialize` is no use here, since it needs the classes of the caller's pytrees.
"""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax._src import core
from jax._src.export import serialization, serialization_generated, shape_poly
from jax._src.interpreters.mlir import dtype_to_ir_type
from jaxlib.mlir import ir

from hlod_compiler.frontends import mlir, stablehlo
from hlod_compiler.frontends.detection import MLIR_MAGIC, is_export
from hlod_compiler.frontends.stablehlo import Parameter
from hlod_compiler.frontends.translation import LARGEST_SIZE, Request, Translation, check_sizes, refusal

_PLATFORMS = ("cuda", "tpu")  # best first. For the others, JAX calls libraries that hlod does not have
_DAMAGED = "this is not a whole jax.export file"


class _Export(NamedTuple):
    module: bytes
    arguments: list[Any]  # JAX's abstract values
    kept: list[int]  # the arguments that the module takes; JAX drops those that it does not use
    platforms: list[str]


def convert(request: Request) -> Translation:
    """Converts an export. Its parameters are all the leaves of its arguments, as `Exported.call` takes them."""
    export = _read(request.data)
    arguments = _sized(export.arguments, request.sizes)
    with mlir.context():
        module, origins = mlir.parse(export.module, request.limits)
        main = stablehlo.entry_of(module, None)
        types, platform = list(main.type.inputs), _platform_index(export.platforms)
        start, tokens_end = int(platform is not None), len(types) - len(export.kept)
        if tokens_end < start or stablehlo.takes_platform_index(main) != (platform is not None):
            raise refusal(_DAMAGED)
        numbers = {argument: number for number, argument in enumerate(export.kept, tokens_end)}
        parameters = [Parameter(types[number], number) for number in range(start, tokens_end)]
        for index, argument in enumerate(arguments):
            tensor = ir.RankedTensorType.get(argument.shape, dtype_to_ir_type(argument.dtype))
            parameters.append(Parameter(tensor, numbers.get(index)))
        return stablehlo.to_hlo(module, origins, stablehlo.set_parameters(main, parameters, platform))


def _read(data: bytes) -> _Export:
    if not is_export(data):
        raise refusal(_DAMAGED)
    try:
        file: Any = serialization_generated.Exported.GetRootAs(data)  # type: ignore[no-untyped-call]
        if file.InAvalsIdxsLength():
            stored = [file.UniqueAvals(int(index)) for index in file.InAvalsIdxsAsNumpy()]
        else:
            stored = [file.InAvals(index) for index in range(min(file.InAvalsLength(), len(data)))]
        scope = shape_poly.SymbolicScope(())
        export = _Export(
            file.MlirModuleSerializedAsNumpy().tobytes(),
            [serialization._deserialize_aval(each, scope=scope, sharding=None) for each in stored],
            [file.ModuleKeptVarIdx(index) for index in range(file.ModuleKeptVarIdxLength())],
            [file.Platforms(index).decode() for index in range(min(file.PlatformsLength(), len(data)))],
        )
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        raise refusal(f"{_DAMAGED}, or it is of a JAX that is too new for hlod") from None
    is_in_order = export.kept == sorted(set(export.kept) & set(range(len(export.arguments))))
    if not (is_in_order and export.module.startswith(MLIR_MAGIC)):
        raise refusal(_DAMAGED)
    return export


def _sized(arguments: list[Any], sizes: Mapping[str, int]) -> list[Any]:
    """Gives the arguments fixed sizes, and turns random keys into the integers that hold them."""
    names = list(shape_poly.all_dim_vars(arguments))
    check_sizes(sizes, names, [each.str_short(True) for each in arguments if not core.is_constant_shape(each.shape)])
    values: list[Any] = [sizes[name] for name in names]
    sized = []
    for argument in arguments:
        try:
            shape = tuple(map(int, core.evaluate_shape(argument.shape, names, *values)))
        except ArithmeticError:
            shape = (-1,)
        if not core.is_constant_shape(argument.shape) and not all(0 <= size <= LARGEST_SIZE for size in shape):
            raise refusal(f"sizes: each size of {argument.str_short(True)} must be from 0 to {LARGEST_SIZE}")
        sized.append(core.physical_aval(argument.update(shape=shape)))
    return sized


def _platform_index(platforms: list[str]) -> int | None:
    """Chooses among the platforms of an export that has several."""
    if len(platforms) < 2:
        return None
    return next((platforms.index(name) for name in _PLATFORMS if name in platforms), 0)
