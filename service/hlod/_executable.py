"""Defines the client's `Executable`, and the `Result` of running one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeVar

from pydantic import PrivateAttr

from hlod._error_mapping import as_client_errors
from hlod._errors import error_of
from hlod._files import write_atomically
from hlod._inputs import Uploaded, as_inputs, in_order
from hlod._service import ContextService
from hlod._source_notes import with_source_notes
from hlod_schemas import executables
from hlod_schemas.executables import LowerOptions, Stage
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import RunOptions, RunReport, TensorSet
from hlod_schemas.tensor_files import REPORT, load_tensors
from hlod_schemas.tensors import Array

T = TypeVar("T")
Inputs = TensorSet[Array | Uploaded]


class ExecutableHandle(Protocol):
    """Reaches an executable's code, which is in a service's store or in a bundle that this process has loaded."""

    def run(self, inputs: Inputs, options: RunOptions) -> bytes:
        """Runs the executable, and returns its result as a safetensors file."""

    def use_in(self, contexts: ContextService, use: Callable[[str], T]) -> T:
        """Calls `use` with an id under which those contexts know the executable."""

    def bundle(self) -> bytes: ...

    def stage(self, stage: Stage) -> str: ...


@dataclass(frozen=True)
class Result:
    """The outputs and the timings of one call of `Executable.run`."""

    outputs: tuple[Array, ...]  # with replicas, those of the first
    replica_outputs: tuple[tuple[Array, ...], ...] | None
    outfeed: tuple[Array, ...]
    device: str
    execute_ms: float  # the median of the timed runs, without transfers
    kernel_ms: dict[str, float]  # with `profile`


class Executable(executables.Executable):
    """A compiled module. It has the fields of the API's executable, and calling it runs it."""

    _handle: ExecutableHandle = PrivateAttr()

    @classmethod
    def _of(cls, description: executables.Executable, handle: ExecutableHandle) -> Self:
        executable = cls(**dict(description))
        executable._handle = handle
        return executable

    def __call__(self, /, *arrays: Any, emulate: bool = False, **named: Any) -> tuple[Array, ...]:
        if named:
            first = {str(each.name): array for each, array in zip(self.parameters, arrays, strict=False)}
            if len(arrays) + len(named) > len(self.parameters) or first.keys() & named.keys():
                raise error_of(ErrorCode.INVALID_INPUTS.problem("there are too many inputs, or one is given twice"))
            return self.run(first | named, emulate=emulate).outputs
        return self.run(arrays, emulate=emulate).outputs

    def run(
        self,
        inputs: Sequence[Any] | Mapping[str, Any] | Literal["random"] = (),
        *,
        emulate: bool = False,
        repeat: int = 1,
        profile: bool = False,
        infeed: Sequence[Any] = (),
        replica_inputs: Sequence[Sequence[Any]] | None = None,
    ) -> Result:
        """Runs the executable on a list of arrays, or on random ones. The keywords are the API's run fields."""
        with as_client_errors():
            options = RunOptions(emulate=emulate, repeat=repeat, profile=profile)
            options.check_target(self.target)
        inputs = in_order(inputs, self) if isinstance(inputs, Mapping) else inputs
        return _result(self._handle.run(self._inputs(inputs, replica_inputs, infeed), options))

    def bundle(self) -> bytes:
        return self._handle.bundle()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the bundle, atomically, with this compile's warnings, names and source lines if it has any."""
        write_atomically(Path(path), with_source_notes(self.bundle(), self.model_dump(mode="json")))

    def ir(self, stage: Stage) -> str:
        """Returns the text of the canonical module at one stage."""
        with as_client_errors():
            return self._handle.stage(LowerOptions(stage=stage).stage)

    def __repr__(self) -> str:
        parameters, results = (", ".join(map(type_text, types)) for types in (self.parameters, self.results))
        return f"<hlod.Executable {self.name}({parameters}) -> ({results}) for {self.target}, id {self.id[:12]}>"

    __str__ = __repr__

    def _inputs(self, plain: Any, by_replica: Sequence[Sequence[Any]] | None, feed: Sequence[Any]) -> Inputs:
        try:
            if not isinstance(plain, list | tuple) and not (isinstance(plain, str) and plain == "random"):
                raise ValueError('the inputs must be a list of arrays, or "random"')
            return TensorSet(
                "random" if isinstance(plain, str) else as_inputs(plain, self.parameters),
                None if by_replica is None else [as_inputs(each, self.parameters) for each in by_replica],
                as_inputs(feed, what="infeed"),
            )
        except ValueError as error:
            raise error_of(ErrorCode.INVALID_INPUTS.problem(str(error))) from None


def type_text(tensor: executables.TensorType) -> str:
    """Writes a tensor's type as HLO does: `f32[2,<=3]`."""
    sizes = ("<=" * (dimension in tensor.dynamic) + str(size) for dimension, size in enumerate(tensor.shape))
    return f"{tensor.dtype}[{','.join(sizes)}]"


@as_client_errors()
def _result(answer: bytes) -> Result:
    arrays, metadata = load_tensors(answer)
    tensors, report = TensorSet.from_named(arrays, "outfeed"), RunReport.model_validate_json(metadata.get(REPORT, ""))
    by_replica = tuple(map(tuple, tensors.by_replica or ()))
    assert not isinstance(tensors.plain, str)
    return Result(
        outputs=by_replica[0] if by_replica else tuple(tensors.plain),
        replica_outputs=by_replica or None,
        outfeed=tuple(tensors.feed),
        device=report.device,
        execute_ms=report.timings_ms["execute"],
        kernel_ms=report.kernel_ms or {},
    )
