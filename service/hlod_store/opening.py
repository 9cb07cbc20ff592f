"""Puts the embedded or the cluster form together, as the settings say."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from hlod_schemas.settings import Settings
from hlod_store import capacity
from hlod_store.artifacts import Artifacts
from hlod_store.backends import VERSION_FOLDER, Database, connect_async_redis, connect_redis
from hlod_store.blobs import FolderBlobs, S3Blobs
from hlod_store.executables import Executables
from hlod_store.jobs import Jobs
from hlod_store.ledger import Ledger, RedisLedger, SqliteLedger
from hlod_store.local_jobs import LocalJobs
from hlod_store.plans import Plans, RedisPlans, SqlitePlans
from hlod_store.roster import LocalRoster, RedisRoster, Roster
from hlod_store.tensors import Tensors


class Store:
    """What outlasts a job. Its calls block, and any thread may make them.

    In a cluster a call waits for up to `patience` seconds while Redis is away, and then fails.
    """

    def __init__(self, settings: Settings, patience: float = 0) -> None:
        folder = settings.data / VERSION_FOLDER
        blobs = S3Blobs(f"{settings.s3.rstrip('/')}/{VERSION_FOLDER}") if settings.s3 else FolderBlobs(folder)
        ledger: Ledger
        self.plans: Plans
        if settings.redis:
            client = connect_redis(settings.redis.get_secret_value(), patience)
            ledger, self.plans = RedisLedger(client), RedisPlans(client, settings.lease_seconds)
            self._disconnect = client.close
        else:
            database = Database(folder / "index.sqlite", SqliteLedger.SCHEMA + SqlitePlans.SCHEMA)
            ledger, self.plans = SqliteLedger(database), SqlitePlans(database, folder / "locks")
            self._disconnect = database.close
        self.artifacts = Artifacts(blobs, ledger, _capacity(settings), settings.hold_seconds)
        self.executables = Executables(self.artifacts)
        self.tensors = Tensors(self.artifacts)

    def close(self) -> None:
        self._disconnect()


def _capacity(settings: Settings) -> Callable[[int], int]:
    if settings.store_bytes is None and not settings.s3:
        return partial(capacity.fitting_the_disk, settings.data)
    fixed = capacity.WITHOUT_A_DISK if settings.store_bytes is None else settings.store_bytes
    return lambda _: fixed


@dataclass(frozen=True)
class Dispatch:
    """What connects APIs and workers."""

    jobs: Jobs
    roster: Roster


@asynccontextmanager
async def open_dispatch(settings: Settings, *, listen: bool = True) -> AsyncIterator[Dispatch]:
    """Without `listen`, a cluster's watchers learn of a change by polling, and hear nothing of others' jobs."""
    bounds = settings.max_queued_jobs, settings.job_retention_seconds
    if not settings.redis:
        yield Dispatch(LocalJobs(*bounds), LocalRoster())
        return

    # pydocket is slow to import, and a worker's children never need it.
    from hlod_store.delivery import Delivery
    from hlod_store.redis_jobs import RedisJobs

    url = settings.redis.get_secret_value()
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(aclosing(connect_async_redis(url)))
        delivery = await stack.enter_async_context(aclosing(Delivery(url, settings.lease_seconds)))
        jobs = RedisJobs(client, delivery, *bounds)
        if listen:
            listener = asyncio.create_task(jobs.listen())
            stack.push_async_callback(asyncio.wait, [listener])
            stack.callback(listener.cancel)
        yield Dispatch(jobs, RedisRoster(client))
