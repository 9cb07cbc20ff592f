"""Chooses the queue for a job, from what the workers have announced."""

import math
import random
import time
from collections.abc import Iterable, Sequence

from hlod_schemas.executables import CompileOptions, Executable, Target
from hlod_schemas.jobs import ANY_WORKER, Announcement, Capabilities, Endpoint, UnavailableWorker, Worker
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunOptions
from hlod_store.registry import WorkerRegistry

_FRESH_SECONDS = 0.2


class Fleet:
    """The workers as they were at one moment."""

    def __init__(self, announcements: Sequence[Announcement]) -> None:
        live = [announcement for announcement in announcements if announcement.is_live and not announcement.refusal]
        self.unavailable = [
            UnavailableWorker(id=each.name, device=each.capabilities.device, reason=each.refusal)
            for each in announcements
            if each.is_live and each.refusal
        ]
        self.workers: list[Worker] = [worker for announcement in live for worker in announcement.workers]
        self.endpoints = {each.endpoint.id: each.endpoint for each in announcements if each.endpoint}
        self._announcements = live
        self._live = [announcement.capabilities for announcement in live]
        # With every worker away, what they compiled can still be served.
        self._known = self._live or [announcement.capabilities for announcement in announcements]

    @property
    def gpu(self) -> Target | None:
        """Gives the GPU that `auto` means. Of several it is the oldest, whose code the others are likeliest to run."""
        gpus = (capabilities.gpu for capabilities in self._known if capabilities.gpu)
        return min(gpus, key=lambda gpu: int(gpu.removeprefix("sm_")), default=None)

    def why_no_worker(self) -> str:
        if self.unavailable:
            return f"no worker takes jobs: {self.unavailable[0].reason}"
        return "no worker is running; `hlod worker --redis URL` starts one"

    def compilers(self, target: str) -> list[str]:
        return sorted(
            {capabilities.compilers[target] for capabilities in self._known if target in capabilities.compilers}
        )

    def queue_to_compile(self, options: CompileOptions) -> str:
        return (
            self._queue_with_device(options.target, ", as `autotune` needs") if options.autotune else self._any_queue()
        )

    def _queue_with_device(self, target: str, why: str = "", gpus: int | None = 1) -> str:
        """Picks a queue of workers that have `gpus` GPUs or more. With None, it is of those that have the most."""
        if target == "host":  # every worker has a CPU, and compiles for its own
            return self._any_queue()
        capable = [capabilities for capabilities in self._live if target in capabilities.gpu_targets]
        most = max((capabilities.gpu_count for capabilities in capable), default=1)
        gpus = gpus or most
        if capable and gpus > most:
            detail = f"the run needs {gpus} GPUs on one worker, and no worker has more than {most} that run {target}"
            raise Failure.of(ErrorCode.NO_DEVICE, f"{detail}. With `emulate`, it runs on the CPU")
        capable = [capabilities for capabilities in capable if capabilities.gpu_count >= gpus]
        exact = [capabilities for capabilities in capable if capabilities.gpu == target]
        queues = (capabilities.gpu_queues[gpus > 1] for capabilities in exact or capable)
        return self._one_of(queues, f"has a GPU that runs {target}{why}")

    def queue_to_run(self, program: Executable | CompileOptions, run: RunOptions, devices: int | None = 1) -> str:
        """Picks the queue for a run on this many devices. None means that it may be several."""
        run.check_target(program.target)
        if run.emulate:
            return self.queue_to_compile(program) if isinstance(program, CompileOptions) else self._any_queue()
        if isinstance(program, Executable) and program.target == "host":
            capable = (
                capabilities
                for capabilities in self._live
                if capabilities.cpu_features.issuperset(program.host_features)
            )
            return self._cpu_queue(capable, "has a CPU with the features that this executable was compiled for")
        return self._queue_with_device(program.target, gpus=devices)

    def endpoints_to_run(
        self, program: Executable | CompileOptions, run: RunOptions, devices: int = 1
    ) -> list[Endpoint]:
        """Returns the endpoints of the workers that can do a run, or raises as `queue_to_run` does."""
        self.queue_to_run(program, run, devices)
        features = program.host_features if isinstance(program, Executable) else []
        if run.emulate or program.target == "host":
            able = [each for each in self._announcements if each.capabilities.cpu_features.issuperset(features)]
            able = [each for each in able if not each.capabilities.gpu] or able
        else:
            able = [each for each in self._announcements if program.target in each.capabilities.gpu_targets]
            able = [each for each in able if each.capabilities.gpu_count >= devices]
            able = [each for each in able if each.capabilities.gpu == program.target] or able
        return [each.endpoint for each in able if each.endpoint]

    def queue_to_print(self, executable: Executable) -> str:
        capable = (
            capabilities
            for capabilities in self._live
            if capabilities.compilers[executable.target] == executable.compiler
        )
        return self._cpu_queue(capable, "has the compiler that built this executable; compile its module again")

    def _any_queue(self) -> str:
        if not self._live:
            raise Failure.of(ErrorCode.UNAVAILABLE, self.why_no_worker())
        return ANY_WORKER

    def _cpu_queue(self, capable: Iterable[Capabilities], what: str) -> str:
        return self._one_of((capabilities.cpu_queue for capabilities in capable), what)

    def _one_of(self, queues: Iterable[str], what: str) -> str:
        """Picks a queue at random. Each is listed once for each of its workers, so the larger ones get more jobs."""
        if choices := list(queues):
            return random.choice(choices)
        self._any_queue()
        targets = ", ".join(["host", *sorted({target for each in self._live for target in each.gpu_targets})])
        detail = f"no worker {what}. Available: {targets}, and any GPU target on the CPU with `emulate`"
        if self.unavailable:
            detail += f". Another worker takes no job: {self.unavailable[0].reason}"
        raise Failure.of(ErrorCode.NO_DEVICE, detail)


class FleetCache:
    """Keeps the latest `Fleet`, so that requests read the registry a few times a second at most."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._latest, self._read_at = Fleet([]), -math.inf

    async def recent(self) -> Fleet:
        return self._latest if time.monotonic() - self._read_at < _FRESH_SECONDS else await self.current()

    async def current(self) -> Fleet:
        self._latest = Fleet(await self._registry.announcements())
        self._read_at = time.monotonic()
        return self._latest
