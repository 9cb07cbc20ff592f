"""Indexes artifacts by their size and by the time until which each is held, which orders them for eviction."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, cast

import redis

from hlod_schemas.problems import Failure
from hlod_store.backends import REDIS_PREFIX, Database, store_errors

_JOB_DATA = ("payloads/", "results/")


def is_job_data(name: str) -> bool:
    """Says whether an artifact is a job's input or result. All the others make up the cache."""
    return name.startswith(_JOB_DATA)


class Entry(NamedTuple):
    name: str
    size: int
    until: float


class Usage(NamedTuple):
    total_bytes: int
    job_bytes: int
    first_job_until: float | None  # the earliest time at which the hold on a job's data ends


class ArtifactIndex(Protocol):
    def add(self, sizes: Mapping[str, int], until: float) -> None:
        """Enters the names with their sizes, all at once, and holds each until that time at least."""

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        """Holds each entry until that time at least. Returns the sizes, with None for an entry that is missing."""

    def remove(self, name: str) -> None: ...

    def oldest(self, start: int, count: int, *, of_jobs: bool) -> list[Entry]:
        """Returns a page of the cache's entries, or of the jobs', in the order in which their holds end."""

    def until(self, name: str) -> float | None: ...

    def usage(self) -> Usage: ...

    def labels(self, name: str) -> set[str]:
        """Returns the labels that were attached to an entry. They go when it is removed."""

    def add_label(self, name: str, label: str) -> None: ...

    def remove_label(self, name: str, label: str) -> None: ...


class SqliteArtifactIndex:
    _OF_JOBS = "(name GLOB 'payloads/*' OR name GLOB 'results/*')"
    _OLD_OF_JOBS, _NEW_OF_JOBS = _OF_JOBS.replace("name", "old.name"), _OF_JOBS.replace("name", "new.name")
    SCHEMA = f"""
        CREATE TABLE IF NOT EXISTS artifacts (name TEXT PRIMARY KEY, size INTEGER, until REAL) WITHOUT ROWID;
        CREATE INDEX IF NOT EXISTS artifacts_by_use ON artifacts (until);
        CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
        CREATE TRIGGER IF NOT EXISTS entered AFTER INSERT ON artifacts
            BEGIN UPDATE total SET size = size + new.size; END;
        CREATE TRIGGER IF NOT EXISTS resized AFTER UPDATE OF size ON artifacts
            BEGIN UPDATE total SET size = size + new.size - old.size; END;
        CREATE TRIGGER IF NOT EXISTS struck AFTER DELETE ON artifacts
            BEGIN UPDATE total SET size = size - old.size; END;
        CREATE TABLE IF NOT EXISTS labels (name TEXT, label TEXT, PRIMARY KEY (name, label)) WITHOUT ROWID;
        CREATE TRIGGER IF NOT EXISTS unlabelled AFTER DELETE ON artifacts
            BEGIN DELETE FROM labels WHERE name = old.name; END;
        CREATE INDEX IF NOT EXISTS job_data_by_use ON artifacts (until) WHERE {_OF_JOBS};
        CREATE TABLE IF NOT EXISTS job_total AS SELECT coalesce(sum(size), 0) AS size FROM artifacts WHERE {_OF_JOBS};
        CREATE TRIGGER IF NOT EXISTS job_data_added AFTER INSERT ON artifacts WHEN {_NEW_OF_JOBS}
            BEGIN UPDATE job_total SET size = size + new.size; END;
        CREATE TRIGGER IF NOT EXISTS job_data_resized AFTER UPDATE OF size ON artifacts WHEN {_NEW_OF_JOBS}
            BEGIN UPDATE job_total SET size = size + new.size - old.size; END;
        CREATE TRIGGER IF NOT EXISTS job_data_removed AFTER DELETE ON artifacts WHEN {_OLD_OF_JOBS}
            BEGIN UPDATE job_total SET size = size - old.size; END;
    """

    def __init__(self, database: Database) -> None:
        self._query = database.query

    def add(self, sizes: Mapping[str, int], until: float) -> None:
        rows = "SELECT key, value, ? FROM json_each(?) WHERE true"  # with no WHERE, ON would start a join's condition
        update = "size = excluded.size, until = max(until, excluded.until)"
        self._query(f"INSERT INTO artifacts {rows} ON CONFLICT (name) DO UPDATE SET {update}", until, json.dumps(sizes))

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        among, listed = "name IN (SELECT value FROM json_each(?))", json.dumps(names)
        with suppress(Failure):  # a store on a full disk can still be read
            self._query(f"UPDATE artifacts SET until = ?1 WHERE until < ?1 AND {among}", until, listed)
        sizes = dict(self._query(f"SELECT name, size FROM artifacts WHERE {among}", listed))
        return [sizes.get(name) for name in names]

    def remove(self, name: str) -> None:
        self._query("DELETE FROM artifacts WHERE name = ?", name)

    def oldest(self, start: int, count: int, *, of_jobs: bool) -> list[Entry]:
        which = self._OF_JOBS if of_jobs else f"NOT {self._OF_JOBS}"
        statement = f"SELECT name, size, until FROM artifacts WHERE {which} ORDER BY until LIMIT ? OFFSET ?"
        return [Entry(*row) for row in self._query(statement, count, start)]

    def until(self, name: str) -> float | None:
        return next((until for (until,) in self._query("SELECT until FROM artifacts WHERE name = ?", name)), None)

    def usage(self) -> Usage:
        first = f"SELECT until FROM artifacts WHERE {self._OF_JOBS} ORDER BY until LIMIT 1"
        return Usage(*self._query(f"SELECT total.size, job_total.size, ({first}) FROM total, job_total")[0])

    def labels(self, name: str) -> set[str]:
        return {label for (label,) in self._query("SELECT label FROM labels WHERE name = ?", name)}

    def add_label(self, name: str, label: str) -> None:
        self._query("INSERT OR IGNORE INTO labels VALUES (?, ?)", name, label)

    def remove_label(self, name: str, label: str) -> None:
        self._query("DELETE FROM labels WHERE name = ? AND label = ?", name, label)


class RedisArtifactIndex:
    """Keeps every entry's size in one hash. Jobs' data has an order and a total of its own.

    It has its sizes a second time too, so that its total stays right when an older release removes an entry.
    """

    _PARTS = ("sizes", "until", "total", "job_sizes", "job_until", "job_total")
    _KEYS = tuple(f"{REDIS_PREFIX}artifacts:{part}" for part in _PARTS)
    _NAMES = """
        local sizes, times, total, job_sizes, job_times, job_total, labels = unpack(KEYS)
        local function is_job_data(name)
            return string.find(name, '^payloads/') or string.find(name, '^results/')
        end
        local function resize(hash, sum, name, size)
            local old = redis.call('HGET', hash, name)
            if old then redis.call('DECRBY', sum, old) end
            if size then
                redis.call('INCRBY', sum, size)
                redis.call('HSET', hash, name, size)
            elseif old then
                redis.call('HDEL', hash, name)
            end
        end
    """
    _ADD = """
        for index = 2, #ARGV, 2 do
            local name, size = ARGV[index], ARGV[index + 1]
            resize(sizes, total, name, size)
            if is_job_data(name) then resize(job_sizes, job_total, name, size) end
            redis.call('ZADD', is_job_data(name) and job_times or times, 'GT', ARGV[1], name)
        end
    """
    _TOUCH = """
        local found = {}
        for index = 2, #ARGV do
            redis.call('ZADD', is_job_data(ARGV[index]) and job_times or times, 'XX', 'GT', ARGV[1], ARGV[index])
            found[index - 1] = redis.call('HGET', sizes, ARGV[index])
        end
        return found
    """
    _REMOVE = """
        resize(sizes, total, ARGV[1])
        resize(job_sizes, job_total, ARGV[1])
        redis.call('ZREM', times, ARGV[1])
        redis.call('ZREM', job_times, ARGV[1])
        redis.call('DEL', labels)
    """
    _OLDEST = """
        if ARGV[3] == '1' then sizes, times = job_sizes, job_times end
        local found, entries = redis.call('ZRANGE', times, ARGV[1], ARGV[2], 'WITHSCORES'), {}
        for index = 1, #found, 2 do
            entries[#entries + 1] = {found[index], redis.call('HGET', sizes, found[index]) or 0, found[index + 1]}
        end
        return entries
    """
    _UNTIL = """
        return {redis.call('ZSCORE', times, ARGV[1]) or redis.call('ZSCORE', job_times, ARGV[1])}
    """
    _USAGE = """
        local sums = redis.call('MGET', total, job_total)
        return {sums[1] or 0, sums[2] or 0, sums[2] and redis.call('ZRANGE', job_times, 0, 0, 'WITHSCORES')[2] or false}
    """

    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._scripts = {
            script: client.register_script(self._NAMES + script)
            for script in (self._ADD, self._TOUCH, self._REMOVE, self._OLDEST, self._UNTIL, self._USAGE)
        }

    def add(self, sizes: Mapping[str, int], until: float) -> None:
        self._run(self._ADD, until, *(part for entry in sizes.items() for part in entry))

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        return [None if size is None else int(size) for size in self._run(self._TOUCH, until, *names)]

    def remove(self, name: str) -> None:
        with store_errors():
            self._scripts[self._REMOVE]([*self._KEYS, _labels_key(name)], [name])

    def oldest(self, start: int, count: int, *, of_jobs: bool) -> list[Entry]:
        found = self._run(self._OLDEST, start, start + count - 1, int(of_jobs))
        return [Entry(name, int(size), float(until)) for name, size, until in found]

    def until(self, name: str) -> float | None:
        (until,) = self._run(self._UNTIL, name)
        return float(until) if until else None

    def usage(self) -> Usage:
        total, of_jobs, first = self._run(self._USAGE)
        return Usage(int(total), int(of_jobs), float(first) if first else None)

    def labels(self, name: str) -> set[str]:
        with store_errors():
            return cast(set[str], self._client.smembers(_labels_key(name)))

    def add_label(self, name: str, label: str) -> None:
        with store_errors():
            self._client.sadd(_labels_key(name), label)

    def remove_label(self, name: str, label: str) -> None:
        with store_errors():
            self._client.srem(_labels_key(name), label)

    def _run(self, script: str, *arguments: str | float) -> list[Any]:
        with store_errors():
            return cast(list[Any], self._scripts[script](self._KEYS, arguments))


def _labels_key(name: str) -> str:
    return f"{REDIS_PREFIX}artifacts:labels:{name}"
