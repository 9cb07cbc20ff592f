"""Defines plans, the problems that they are for, and the keys under which they are stored."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, Tag, model_validator

from hlod_schemas.base import Digest, RequestModel, ResponseModel, Size
from hlod_schemas.tensors import DType

KEY_VERSION = 1  # raise it whenever the meaning of a problem, an engine or a knob changes

_Numbers = Annotated[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]], Field(max_length=8)]
_Device = Annotated[str, Field(min_length=1, max_length=256)]
_Name = Annotated[str, Field(min_length=1, max_length=64)]
_Shapes = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=512)]
_Transpose = Literal["N", "T", "C"]
_Triple = Annotated[list[Size], Field(min_length=3, max_length=3)]

PlanKind = Literal["convolution", "gemm", "attention", "kernel"]
PLAN_KINDS: tuple[PlanKind, ...] = get_args(PlanKind)
KindFilter = Literal[PlanKind, "all"]
Keep = Literal["imported", "faster"]


class _Problem(RequestModel):
    kind: str

    @property
    def plan_kind(self) -> PlanKind:
        """Gives the kind that its plan is listed under. A convolution's own `kind` says which of three it is."""
        return _PLAN_KINDS[self.kind]

    def key_prefix(self) -> str:
        """Returns the half of a plan's key that all devices share, so that one problem's plans sort together."""
        return _half_key(json.dumps([KEY_VERSION, self.model_dump()], sort_keys=True))

    def key_on(self, device: str) -> str:
        return self.key_prefix() + _half_key(device)


class ConvolutionTensor(RequestModel):
    dtype: DType = Field(description="The element type, such as `f32`")
    dims: _Numbers = Field(
        description="In cuDNN's order: the batch or the output features, the features, and then space"
    )
    strides: _Numbers = Field(description="The elements between neighbours along each dimension")


class ConvolutionProblem(_Problem):
    """A convolution that a plan can be tuned for. x, w and y are the forward convolution's, whatever the kind."""

    kind: Literal["forward", "backward_input", "backward_filter"] = Field(
        description="Whether it computes y, the gradient of x or the gradient of w"
    )
    x: ConvolutionTensor = Field(description="The input")
    w: ConvolutionTensor = Field(description="The filter")
    y: ConvolutionTensor = Field(description="The output")
    stride: _Numbers = Field(description="The window's step along each spatial dimension")
    padding: _Numbers = Field(description="The zeros on either side of each spatial dimension")
    dilation: _Numbers = Field(description="The step between the window's elements")
    reversed: bool = Field(default=False, description="Whether the filter is flipped")
    tf32: bool = Field(default=False, description="Whether `f32` factors may be rounded to TF32")
    bias: bool = Field(default=False, description="Whether a value is added to each output feature")
    side_input: bool = Field(default=False, description="Whether an array like y is added")
    activation: Literal["none", "relu"] = Field(default="none", description="The function that is applied last")


class GemmProblem(_Problem):
    """The product of an m by k and a k by n matrix, as cuBLAS sees it: the matrices are column-major."""

    kind: Literal["gemm"] = Field(description="Which kind of problem this is")
    dtype: DType = Field(description="Of the two factors")
    result_dtype: DType = Field(description="Of the product")
    m: Size = Field(description="The result's rows")
    n: Size = Field(description="The result's columns")
    k: Size = Field(description="The length of each sum")
    batch: Size = Field(default=1, description="How many products")
    trans_a: _Transpose = Field(
        default="N", description="The first factor is as stored (`N`), transposed (`T`), or conjugated too (`C`)"
    )
    trans_b: _Transpose = Field(default="N", description="The same for the second factor")
    ld: _Triple = Field(description="The elements between the columns of each factor and of the result")
    strides: _Triple = Field(default=[0, 0, 0], description="The elements between their matrices in a batch")
    tf32: bool = Field(default=False, description="Whether `f32` factors may be rounded to TF32")
    addend: bool = Field(default=False, description="Whether the product is added to what the result holds")
    bias: bool = Field(default=False, description="Whether a vector is added to each column")
    activation: Literal["none", "relu", "gelu"] = Field(default="none", description="The function that is applied last")


class AttentionTensor(RequestModel):
    dtype: DType = Field(description="The element type, such as `f32`")
    dims: _Numbers = Field(description="Sequences, heads, tokens and features. A bias ends in queries and keys")
    strides: _Numbers = Field(description="The elements between neighbours along each dimension")


class AttentionProblem(_Problem):
    """Forward attention that either cuDNN or a kernel of hlod's own can compute."""

    kind: Literal["attention"] = Field(description="Which kind of problem this is")
    q: AttentionTensor = Field(description="The queries")
    k: AttentionTensor = Field(description="The keys")
    v: AttentionTensor = Field(description="The values")
    o: AttentionTensor = Field(description="The result")
    bias: AttentionTensor | None = Field(default=None, description="What is added to the scores")
    causal: bool = Field(default=False, description="Whether a query sees only the keys up to its own")
    window: Size = Field(default=0, description="How many keys a query sees, with its own; 0 for no limit")
    lengths: bool = Field(default=False, description="Whether each sequence has its own numbers of queries and keys")
    statistics: bool = Field(default=False, description="Whether each row's maximum or sum is a result too")
    digest: Digest = Field(description="A hash of what hlod's own kernel computes, and of its arrays")
    target: _Name = Field(description="What hlod's own kernel is compiled for")


class KernelProblem(_Problem):
    """A kernel of hlod's own that has more than one candidate config."""

    kind: Literal["kernel"] = Field(description="Which kind of problem this is")
    digest: Digest = Field(description="A hash of what it computes, and of its arrays")
    target: _Name = Field(description="What it is compiled for")
    op: _Name = Field(description="The op that decides its schedule")
    schedule: _Name = Field(description="How its threads share the work")
    operands: _Shapes = Field(description="The shapes that it reads")
    results: _Shapes = Field(description="The shapes that it writes")


# The kind of plan for each `kind` of problem.
_PLAN_KINDS: dict[str, PlanKind] = {
    **dict.fromkeys(("forward", "backward_input", "backward_filter"), "convolution"),
    "gemm": "gemm",
    "attention": "attention",
    "kernel": "kernel",
}


def _tag(problem: Any) -> str | None:
    """Returns the tag of the problem's model, or None if its kind is not known.

    Tags are in angle brackets, which keeps them out of error messages.
    """
    kind = problem.get("kind") if isinstance(problem, dict) else getattr(problem, "kind", None)
    return f"<{_PLAN_KINDS[kind]}>" if isinstance(kind, str) and kind in _PLAN_KINDS else None


PlanProblem = Annotated[
    Annotated[ConvolutionProblem, Tag("<convolution>")]
    | Annotated[GemmProblem, Tag("<gemm>")]
    | Annotated[AttentionProblem, Tag("<attention>")]
    | Annotated[KernelProblem, Tag("<kernel>")],
    Discriminator(
        _tag,
        custom_error_type="problem_kind",
        custom_error_message=f"it must be an object whose `kind` is one of {', '.join(_PLAN_KINDS)}",
    ),
]


class Plan(ResponseModel):
    key: str = Field(
        default="", description="Worked out from the problem and the device. A key that is given is ignored"
    )
    problem: PlanProblem = Field(description="What it was tuned for")
    device: _Device = Field(description="The hardware, and the version of any library that the plan is for")
    engine: int = Field(ge=0, lt=2**31, description="The number of the fastest algorithm")
    knobs: dict[Annotated[str, Field(max_length=64)], int] = Field(
        max_length=64, description="That algorithm's settings"
    )
    workspace_bytes: Size = Field(description="The scratch memory that it needs")
    time_ms: float = Field(ge=0, allow_inf_nan=False, description="What one call took when it was tuned")
    tuned_at: datetime = Field(description="When it was tuned")

    @model_validator(mode="after")
    def _with_key(self) -> Self:
        self.__dict__["key"] = self.problem.key_on(self.device)
        return self


class PlanLookup(RequestModel):
    problem: PlanProblem = Field(description="One of an executable's `problems`")
    device: _Device | None = Field(default=None, description="A worker's `plan_device`")

    @model_validator(mode="before")
    @classmethod
    def _takes_a_bare_problem(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "problem" in fields:
            return fields
        problem = dict(fields)
        return {"device": problem.pop("device", None), "problem": problem}


class PlanFilter(RequestModel):
    kind: KindFilter = Field(default="convolution", description="The kind of plan to list")
    device: str = Field(default="", max_length=256, description="A part of the device's name")


class PlanPage(ResponseModel):
    items: list[Plan] = Field(description="The plans")
    next: str | None = Field(default=None, description="Pass it as `cursor` for the next page")


class PlanImport(PlanPage):
    keep: Keep = Field(
        default="imported", description="`faster` keeps a stored plan unless the imported one has a lower `time_ms`"
    )


class PlansImported(ResponseModel):
    imported: int = Field(description="Those that were added or replaced")
    added: int = Field(default=0, description="Plans whose keys were new")
    replaced: int = Field(default=0, description="Plans that took the place of stored ones")
    kept: int = Field(default=0, description="Stored plans that were left as they were")


def _half_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
