"""Defines the client's `Context`, the `Array`s that stay in one, and a `Stream` of steps."""

import threading
import uuid
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self, TypeVar

import numpy as np

from hlod._error_mapping import as_client_errors
from hlod._errors import InvalidInputs, Unreachable, error_of
from hlod._executable import Executable
from hlod._inputs import Uploaded, as_array, in_order
from hlod._releases import Releases
from hlod._service import ContextRun, ContextService
from hlod_schemas import contexts, tensors
from hlod_schemas.contexts import ContextOptions, Frame, HandlesEvent, KeptTensor, Kind, StepEvent, StepsReport
from hlod_schemas.problems import ErrorCode
from hlod_schemas.runs import StepOptions
from hlod_schemas.tensor_files import FIELDS, HANDLE_PREFIX, REFERENCE_PREFIX, REPORT, dump_tensors, load_tensors

T = TypeVar("T")
Keep = Sequence[int] | Literal["all"]


class Array:
    """An array on a context's device. `np.asarray` fetches it, and it is released when it is collected."""

    __module__ = "hlod"

    def __init__(self, context: "Context", kept: KeptTensor) -> None:
        self._context, self._handle = context, kept.handle
        self.shape, self.dtype = tuple(kept.shape), tensors.DTYPES[kept.dtype]
        self._sharding: Any = None  # JAX's, on a mesh with explicit axes, where it is a part of the array's type
        self._release = weakref.finalize(self, context._releases.add, kept.handle)
        self._release.atexit = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def is_deleted(self) -> bool:
        """Says whether it has been donated to a run, or deleted."""
        return not self._release.alive

    def delete(self) -> None:
        self._release()

    def item(self) -> Any:
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> tensors.Array:
        if copy is False:
            raise ValueError("an hlod.Array cannot be fetched without a copy")
        return np.asarray(self._context._fetch(self._live_handle()), dtype)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __copy__(self) -> Self:
        return self  # it never changes, and a copy would not keep the handle alive

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        sizes, state = ",".join(map(str, self.shape)), "deleted" if self.is_deleted() else f"on {self._context.device}"
        return f"<hlod.Array {tensors.DTYPE_NAMES[self.dtype]}[{sizes}] {state}>"

    def _live_handle(self) -> str:
        if self.is_deleted():
            raise error_of(ErrorCode.UNKNOWN_TENSOR.problem("this hlod.Array has been donated to a run, or deleted"))
        return self._handle


class Context:
    """A place on one device where arrays stay between runs. `with` closes it. Its runs are done one at a time."""

    __module__ = "hlod"

    def __init__(
        self, service: ContextService, options: Mapping[str, Any], compile: Callable[..., Executable] | None = None
    ) -> None:
        with as_client_errors():
            opened = service.open(ContextOptions(**{name: each for name, each in options.items() if each is not None}))
        self.id, self.device, self.target, self.emulate = opened.id, opened.device, opened.target, opened.emulate
        self._service, self._compile = service, compile
        self._releases = Releases(service, opened.id)
        self._streaming_thread: int | None = None
        weakref.finalize(self, self._releases.close_soon).atexit = False

    def describe(self) -> contexts.Context:
        """Returns the API's description, whose `bytes` is what the context's arrays take now."""
        if self._streaming_thread is None:
            self._releases.flush()
        return self._service.describe(self.id)

    def compile(self, source: Any, **options: Any) -> Executable:
        """Compiles a module as `Client.compile` does, by default for this context's target."""
        if self._compile is None:
            raise TypeError("the context of a loaded bundle has no compiler; use hlod.Client().context()")
        target = {"target": self.target} if options.get("target", "auto") == "auto" else {}
        return self._compile(source, **options | target)

    def run(
        self,
        executable: Executable,
        inputs: Sequence[Any] | Mapping[str, Any] = (),
        *,
        keep: Keep = "all",
        steps: int = 1,
        feed: Sequence[tuple[int, int]] = (),
    ) -> tuple[Any, ...]:
        """Runs the executable `steps` times. Returns the last step's results: `Array`s if kept, and otherwise NumPy's.

        `feed` has the (result, parameter) pairs that carry from each step to the next.
        """
        answer, given = self._send(executable, inputs, {"keep": keep, "steps": steps, "feed": feed}, self._service.run)
        with as_client_errors():
            arrays, metadata = load_tensors(answer)
            _mark_consumed(given, StepsReport.model_validate_json(metadata[REPORT]).consumed)
            return tuple(
                arrays[name]
                if name in arrays
                else Array(self, KeptTensor.model_validate_json(metadata[HANDLE_PREFIX + name]))
                for name in map(str, range(len(executable.results)))
            )

    def stream(
        self,
        executable: Executable,
        inputs: Sequence[Any] | Mapping[str, Any] = (),
        *,
        steps: int,
        keep: Keep = (),
        feed: Sequence[tuple[int, int]] = (),
    ) -> "Stream":
        """Starts steps that go on at the device's speed. Iterating gives each one's results that are not kept."""

        def start(run: ContextRun) -> tuple[Frame, Generator[Frame]]:
            frames = self._service.stream(run)
            return next(frames), frames

        (first, frames), given = self._send(executable, inputs, {"keep": keep, "steps": steps, "feed": feed}, start)
        handles = HandlesEvent.model_validate_json(first.data)
        _mark_consumed(given, handles.consumed)
        kept = tuple(Array(self, each) for each in handles.outputs if isinstance(each, KeptTensor))
        return Stream(self, frames, steps, kept)

    def close(self) -> None:
        """Releases all its arrays. Closing one that is lost already is no error."""
        self._releases.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<hlod.Context on {self.device} for {self.target}>"

    def _send(
        self, executable: Executable, inputs: Any, fields: dict[str, Any], send: Callable[[ContextRun], T]
    ) -> tuple[T, list[Any]]:
        """Sends a run, and again after uploading the tensors that the service has let go of."""
        self._check_usable()
        given = [self._input(each, number, executable) for number, each in enumerate(in_order(inputs, executable))]
        arrays = {str(number): each for number, each in enumerate(given) if isinstance(each, np.ndarray)}
        metadata = {f"{REFERENCE_PREFIX}{n}": each.ref for n, each in enumerate(given) if isinstance(each, Uploaded)}
        metadata |= {
            f"{HANDLE_PREFIX}{n}": each._live_handle() for n, each in enumerate(given) if isinstance(each, Array)
        }
        with as_client_errors(), self._releases.taken() as released:
            metadata[FIELDS] = StepOptions(**fields, release=released).model_dump_json(exclude_defaults=True)
            payload, key = dump_tensors(arrays, metadata), uuid.uuid4().hex

            def attempt() -> T:
                return executable._handle.use_in(self._service, lambda id: send(ContextRun(self.id, id, payload, key)))

            try:
                return attempt(), given
            except InvalidInputs as error:
                uploaded = [each for each in given if isinstance(each, Uploaded)]
                if error.problem.type != ErrorCode.UNKNOWN_TENSOR.type or not uploaded:
                    raise
            for tensor in uploaded:
                self._service.ensure_stored(tensor)
            return attempt(), given

    def _input(self, value: Any, number: int, executable: Executable) -> Any:
        if isinstance(value, Uploaded) or (isinstance(value, Array) and value._context is self):
            return value
        dtype = executable.parameters[number].dtype if number < len(executable.parameters) else None
        return as_array(value, f"input {number}", dtype)

    def _fetch(self, handle: str) -> tensors.Array:
        self._check_usable()
        with as_client_errors():
            return load_tensors(self._service.fetch(self.id, handle)).arrays["0"]

    def _check_usable(self) -> None:
        if self._releases.is_closed:
            raise error_of(contexts.context_lost("it was closed").problem)
        if self._streaming_thread == threading.get_ident():
            raise error_of(ErrorCode.INVALID_REQUEST.problem("the context is streaming; finish or close that first"))


class Stream:
    """Steps that are under way. Closing it, as `with` does, ends them after the one in hand.

    `kept` has the kept results. Once the stream has ended, they hold the values of the last step that was done. If it
    was closed early, that may be a later step than the last that was read.
    """

    __module__ = "hlod"

    def __init__(self, context: Context, frames: Generator[Frame], steps: int, kept: tuple[Array, ...]) -> None:
        self.execute_ms: float | None = None  # the mean time of a step on the device, known once all are done
        self._frames, self._steps, self._arrays = frames, steps, kept
        self._arrange(tuple, tuple)
        context._streaming_thread = threading.get_ident()
        self.close = weakref.finalize(self, _end_stream, context, frames)

    @property
    def kept(self) -> Any:
        return self._arrange_kept(self._arrays)

    def __iter__(self) -> Iterator[Any]:
        with closing(self):
            for frame in self._frames:
                if frame.kind is Kind.STEP:
                    outputs = StepEvent.model_validate_json(frame.data).outputs
                    yield self._arrange_outputs([each.to_array() for each in outputs])
                elif frame.kind is Kind.ANSWER:
                    self._finish(contexts.StepsResult.model_validate_json(frame.data))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arrange(self, kept: Callable[[Sequence[Any]], Any], outputs: Callable[[Sequence[Any]], Any]) -> None:
        """Has these functions put the kept results, and each step's others, in another form than a tuple."""
        self._arrange_kept, self._arrange_outputs = kept, outputs

    def _finish(self, result: contexts.StepsResult) -> None:
        self.execute_ms = result.timings_ms["execute"]
        shapes = (each.shape for each in result.outputs if isinstance(each, KeptTensor))
        for array, shape in zip(self._arrays, shapes, strict=True):
            array.shape = tuple(shape)  # until now, a dynamic dimension had the first step's size
        if result.steps < self._steps:
            raise Unreachable(
                f"the connection was lost after {result.steps} steps; `kept` holds the last one's results"
            )


def _end_stream(context: Context, frames: Generator[Frame]) -> None:
    context._streaming_thread = None
    frames.close()


def _mark_consumed(given: Sequence[Any], numbers: Sequence[int]) -> None:
    for number in numbers:
        given[number]._release.detach()
