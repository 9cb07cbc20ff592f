"""Turns errors that arise in this process into the exceptions that a service's errors become."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from hlod._errors import error_of
from hlod_schemas.problems import Failure


@contextmanager
def as_client_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise error_of(Failure.from_validation_errors(error.errors()).problem) from None
    except Failure as failure:
        raise error_of(failure.problem) from None
