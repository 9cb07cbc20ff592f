"""Defines `Client`, through which users compile, lower and run modules."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from hlod._contexts import Context
from hlod._error_mapping import as_client_errors
from hlod._errors import NotFound
from hlod._executable import Executable, Result
from hlod._inputs import Uploaded
from hlod._missing_packages import advice_on_missing_packages
from hlod._models import upload_files
from hlod._options import Options
from hlod._service import PLANS_IN_A_PAGE, ContextService, Progress, Service
from hlod._sources import Source, bytes_of
from hlod._stored import StoredExecutable, ensure_stored
from hlod_schemas.base import JobOptions
from hlod_schemas.executables import CompileOptions, LowerOptions, Stage, Target
from hlod_schemas.plans import Keep, KindFilter, Plan, PlanFilter, PlanImport, PlanLookup, PlanProblem, PlansImported
from hlod_targets import DEFAULT_GPU


class Client:
    """Works through the service at `url` or $HLOD_SERVER and, with neither, in this process. Threads may share one.

    `api_key` defaults to $HLOD_API_KEY. `timeout` is a service's time limit for each job, in seconds. A busy service
    or a lost connection is tried again `retries` times. `progress` is called with each stage's name as it starts.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        retries: int = 6,
        progress: Progress | None = None,
    ) -> None:
        with as_client_errors():
            timeout = JobOptions(timeout=timeout).timeout
        self._service: Service
        self._contexts: ContextService
        if url := url or os.environ.get("HLOD_SERVER"):
            from hlod._remote import RemoteService
            from hlod._remote_contexts import RemoteContexts

            self._service = remote = RemoteService(url, api_key, timeout, retries, progress)
            self._contexts = RemoteContexts(remote, timeout)
        else:
            with advice_on_missing_packages():
                from hlod._local import LocalService

                self._service = local = LocalService(progress)
            self._contexts = local.contexts

    @as_client_errors()
    def compile(self, source: Source, **options: Unpack[Options]) -> Executable:
        """Compiles a module. `source` is its text or bytes, a file's `Path`, or JAX's `Lowered` or `Exported`."""
        handle = StoredExecutable(self._service, bytes_of(source), CompileOptions.model_validate(options))
        return Executable._of(handle.description, handle)

    @as_client_errors()
    def lower(
        self, source: Source, stage: Stage, *, verify: bool = True, after: str | None = None, **options: Unpack[Options]
    ) -> str:
        """Returns the module's IR at one stage, with its own names.

        For the stage hlo, `after` names the last pass to run.
        """
        request = LowerOptions.model_validate({"stage": stage, "verify": verify, "after": after, **options})
        return self._service.lower(bytes_of(source), request)

    def run(
        self,
        source: Source,
        inputs: Sequence[Any] | Literal["random"] = (),
        *,
        emulate: bool = False,
        repeat: int = 1,
        profile: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """Compiles a module and runs it. For feeds and replicas, see `Executable.run`."""
        executable = self.compile(source, **(with_emulation_target(options) if emulate else options))
        return executable.run(inputs, emulate=emulate, repeat=repeat, profile=profile)

    def upload(self, array: Any) -> Uploaded:
        """Sends an array, unless the service has it. Runs take what this returns in its place."""
        tensor = Uploaded.of(array)
        ensure_stored(self._service, tensor)
        return tensor

    def upload_model(self, *paths: str | os.PathLike[str], progress: bool = True) -> dict[str, Uploaded]:
        """Uploads the tensors of safetensors or NumPy files, or of folders of them, and returns them by name.

        A terminal gets a progress bar. The files must not change while their tensors are in use.
        """
        return upload_files(self._service, paths, progress)

    def context(
        self,
        target: Target = "auto",
        *,
        emulate: bool = False,
        idle_seconds: float | None = None,
        max_bytes: int | None = None,
        devices: int = 1,
    ) -> Context:
        """Opens a context, where results stay on the device between runs, on a worker with at least `devices`."""
        options = {"target": target, "emulate": emulate, "idle_seconds": idle_seconds, "max_bytes": max_bytes}
        return Context(self._contexts, options | {"devices": devices}, self.compile)

    @as_client_errors()
    def plans(self, kind: KindFilter = "convolution", device: str = "") -> list[Plan]:
        """Returns the stored plans of one kind, or of `all`, whose device has `device` in its name."""
        wanted = PlanFilter(kind=kind, device=device)
        pages = [self._service.plan_page(wanted, None)]
        while cursor := pages[-1].next:
            pages.append(self._service.plan_page(wanted, cursor))
        return [plan for page in pages for plan in page.items]

    @as_client_errors()
    def find_plan(self, problem: PlanProblem | Mapping[str, Any], device: str | None = None) -> Plan | None:
        """Returns the plan for one of an executable's `problems`, if there is one yet."""
        try:
            return self._service.look_up_plan(PlanLookup.model_validate({"problem": problem, "device": device}))
        except NotFound:
            return None

    @as_client_errors()
    def import_plans(self, plans: Iterable[Plan | Mapping[str, Any]], keep: Keep = "imported") -> PlansImported:
        """Stores the plans, or none if one is not valid. `keep="faster"` replaces only stored plans that are slower."""
        items, counts = PlanImport.model_validate({"items": list(plans), "keep": keep}).items, Counter(imported=0)
        for start in range(0, len(items), PLANS_IN_A_PAGE):
            page = PlanImport(items=items[start : start + PLANS_IN_A_PAGE], keep=keep)
            counts.update(self._service.import_plans(page).model_dump())
        return PlansImported(**counts)

    def close(self) -> None:
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def with_emulation_target(options: Options) -> Options:
    """Replaces the target `auto` with a GPU, since `auto` may mean `host`, which has no kernels to emulate."""
    return {**options, "target": DEFAULT_GPU} if options.get("target", "auto") == "auto" else options
