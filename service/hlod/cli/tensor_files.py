"""Reads and writes the safetensors files of `hlod run`. Their tensors are named as in the API's."""

from typing import Any

import hlod
from hlod._errors import error_of
from hlod.cli.session import read_file
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import TensorSet
from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import Array


def run_fields(inputs: str | None) -> dict[str, Any]:
    """Turns the value of `--inputs` into keywords for `Executable.run`."""
    if inputs is None or inputs == "random":
        return {"inputs": inputs or ()}
    try:
        given = TensorSet.from_named(load_tensors(read_file(inputs)).arrays, "infeed")
    except Failure as failure:
        raise error_of(ErrorCode.INVALID_INPUTS.problem(f"{inputs}: {failure}")) from None
    return {"inputs": given.plain, "replica_inputs": given.by_replica, "infeed": given.feed}


def named_results(result: hlod.Result) -> dict[str, Array]:
    plain = () if result.replica_outputs else result.outputs
    return dict(TensorSet(plain, result.replica_outputs, result.outfeed).named("outfeed"))


def of_result(result: hlod.Result) -> bytes:
    return dump_tensors(named_results(result))
