"""Defines contexts as callers see them, and the calls that an API makes to the process that holds them."""

import hashlib
import os
import struct
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from hlod_schemas.base import RequestModel, ResponseModel, Size, is_absent
from hlod_schemas.executables import Target, TensorType
from hlod_schemas.jobs import RunTask, TensorFormat
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import StepOptions
from hlod_schemas.tensors import DType, Encoding, Handle, Tensor

EVENT_STREAM = "text/event-stream"
ENDPOINT_ID_DIGITS = 12
DEFAULT_IDLE_SECONDS = 600
FOR_EVER = 1e9  # seconds. Infinity cannot be passed on in JSON


class ContextOptions(RequestModel):
    target: Target = Field(default="auto", description="`auto` is the workers' GPU or, with none, `host`")
    emulate: bool = Field(default=False, description="Run a GPU target's kernels on the CPU")
    idle_seconds: Annotated[float, AfterValidator(lambda seconds: min(seconds, FOR_EVER))] = Field(
        default=DEFAULT_IDLE_SECONDS, gt=0, description="It ends when unused for this long; the server may allow less"
    )
    max_bytes: Size | None = Field(default=None, description="What its tensors may take; the server may allow less")
    devices: int = Field(default=1, ge=1, le=1024, description="It opens on a worker that has at least this many")


class Context(ResponseModel):
    """A place on one device where tensors stay between runs."""

    id: str = Field(description="Pass it as the run field `context`")
    device: str = Field(description="Where its tensors are")
    target: Target = Field(description="What its executables must be compiled for")
    emulate: bool = Field(description="Whether a GPU target's kernels run on the CPU")
    bytes: int = Field(description="What its handles hold now. Uploaded tensors are shared, and do not count")
    max_bytes: int = Field(description="What its handles may hold")
    idle_seconds: float = Field(description="It ends when unused for this long")
    pid: int = Field(description="The worker's process that holds it")


class KeptTensor(ResponseModel):
    handle: str = Field(description="Its name within the context")
    dtype: DType = Field(description="The element type, such as `f32`")
    shape: list[int] = Field(description="The size of each dimension")


class Release(RequestModel):
    handles: list[Handle] = Field(description="The tensors to release")


class ExecutableId(ResponseModel):
    id: str


class StepsReport(ResponseModel):
    """The result of a run in a context, without its tensors."""

    executable: ExecutableId
    device: str
    steps: int = Field(description="How many were done. They are fewer than asked if the caller hung up")
    consumed: list[int] = Field(description="The parameters whose handles were donated")
    timings_ms: dict[str, float] = Field(description="`execute` is the mean of the steps, without transfers")
    kernel_ms: dict[str, float] | None = Field(default=None, exclude_if=is_absent)


class StepsResult(StepsReport):
    outputs: list[KeptTensor | Tensor]
    outfeed: list[Tensor]


class HandlesEvent(ResponseModel):
    """The first event of a stream. A result that is not kept has only its type."""

    outputs: list[Annotated[KeptTensor | TensorType, Field(union_mode="left_to_right")]]
    consumed: list[int]


class StepEvent(ResponseModel):
    step: int = Field(description="From 0")
    outputs: list[Tensor] = Field(description="The results that are not kept, in their order")
    outfeed: list[Tensor] = Field(exclude_if=lambda tensors: not tensors, default_factory=list)


class Call(ResponseModel):
    """What an API asks of the process that holds contexts. A run's tensors follow it, as they came."""

    verb: Literal["open", "describe", "close", "run", "fetch", "release"]
    owner: str = ""
    context: str | None = None  # a run without one only uses the uploaded tensors that the device holds
    seconds: float | None = None  # the time limit
    request_id: str | None = None
    options: ContextOptions | None = None
    task: RunTask | None = None
    steps: StepOptions | None = None
    stream: bool = False
    idempotency_key: str | None = None
    handles: list[str] = Field(default_factory=list)
    must_exist: bool = False  # whether releasing an unknown handle is an error
    format: TensorFormat = "json"  # of a tensor that is fetched
    encoding: Encoding = "b64"


class Kind(IntEnum):
    """What a frame holds. A reply is any number of the first three, and then an answer or a problem."""

    HANDLES = 0
    STEP = 1
    COUNTS = 2
    ANSWER = 3
    PROBLEM = 4


class Frame(NamedTuple):
    kind: Kind
    data: bytes


CALL_HEADER = struct.Struct("<IQ")  # the lengths of a call's JSON and of its body
FRAME_HEADER = struct.Struct("<BQ")  # a frame's kind and length


def new_context_id(endpoint_id: str, owner: str) -> str:
    start = endpoint_id + os.urandom(12).hex()
    return start + _check_digits(start, owner)


def endpoint_of(context_id: str, owner: str) -> str:
    """Returns the id of a context's endpoint.

    An id ends in check digits, so one that is mistyped or is another key's can be told from one that was lost.
    """
    if context_id[-8:] != _check_digits(context_id[:-8], owner):
        raise Failure.of(ErrorCode.NOT_FOUND, "this key has never had a context with that id")
    return context_id[:ENDPOINT_ID_DIGITS]


def context_lost(why: str = "it was closed, it was idle for too long, or its process has ended") -> Failure:
    return Failure.of(ErrorCode.CONTEXT_LOST, f"the context and its tensors are gone: {why}. Open another")


def _check_digits(start: str, owner: str) -> str:
    return hashlib.sha256(f"{start} {owner}".encode(errors="replace")).hexdigest()[:8]
