"""Tunes the problems of a bundle, and writes their plans into its program."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault
from hlod_ir.printer import print_module
from hlod_runtime import program
from hlod_runtime.bundle import BadBundle, Bundle, Manifest
from hlod_runtime.devices.attention import AttentionKernel
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.convolution import Convolution
from hlod_runtime.devices.engines import Engine, PlanRefused
from hlod_runtime.devices.gemm import GemmShape
from hlod_runtime.errors import DeviceUnavailable, OutOfMemory
from hlod_runtime.plans.allowances import allowances
from hlod_runtime.plans.attention import TunableAttention
from hlod_runtime.plans.cache import Found, PlanCache, PlanStore
from hlod_runtime.plans.convolution import TunableConvolution
from hlod_runtime.plans.gemm import TunableGemm
from hlod_runtime.plans.tunable import Tunable, plan_device
from hlod_runtime.plans.written import write_engine
from hlod_runtime.problems import Problem, problem_key, problem_of, work_of

TUNING_SECONDS = 60.0

Choices = Sequence[tuple[Problem, Engine]]

log = logging.getLogger(__name__)


def tune_bundle(
    bundle: Bundle,
    device: Device,
    plans: PlanStore | None = None,
    memory_limit: int | None = None,
    seconds: float = TUNING_SECONDS,
) -> Bundle:
    """Returns the bundle with the plans of its library calls written in, under an id that covers them.

    Plans that neither the process nor the store has are tuned. A bundle with nothing to tune comes back as it is.
    Kernels are left as they are, since only the compiler can make their other configs.
    """
    device.require(bundle.manifest)
    module = program.parse(bundle)
    tunables = library_tunables(module, device, bundle.files)
    with device.in_use(Budget(memory_limit)):
        choices = tune_all(tunables, bundle.manifest, PlanCache(plans, [each.problem for each in tunables]), seconds)
        return with_plans(bundle, module, device, choices) if choices else bundle


def library_tunables(module: Op, device: Device, files: Mapping[str, bytes] | None = None) -> list[Tunable]:
    """Returns the program's distinct convolutions and GEMMs. With the bundle's `files`, attention is among them."""
    tunables: list[Tunable] = []
    for op in module.walk():
        match work_of(op):
            case Convolution() as convolution:
                tunables.append(TunableConvolution(device, convolution))
            case GemmShape() as gemm:
                tunables.append(TunableGemm(device, gemm))
            case AttentionKernel() as kernel if files and device.attention:
                tunables.append(TunableAttention(device, kernel, files))
    distinct: dict[str, Tunable] = {}
    for tunable in tunables:
        distinct.setdefault(problem_key(tunable.problem), tunable)
    return list(distinct.values())


def tune_all(tunables: Sequence[Tunable], manifest: Manifest, cache: PlanCache, seconds: float) -> Choices:
    """Returns an engine for each problem that has a plan already or is worth tuning. The device must be in use."""
    allowed = allowances(tunables, manifest, seconds)
    least = min(filter(None, allowed), default=seconds)
    choices = []
    for tunable, allowance in zip(tunables, allowed, strict=True):
        # A plan that is refused is replaced however small its problem is, or every run would meet it again.
        if (allowance or cache.known(tunable.device, tunable.problem)) and (
            found := _find_or_tune(tunable, cache, allowance or least)
        ):
            choices.append((tunable.problem, found.engine))
    return choices


def with_plans(bundle: Bundle, module: Op, device: Device, choices: Choices) -> Bundle:
    """Writes the engines into `module`, which is the bundle's program, and returns the bundle that has it."""
    engines = {problem_key(problem): engine for problem, engine in choices}
    for op in module.walk():
        if (problem := problem_of(op)) and (engine := engines.get(problem_key(problem))):
            write_engine(op, engine, device)
    key = tuned_key(bundle.manifest.key, device, choices)
    return Bundle(replace(bundle.manifest, key=key, plan_device=device.plan_device), print_module(module), bundle.files)


def tuned_key(key: Mapping[str, str], device: Device, choices: Choices) -> dict[str, str]:
    """Returns an executable's key with one more part, which covers the plans and the devices that they hold on."""
    plans = {problem_key(problem): [plan_device(device, problem), engine] for problem, engine in choices}
    return {**key, "plans": hashlib.sha256(json.dumps(plans, sort_keys=True).encode()).hexdigest()}


def _find_or_tune(tunable: Tunable, cache: PlanCache, seconds: float) -> Found | None:
    """Returns None for a problem that cannot be tuned here but has a default to run with."""
    try:
        return cache.find_or_tune(tunable, seconds)
    except Fault as fault:
        raise BadBundle(f"the program's {tunable.problem['kind']} op is unsound: {fault}") from fault
    except (OutOfMemory, DeviceUnavailable, PlanRefused) as obstacle:
        if tunable.default is None:
            raise
        log.warning("a %s is left untuned: %s", tunable.problem["kind"], obstacle)
        return None
