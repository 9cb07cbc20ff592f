"""Reads a serialised HloModuleProto, or an HloProto around one."""

from typing import Any

from jaxlib._hlo import HloModule, HloPrintOptions, HloSharding

from hlod_compiler.frontends.detection import proto_in
from hlod_compiler.frontends.translation import Request, Translation, check_sizes, refusal


def convert(request: Request) -> Translation:
    check_sizes(request.sizes, ())
    if (proto := proto_in(request.data)) is None:
        raise refusal("this is not a whole HloModuleProto or HloProto in binary form")
    try:
        module = HloModule.from_serialized_hlo_module_proto(bytes(proto))
        return Translation(text_of(module, num_partitions=_partitions(module)))
    except (RuntimeError, ValueError) as error:
        raise refusal(f"XLA cannot read this HloModuleProto: {error}") from None


def text_of(module: Any, **counts: int) -> str:
    """Prints one of jaxlib's HloModules with all its constants' values, and adds the counts to its header."""
    options = HloPrintOptions.short_parsable()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    header, _, body = str(module.to_string(options)).partition("\n")
    return header + "".join(f", {name}={count}" for name, count in counts.items() if count != 1) + f"\n{body}"


def _partitions(module: Any) -> int:
    """Counts the devices in the shardings that XLA's partitioner leaves on a module. A proto holds no such number."""
    stated = filter(None, (module.spmd_output_sharding, *(module.spmd_parameters_shardings or ())))
    shardings = (HloSharding.from_proto(leaf) for each in stated for leaf in each.tuple_shardings or [each])
    return max((each.num_devices() for each in shardings if each.is_tiled()), default=1)
