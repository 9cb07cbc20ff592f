"""The cluster's index of artifacts."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import redis

from hlod_store.index import Entry, Usage
from hlod_store.redis_clients import REDIS_PREFIX, redis_errors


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
        with redis_errors():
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
        with redis_errors():
            return cast(set[str], self._client.smembers(_labels_key(name)))

    def add_label(self, name: str, label: str) -> None:
        with redis_errors():
            self._client.sadd(_labels_key(name), label)

    def remove_label(self, name: str, label: str) -> None:
        with redis_errors():
            self._client.srem(_labels_key(name), label)

    def _run(self, script: str, *arguments: str | float) -> list[Any]:
        with redis_errors():
            return cast(list[Any], self._scripts[script](self._KEYS, arguments))


def _labels_key(name: str) -> str:
    return f"{REDIS_PREFIX}artifacts:labels:{name}"
