"""Uploads a model from its files. Safetensors and .npy files are mapped, and never read into memory whole."""

import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hlod._error_mapping import as_client_errors
from hlod._errors import error_of
from hlod._inputs import Uploaded
from hlod._numpy_files import is_numpy, load_arrays, typed
from hlod._service import Service
from hlod._stored import ensure_stored
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_files import view_tensors
from hlod_schemas.tensors import Array


def upload_files(service: Service, paths: Iterable[str | os.PathLike[str]], show_progress: bool) -> dict[str, Uploaded]:
    from rich import progress
    from rich.console import Console

    arrays, uploaded, console = _arrays_in(paths), {}, Console(stderr=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    is_shown = show_progress and console.is_terminal
    with progress.Progress("uploading", *columns, console=console, disable=not is_shown) as bar:
        task, done = bar.add_task("", total=sum(array.nbytes for array in arrays.values())), 0
        for name, array in arrays.items():
            uploaded[name] = Uploaded.of(array)
            ensure_stored(service, uploaded[name], lambda size: bar.advance(task, size))
            bar.update(task, completed=(done := done + array.nbytes))
    return uploaded


def _arrays_in(paths: Iterable[str | os.PathLike[str]]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for path in _files(paths):
        with path.open("rb") as file, as_client_errors():
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
            try:
                if is_numpy(view := memoryview(data)):
                    found = {name: typed(name, array) for name, array in load_arrays(path, path.stem).items()}
                else:
                    found = view_tensors(view)
            except Failure as failure:
                raise Failure.of(ErrorCode.INVALID_REQUEST, f"{path}: {failure}") from None
        if repeated := arrays.keys() & found.keys():
            raise error_of(ErrorCode.INVALID_REQUEST.problem(f"{path}: another file has the tensor {min(repeated)!r}"))
        arrays |= found
    return arrays


def _files(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    for path in map(Path, paths):
        files = sorted(path.glob("*.safetensors")) or sorted(path.glob("*.np[yz]")) if path.is_dir() else [path]
        if not files:
            raise error_of(ErrorCode.INVALID_REQUEST.problem(f"{path}: this folder has no .safetensors or NumPy file"))
        yield from files
