"""Defines how a request gives its module: its language, its symbolic sizes and its bytes.

`hlod compile` checks its flags with this, so it does not import pydantic.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any, Literal

Language = Literal["auto", "hlo", "lmhlo", "stablehlo", "proto", "jax_export"]

MAX_ENTRY_LENGTH = 1024

_SIZE = re.compile(r"\s*([A-Za-z_][\w.]{0,99})\s*=\s*(\d{1,14})\s*", re.ASCII)
_MOST_SIZES = 10_000


def parse_sizes(text: str) -> dict[str, int]:
    found = [_SIZE.fullmatch(each) for each in text.split(",", _MOST_SIZES)] if text.strip() else []
    sizes = {each[1]: int(each[2]) for each in found if each}
    if len(sizes) < len(found):
        raise ValueError("give each name once, with a whole number, such as b=8,n=128")
    return sizes


def canonical_sizes(value: Any) -> Any:
    if isinstance(value, Mapping):
        value = ",".join(f"{name}={size}" for name, size in value.items())
    if not isinstance(value, str):
        return value
    return ",".join(f"{name}={size}" for name, size in sorted(parse_sizes(value).items()))


def source_of(fields: Mapping[str, Any]) -> bytes:
    """Returns the module in a request's JSON."""
    if fields.get("source_b64") is None:
        return str(fields["source"]).encode()
    try:
        return base64.b64decode("".join(fields["source_b64"].split()), validate=True)
    except ValueError:
        from hlod_schemas.problems import ErrorCode, Failure

        raise Failure.of(ErrorCode.INVALID_REQUEST, "source_b64: this is not base64") from None
