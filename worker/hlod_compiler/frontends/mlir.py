"""Parses StableHLO with jaxlib's MLIR, and remembers where each op came from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from hlod_compiler.frontends.detection import MLIR_MAGIC
from hlod_compiler.frontends.translation import OP_FILE, refusal, shortened
from hlod_compiler.options import Limits
from hlod_ir.diagnostics import NOWHERE, Faults, InvalidModule, Location

_TEXT_FILE = "-"  # what MLIR calls a text that it is given
_PLACE_IN_TEXT = re.compile(rf'loc\("{_TEXT_FILE}":([1-9]\d*):(\d+)')
_STRING_OR_COMMENT = rb'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*+'
_LOC = re.compile(_STRING_OR_COMMENT + rb"|(?P<is_value>=\s*+)?(?<![\w#%@$.])(?P<loc>loc)\s*+\(")
_PARENTHESIS = re.compile(_STRING_OR_COMMENT + rb"|[()]")
_NOT_NESTING = re.compile(_STRING_OR_COMMENT + rb"|->|>=|<=")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<>}])"))
_PRODUCER = re.compile(rb"StableHLO_v([\d.]{1,20})")
_RESOURCE = re.compile(rb'[{,]\s*+([\w$.]++|"[^"\n]*+")\s*+:\s*+"0x\w{8}(\w*+)"')  # after its alignment
_USE_OF_RESOURCE = re.compile(rb"dense_resource<([^<>\n]++)>")
_VHLO_TEXT = re.compile(rb"\bvhlo\.func")


@contextmanager
def context() -> Iterator[None]:
    """Enters an MLIR context that has the dialects which JAX writes."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as fresh, ir.Location.unknown():
        fresh.enable_multithreading(False)
        fresh.append_dialect_registry(registry)
        fresh.load_all_available_dialects()
        for register in (sdy, chlo, stablehlo):
            register.register_dialect(fresh)
        mhlo.register_mhlo_dialect(fresh)
        yield


def parse(data: bytes, limits: Limits) -> tuple[Any, list[Location]]:
    """Parses text or bytecode. It returns the module, whose locations are now lines of OP_FILE, and their origins.

    No location of the caller's is left in it, since jaxlib opens the files that they name, to quote them in errors.
    """
    if data.startswith(MLIR_MAGIC):
        module, plain = _from_bytecode(data), None
    else:
        module, plain = _from_text(data.removeprefix(b"\xef\xbb\xbf"), limits)
    ops, origins = operations(module), list[Location]()
    if len(ops) > limits.instructions:
        raise refusal(f"the module is over the limit of {limits.instructions} instructions")
    places = operations(plain) if plain else [None] * len(ops)
    for op, place in zip(ops, places, strict=True):
        origin = _in_text(place.location) if place else NOWHERE
        origins.append(origin._replace(source=_source(op.location)))
        op.location = numbered = ir.Location.file(OP_FILE, len(origins), 1)
        for argument in (each for region in op.regions for block in region for each in block.arguments):
            is_named = isinstance(argument.location, ir.NameLoc)
            argument.set_location(ir.Location.name(argument.location.name_str, numbered) if is_named else numbered)
    return module, origins


def operations(module: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(file := BytesIO())
    return file.getvalue()


def _from_text(text: bytes, limits: Limits) -> tuple[Any, Any]:
    """Returns the module, and the same module with each op's place in the text as its location."""
    _check_nesting(text, limits.nesting)
    text = _with_resources_inline(text)
    plain = _parsed(blanked := _without_locations(text))
    module = plain if blanked == text else _parsed(text)
    if _VHLO_TEXT.search(text):
        return _from_bytecode(bytecode(module)), None
    return module, plain


def _parsed(text: bytes) -> Any:
    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        faults = Faults()
        for each in error.error_diagnostics:
            faults.add(_in_text(each.location), shortened(each.message))
        raise InvalidModule(faults.found) if faults.found else refusal("this is not StableHLO") from None
    except UnicodeError:
        raise refusal("this is neither StableHLO bytecode nor UTF-8 text") from None


def _from_bytecode(data: bytes) -> Any:
    reasons = []

    def note(diagnostic: Any) -> bool:
        reasons.append(diagnostic.message)
        return True

    with ir.Context.current.attach_diagnostic_handler(note):
        try:
            return stablehlo.deserialize_portable_artifact(ir.Context.current, data)
        except ValueError:
            pass
    reason = shortened(reasons[0]) if reasons else "it is damaged"
    known, producer = stablehlo.get_current_version(), _PRODUCER.search(data, 0, 64)
    if producer and _numbers(version := producer[1].decode()) > _numbers(known):
        reason += f". It is of version {version}, and hlod reads up to {known}: serialise it for that version"
    raise refusal(f"this StableHLO bytecode cannot be read: {reason}")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part]


def _check_nesting(text: bytes, limit: int) -> None:
    """Refuses deep brackets, on which MLIR's parser would overflow the stack."""
    brackets = np.frombuffer(_NOT_NESTING.sub(b"", text).translate(None, _NOT_BRACKETS), np.uint8)
    steps = np.where(np.isin(brackets, list(b"([{<")), np.int8(1), np.int8(-1))
    if steps.cumsum(dtype=np.int32).max(initial=0) > limit:
        raise refusal(f"nesting is deeper than the limit of {limit}")


def _with_resources_inline(text: bytes) -> bytes:
    """Writes each `dense_resource`, as torch-mlir prints weights, as a `dense` constant, which is all XLA takes."""
    ops, _, section = text.partition(b"{-#") if b"dense_resource<" in text else (text, b"", b"")
    inline = {name: b'dense<"0x%b">' % digits for name, digits in _RESOURCE.findall(section)}
    return _USE_OF_RESOURCE.sub(lambda use: inline.get(use[1], use[0]), ops) if inline else text


def _without_locations(text: bytes) -> bytes:
    """Blanks each `loc(...)` that trails an op or an argument. MLIR then gives them their own lines and columns."""
    if b"loc" not in text:
        return text
    blanked, position = bytearray(text), 0
    while found := _LOC.search(text, position):
        position, depth = found.end(), 1 if found["loc"] else 0
        while depth and (piece := _PARENTHESIS.search(text, position)):
            position, depth = piece.end(), depth + (piece[0] == b"(") - (piece[0] == b")")
        if depth:
            break
        if found["loc"] and not found["is_value"]:
            blanked[found.start() : position] = re.sub(rb"[^\n]", b" ", text[found.start() : position])
    return bytes(blanked)


def _in_text(location: Any) -> Location:
    found = _PLACE_IN_TEXT.match(str(location))
    return Location(int(found[1]), int(found[2])) if found else NOWHERE


def _source(location: Any) -> str | None:
    """Returns the innermost `file:line` of the program that made an op."""
    while not isinstance(location, ir.FileLineColLoc):
        if isinstance(location, ir.NameLoc):
            location = location.child_loc
        elif isinstance(location, ir.CallSiteLoc):
            location = location.callee
        elif isinstance(location, ir.FusedLoc) and location.locations:
            location = location.locations[0]
        else:
            return None
    return None if location.filename == _TEXT_FILE else f"{location.filename}:{location.start_line}"
