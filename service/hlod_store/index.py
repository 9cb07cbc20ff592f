"""Indexes artifacts by their size and by the time until which each is held, which orders them for eviction."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, cast

import redis

from hlod_schemas.problems import Failure
from hlod_store.backends import REDIS_PREFIX, Database, store_errors


class ArtifactIndex(Protocol):
    def add(self, name: str, size: int, until: float) -> None: ...

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        """Holds each entry until that time at least. Returns the sizes, with None for an entry that is missing."""

    def remove(self, name: str) -> None: ...

    def oldest(self) -> tuple[str, int, float] | None:
        """Returns the name, size and time of the entry whose hold ends first."""

    def total_bytes(self) -> int: ...

    def labels(self, name: str) -> set[str]:
        """Returns the labels that were attached to an entry. They go when it is removed."""

    def add_label(self, name: str, label: str) -> None: ...

    def remove_label(self, name: str, label: str) -> None: ...


class SqliteArtifactIndex:
    SCHEMA = """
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
    """

    def __init__(self, database: Database) -> None:
        self._query = database.query

    def add(self, name: str, size: int, until: float) -> None:
        update = "size = excluded.size, until = max(until, excluded.until)"
        self._query(
            f"INSERT INTO artifacts VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET {update}", name, size, until
        )

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        among = f"name IN ({', '.join('?' * len(names))})"
        with suppress(Failure):  # a store on a full disk can still be read
            self._query(f"UPDATE artifacts SET until = ?1 WHERE until < ?1 AND {among}", until, *names)
        sizes = dict(self._query(f"SELECT name, size FROM artifacts WHERE {among}", *names))
        return [sizes.get(name) for name in names]

    def remove(self, name: str) -> None:
        self._query("DELETE FROM artifacts WHERE name = ?", name)

    def oldest(self) -> tuple[str, int, float] | None:
        return next(iter(self._query("SELECT name, size, until FROM artifacts ORDER BY until LIMIT 1")), None)

    def total_bytes(self) -> int:
        return int(self._query("SELECT size FROM total")[0][0])

    def labels(self, name: str) -> set[str]:
        return {label for (label,) in self._query("SELECT label FROM labels WHERE name = ?", name)}

    def add_label(self, name: str, label: str) -> None:
        self._query("INSERT OR IGNORE INTO labels VALUES (?, ?)", name, label)

    def remove_label(self, name: str, label: str) -> None:
        self._query("DELETE FROM labels WHERE name = ? AND label = ?", name, label)


class RedisArtifactIndex:
    _KEYS = tuple(f"{REDIS_PREFIX}artifacts:{part}" for part in ("sizes", "until", "total"))
    _NAMES = "local sizes, times, total = unpack(KEYS)"
    _ADD = """
        local name, size, wanted = unpack(ARGV)
        redis.call('DECRBY', total, redis.call('HGET', sizes, name) or 0)
        redis.call('INCRBY', total, size)
        redis.call('HSET', sizes, name, size)
        redis.call('ZADD', times, 'GT', wanted, name)
    """
    _TOUCH = """
        for index = 2, #ARGV do redis.call('ZADD', times, 'XX', 'GT', ARGV[1], ARGV[index]) end
        return redis.call('HMGET', sizes, unpack(ARGV, 2))
    """
    _REMOVE = """
        redis.call('DECRBY', total, redis.call('HGET', sizes, ARGV[1]) or 0)
        redis.call('HDEL', sizes, ARGV[1])
        redis.call('ZREM', times, ARGV[1])
        redis.call('DEL', KEYS[4])
    """
    _OLDEST = """
        local name, wanted = unpack(redis.call('ZRANGE', times, 0, 0, 'WITHSCORES'))
        return name and {name, redis.call('HGET', sizes, name), wanted} or {}
    """

    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._scripts = {
            script: client.register_script(self._NAMES + script)
            for script in (self._ADD, self._TOUCH, self._REMOVE, self._OLDEST)
        }

    def add(self, name: str, size: int, until: float) -> None:
        self._run(self._ADD, name, size, until)

    def touch(self, names: Sequence[str], until: float) -> list[int | None]:
        return [None if size is None else int(size) for size in self._run(self._TOUCH, until, *names)]

    def remove(self, name: str) -> None:
        with store_errors():
            self._scripts[self._REMOVE]([*self._KEYS, _labels_key(name)], [name])

    def oldest(self) -> tuple[str, int, float] | None:
        found = self._run(self._OLDEST)
        return (found[0], int(found[1]), float(found[2])) if found else None

    def total_bytes(self) -> int:
        with store_errors():
            return int(self._client.get(self._KEYS[2]) or 0)

    def labels(self, name: str) -> set[str]:
        with store_errors():
            return cast(set[str], self._client.smembers(_labels_key(name)))

    def add_label(self, name: str, label: str) -> None:
        with store_errors():
            self._client.sadd(_labels_key(name), label)

    def remove_label(self, name: str, label: str) -> None:
        with store_errors():
            self._client.srem(_labels_key(name), label)

    def _run(self, script: str, *arguments: str | float) -> list[str]:
        with store_errors():
            return cast(list[str], self._scripts[script](self._KEYS, arguments))


def _labels_key(name: str) -> str:
    return f"{REDIS_PREFIX}artifacts:labels:{name}"
