"""Announces what this worker can do and how busy it is, or why it takes no job."""

import asyncio
import os
import socket
import time
from contextlib import suppress

from hlod_schemas.jobs import Announcement, Endpoint, Worker
from hlod_schemas.problems import Failure
from hlod_store.registry import WorkerRegistry
from hlod_worker.pool import Pool

_LEAST_PAUSE = 0.1


class Heartbeat:
    def __init__(self, pool: Pool, registry: WorkerRegistry, lease: float, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._pool, self._registry, self._lease = pool, registry, lease
        self._name = f"{socket.gethostname()}-{os.urandom(3).hex()}"
        self._refusal: str | None = "it is starting"
        self._announced: Announcement | None = None
        self._announcing = asyncio.Lock()  # an older announcement must not overtake a newer one
        self._restarts_counted = 0

    def why_not_ready(self) -> str | None:
        """Returns why the worker is not ready, or None if the APIs know that it takes jobs and it has a child."""
        announced = self._announced
        if refusal := self._refusal or (announced and announced.refusal):
            return f"this worker takes no job: {refusal}"
        if not (announced and announced.is_live):
            return "this worker is shutting down, or cannot reach Redis"
        return None if self._pool.children else "this worker has no child that is warm"

    async def set_refusal(self, reason: str | None) -> None:
        """Announces why this worker takes no job or, with None, that it takes them."""
        self._refusal = reason
        await self.announce()

    async def announce(self, *, is_leaving: bool = False) -> None:
        async with self._announcing:
            announcement = Announcement(
                name=self._name,
                capabilities=self._pool.capabilities,
                workers=[] if self._refusal else self._workers(),
                expires_at=time.time() + (0 if is_leaving else self._lease),
                refusal=self._refusal,
                endpoint=self._endpoint,
            )
            restarts = self._pool.restarts
            with suppress(Failure):  # the next one follows shortly
                await self._registry.announce(announcement)
                self._announced = announcement
                if restarts > self._restarts_counted:
                    await self._registry.count({"child_restarts": restarts - self._restarts_counted})
                    self._restarts_counted = restarts

    async def keep_announcing(self) -> None:
        while True:
            await asyncio.sleep(_LEAST_PAUSE)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._lease / 4):
                    await self._pool.changed.wait()
            self._pool.changed.clear()
            await self.announce()

    async def knows_an_idle_peer(self, queue: str) -> bool:
        return any(
            peer.name != self._name and peer.is_live and peer.has_idle_child(queue)
            for peer in await self._registry.announcements()
        )

    def _workers(self) -> list[Worker]:
        return [
            Worker(
                id=f"{self._name}-{slot}",
                device=child.capabilities.device,
                target=child.capabilities.gpu or "host",
                busy=child in self._pool.busy,
                pid=child.pid,
                plan_device=child.capabilities.plan_device,
                gpus=child.capabilities.gpu_count if child.capabilities.gpu else None,
            )
            for slot, child in self._pool.children.items()
        ]
