"""Reads and writes the tensor files of `hlod run`. Their tensors are named as in the API's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import hlod
from hlod._errors import error_of
from hlod._numpy_files import is_numpy, load_arrays, typed
from hlod.cli.session import read_file
from hlod_schemas.executables import Parameter
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import TensorSet
from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import DTYPES, Array

_POSITION = re.compile(r"((infeed|replica\d+)\.)?\d+")


def read_inputs(files: Sequence[str]) -> dict[str, Array]:
    """Returns the arrays of all the files by name. That of an .npy file is named by its position."""
    arrays: dict[str, Array] = {}
    for file in files:
        with _about(file):
            data = read_file(file)
            found = load_arrays(data, str(len(arrays))) if is_numpy(data) else load_tensors(data).arrays
            if repeated := arrays.keys() & found.keys():
                raise Failure.of(ErrorCode.INVALID_INPUTS, f"another file has the tensor {min(repeated)!r:.100}")
        arrays |= found
    return arrays


def run_fields(files: Sequence[str], arrays: Mapping[str, Array], parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Turns the files' arrays into keywords for `Executable.run`."""
    positions = {each.name: str(number) for number, each in enumerate(parameters)}
    dtypes = {str(number): DTYPES[each.dtype] for number, each in enumerate(parameters)}
    by_position: dict[str, Array] = {}
    with _about(", ".join(files)):
        for name, array in arrays.items():
            position = name.removeprefix("arr_")  # as `numpy.savez` names those without a keyword
            if not _POSITION.fullmatch(position):
                position = positions.get(name, name)
            if position in by_position:
                raise Failure.of(ErrorCode.INVALID_INPUTS, f"two tensors are given for the parameter {position}")
            number = position.partition(".")[2] if position.startswith("replica") else position
            by_position[position] = typed(name, array, dtypes.get(number))
        given = TensorSet.from_named(by_position, "infeed")
    return {"inputs": given.plain, "replica_inputs": given.by_replica, "infeed": given.feed}


@contextmanager
def _about(file: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise error_of(ErrorCode.INVALID_INPUTS.problem(f"{file}: {failure}")) from None


def named_results(result: hlod.Result) -> dict[str, Array]:
    plain = () if result.replica_outputs else result.outputs
    return dict(TensorSet(plain, result.replica_outputs, result.outfeed).named("outfeed"))


def of_result(result: hlod.Result) -> bytes:
    return dump_tensors(named_results(result))
