"""Lists the front ends, by the values of the option `language`."""

from typing import NamedTuple


class FrontEnd(NamedTuple):
    name: str  # in messages
    module: str  # in this package. Its `convert` takes a Request and gives a Translation
    needs: tuple[str, ...]  # packages of the extra `stablehlo`


FRONT_ENDS = {
    "stablehlo": FrontEnd("StableHLO", "stablehlo", ("jaxlib",)),
    "jax_export": FrontEnd("jax.export file", "exports", ("jax", "jaxlib", "flatbuffers")),
    "proto": FrontEnd("HloModuleProto", "protos", ("jaxlib",)),
}
