"""Maps HLO's element types and reductions to NCCL's."""

from hlod_compiler.hlo.shapes import REAL_PART

_TYPES = {
    **{f"s{bits}": f"ncclInt{bits}" for bits in (8, 32, 64)},
    **{f"u{bits}": f"ncclUint{bits}" for bits in (8, 32, 64)},
    **{f"f{bits}": f"ncclFloat{bits}" for bits in (16, 32, 64)},
    "bf16": "ncclBfloat16",
}
_ARITHMETIC = {"add": "ncclSum", "multiply": "ncclProd", "minimum": "ncclMin", "maximum": "ncclMax"}
_LOGIC = dict.fromkeys(("and", "multiply", "minimum"), "ncclMin") | dict.fromkeys(("or", "add", "maximum"), "ncclMax")


def transfer_type(dtype: str) -> str:
    """Returns NCCL's name for an element type. A type that it lacks is moved as bytes."""
    return _TYPES.get(dtype, "ncclUint8")


def reduction(opcode: str | None, dtype: str) -> tuple[str, str] | None:
    """Returns NCCL's names for the type and the reduction, or None if it has no such reduction."""
    if dtype == "pred" and opcode in _LOGIC:
        return _TYPES["u8"], _LOGIC[opcode]
    if dtype in REAL_PART and opcode == "add":
        return _TYPES[REAL_PART[dtype]], _ARITHMETIC[opcode]
    return (_TYPES[dtype], _ARITHMETIC[opcode]) if dtype in _TYPES and opcode in _ARITHMETIC else None
