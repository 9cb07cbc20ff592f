"""Builds the store and the broker, in their embedded or their cluster form, as the settings say.

A cluster's form is imported only when it is chosen, so a machine that just runs bundles can do without its packages.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from hlod_schemas.problems import Failure
from hlod_schemas.settings import Settings
from hlod_store import capacity
from hlod_store.artifacts import Artifacts
from hlod_store.backends import VERSION_FOLDER, Database
from hlod_store.blobs import Blobs, FolderBlobs
from hlod_store.executables import Executables
from hlod_store.index import ArtifactIndex, SqliteArtifactIndex
from hlod_store.jobs import JobQueue
from hlod_store.local_jobs import LocalJobQueue
from hlod_store.plans import Plans, SqlitePlans
from hlod_store.registry import LocalWorkerRegistry, WorkerRegistry
from hlod_store.results import Results
from hlod_store.tensors import Tensors
from hlod_store.uploads import Uploads


class Store:
    """Holds artifacts, executables, tensors, results and plans. Its calls block, and any thread may make them.

    In a cluster a call waits for up to `retry_seconds` seconds while Redis is away, and then fails.
    """

    def __init__(self, settings: Settings, retry_seconds: float = 0) -> None:
        folder = settings.data / VERSION_FOLDER
        blobs = _s3_blobs(settings.s3) if settings.s3 else FolderBlobs(folder)
        index: ArtifactIndex
        self.plans: Plans
        if settings.redis:
            from hlod_store.redis_clients import connect_redis
            from hlod_store.redis_index import RedisArtifactIndex
            from hlod_store.redis_plans import RedisPlans

            client = connect_redis(settings.redis.get_secret_value(), retry_seconds)
            index, self.plans = RedisArtifactIndex(client), RedisPlans(client, settings.lease_seconds)
            self._disconnect = client.close
        else:
            database = Database(folder / "index.sqlite", SqliteArtifactIndex.SCHEMA + SqlitePlans.SCHEMA)
            index, self.plans = SqliteArtifactIndex(database), SqlitePlans(database, folder / "locks")
            self._disconnect = database.close
        self.artifacts = Artifacts(
            blobs, index, _capacity(settings), settings.hold_seconds, settings.job_retention_seconds
        )
        self.results = Results(self.artifacts, settings.hold_seconds)
        self.executables = Executables(self.artifacts)
        self.tensors = Tensors(self.artifacts)
        self.uploads = Uploads(self.artifacts, self.tensors)

    def why_not_writable(self) -> str | None:
        """Says why a job could not store its result, such as a full disk, or returns None if it could."""
        try:
            self.artifacts.check_writable()
        except Failure as failure:
            return str(failure)
        return None

    def close(self) -> None:
        self._disconnect()


def cluster_modules(settings: Settings) -> list[str]:
    """Names the modules that a `Store` with these settings will import, for a process that loads them ahead."""
    of_redis = ["hlod_store.redis_index", "hlod_store.redis_plans"] if settings.redis else []
    return of_redis + (["hlod_store.s3_blobs"] if settings.s3 else [])


def _s3_blobs(url: str) -> Blobs:
    from hlod_store.s3_blobs import S3Blobs

    return S3Blobs(f"{url.rstrip('/')}/{VERSION_FOLDER}")


def _capacity(settings: Settings) -> Callable[[int], int]:
    if settings.store_bytes is None and not settings.s3:
        return partial(capacity.from_disk_space, settings.data)
    fixed = capacity.WITHOUT_A_DISK if settings.store_bytes is None else settings.store_bytes
    return lambda _: fixed


@dataclass(frozen=True)
class Broker:
    """Connects APIs and workers, through the job queue and the registry of workers."""

    jobs: JobQueue
    registry: WorkerRegistry


@asynccontextmanager
async def open_broker(settings: Settings, *, listen: bool = True) -> AsyncIterator[Broker]:
    """Opens the job queue and the registry, which are in Redis if the settings name one.

    Without `listen`, this process does not subscribe to changes, and learns of them by polling its own jobs.
    """
    bounds = settings.max_queued_jobs, settings.job_retention_seconds, settings.lease_seconds
    if not settings.redis:
        yield Broker(LocalJobQueue(*bounds), LocalWorkerRegistry())
        return

    from hlod_store.delivery import Delivery
    from hlod_store.redis_clients import connect_async_redis
    from hlod_store.redis_jobs import RedisJobQueue
    from hlod_store.redis_registry import RedisWorkerRegistry

    url = settings.redis.get_secret_value()
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(aclosing(connect_async_redis(url)))
        delivery = await stack.enter_async_context(aclosing(Delivery(url, settings.lease_seconds)))
        jobs = RedisJobQueue(client, delivery, *bounds)
        if listen:
            listener = asyncio.create_task(jobs.listen())
            stack.push_async_callback(asyncio.wait, [listener])
            stack.callback(listener.cancel)
        yield Broker(jobs, RedisWorkerRegistry(client))
