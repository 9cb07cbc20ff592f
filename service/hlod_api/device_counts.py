"""Tells how many devices a run needs, from a request that the API neither compiles nor decodes."""

import re

from hlod_schemas.executables import CompileRequest
from hlod_schemas.runs import RunTensors

_REPLICA_TENSOR = re.compile(rb'"replica(\d{1,9})\.')
_LONGEST_HEADER = 1 << 20
# Each of these is in a module for several devices, as HLO or as MLIR.
_SEVERAL_DEVICES = (
    *("replica_count=", "num_partitions=", "ToGlobalShape", "SPMDShardToFullShape"),
    *("hlod.replicas", "sdy.manual_computation", "replica_groups"),
)


def replicas_given(fields: RunTensors, tensor_file: bytes = b"") -> int:
    """Returns how many replicas have inputs, in the request's fields or in its safetensors file."""
    header = tensor_file[8 : 8 + min(int.from_bytes(tensor_file[:8], "little"), _LONGEST_HEADER)]
    return max(1, len(fields.replica_inputs or ()), *(int(number) + 1 for number in _REPLICA_TENSOR.findall(header)))


def may_need_several(request: CompileRequest) -> bool:
    """Says whether a module may be for several devices. Only the compiler can tell for certain, and how many."""
    return request.source_b64 is not None or any(sign in request.source for sign in _SEVERAL_DEVICES)
