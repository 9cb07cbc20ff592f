"""Says what to do about a package that an installation without hlod's dependencies lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

ADVICE = (
    "This needs more of hlod's dependencies than are installed: install hlod again, without --no-deps. "
    "A client alone works only through a service, which HLOD_SERVER names"
)


@contextmanager
def advice_on_missing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if ADVICE not in getattr(error, "__notes__", ()):
            error.add_note(ADVICE)
        raise
