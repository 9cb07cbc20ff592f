"""Stores executables. Each is a description, a bundle and a source, and is a hit only while all three are there."""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from typing import TypeVar

from hlod_schemas.executables import CompileOptions, Executable, Stage
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.artifacts import Artifacts

T = TypeVar("T")


class Executables:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts

    def add(self, executable: Executable, bundle: bytes, source: bytes) -> None:
        description = executable.model_copy(update={"cached": True}).model_dump_json().encode()
        for part, data in (("bundles", bundle), ("sources", source), ("executables", description)):
            self._artifacts.put(f"{part}/{executable.id}", data)

    def _as_json(self, executable_id: str) -> bytes | None:
        parts = [f"bundles/{executable_id}", f"sources/{executable_id}"]
        return self._artifacts.get(f"executables/{executable_id}", along_with=parts)

    def find(self, executable_id: str) -> Executable | None:
        description = self._as_json(executable_id)
        return None if description is None else Executable.model_validate_json(description)

    def describe(self, executable_id: str) -> Executable:
        return _or_not_found(self.find(executable_id), executable_id)

    def bundle(self, executable_id: str) -> bytes:
        return _or_not_found(self._artifacts.get(f"bundles/{executable_id}"), executable_id)

    def source(self, executable_id: str) -> bytes:
        return _or_not_found(self._artifacts.get(f"sources/{executable_id}"), executable_id)

    def stage_text(self, executable_id: str, stage: Stage) -> bytes | None:
        """Returns the text of a stage, or None if no worker has printed it yet."""
        return (
            self.program(executable_id) if stage == "tfrt_gpu" else self._artifacts.get(f"ir_{stage}/{executable_id}")
        )

    def program(self, executable_id: str) -> bytes:
        with zipfile.ZipFile(io.BytesIO(self.bundle(executable_id))) as bundle:
            return bundle.read("program.mlir")

    def add_stage_text(self, executable_id: str, stage: Stage, text: bytes) -> None:
        self._artifacts.put(f"ir_{stage}/{executable_id}", text)

    def cache_response(self, request: "RawRequest", compiler: str, response: Executable) -> None:
        if request.is_repeatable:
            repeated = response.model_copy(update={"cached": True}).model_dump_json()
            self._artifacts.put(request.name_for(compiler), f"{response.id}\n{repeated}".encode())

    def cached_response(self, request: "RawRequest", compilers: Iterable[str]) -> bytes | None:
        """Returns the JSON that one of these compilers gave for the same request, if its executable is still stored."""
        for compiler in compilers if request.is_repeatable else ():
            executable_id, _, response = (self._artifacts.get(request.name_for(compiler)) or b"").partition(b"\n")
            if executable_id and self._as_json(executable_id.decode()):
                return response
        return None


class RawRequest:
    """A request to compile, as it was sent. Responses are cached under its hash, so a repeat is not even parsed."""

    def __init__(self, source: bytes, options: CompileOptions) -> None:
        self.is_repeatable = not options.autotune  # the answer would depend on the plans that are stored by then
        self._digest = hashlib.sha256(source).hexdigest() + options.model_dump_json()

    def name_for(self, compiler: str) -> str:
        return "answers/" + hashlib.sha256(f"{self._digest}{compiler}".encode()).hexdigest()


def _or_not_found(data: T | None, executable_id: str) -> T:
    if data is None:
        raise Failure.of(ErrorCode.NOT_FOUND, f"no executable {executable_id} is stored; compile its module again")
    return data
