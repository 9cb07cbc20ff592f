"""Connects to SQLite and Redis, and turns their errors into failures for the caller."""

import asyncio
import errno
import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import ConstantBackoff, NoBackoff

from hlod_schemas.problems import ErrorCode, Failure

FORMAT_VERSION = 1  # of everything that the store keeps: it is in the folder's name and in every Redis key
VERSION_FOLDER = f"v{FORMAT_VERSION}"
REDIS_PREFIX = f"hlod:v{FORMAT_VERSION}:"
REDIS_TIMEOUT = 5.0

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RECONNECT_PAUSE = 0.25


@contextmanager
def store_errors() -> Iterator[None]:
    """Turns a backend's error into a failure that says what an operator has to mend."""
    try:
        yield
    except (redis.RedisError, TimeoutError) as error:
        raise Failure.of(ErrorCode.UNAVAILABLE, f"Redis is not answering: {type(error).__name__}") from error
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


def connect_redis(url: str, retry_seconds: float) -> redis.Redis:
    """Returns a client whose commands wait for up to `retry_seconds` seconds while Redis is away."""
    retry = redis.retry.Retry(ConstantBackoff(_RECONNECT_PAUSE), int(retry_seconds / _RECONNECT_PAUSE))
    return redis.Redis.from_url(
        url, decode_responses=True, retry=retry, socket_timeout=REDIS_TIMEOUT, socket_connect_timeout=REDIS_TIMEOUT
    )


class _AsyncRedis(redis.asyncio.Redis):
    """A client with its own timeout on each command.

    redis-py's `socket_timeout` uses `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation.
    """

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        async with asyncio.timeout(REDIS_TIMEOUT):
            return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]


def connect_async_redis(url: str) -> redis.asyncio.Redis:
    # One more try mends a pooled connection that a restart of Redis has closed.
    retry = redis.asyncio.retry.Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, decode_responses=True, max_connections=64, retry=retry, socket_timeout=None
    )
    return _AsyncRedis.from_pool(pool)
