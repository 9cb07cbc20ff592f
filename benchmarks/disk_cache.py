"""Keeps what another compiler made of a program, since that takes minutes and never changes. Git ignores the folder."""

import gzip
import hashlib
import os
from collections.abc import Callable

from benchmarks.corpus import ROOT

FOLDER = ROOT / "build" / "bench-cache"


def cached(version: str, text: str, make: Callable[[], bytes]) -> str:
    """Gives what `make` returned for this version of a compiler and this text, and calls it only the first time."""
    key = hashlib.sha256(f"{version}\n{text}".encode()).hexdigest()
    path = FOLDER / f"{key}.gz"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(gzip.compress(make()))
        unfinished.rename(path)
    return gzip.decompress(path.read_bytes()).decode()
