"""Tells a source's language from its bytes, with no help from jaxlib."""

import re
import struct

from hlod_compiler.frontends import protos

MLIR_MAGIC = b"ML\xefR"

_SPACE = rb"(?:\xef\xbb\xbf)?(?:\s|//[^\n]*+)*+"
_HLO = re.compile(_SPACE + rb"HloModule\s")
_MLIR = re.compile(
    _SPACE + rb'([#!][\w$.]+\s*=|module\s*(@|\{|attributes\b)|func\.func\s|"(builtin|func|vhlo)\.|vhlo\.)'
)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ON_TENSORS = re.compile(rb"\b(stablehlo|chlo|vhlo)\.")


def language_of(data: bytes) -> str:
    """Names the language. What is in none is called `hlo`, whose reader then says what is wrong with it."""
    if data.startswith(MLIR_MAGIC):
        return "stablehlo"
    if _HLO.match(data):
        return "hlo"
    if _CONTROL_CHARACTER.search(data):
        if is_export(data):
            return "jax_export"
        if protos.module_in(data) is not None:
            return "proto"
    if _MLIR.match(data) and (_ON_TENSORS.search(data) or not (b"lmhlo" in data or b"memref<" in data)):
        return "stablehlo"
    return "hlo"


def is_export(data: bytes) -> bool:
    """Says whether this is a FlatBuffer that holds MLIR bytecode. An export has no magic number of its own."""
    try:
        (table,) = struct.unpack_from("<I", data)
        (back_to_fields,) = struct.unpack_from("<i", data, table)
    except struct.error:
        return False
    return table % 4 == 0 and 4 <= table - back_to_fields < len(data) and MLIR_MAGIC in data
