"""Keeps contexts in this process."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hlod._errors import error_of
from hlod._inputs import Uploaded
from hlod._missing_packages import advice_on_missing_packages
from hlod._service import ContextRun
from hlod_schemas.contexts import FOR_EVER, Call, Context, ContextOptions, Frame, Kind
from hlod_schemas.jobs import RunTask
from hlod_schemas.runs import RunOptions, StepOptions
from hlod_schemas.settings import Settings
from hlod_store import Store

if TYPE_CHECKING:
    from hlod_worker.contexts import Contexts


def local_settings() -> Settings:
    """Reads the settings for work in this process, whose contexts hold up nobody and so need not expire."""
    return Settings.read().model_copy(update={"max_context_idle_seconds": FOR_EVER})


class LocalContexts:
    def __init__(self, store: Store, contexts: Callable[[], "Contexts"]) -> None:
        self._store, self._make_contexts = store, contexts

    def open(self, options: ContextOptions) -> Context:
        if "idle_seconds" not in options.model_fields_set:
            options = options.model_copy(update={"idle_seconds": FOR_EVER})
        return Context.model_validate_json(self._ask(verb="open", options=options))

    def describe(self, context_id: str) -> Context:
        return Context.model_validate_json(self._ask(verb="describe", context=context_id))

    def close(self, context_id: str) -> None:
        self._ask(verb="close", context=context_id)

    def run(self, run: ContextRun) -> bytes:
        return [*self._run(run, stream=False)][-1].data

    def stream(self, run: ContextRun) -> Generator[Frame]:
        return self._run(run, stream=True)

    def fetch(self, context_id: str, handle: str) -> bytes:
        return self._ask(verb="fetch", context=context_id, handles=[handle], format="safetensors")

    def release(self, context_id: str, handles: list[str]) -> None:
        self._ask(verb="release", context=context_id, handles=handles)

    def ensure_stored(self, tensor: Uploaded) -> None:
        with as_a_service_would():
            if not self._store.tensors.has(tensor.ref):
                self._store.tensors.add(tensor.array)

    def add_bundle(self, executable_id: str, bundle: bytes) -> None:
        self._contexts.bundles[executable_id] = bundle

    @cached_property
    def _contexts(self) -> "Contexts":
        return self._make_contexts()

    def _run(self, run: ContextRun, *, stream: bool) -> Generator[Frame]:
        task = RunTask(
            program=run.executable_id,
            options=RunOptions(),
            payload_format="safetensors",
            result_format="json" if stream else "safetensors",
        )
        call = Call(verb="run", context=run.context_id, task=task, steps=StepOptions(), stream=stream)
        return self._respond(call, run.payload)

    def _ask(self, **fields: Any) -> bytes:
        return [*self._respond(Call(**fields), b"")][-1].data

    def _respond(self, call: Call, body: bytes) -> Generator[Frame]:
        with advice_on_missing_packages():
            from hlod_worker.steps import Control

        with as_a_service_would(), closing(self._contexts.respond(call, body, Control())) as frames:
            self._contexts.hold_tensors()
            yield from (frame for frame in frames if frame.kind is not Kind.COUNTS)


@contextmanager
def as_a_service_would() -> Iterator[None]:
    """Turns any exception into one of the client's, except that for a package that is not installed."""
    from hlod_worker.errors import problem_of

    with advice_on_missing_packages():
        try:
            yield
        except ModuleNotFoundError:
            raise
        except Exception as fault:
            raise error_of(problem_of(fault)) from None
