"""Names a command's output files, and refuses names that would lose a file."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from hlod.cli.session import STANDARD_STREAM, UsageError

_SUFFIX = ".hlod"


def bundle_name(file: str) -> str:
    if file == STANDARD_STREAM:
        raise UsageError("name the bundle with -o")
    return Path(file.removesuffix(".gz")).stem + _SUFFIX


def bundle_paths(files: Sequence[str], folder: str) -> dict[str, str]:
    """Returns the path of each file's bundle in the folder. A file that is named twice is listed once."""
    if STANDARD_STREAM in files:
        raise UsageError("standard input has no name to give its bundle: compile it alone, with -o FILE")
    is_a_file = not os.path.isdir(Path(folder)) and (os.path.lexists(Path(folder)) or folder.endswith(_SUFFIX))
    if is_a_file or folder == STANDARD_STREAM:
        raise UsageError(f"-o must name a folder for the bundles, and {folder} is not one")
    paths: dict[str, str] = {}
    file_by_real_path: dict[str, str] = {}
    for file in files:
        path = os.path.join(folder, bundle_name(file))
        first = file_by_real_path.setdefault(os.path.realpath(path), file)
        if os.path.realpath(first) != os.path.realpath(file):
            raise UsageError(f"{first} and {file} would both be written to {path}; compile them to separate folders")
        paths.setdefault(first, path)
    refuse_to_overwrite(files, paths.values())
    return paths


def refuse_to_overwrite(files: Iterable[str], outputs: Iterable[str | None]) -> None:
    written = {os.path.realpath(output) for output in outputs if output and output != STANDARD_STREAM}
    for file in files:
        if file != STANDARD_STREAM and os.path.realpath(file) in written:
            raise UsageError(f"the output would replace {file}; name another with -o")


def binary_output(output: str, as_json: bool) -> str:
    if output == STANDARD_STREAM and (as_json or sys.stdout.isatty()):
        raise UsageError("-o - writes binary data, which cannot go to a terminal, or along with --json")
    return output
