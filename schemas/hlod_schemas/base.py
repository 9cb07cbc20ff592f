"""Defines the base classes and field types that the other models are built from."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

DIGEST_PATTERN = "^[0-9a-f]{64}$"

Digest = Annotated[str, StringConstraints(pattern=DIGEST_PATTERN)]
Size = Annotated[int, Field(ge=0, lt=2**63)]


class RequestModel(BaseModel):
    """The base of the models that a caller sends. A misspelt field is an error, and is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class JobOptions(RequestModel):
    timeout: float | None = Field(
        default=None, gt=0, description="Seconds until the job fails; the server may allow fewer"
    )


class ResponseModel(BaseModel):
    """The base of the models that the service sends. A reader ignores the fields that a later release adds."""

    model_config = ConfigDict(frozen=True)


def is_absent(value: object) -> bool:
    """Says whether a field is None. As its `exclude_if`, this keeps the field out of the JSON."""
    return value is None
