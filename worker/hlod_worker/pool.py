"""Keeps a number of warm children, and lends them out. Only the first opens the GPU: it is the GPU's owner."""

import asyncio
import logging
from enum import Enum, auto
from typing import Self

from hlod_schemas.jobs import Capabilities
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_worker.child import Child, ChildDied
from hlod_worker.fork_server import process_context

_RESTART_PAUSE = 1.0
_OWNER = 0  # the slot of the child that opens the GPU

log = logging.getLogger(__name__)


class Workload(Enum):
    """The kind of work that a child is borrowed for, which decides the children that may do it."""

    COMPILE = auto()
    CPU_RUN = auto()
    GPU = auto()
    GPU_OR_COMPILE = auto()  # the first part of a job for the GPU whose module may have to be compiled


class Pool:
    """A worker's child processes. Entering it waits until every child is warm, and raises if one cannot start."""

    capabilities: Capabilities

    def __init__(self, settings: Settings) -> None:
        self.children: dict[int, Child] = {}  # the warm ones, by slot
        self.busy: dict[Child, Workload] = {}
        self.restarts = 0
        self.changed = asyncio.Event()
        self._settings = settings
        self._idle: list[Child] = []  # lent from the end, since the last one used has the caller's program loaded
        self._borrowers: list[tuple[Workload, asyncio.Future[Child]]] = []
        self._supervisors: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        starts = [asyncio.create_task(self._start_child(slot)) for slot in range(self._settings.workers)]
        self._supervisors = [asyncio.create_task(self._supervise(slot, start)) for slot, start in enumerate(starts)]
        try:
            self.capabilities = (await asyncio.gather(*starts))[_OWNER].capabilities
        except BaseException:
            await self.__aexit__()
            raise
        # An owner that is replaced must wait for its GPU, and not settle for the host as `auto` would.
        self._settings = self._settings.model_copy(update={"device": self.capabilities.device})
        return self

    async def __aexit__(self, *_: object) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    @property
    def has_roles(self) -> bool:
        """Says whether it matters which child does a job. It does not with no GPU, or with one child."""
        return self.capabilities.gpu is not None and self._settings.workers > 1

    async def borrow(self, workload: Workload) -> Child:
        lent: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._borrowers.append((workload, lent))
        self._lend()
        try:
            return await lent
        except asyncio.CancelledError:
            if lent.done() and not lent.cancelled():
                self.give_back(lent.result(), is_healthy=True)
            raise

    def give_back(self, child: Child, *, is_healthy: bool) -> None:
        self.busy.pop(child, None)
        if is_healthy:
            self._idle.append(child)
        else:
            child.needs_replacing.set()
        self._lend()

    async def release_gpu(self) -> None:
        """Stops the owner, so that another process can have the GPU even if it allows only one context."""
        self._supervisors[_OWNER].cancel()
        await asyncio.wait([self._supervisors[_OWNER]])

    async def reclaim_gpu(self) -> None:
        """Starts a new owner after `release_gpu`, and waits until it is warm."""
        start = asyncio.create_task(self._restart_child(_OWNER))
        self._supervisors[_OWNER] = asyncio.create_task(self._supervise(_OWNER, start))
        await start

    def _lend(self) -> None:
        """Serves the borrowers in their order, passing over those for whom no idle child will do."""
        self._idle = [child for child in self._idle if not child.needs_replacing.is_set()]
        for workload, lent in self._borrowers:
            if not lent.done() and (child := self._idle_child(workload)):
                self._idle.remove(child)
                self.busy[child] = workload
                lent.set_result(child)
        self._borrowers = [(workload, lent) for workload, lent in self._borrowers if not lent.done()]
        self.changed.set()

    def _idle_child(self, workload: Workload) -> Child | None:
        if not self.has_roles:
            return self._idle[-1] if self._idle else None
        owner = next((child for child in self._idle if child.capabilities.gpu), None)
        other = next((child for child in reversed(self._idle) if not child.capabilities.gpu), None)
        match workload:
            case Workload.GPU:
                return owner
            case Workload.GPU_OR_COMPILE:
                return owner or other
            case Workload.CPU_RUN:
                return other
            case Workload.COMPILE:  # a run can take any time, so the owner helps out when all the others are in one
                others_all_run = list(self.busy.values()).count(Workload.CPU_RUN) == self._settings.workers - 1
                return other or (owner if others_all_run else None)

    async def _supervise(self, slot: int, first: asyncio.Task[Child]) -> None:
        child = await first
        while True:
            self.children[slot] = child
            self._idle.append(child)
            self._lend()
            try:
                await child.needs_replacing.wait()
            finally:
                child.needs_replacing.set()
                del self.children[slot]
                self.changed.set()
                await child.stop()
            log.info("replacing a child", extra={"child": child.pid})
            self.restarts += 1
            child = await self._restart_child(slot)

    async def _restart_child(self, slot: int) -> Child:
        while True:
            try:
                return await self._start_child(slot)
            except Exception as error:
                log.error("a child cannot start", extra={"reason": str(error)})
                await asyncio.sleep(_RESTART_PAUSE)

    async def _start_child(self, slot: int) -> Child:
        child = Child(await process_context(self._settings))
        settings = self._settings if slot == _OWNER else self._settings.model_copy(update={"device": "host"})
        try:
            await child.start(settings)
        except BaseException as error:
            await child.stop()
            if isinstance(error, ChildDied):
                raise Failure.of(ErrorCode.WORKER_CRASHED, f"a worker's process {error} as it started") from None
            raise
        return child
