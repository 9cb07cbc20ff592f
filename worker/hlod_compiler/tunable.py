"""Gives a tuner what it needs of the compiler: a kernel's candidate configs, and the machine code of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hlod_compiler.kernel_cache import KernelCache
from hlod_compiler.kernel_code import machine_code
from hlod_compiler.kernels.planning import Fusion


class VariantLaunch(NamedTuple):
    path: str  # among the variant's files
    name: str
    blocks: int
    threads: int
    shared_bytes: int  # of dynamic shared memory


class Variant(NamedTuple):
    """A kernel under one config. Each launch takes the operands, and then the results."""

    files: dict[str, bytes]
    launches: list[VariantLaunch]


class TunableKernel:
    """A kernel with more than one candidate config."""

    def __init__(self, fusions: list[Fusion]) -> None:
        self._fusions = fusions  # which differ only in which of their buffers overlap

    @property
    def problem(self) -> dict[str, Any]:
        return self._fusions[0].problem

    @property
    def configs(self) -> list[dict[str, int]]:
        """Gives the candidate configs, with the default first."""
        return [config._asdict() for config in self._fusions[0].configs]

    @property
    def kernel_names(self) -> list[str]:
        """Gives the names of its kernels under the default config."""
        return list(dict.fromkeys(kernel.name for fusion in self._fusions for kernel in fusion.kernels()))

    def variant(self, config: Mapping[str, int], cache: KernelCache | None = None) -> Variant:
        target, kernels = self._fusions[0].target, self._fusions[0].kernels(config)
        with machine_code(target, cache) as code:
            code.start(kernels)
            code.finish()
        files = {path: data for each in code.compiled() for path, data in each.files.items()}
        suffix = "o" if target.is_host else "cubin"
        return Variant(
            files,
            [VariantLaunch(f"kernels/{k.name}.{suffix}", k.name, k.blocks, k.threads, k.shared_bytes) for k in kernels],
        )


def tunable_kernels(fusions: Iterable[Fusion]) -> list[TunableKernel]:
    alike: dict[str, list[Fusion]] = defaultdict(list)
    for fusion in fusions:
        alike[fusion.digest].append(fusion)
    return [TunableKernel(group) for group in alike.values() if len(group[0].configs) > 1]
