"""Indexes artifacts by their size and by the time until which each is held, which orders them for eviction."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from hlod_schemas.problems import Failure
from hlod_store.backends import Database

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
