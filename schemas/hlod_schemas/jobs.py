"""Defines jobs and workers as callers see them, and the messages that pass between an API and a worker."""

import time
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from hlod_schemas.base import Digest, ResponseModel, is_absent
from hlod_schemas.executables import CompileOptions, Stage, Target
from hlod_schemas.problems import Problem
from hlod_schemas.runs import RunOptions

JOB_ID_PATTERN = "^[0-9a-f]{32}(-[0-9a-f]{12})?$"  # a request that joined a job has the longer form
ANY_WORKER = "any"  # the queue that every worker takes from

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Caller = Literal["waiting", "polling"]  # holds a connection open for the answer, or was given the job's id
TensorFormat = Literal["json", "safetensors"]
Counts = dict[str, float]  # additions to the counters of /metrics, each named `counter` or `counter/label`


class Job(ResponseModel):
    id: str = Field(
        description="Its name under `/v1/jobs`. Each request that shares a job has a name of its own for it"
    )
    state: State = Field(description="The last three are final")
    stages: list[str] = Field(description="The stages that have started, in order")
    result: Any = Field(default=None, description="What the call would have answered, where that is JSON or text")
    error: Problem | None = Field(default=None, description="Why it failed")


class Worker(ResponseModel):
    """A child process of a worker, which does one job at a time."""

    id: str = Field(description="Its name among the workers")
    device: str = Field(description="The device that it runs on")
    target: str = Field(description="That device's target")
    busy: bool = Field(description="Whether it has a job now")
    pid: int = Field(description="Its process id, on the worker's machine")
    plan_device: str = Field(description="The `device` of the plans that it tunes")
    gpus: int | None = Field(default=None, exclude_if=is_absent, description="How many GPUs one of its runs can take")


class UnavailableWorker(ResponseModel):
    """An `hlod worker` that is alive and takes no job."""

    id: str = Field(description="Its name among the workers")
    device: str = Field(description="The device that it was to run on")
    reason: str = Field(description="Why it takes no job")


class Workers(ResponseModel):
    items: list[Worker] = Field(description="The processes that take jobs")
    unavailable: list[UnavailableWorker] = Field(default=[], description="The workers that take none")


# A task says what to do. The text or the tensors to do it with wait in the store, as the job's payload.


class CompileTask(ResponseModel):
    kind: Literal["compile"] = "compile"
    options: CompileOptions


class LowerTask(ResponseModel):
    kind: Literal["lower"] = "lower"
    options: CompileOptions
    stage: Stage
    verify: bool
    after: str | None = None


class StageTask(ResponseModel):
    kind: Literal["stage"] = "stage"
    executable_id: Digest
    stage: Stage


class RunTask(ResponseModel):
    kind: Literal["run"] = "run"
    program: Digest | CompileOptions  # a stored executable, or how to compile the payload's source
    options: RunOptions
    payload_format: TensorFormat = "json"
    result_format: TensorFormat = "json"
    owner: str = ""  # a hash of the caller's key


Task = Annotated[CompileTask | LowerTask | StageTask | RunTask, Field(discriminator="kind")]


class Share(ResponseModel):
    """One request's part in a job."""

    owner: str  # a hash of the caller's key
    caller: Caller
    expires_at: float | None = None  # of a waiting caller's lease, which its API renews
    is_withdrawn: bool = False


def job_id_of(share_id: str) -> str:
    return share_id.partition("-")[0]


class JobRecord(ResponseModel):
    """A job as the queue stores it.

    `waiting` and `polling` count the callers of each kind that have not withdrawn. They include the callers of older
    releases, which have no share.
    """

    id: str
    task: Task
    digest: str  # equal requests have equal digests
    queue: str
    deadline: float  # in seconds since the epoch
    request_id: str | None = None
    owner: str | None = None  # of the request that opened it. None if an older release wrote the record
    queued_at: float = 0  # in seconds since the epoch
    shares: dict[str, Share] = {}  # by the id that each request knows the job by
    state: State = "queued"
    waiting: int = 0
    polling: int = 0
    attempts: int = 0
    stages: list[str] = []
    error: Problem | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    @property
    def is_wanted(self) -> bool:
        """Says whether any caller has neither withdrawn nor let its lease lapse."""
        now = time.time()
        lapsed = sum(share.expires_at is not None and share.expires_at < now for share in self.shares.values())
        return self.waiting + self.polling > lapsed

    def share_id(self, job_id: str) -> str:
        """Returns the id of the share that this record's request has in a job, which is this one or an equal one."""
        return job_id if job_id == self.id else f"{job_id}-{self.id[:12]}"

    def is_visible(self, share_id: str, owner: str) -> bool:
        """Says whether this owner was given the job under this id. Older releases kept no note of that."""
        share = self.shares.get(share_id)
        return share.owner == owner if share else self.owner is None

    def with_share(self, share_id: str, share: Share) -> "JobRecord":
        if share_id in self.shares:
            return self
        return self.replace(shares=self.shares | {share_id: share}, **{share.caller: getattr(self, share.caller) + 1})

    def without_share(self, share_id: str, caller: Caller) -> "JobRecord":
        """Withdraws one request, once. A caller that was given the job can still read it afterwards."""
        shares = dict(self.shares)
        if share := shares.pop(share_id, None):
            if share.is_withdrawn or share.caller != caller:
                return self
            if caller == "polling":
                shares[share_id] = share.model_copy(update={"is_withdrawn": True})
        elif getattr(self, caller) <= sum(each.caller == caller and not each.is_withdrawn for each in shares.values()):
            return self  # no caller of an older release is left
        return self.replace(shares=shares, **{caller: getattr(self, caller) - 1})

    @property
    def payload_name(self) -> str:
        return f"payloads/{self.id}"

    @property
    def result_name(self) -> str:
        return f"results/{self.id}"

    def replace(self, **changes: Any) -> "JobRecord":
        return self.model_copy(update=changes)

    def summary(self, share_id: str) -> Job:
        return Job(id=share_id, state=self.state, stages=self.stages, error=self.error)


class Capabilities(ResponseModel):
    """The device, targets and compilers that one `hlod worker` has, which decide the queues that it takes from."""

    device: str
    plan_device: str
    gpu: Target | None  # the target to compile for
    gpu_targets: list[str]  # all that the GPU runs
    gpu_count: int = Field(default=1, exclude_if=lambda count: count == 1)  # of that model, which a run can share
    compilers: dict[str, str]  # the compiler's fingerprint, by target
    cpu_features: frozenset[str]

    @property
    def cpu_queue(self) -> str:
        """Names the queue that is shared by the workers with this compiler and this kind of CPU."""
        return f"host-{self.compilers['host'][:16]}"

    @property
    def gpu_queues(self) -> list[str]:
        """Names the queue of the workers with this GPU and then, if it has several, that of those with as many."""
        return [self.gpu, *[f"{self.gpu}x{self.gpu_count}"] * (self.gpu_count > 1)] if self.gpu else []

    @property
    def queues(self) -> list[str]:
        return [ANY_WORKER, self.cpu_queue, *self.gpu_queues]


class Endpoint(ResponseModel):
    """Where an API reaches a worker's contexts. The secret goes first on each connection."""

    id: str  # it starts the id of each context there
    host: str
    port: int
    secret: str


class Announcement(ResponseModel):
    """A worker's heartbeat, which says what it can do and how busy it is. It counts until `expires_at`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    # Other releases that share the same Redis read and write this field as `abilities`.
    capabilities: Capabilities = Field(validation_alias="abilities", serialization_alias="abilities")
    workers: list[Worker]
    expires_at: float
    refusal: str | None = None  # why it takes no job, if it takes none
    endpoint: Endpoint | None = Field(default=None, exclude_if=is_absent)

    @property
    def is_live(self) -> bool:
        return self.expires_at > time.time()

    def has_idle_child(self, queue: str) -> bool:
        """Says whether this worker could start a job from the queue now.

        The GPU's queue is for the GPU's owner. The other queues are for the other children, if there are any.
        """
        if queue in self.capabilities.gpu_queues:
            able = [worker for worker in self.workers if worker.target == self.capabilities.gpu]
        else:
            able = [worker for worker in self.workers if worker.target == "host"] or self.workers
        return queue in self.capabilities.queues and not all(worker.busy for worker in able)
