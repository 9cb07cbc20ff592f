"""Encodes the events and the answer of a run in a context."""

from typing import Any

from hlod_runtime import KeptArray, StepResult
from hlod_schemas.contexts import Frame, HandlesEvent, KeptTensor, Kind, StepsReport
from hlod_schemas.executables import TensorType
from hlod_schemas.jobs import RunTask
from hlod_schemas.tensor_files import HANDLE_PREFIX, REPORT, dump_tensors
from hlod_worker.steps import Steps


def events(steps: Steps, result: StepResult[KeptArray], task: RunTask) -> list[Frame]:
    """Returns the event of the step that has just finished. Before the first comes the one that names the handles."""
    event = {"step": steps.done - 1, "outputs": [*result.fetched.values()]}
    frames = [Frame(Kind.STEP, task.options.encode(event | ({"outfeed": result.outfeed} if result.outfeed else {})))]
    if steps.done == 1:
        kept = _kept(steps, result)
        types = [TensorType(dtype=spec.dtype, shape=[*spec.shape]) for spec in steps.manifest.results]
        first = HandlesEvent(outputs=[kept.get(n, each) for n, each in enumerate(types)], consumed=[*steps.consumed])
        frames.insert(0, Frame(Kind.HANDLES, first.model_dump_json().encode()))
    return frames


def answer(steps: Steps, last: StepResult[KeptArray], device: str, task: RunTask) -> bytes:
    kept = _kept(steps, last)
    report: dict[str, Any] = {
        "executable": {"id": task.program},
        "device": device,
        "steps": steps.done,
        "consumed": [*steps.consumed],
        "timings_ms": {"execute": steps.execute_ms / steps.done},
        "kernel_ms": last.kernel_ms if task.options.profile else None,
    }
    if task.result_format == "safetensors":
        arrays = {str(number): array for number, array in last.fetched.items()}
        arrays |= {f"outfeed.{number}": array for number, array in enumerate(last.outfeed)}
        handles = {f"{HANDLE_PREFIX}{number}": each.model_dump_json() for number, each in kept.items()}
        return dump_tensors(arrays, handles | {REPORT: StepsReport(**report).model_dump_json()})
    outputs = [kept.get(number) or last.fetched[number] for number in range(len(steps.manifest.results))]
    fields = StepsReport(**report).model_dump(mode="json")
    return task.options.encode(fields | {"outputs": outputs, "outfeed": last.outfeed})


def _kept(steps: Steps, result: StepResult[KeptArray]) -> dict[int, KeptTensor]:
    return {
        number: KeptTensor(handle=handle, dtype=result.kept[number].spec.dtype, shape=[*result.kept[number].shape])
        for number, handle in steps.handles.items()
    }
