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
    dtype: DType
    dims: _Numbers
    strides: _Numbers


class ConvolutionProblem(_Problem):
    """A convolution that a plan can be tuned for. x, w and y are the forward convolution's, whatever the kind."""

    kind: Literal["forward", "backward_input", "backward_filter"]
    x: ConvolutionTensor
    w: ConvolutionTensor
    y: ConvolutionTensor
    stride: _Numbers
    padding: _Numbers
    dilation: _Numbers
    reversed: bool = False
    tf32: bool = False
    bias: bool = False
    side_input: bool = False
    activation: Literal["none", "relu"] = "none"


class GemmProblem(_Problem):
    """The product of an m by k and a k by n matrix, as cuBLAS sees it: the matrices are column-major."""

    kind: Literal["gemm"]
    dtype: DType = Field(description="Of the two factors")
    result_dtype: DType
    m: Size
    n: Size
    k: Size
    batch: Size = 1
    trans_a: _Transpose = "N"
    trans_b: _Transpose = "N"
    ld: _Triple = Field(description="The elements between the columns of each factor and of the result")
    strides: _Triple = Field(default=[0, 0, 0], description="The elements between their matrices in a batch")
    tf32: bool = False
    addend: bool = Field(default=False, description="Whether the product is added to what the result holds")
    bias: bool = False
    activation: Literal["none", "relu", "gelu"] = "none"


class AttentionTensor(RequestModel):
    dtype: DType
    dims: _Numbers = Field(description="Sequences, heads, tokens and features. A bias ends in queries and keys")
    strides: _Numbers


class AttentionProblem(_Problem):
    """Forward attention that either cuDNN or a kernel of hlod's own can compute."""

    kind: Literal["attention"]
    q: AttentionTensor
    k: AttentionTensor
    v: AttentionTensor
    o: AttentionTensor
    bias: AttentionTensor | None = None
    causal: bool = False
    window: Size = Field(default=0, description="How many keys a query sees, with its own; 0 for no limit")
    lengths: bool = Field(default=False, description="Whether each sequence has its own numbers of queries and keys")
    statistics: bool = Field(default=False, description="Whether each row's maximum or sum is a result too")
    digest: Digest = Field(description="A hash of what hlod's own kernel computes, and of its arrays")
    target: _Name


class KernelProblem(_Problem):
    """A kernel of hlod's own that has more than one candidate config."""

    kind: Literal["kernel"]
    digest: Digest = Field(description="A hash of what it computes, and of its arrays")
    target: _Name
    op: _Name = Field(description="The op that decides its schedule")
    schedule: _Name
    operands: _Shapes
    results: _Shapes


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
    problem: PlanProblem
    device: _Device = Field(description="The hardware, and the version of any library that the plan is for")
    engine: int = Field(ge=0, lt=2**31)
    knobs: dict[Annotated[str, Field(max_length=64)], int] = Field(max_length=64)
    workspace_bytes: Size
    time_ms: float = Field(ge=0, allow_inf_nan=False)
    tuned_at: datetime

    @model_validator(mode="after")
    def _with_key(self) -> Self:
        self.__dict__["key"] = self.problem.key_on(self.device)
        return self


class PlanLookup(RequestModel):
    problem: PlanProblem
    device: _Device | None = None

    @model_validator(mode="before")
    @classmethod
    def _takes_a_bare_problem(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "problem" in fields:
            return fields
        problem = dict(fields)
        return {"device": problem.pop("device", None), "problem": problem}


class PlanFilter(RequestModel):
    kind: KindFilter = "convolution"
    device: str = Field(default="", max_length=256, description="A part of the device's name")


class PlanPage(ResponseModel):
    items: list[Plan]
    next: str | None = Field(default=None, description="Pass it as `cursor` for the next page")


class PlanImport(PlanPage):
    keep: Keep = Field(
        default="imported", description="`faster` keeps a stored plan unless the imported one has a lower `time_ms`"
    )


class PlansImported(ResponseModel):
    imported: int = Field(description="Those that were added or replaced")
    added: int = 0
    replaced: int = 0
    kept: int = Field(default=0, description="Stored plans that were left as they were")


def _half_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
