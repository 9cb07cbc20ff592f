"""Turns a module into a bundle for `hlod compile`, through a service or in this process.

A build starts the command for every file, and a service mostly answers from its cache, so imports are most of the cost.
Through a service, the answer therefore stays plain JSON, and neither pydantic nor NumPy is imported.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import hlod
from hlod._options import Options, check_options
from hlod._source_notes import with_source_notes
from hlod._sources import bytes_of
from hlod.cli.compile_arguments import CompileArguments

if TYPE_CHECKING:
    from hlod._connection import Connection

_FIELDS_READ = {"id", "target", "cached", "parameters", "kernels", "library_calls", "timings_ms"}
# The model's defaults for the fields that a service of an earlier release does not send.
_LATER_FIELDS: dict[str, Any] = {"problems": [], "estimate": None, "peak": None, "warnings": []}


class Compiled(NamedTuple):
    executable: dict[str, Any]  # the API's object
    bundle: bytes  # as it is saved

    @property
    def warnings(self) -> list[dict[str, Any]]:
        return list(self.executable["warnings"])

    @property
    def summary(self) -> str:
        fields = self.executable
        how = "from the cache" if fields["cached"] else f"compiled in {sum(fields['timings_ms'].values()):.0f} ms"
        kernels, calls = _counted(len(fields["kernels"]), "kernel"), _counted(fields["library_calls"], "library call")
        return f"{fields['target']}, {kernels}, {calls}, {how}"


class Compiler(NamedTuple):
    compile: Callable[[bytes], Compiled]
    threads: int  # how many may call it at a time


@contextmanager
def open_compiler(arguments: CompileArguments, progress: Callable[[str], None] | None) -> Iterator[Compiler]:
    """Gives a compiler for the command's options. All its calls share one client."""
    check_options(arguments.options, arguments.timeout)
    if server := arguments.server or os.environ.get("HLOD_SERVER"):
        from hlod._connection import Connection

        with closing(Connection(server, None, arguments.timeout, arguments.retries, progress)) as connection:
            yield Compiler(partial(_through_service, connection, arguments.options), arguments.jobs)
    else:
        with hlod.Client(progress=progress) as client:
            yield Compiler(partial(_in_process, client, arguments.options), threads=1)


def _through_service(connection: "Connection", options: Options, source: bytes) -> Compiled:
    def attempt() -> Compiled:
        executable = connection.parse(_executable_of, connection.post_module("/v1/compile", options, bytes_of(source)))
        return Compiled(executable, with_source_notes(connection.bundle(executable["id"]), executable))

    try:
        return attempt()
    except hlod.NotFound:  # the store is a cache, and dropped the executable between the two requests
        return attempt()


def _in_process(client: "hlod.Client", options: Options, source: bytes) -> Compiled:
    executable = client.compile(source, **options)
    fields = executable.model_dump(mode="json")
    return Compiled(fields, with_source_notes(executable.bundle(), fields))


def _executable_of(answer: bytes) -> dict[str, Any]:
    fields = json.loads(answer)
    if not (isinstance(fields, dict) and fields.keys() >= _FIELDS_READ):
        raise ValueError("this is not an executable")
    return fields | {name: default for name, default in _LATER_FIELDS.items() if name not in fields}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
