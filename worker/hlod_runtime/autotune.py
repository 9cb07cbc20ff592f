"""Writes plans into a bundle's program."""

import hashlib
import json
from dataclasses import replace

from hlod_ir.printer import print_module
from hlod_runtime import program
from hlod_runtime.bundle import Bundle
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.budget import Budget
from hlod_runtime.plans.cache import PlanCache, PlanStore
from hlod_runtime.problems import convolution_problem
from hlod_runtime.program.dnn import BUILDS, convolution_of


def tune_bundle(
    bundle: Bundle, device: Device, plans: PlanStore | None = None, memory_limit: int | None = None
) -> Bundle:
    """The bundle with an engine and knobs in each `build_convolution`, and an id that covers them.

    Plans that neither the process nor the store has are tuned. A bundle with no convolution comes back as it is.
    """
    device.require(bundle.manifest)
    module, cache = program.parse(bundle), PlanCache(plans)
    engines = []
    with device.in_use(Budget(memory_limit)):
        for build in module.walk():
            if build.name in BUILDS and not (convolution := convolution_of(build)).empty:
                engine, _ = cache.find(device, convolution, convolution_problem(build))
                knobs = sorted(engine.knobs)
                build.attrs |= {"engine": engine.id, "knob_ids": knobs, "knob_values": [engine.knobs[k] for k in knobs]}
                engines.append(engine)
    if not engines:
        return bundle
    digest = hashlib.sha256(json.dumps([device.plan_device, engines], sort_keys=True).encode()).hexdigest()
    manifest = replace(bundle.manifest, key=bundle.manifest.key | {"plans": digest}, plan_device=device.plan_device)
    return Bundle(manifest, print_module(module), bundle.files)
