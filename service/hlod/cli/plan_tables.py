"""Formats plans, and the problems that they are for, as the rows of a table."""

from collections.abc import Iterable, Sequence

from hlod._executable import type_text
from hlod.cli.tables import print_table
from hlod_schemas.executables import TensorType
from hlod_schemas.plans import AttentionProblem, ConvolutionProblem, GemmProblem, KernelProblem, Plan, PlanProblem

_HEADINGS = ("problem", "arrays", "details")
_MAX_ARRAYS = 4  # of a kernel's operands, and of its results


def problem_section(problems: Sequence[PlanProblem]) -> dict[tuple[str, ...], Iterable[Sequence[object]]]:
    """Returns the headings and the rows that `hlod inspect` shows."""
    return {_HEADINGS: [_cells(problem) for problem in problems]}


def print_plans(plans: Iterable[Plan]) -> None:
    rows = ((*_cells(plan.problem), plan.device, plan.engine, _knobs(plan), plan.time_ms, plan.key) for plan in plans)
    print_table((*_HEADINGS, "device", "engine", "knobs", "ms", "key"), rows)


def _cells(problem: PlanProblem) -> tuple[str, str, str]:
    match problem:
        case ConvolutionProblem():
            return _convolution(problem)
        case GemmProblem():
            return _gemm(problem)
        case AttentionProblem():
            return _attention(problem)
        case KernelProblem():
            arrays = f"{_abbreviated(problem.operands)} -> {_abbreviated(problem.results)}".lstrip()
            return f"kernel,{problem.op}", arrays, f"{problem.schedule} {problem.target} {problem.digest[:12]}"


def _convolution(problem: ConvolutionProblem) -> tuple[str, str, str]:
    tensors = {"x": problem.x, "w": problem.w, "y": problem.y}
    arrays = (f"{name}={type_text(TensorType(dtype=each.dtype, shape=each.dims))}" for name, each in tensors.items())
    details = [f"{name}={_joined(getattr(problem, name), 'x')}" for name in ("stride", "padding", "dilation")]
    details += ["strides=" + "/".join(_joined(each.strides) for each in tensors.values())]
    details += ["reversed"] * problem.reversed
    return _kind(problem, "bias", "side_input"), " ".join(arrays), " ".join(details)


def _gemm(problem: GemmProblem) -> tuple[str, str, str]:
    batch, (m, n, k) = [problem.batch] * (problem.batch != 1), (problem.m, problem.n, problem.k)
    a, b, c = (
        type_text(TensorType(dtype=dtype, shape=[*batch, *sides]))
        for dtype, sides in ((problem.dtype, (m, k)), (problem.dtype, (k, n)), (problem.result_dtype, (m, n)))
    )
    details = f"{problem.trans_a}{problem.trans_b} ld={_joined(problem.ld)}"
    details += f" strides={_joined(problem.strides)}" * any(problem.strides)
    return _kind(problem, "addend", "bias"), f"{a} {b} -> {c}", details


def _attention(problem: AttentionProblem) -> tuple[str, str, str]:
    tensors = {name: each for name in ("q", "k", "v", "bias") if (each := getattr(problem, name))}
    arrays = (f"{name}={type_text(TensorType(dtype=each.dtype, shape=each.dims))}" for name, each in tensors.items())
    extras = [name for name in ("causal", "lengths", "bias", "statistics") if getattr(problem, name)]
    details = f"window={problem.window} " * bool(problem.window) + f"{problem.target} {problem.digest[:12]}"
    return "+".join([problem.kind, *extras]), " ".join(arrays), details


def _kind(problem: ConvolutionProblem | GemmProblem, *extras: str) -> str:
    parts = [problem.kind, *(name for name in extras if getattr(problem, name)), problem.activation]
    return "+".join(parts).removesuffix("+none") + ",tf32" * problem.tf32


def _abbreviated(shapes: Sequence[str]) -> str:
    more = len(shapes) - _MAX_ARRAYS
    return " ".join(shapes[:_MAX_ARRAYS]) + f" and {more} more" * (more > 0)


def _knobs(plan: Plan) -> str:
    return ",".join(f"{knob}={value}" for knob, value in plan.knobs.items()) or "-"


def _joined(numbers: Iterable[int], between: str = ",") -> str:
    return between.join(map(str, numbers))
