"""Opens SQLite and lock files, and turns their errors and the folder's into failures for the caller."""

import errno
import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hlod_schemas.problems import ErrorCode, Failure

FORMAT_VERSION = 1  # of everything that the store keeps: it is in the folder's name and in every Redis key
VERSION_FOLDER = f"v{FORMAT_VERSION}"

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def store_errors() -> Iterator[None]:
    """Turns a backend's error into a failure that says what an operator has to mend."""
    try:
        yield
    except OSError as error:
        code = ErrorCode.DISK_FULL if error.errno in _NO_SPACE else ErrorCode.UNAVAILABLE
        raise Failure.of(code, f"the store's folder (HLOD_DATA) cannot be used: {error.strerror}") from error
    except sqlite3.OperationalError as error:
        is_full = error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
        code = ErrorCode.DISK_FULL if is_full else ErrorCode.UNAVAILABLE
        raise Failure.of(code, f"the store's index cannot be used: {error}") from error
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        detail = f"the store's index, {VERSION_FOLDER}/index.sqlite in HLOD_DATA, is damaged: {error}"
        advice = f"Move the folder {VERSION_FOLDER} away to start with an empty store"
        raise Failure.of(ErrorCode.UNAVAILABLE, f"{detail}. {advice}") from error


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Holds a lock that excludes other threads and processes. The kernel releases it when its holder dies."""
    with store_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w")
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Database:
    """A SQLite file that threads and processes share. Each statement is its own transaction."""

    def __init__(self, path: Path, schema: str) -> None:
        self._lock = threading.Lock()
        # SQLite does not wait for its locks while a new file changes to WAL.
        with file_lock(path.with_suffix(".lock")), store_errors():
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self._connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {schema}")

    def query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock, store_errors():
            return self._connection.execute(statement, parameters).fetchall()

    def close(self) -> None:
        self._connection.close()
