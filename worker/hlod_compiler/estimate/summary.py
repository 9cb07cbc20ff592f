"""The estimate as the manifest and the API spell it: the totals, and the steps with equal ones merged."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hlod_compiler.estimate.cost import Cost, total
from hlod_compiler.estimate.steps import Step
from hlod_ir import core
from hlod_ir.core import Op
from hlod_ir.dialects import operands_of
from hlod_runtime.problems import problem_of

Problem = dict[str, Any]


def summarize(steps: Sequence[Step], program: Op, problems: Sequence[Problem]) -> dict[str, Any]:
    """Gives a manifest's `estimate`, from the steps of a tfrt_gpu `program` and the manifest's `problems`."""
    functions = core.symbols(program)
    merged: dict[tuple[str, str, int | None], list[Cost]] = defaultdict(list)
    numbers = {repr(problem): number for number, problem in enumerate(problems)}
    known: dict[object, int | None] = {}
    for step in steps:
        if (key := step.name if step.fusion else step.call) not in known:
            known[key] = numbers.get(repr(_problem_of(step, functions)))
        merged[step.name, step.shapes, known[key]].append(step.cost.times(step.runs))
    costs = {key: total(each) for key, each in merged.items()}
    namesakes = Counter(name for name, _, _ in costs)
    by_step = [
        {"name": f"{name} {shapes}".strip() if namesakes[name] > 1 else name, "problem": number, "count": cost.steps}
        | _figures(cost)
        for (name, shapes, number), cost in sorted(costs.items(), key=lambda item: -item[1].seconds)
    ]
    whole = total(costs.values())
    return {**_figures(whole), "steps": whole.steps, "by_step": by_step}


def _problem_of(step: Step, functions: Mapping[str, Op]) -> Problem | None:
    """Gives what a step's plan is for, as the manifest's `problems` spell it."""
    if step.fusion:
        return step.fusion.problem
    if step.call.name.startswith("tfrt_gpu.dnn.run_"):
        maker = functions[operands_of(step.call)["plan"].op.attrs["callee"].name]
        return problem_of(next(op for op in maker.walk() if op.name.startswith("tfrt_gpu.dnn.build_")))
    return problem_of(step.call)


def _figures(cost: Cost) -> dict[str, Any]:
    return {"bytes_moved": cost.bytes_moved, "flops": cost.flops, "ms": round(cost.seconds * 1e3, 6)}
