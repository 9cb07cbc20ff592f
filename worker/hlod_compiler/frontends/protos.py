"""Reads a serialised HloModuleProto, or an HloProto around one."""

from typing import Any

from jaxlib._hlo import HloModule, HloPrintOptions

from hlod_compiler.frontends.detection import proto_in
from hlod_compiler.frontends.translation import Request, Translation, check_sizes, refusal


def convert(request: Request) -> Translation:
    check_sizes(request.sizes, ())
    if (proto := proto_in(request.data)) is None:
        raise refusal("this is not a whole HloModuleProto or HloProto in binary form")
    try:
        return Translation(text_of(HloModule.from_serialized_hlo_module_proto(bytes(proto))))
    except (RuntimeError, ValueError) as error:
        raise refusal(f"XLA cannot read this HloModuleProto: {error}") from None


def text_of(module: Any) -> str:
    """Prints one of jaxlib's HloModules with all its constants' values."""
    options = HloPrintOptions.short_parsable()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    return str(module.to_string(options))
