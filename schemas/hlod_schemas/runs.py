"""Defines a request to run an executable and its result, in JSON and as safetensors."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from hlod_schemas.base import JobOptions, RequestModel, ResponseModel, is_absent
from hlod_schemas.executables import CompileRequest, Executable
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_json import dump_json
from hlod_schemas.tensors import Encoding, Handle, Tensor, TensorHandle, TensorRef

MAX_REPLICAS = 1024
MAX_STEPS = 10_000_000

T = TypeVar("T")
U = TypeVar("U")

# With a discriminator, a fault is reported once, and not once for each form that the field might have had.
# Tags are in angle brackets, which keeps them out of messages.
_Input = Annotated[
    Annotated[Tensor, Tag("<tensor>")]
    | Annotated[TensorRef, Tag("<reference>")]
    | Annotated[TensorHandle, Tag("<handle>")],
    Discriminator(lambda value: _form_of(value)),
]
_Inputs = Annotated[
    Annotated[list[_Input], Tag("<list>")] | Annotated[Literal["random"], Tag("<word>")],
    Discriminator(lambda value: "<word>" if isinstance(value, str) else "<list>"),
]
_TENSOR_NAME = re.compile(r"(?:(infeed|outfeed|replica(?:0|[1-9][0-9]{0,8}))\.)?(0|[1-9][0-9]{0,8})")


def _form_of(value: Any) -> str:
    if isinstance(value, dict):
        return "<reference>" if "ref" in value else "<handle>" if "handle" in value else "<tensor>"
    return (
        "<reference>" if isinstance(value, TensorRef) else "<handle>" if isinstance(value, TensorHandle) else "<tensor>"
    )


def _list_in_query(value: Any) -> Any:
    """Reads a list that a query holds as JSON. A list of numbers may leave out its brackets."""
    if not isinstance(value, str) or value == "all":
        return value
    try:
        return json.loads(value if value.startswith("[") else f"[{value}]")
    except (RecursionError, ValueError):
        raise ValueError("must be a list, in JSON") from None


_InQuery = BeforeValidator(_list_in_query)
_Number = Annotated[int, Field(ge=0)]
_Kept = Annotated[
    Annotated[list[_Number], Tag("<list>")] | Annotated[Literal["all"], Tag("<word>")],
    Discriminator(lambda value: "<word>" if isinstance(value, str) else "<list>"),
]


class RunOptions(RequestModel):
    encoding: Encoding = Field(default="b64", description="Of the tensors in a JSON result")
    repeat: int = Field(default=1, ge=1, le=100_000, description="How many timed runs")
    emulate: bool = Field(default=False, description="Run a GPU target's kernels on the CPU, thread for thread")
    profile: bool = Field(default=False, description="Also time each kernel")
    preview: int | None = Field(
        default=None, ge=1, exclude_if=is_absent, description="The most elements of each tensor that a JSON result has"
    )

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        """Returns the JSON of an answer's fields, among which are lists of arrays."""
        return dump_json(fields, self.encoding, self.preview)

    def check_target(self, target: str) -> None:
        if self.emulate and target == "host":
            raise Failure.of(ErrorCode.INVALID_REQUEST, "emulate: it runs a GPU's kernels, and the target is host")


class StepOptions(RequestModel):
    """The run fields that only a run in a context may have."""

    keep: Annotated[_Kept, _InQuery] = Field(default_factory=list, description="The results that stay on the device")
    steps: int = Field(default=1, ge=1, le=MAX_STEPS, description="How many times to run")
    feed: Annotated[list[tuple[_Number, _Number]], _InQuery] = Field(
        default_factory=list, description="The [result, parameter] pairs that carry from each step to the next"
    )
    release: Annotated[list[Handle], _InQuery] = Field(default_factory=list, description="Handles to release first")


class RunTensors(RequestModel):
    inputs: _Inputs = Field(default=[], description='One for each parameter, or `"random"`')
    replica_inputs: list[list[_Input]] | None = Field(
        default=None, description="One list a replica, in place of `inputs`"
    )
    infeed: list[_Input] = Field(default=[], description="For the module's infeeds, in order")

    @model_validator(mode="after")
    def _check_tensors(self) -> Self:
        self.tensors()
        return self

    def tensors(self) -> "TensorSet[Tensor | TensorRef | TensorHandle]":
        return TensorSet(self.inputs, self.replica_inputs, self.infeed)


class RunFields(JobOptions, RunOptions, StepOptions, RunTensors):
    context: str | None = Field(default=None, max_length=64, description="The id of the context to run in")

    @model_validator(mode="after")
    def _check_context(self) -> Self:
        if self.context is None and (self.keep or self.feed or self.release or self.steps > 1):
            raise ValueError("keep, steps, feed and release need a `context`, which POST /v1/contexts makes")
        return self

    def step_options(self) -> StepOptions:
        return StepOptions.model_construct(keep=self.keep, steps=self.steps, feed=self.feed, release=self.release)

    def run_options(self) -> RunOptions:
        return RunOptions(**{name: getattr(self, name) for name in RunOptions.model_fields})


class RunRequest(RunFields, CompileRequest):
    pass


class RunReport(ResponseModel):
    """A run's result without its tensors. A safetensors result has it in its metadata, under `report`."""

    executable: Executable = Field(description="What was run")
    device: str = Field(description="Where it ran")
    timings_ms: dict[str, float] = Field(description="`execute` is the median of the timed runs, without transfers")
    kernel_ms: dict[str, float] | None = Field(default=None, exclude_if=is_absent, description="With `profile`")


class RunResult(RunReport):
    outputs: list[Tensor] = Field(description="With replicas, those of the first")
    outfeed: list[Tensor] = Field(description="What the module's outfeeds gave, in order")
    replica_outputs: list[list[Tensor]] | None = Field(
        default=None, exclude_if=is_absent, description="One list a replica, where there are replicas"
    )


@dataclass(frozen=True)
class TensorSet(Generic[T]):
    """The tensors that go into a run, or come out of one.

    In a file they are named by position: `0`, `1`, ... for the inputs or outputs, `replica2.0` for a replica's,
    and `infeed.0` or `outfeed.0` for the feed.
    """

    plain: Sequence[T] | Literal["random"] = field(default_factory=list)  # where they are not by replica
    by_replica: Sequence[Sequence[T]] | None = None
    feed: Sequence[T] = field(default_factory=list)  # the infeed or the outfeed

    def __post_init__(self) -> None:
        if self.by_replica is not None and self.plain:
            raise ValueError("give either inputs or replica_inputs, not both")
        if self.by_replica is not None and not 1 <= len(self.by_replica) <= MAX_REPLICAS:
            raise ValueError(f"there must be from 1 to {MAX_REPLICAS} replicas")

    def map(self, convert: Callable[[str, T], U]) -> "TensorSet[U]":
        """Converts each tensor. `convert` is also told the run field where it stands, for its messages."""

        def each(where: str, tensors: Sequence[T]) -> list[U]:
            return [convert(f"{where}[{index}]", tensor) for index, tensor in enumerate(tensors)]

        return TensorSet(
            "random" if isinstance(self.plain, str) else each("inputs", self.plain),
            [each(f"replica_inputs[{n}]", tensors) for n, tensors in enumerate(self.by_replica or ())] or None,
            each("infeed", self.feed),
        )

    def named(self, feed: Literal["infeed", "outfeed"]) -> Iterator[tuple[str, T]]:
        groups = {"": () if isinstance(self.plain, str) else self.plain, f"{feed}.": self.feed}
        groups |= {f"replica{number}.": tensors for number, tensors in enumerate(self.by_replica or ())}
        return (
            (f"{group}{index}", tensor) for group, tensors in groups.items() for index, tensor in enumerate(tensors)
        )

    @staticmethod
    def from_named(tensors: Mapping[str, U], feed: Literal["infeed", "outfeed"]) -> "TensorSet[U]":
        groups: dict[str, dict[int, U]] = {}
        for name, tensor in tensors.items():
            found = _TENSOR_NAME.fullmatch(name)
            if not found or (found[1] in ("infeed", "outfeed") and found[1] != feed):
                detail = f"the tensor {name!r:.100} must be named by its position: 0, 1, {feed}.0 or replica0.1"
                raise Failure.of(ErrorCode.INVALID_REQUEST, detail)
            groups.setdefault(found[1] or "", {})[int(found[2])] = tensor

        def in_order(group: str) -> list[U]:
            members = groups.pop(group, {})
            if missing := [index for index in range(len(members)) if index not in members]:
                raise ValueError(f"the tensor '{f'{group}.{missing[0]}'.lstrip('.')}' is missing")
            return [members[index] for index in range(len(members))]

        try:
            plain, fed = in_order(""), in_order(feed)
            by_replica = [in_order(f"replica{number}") for number in range(len(groups))]
            if groups:
                raise ValueError("the replicas must be numbered from 0 with no gap")
            return TensorSet(plain, by_replica or None, fed)
        except ValueError as error:
            raise Failure.of(ErrorCode.INVALID_REQUEST, str(error)) from None
