"""Tunes all the problems of a compiled module. The runtime times them, and the compiler makes kernels' variants."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hlod_compiler import Compiled, KernelCache, TunableKernel, compile_variant
from hlod_ir.diagnostics import InvalidModule
from hlod_runtime import Bundle, Device, program
from hlod_runtime.autotune import Choices, library_tunables, tune_all, tuned_key, with_plans
from hlod_runtime.bundle import executable_id
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.engines import PlanRefused
from hlod_runtime.plans.cache import PlanCache, PlanStore
from hlod_runtime.plans.kernel import Config, TunableConfigs, Variant
from hlod_runtime.problems import Problem

CONFIGS = "configs.json"  # in a tuned bundle: the configs that are not their kernels' defaults

Configs = Mapping[str, Config]  # by the digests of the kernels' problems


class ModuleTuner:
    """Tunes one module, whose `problems` are those of its untuned executable."""

    def __init__(
        self,
        problems: Sequence[Problem],
        device: Device,
        plans: PlanStore | None,
        kernel_cache: KernelCache | None = None,
    ) -> None:
        self._problems, self._device, self._kernel_cache = problems, device, kernel_cache
        self._cache = PlanCache(plans, problems)

    def id_with_known_plans(self, untuned_key: Mapping[str, str]) -> str:
        """Returns the id that the module has with the plans that exist now.

        If an executable is stored under it, an earlier tuning ended with just these plans, and this one would too.
        """
        with self._device.in_use():
            return executable_id(tuned_key(untuned_key, self._device, self._known()))

    def tune(
        self, untuned: Bundle, build: Callable[[Configs], Compiled], seconds: float, memory_limit: int | None = None
    ) -> Bundle:
        """Returns the bundle with its plans in it. `build` compiles the module again, with the given configs."""
        device = self._device
        device.require(untuned.manifest)
        with device.in_use(Budget(memory_limit)):
            bundle, kernels, built_with = self._with_known_configs(untuned, build)
            module = program.parse(bundle)
            tunables = [*library_tunables(module, device, bundle.files), *map(self._tunable, kernels)]
            if not (choices := tune_all(tunables, untuned.manifest, self._cache, seconds)):
                return untuned
            if (configs := _unlike_defaults(_configs_in(choices), kernels)) != built_with:
                bundle = build(configs).bundle
                module = program.parse(bundle)
            files = bundle.files | ({CONFIGS: json.dumps(configs, sort_keys=True).encode()} if configs else {})
            # The key's part for the plans covers the configs, and can be worked out without compiling.
            manifest = replace(bundle.manifest, key=untuned.manifest.key)
            return with_plans(Bundle(manifest, bundle.program, files), module, device, choices)

    def _known(self) -> Choices:
        return [(problem, engine) for problem in self._problems if (engine := self._cache.known(self._device, problem))]

    def _with_known_configs(
        self, untuned: Bundle, build: Callable[[Configs], Compiled]
    ) -> tuple[Bundle, list[TunableKernel], Configs]:
        """Compiles to learn the kernels' candidates. It uses the known configs, so it is often the last compile too."""
        if not any(problem["kind"] == "kernel" for problem in self._problems):
            return untuned, [], {}
        if known := _configs_in(self._known()):
            with suppress(ValueError):  # one of them is no longer a candidate
                compiled = build(known)
                return compiled.bundle, compiled.tunable, _unlike_defaults(known, compiled.tunable)
        return untuned, build({}).tunable, {}

    def _tunable(self, kernel: TunableKernel) -> TunableConfigs:
        return TunableConfigs(self._device, kernel.problem, kernel.configs, partial(self._variant, kernel))

    def _variant(self, kernel: TunableKernel, config: Config) -> Variant:
        try:
            return compile_variant(kernel, config, self._kernel_cache)
        except InvalidModule as error:
            raise PlanRefused(f"the config {config} does not compile: {error}") from error


def configs_of(bundle: Bundle) -> Configs:
    """Returns the configs that the compiler needs in order to make this bundle's kernels again."""
    configs: Configs = json.loads(bundle.files.get(CONFIGS, "{}"))
    return configs


def _configs_in(choices: Choices) -> Configs:
    return {problem["digest"]: engine.knobs for problem, engine in choices if problem["kind"] == "kernel"}


def _unlike_defaults(configs: Configs, kernels: Sequence[TunableKernel]) -> Configs:
    defaults = {kernel.problem["digest"]: kernel.configs[0] for kernel in kernels}
    return {digest: config for digest, config in configs.items() if config != defaults[digest]}
