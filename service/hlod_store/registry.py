"""Keeps the workers' announcements, and the fleet's counters for /metrics."""

from typing import Protocol

from hlod_schemas.jobs import Announcement, Counts


class WorkerRegistry(Protocol):
    async def announce(self, announcement: Announcement) -> None: ...

    async def announcements(self) -> list[Announcement]:
        """Returns each worker's latest announcement.

        Expired ones stay while no worker is live, so that an API still knows whose executables it may serve.
        """

    async def count(self, counts: Counts) -> None: ...

    async def totals(self) -> Counts: ...


class LocalWorkerRegistry:
    def __init__(self) -> None:
        self._announcements: dict[str, Announcement] = {}
        self._totals: Counts = {}

    async def announce(self, announcement: Announcement) -> None:
        if announcement.is_live:
            self._announcements = {name: other for name, other in self._announcements.items() if other.is_live}
        self._announcements[announcement.name] = announcement

    async def announcements(self) -> list[Announcement]:
        return list(self._announcements.values())

    async def count(self, counts: Counts) -> None:
        for name, count in counts.items():
            self._totals[name] = self._totals.get(name, 0) + count

    async def totals(self) -> Counts:
        return dict(self._totals)
