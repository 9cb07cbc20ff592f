"""Convolution plans, and the keys under which they are stored."""

import hashlib
import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hlod_schemas.base import Answer, Question, Size
from hlod_schemas.tensors import DType

KEY_VERSION = 1  # raise it whenever the meaning of a problem, an engine or a knob changes

_Numbers = Annotated[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]], Field(max_length=8)]
_Device = Annotated[str, Field(min_length=1, max_length=256)]


class ConvolutionTensor(Question):
    dtype: DType
    dims: _Numbers
    strides: _Numbers


class ConvolutionProblem(Question):
    """x, w and y are those of the forward convolution, whatever the kind."""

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

    def key_prefix(self) -> str:
        """The half of a plan's key that all devices share, so that one problem's plans sort together."""
        return _half_key(json.dumps([KEY_VERSION, self.model_dump()], sort_keys=True))

    def key_on(self, device: str) -> str:
        return self.key_prefix() + _half_key(device)


PlanProblem = ConvolutionProblem


class Plan(Answer):
    key: str = Field(
        default="", description="Worked out from the problem and the device. A key that is given is ignored"
    )
    problem: ConvolutionProblem
    device: _Device = Field(description="The hardware and the library's version")
    engine: int = Field(ge=0, lt=2**31)
    knobs: dict[Annotated[str, Field(max_length=64)], int] = Field(max_length=64)
    workspace_bytes: Size
    time_ms: float = Field(ge=0, allow_inf_nan=False)
    tuned_at: datetime

    @model_validator(mode="after")
    def _with_key(self) -> Self:
        self.__dict__["key"] = self.problem.key_on(self.device)
        return self


class PlanLookup(Question):
    problem: ConvolutionProblem
    device: _Device | None = None

    @model_validator(mode="before")
    @classmethod
    def _takes_a_bare_problem(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "problem" in fields:
            return fields
        problem = dict(fields)
        return {"device": problem.pop("device", None), "problem": problem}


class PlanPage(Answer):
    items: list[Plan]
    next: str | None = Field(default=None, description="Pass it as `cursor` for the next page")


class PlansImported(Answer):
    imported: int


def _half_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
