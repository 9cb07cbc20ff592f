"""Formats executables and results for the commands to print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import typer

import hlod
from hlod._executable import type_text
from hlod.cli.plan_tables import problem_section
from hlod.cli.tables import print_table
from hlod.cli.tensor_files import named_results
from hlod_schemas.executables import PeakBuffer, TensorType
from hlod_schemas.tensors import DTYPE_NAMES, Array, Tensor

_MAX_TYPES = 8

Differences = Mapping[str, Sequence[str | None]]


def types(tensors: Sequence[TensorType]) -> str:
    more = f" and {len(tensors) - _MAX_TYPES} more" if len(tensors) > _MAX_TYPES else ""
    return ", ".join(map(type_text, tensors[:_MAX_TYPES])) + more


def print_executable(executable: hlod.Executable) -> None:
    facts = {name: getattr(executable, name) for name in ("id", "target", "launches", "library_calls", "temp_bytes")}
    facts |= {"devices": executable.devices} if executable.devices > 1 else {}
    sections: dict[tuple[str, ...], Iterable[Sequence[object]]] = {
        ("name", executable.name): facts.items(),
        ("parameter", "type"): [(str(n), type_text(each)) for n, each in enumerate(executable.parameters)],
        ("result", "type"): [(str(n), type_text(each)) for n, each in enumerate(executable.results)],
        ("estimate, not measured", "count", "bytes moved", "operations", "ms"): _estimate_rows(executable),
        ("kernel", "registers", "shared bytes", "spilled bytes"): [
            (each.name, each.registers, each.shared_bytes, each.spill_bytes) for each in executable.kernels
        ],
        **problem_section(executable.problems or executable.convolutions),
        _peak_headings(executable): [_peak_row(each) for each in executable.peak.largest] if executable.peak else [],
        ("warning",): [(each.message,) for each in executable.warnings],
        ("cache key", "value"): sorted(executable.key.items()),
    }
    for number, (headings, rows) in enumerate(section for section in sections.items() if section[1]):
        typer.echo(nl=number > 0)
        print_table(headings, rows)


def _estimate_rows(executable: hlod.Executable) -> list[tuple[object, ...]]:
    """Gives the totals, and then each step. An executable from a release that made no estimates has no rows."""
    if not (estimate := executable.estimate):
        return []
    steps = [(step.name, step.count, step.bytes_moved, step.flops, step.ms) for step in estimate.by_step]
    return [("all steps", estimate.steps, estimate.bytes_moved, estimate.flops, estimate.ms), *steps]


def _peak_headings(executable: hlod.Executable) -> tuple[str, ...]:
    count = (
        f" ({len(peak.largest)} of {peak.count})"
        if (peak := executable.peak) and peak.count > len(peak.largest)
        else ""
    )
    return f"live at the peak{count}", "bytes", "written by", "line", "instruction", "source"


def _peak_row(buffer: PeakBuffer) -> tuple[object, ...]:
    return buffer.shape, buffer.nbytes, buffer.op, str(buffer.line or ""), buffer.instruction or "", buffer.source or ""


def key_differences(one: hlod.Executable, other: hlod.Executable) -> Differences:
    parts = {part: [one.key.get(part), other.key.get(part)] for part in sorted(one.key | other.key)}
    return {part: values for part, values in parts.items() if values[0] != values[1]}


def print_differences(differences: Differences, *names: str) -> None:
    if not differences:
        typer.echo("The keys are equal: both are the same executable.")
        return
    print_table(("part", *names), ((part, *(each or "-" for each in values)) for part, values in differences.items()))


def print_result(result: hlod.Result, *, with_tensors: bool, to_stderr: bool) -> None:
    for name, array in named_results(result).items() if with_tensors else ():
        typer.secho(f"{name}: {type_text(TensorType(dtype=DTYPE_NAMES[array.dtype], shape=[*array.shape]))}", bold=True)
        typer.echo(np.array2string(array, max_line_width=120))
    if result.kernel_ms:
        print_table(("kernel or library call", "ms"), result.kernel_ms.items(), err=to_stderr)


def result_as_json(executable: hlod.Executable, result: hlod.Result, *, with_tensors: bool) -> dict[str, Any]:
    """Returns the result as the API would answer it, with `encoding` set to `values`."""

    def encoded(arrays: Iterable[Array]) -> list[dict[str, Any]]:
        return [Tensor.from_array(array, "values").model_dump() for array in arrays]

    answer: dict[str, Any] = {"executable": executable.model_dump(mode="json"), "device": result.device}
    answer["timings_ms"] = {"execute": result.execute_ms}
    if result.kernel_ms:
        answer["kernel_ms"] = result.kernel_ms
    if with_tensors:
        answer |= {"outputs": encoded(result.outputs), "outfeed": encoded(result.outfeed)}
    if with_tensors and result.replica_outputs:
        answer["replica_outputs"] = [encoded(outputs) for outputs in result.replica_outputs]
    return answer
