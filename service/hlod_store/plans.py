"""The plan store. Plans sort by key, and a key begins with its problem's prefix.

Each kind of plan has a table of its own. So a listing reads only the kinds that it shows, and a release that shares the
store never meets a kind that it does not know.
"""

import heapq
import itertools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pydantic import ValidationError

from hlod_schemas.plans import (
    PLAN_KINDS,
    Keep,
    Plan,
    PlanFilter,
    PlanKind,
    PlanLookup,
    PlanPage,
    PlanProblem,
    PlansImported,
)
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.backends import Database, file_lock

TABLE_SUFFIXES = {kind: "" if kind == "convolution" else f"_{kind}" for kind in PLAN_KINDS}  # of their names

_PAST_EVERY_KEY = "g"  # keys are hexadecimal
_MAX_DEVICES = 1000
_ROWS_A_READ = 1000
_MAX_VARIABLES = 999  # in a statement, before SQLite 3.32

Row = tuple[str, str]  # a key, and a plan in JSON

log = logging.getLogger(__name__)


class Plans(ABC):
    def get(self, key: str) -> Plan | None:
        return next((plan for kind in PLAN_KINDS if (plan := self.get_many([(kind, key)])[0])), None)

    def get_many(self, wanted: Sequence[tuple[PlanKind, str]]) -> list[Plan | None]:
        """Returns the plan under each kind and key, from one read of each kind's table."""
        texts: dict[str, str] = {}
        for kind in dict.fromkeys(kind for kind, _ in wanted):
            texts.update(self._read(kind, [key for its_kind, key in wanted if its_kind == kind]))
        return [_parsed(key, texts[key]) if key in texts else None for _, key in wanted]

    def put(self, plan: Plan) -> None:
        self._write(plan.problem.plan_kind, plan.key, plan.model_dump_json())

    def for_problem(self, problem: PlanProblem) -> list[Plan]:
        """Returns a plan for each kind of device that has one."""
        prefix = problem.key_prefix()
        return list(_valid_plans(self._between(problem.plan_kind, prefix, prefix + _PAST_EVERY_KEY, _MAX_DEVICES)))

    def look_up(self, lookup: PlanLookup) -> Plan:
        found = self.for_problem(lookup.problem)
        matching = [plan for plan in found if lookup.device in (None, plan.device)]
        if len(matching) == 1:
            return matching[0]
        devices = ", ".join(repr(plan.device) for plan in found)
        if matching:
            raise Failure.of(ErrorCode.INVALID_REQUEST, f"device: several have a plan, so name one of {devices}")
        if found:
            raise Failure.of(ErrorCode.NOT_FOUND, f"this problem has a plan only on {devices}")
        raise Failure.of(ErrorCode.NOT_FOUND, "this problem has no plan yet; run it, or compile it with `autotune`")

    def page(self, cursor: str, limit: int, wanted: PlanFilter | None = None) -> PlanPage:
        """Returns the first plans after `cursor` that pass the filter. Only the last page is short."""
        wanted = wanted or PlanFilter()
        step = _ROWS_A_READ if wanted.device else limit + 1
        tables = [self._after(kind, cursor, step) for kind in PLAN_KINDS if wanted.kind in (kind, "all")]
        matching = (plan for plan in _valid_plans(heapq.merge(*tables)) if wanted.device in plan.device)
        plans = list(itertools.islice(matching, limit + 1))
        return PlanPage(items=plans[:limit], next=plans[limit - 1].key if len(plans) > limit else None)

    def import_all(self, plans: Sequence[Plan], keep: Keep = "imported") -> PlansImported:
        before = self.get_many([(plan.problem.plan_kind, plan.key) for plan in plans])
        stored, counts = {plan.key: plan for plan in before if plan}, Counter[str]()
        try:
            for plan in plans:
                if (existing := stored.get(plan.key)) and keep == "faster" and existing.time_ms <= plan.time_ms:
                    counts["kept"] += 1
                    continue
                self.put(plan)
                stored[plan.key] = plan
                counts["replaced" if existing else "added"] += 1
        finally:
            self._bump_revision()
        return PlansImported(imported=counts["added"] + counts["replaced"], **counts)

    def delete(self, key: str) -> bool:
        if existed := any(self._delete(kind, key) for kind in PLAN_KINDS):
            self._bump_revision()
        return existed

    def _after(self, kind: PlanKind, key: str, step: int) -> Iterator[Row]:
        """Yields the table's rows after a key, and reads `step` of them at a time."""
        while True:
            rows = self._between(kind, key, _PAST_EVERY_KEY, step)
            yield from rows
            if len(rows) < step:
                return
            key = rows[-1][0]

    @abstractmethod
    def revision(self) -> int:
        """Returns a number that changes when an operator deletes or imports plans, so that workers drop theirs."""

    @abstractmethod
    def tuning(self, key: str) -> AbstractContextManager[None]:
        """Returns the lock for tuning this key. One worker holds it at a time, and it is soon free if that one dies."""

    @abstractmethod
    def _read(self, kind: PlanKind, keys: Sequence[str]) -> Sequence[Row]:
        """Returns the rows of those keys that the table has."""

    @abstractmethod
    def _between(self, kind: PlanKind, after: str, before: str, limit: int) -> Sequence[Row]: ...

    @abstractmethod
    def _write(self, kind: PlanKind, key: str, text: str) -> None: ...

    @abstractmethod
    def _delete(self, kind: PlanKind, key: str) -> bool: ...

    @abstractmethod
    def _bump_revision(self) -> None: ...


class SqlitePlans(Plans):
    _TABLE = "CREATE TABLE IF NOT EXISTS plans{} (key TEXT PRIMARY KEY, plan TEXT) WITHOUT ROWID;"
    SCHEMA = f"""
        {" ".join(map(_TABLE.format, TABLE_SUFFIXES.values()))}
        CREATE TABLE IF NOT EXISTS plans_revision AS SELECT 0 AS number;
    """

    def __init__(self, database: Database, locks: Path) -> None:
        self._query, self._locks = database.query, locks

    def revision(self) -> int:
        return int(self._query("SELECT number FROM plans_revision")[0][0])

    def tuning(self, key: str) -> AbstractContextManager[None]:
        return file_lock(self._locks / key[:3])  # a bounded number of files; two keys that share one merely take turns

    def _read(self, kind: PlanKind, keys: Sequence[str]) -> Sequence[Row]:
        rows: list[Row] = []
        for start in range(0, len(keys), _MAX_VARIABLES):
            some = keys[start : start + _MAX_VARIABLES]
            rows += self._query(
                f"SELECT * FROM plans{TABLE_SUFFIXES[kind]} WHERE key IN ({','.join('?' * len(some))})", *some
            )
        return rows

    def _between(self, kind: PlanKind, after: str, before: str, limit: int) -> Sequence[Row]:
        statement = f"SELECT * FROM plans{TABLE_SUFFIXES[kind]} WHERE key > ? AND key < ? ORDER BY key LIMIT ?"
        return self._query(statement, after, before, limit)

    def _write(self, kind: PlanKind, key: str, text: str) -> None:
        self._query(f"INSERT OR REPLACE INTO plans{TABLE_SUFFIXES[kind]} VALUES (?, ?)", key, text)

    def _delete(self, kind: PlanKind, key: str) -> bool:
        existed = bool(self._read(kind, [key]))
        self._query(f"DELETE FROM plans{TABLE_SUFFIXES[kind]} WHERE key = ?", key)
        return existed

    def _bump_revision(self) -> None:
        self._query("UPDATE plans_revision SET number = number + 1")


def _parsed(key: str, text: str) -> Plan | None:
    """Parses a stored plan. A damaged one gives None, so that its problem is tuned again."""
    with suppress(ValidationError):
        if (plan := Plan.model_validate_json(text)).key == key:
            return plan
    log.warning("ignoring a damaged plan", extra={"plan": key})
    return None


def _valid_plans(rows: Iterable[Row]) -> Iterator[Plan]:
    return (plan for key, text in rows if (plan := _parsed(key, text)))
