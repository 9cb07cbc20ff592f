"""Pairs the rows of a profile from the H100 with the steps that they timed. No time has a say in the pairing.

A profile has a row for each kernel's name. A library picks its own kernels, and one may serve calls of several shapes,
so calls and rows are sorted into classes by what the name tells of the call. A class is paired when both sides have
the same number of launches in it, and is then compared as one. What is left over is tried again with coarser classes.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from hlod_compiler.estimate import Step
from hlod_compiler.lowering.fields import shape_of
from hlod_compiler.lowering.library_ops.gemm import read_gemm
from hlod_ir.dialects import operands_of

T = TypeVar("T")
Traits = tuple[Hashable, ...]  # from the most telling to the least; the first is the kind of step

KERNEL = "kernel"
_GENERATED = re.compile(r"\w+_[0-9a-f]{12}")
_NVJET = re.compile(r"nvjet_.*_t.(.)_.*_([NT])([NT])[NT]$")  # the result's type, and whether A and B are transposed
_CUTLASS = re.compile(r"gemm_.*_([nt])([nt])(?:_|$)")
_HELPERS = re.compile(r"splitKreduce|init_device_workspace|Memset \(Unknown\)")  # libraries add them to a call
_CONVOLUTIONS = {"fprop": "forward", "dgrad": "backwardinput", "wgrad": "backwardfilter"}
_BY_NAME = {"Memcpy": "mem.copy", "Memset": "mem.set", "scal_kernel": "blas.scal"}


class Row(NamedTuple):
    kernel: str
    launches: int
    total_us: float


class Match(NamedTuple):
    rows: list[Row]
    steps: list[Step]  # none, if nothing could be paired with the rows

    @property
    def measured_us(self) -> float:
        """The mean for one launch of a kernel, or for one call of a library, which may launch several."""
        runs = sum(step.runs for step in self.steps) if self.steps and self.kind != KERNEL else _launches(self.rows)
        return sum(row.total_us for row in self.rows) / runs

    @property
    def estimated_us(self) -> float:
        runs = sum(step.runs for step in self.steps)
        return 1e6 * sum(step.runs * step.cost.seconds for step in self.steps) / max(runs, 1)

    @property
    def kind(self) -> str:
        return KERNEL if _GENERATED.fullmatch(self.rows[0].kernel) else "library"


def match(rows: Iterable[Row], steps: Sequence[Step]) -> list[Match]:
    """Gives every row in one match, except the libraries' helper kernels. The steps' names are those of the profile."""
    rows = [row for row in rows if not _HELPERS.search(row.kernel)]
    by_name = _classes(steps, lambda step: step.name)
    found = [Match([row], by_name[row.kernel]) for row in rows if row.kernel in by_name]
    steps = [step for step in steps if all(step.name != each.rows[0].kernel for each in found)]
    rows = [row for row in rows if row.kernel not in by_name]
    for depth in range(6, 0, -1):
        timed = _classes(rows, lambda row: _traits_of_row(row)[:depth])  # noqa: B023
        counted = _classes(steps, lambda step: _traits_of_step(step, steps)[:depth])  # noqa: B023
        for traits, group in list(timed.items()):
            if _launches(group) == sum(step.runs for step in counted.get(traits, ())):
                found.append(Match(timed.pop(traits), counted.pop(traits)))
        rows, steps = _all_of(timed), _all_of(counted)
    # One call of cuDNN, cuFFT or cuSOLVER may launch several kernels, or a GEMM's.
    of_libraries, calls = (
        [row for row in rows if not _GENERATED.fullmatch(row.kernel)],
        [x for x in steps if not x.fusion],
    )
    if of_libraries and any(not step.name.startswith("mem.") for step in calls):
        found.append(Match(of_libraries, calls))
        rows = [row for row in rows if row not in of_libraries]
    return found + [Match([row], []) for row in rows]


def _traits_of_row(row: Row) -> Traits:
    name = row.kernel
    if _GENERATED.fullmatch(name):  # the profiler gave it the name of an earlier program's kernel
        return KERNEL, row.launches
    if direction := next((kind for word, kind in _CONVOLUTIONS.items() if word in name), None):
        return "convolution", direction
    if re.search("[Cc]onv", name):
        return ("convolution",)
    if nvjet := _NVJET.search(name):
        return "gemm", True, nvjet[2] + nvjet[3], "_bias_" in name, nvjet[1] == "s", "_bz_" not in name
    if cutlass := _CUTLASS.search(name):
        return (
            "gemm",
            "cutlass_75" not in name,
            (cutlass[1] + cutlass[2]).upper(),
            "relu" in name,
        )  # sm_75's are unaligned
    return (next((kind for word, kind in _BY_NAME.items() if word in name), "other"),)


def _traits_of_step(step: Step, steps: Sequence[Step]) -> Traits:
    if step.fusion:
        return KERNEL, sum(other.runs for other in steps if other.name == step.name)
    if step.name.startswith("dnn."):
        return "convolution", step.source.name.split("conv_")[1].split("_")[0]
    if step.name.startswith("blas.gemm"):
        gemm, transposes = read_gemm(step.source), step.call.attrs["trans_a"][-1] + step.call.attrs["trans_b"][-1]
        sizes = operands_of(step.call)
        aligned = shape_of(gemm.lhs.buffer).dtype == "f32" or not any(
            sizes[f"ld{x}"].op.attrs["value"] % 8 for x in "abc"
        )
        return (
            "gemm",
            aligned,
            transposes,
            bool(gemm.bias),
            shape_of(gemm.output.buffer).dtype == "f32",
            bool(gemm.addend),
        )
    return (step.name if step.name in _BY_NAME.values() else "other",)


def _classes(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    classes = defaultdict(list)
    for item in items:
        classes[key(item)].append(item)
    return dict(classes)


def _all_of(classes: dict[Hashable, list[T]]) -> list[T]:
    return [item for group in classes.values() for item in group]


def _launches(rows: Iterable[Row]) -> int:
    return sum(row.launches for row in rows)
