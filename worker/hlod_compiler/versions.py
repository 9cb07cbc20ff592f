"""Names the versions of all that decides the compiler's output.

The compiler's own version is a hash of its source. Any change to it makes new ids, so no cache can go stale.
"""

import hashlib
from functools import cache
from pathlib import Path

import hlod_ir
import hlod_targets
from hlod_compiler import backends


def fingerprint(target: str) -> dict[str, str]:
    """Returns the versions of all that decides a bundle's bytes, besides the module and the options."""
    return {"target": target, "compiler": compiler_version(), **backends.versions(target)}


def backend_fingerprint(target: str) -> dict[str, str]:
    """Returns the versions of all that decides a kernel's machine code, besides its LLVM IR."""
    return {"target": target, "backends": _source_digest(backends.__file__), **backends.versions(target)}


def compiler_version() -> str:
    return _source_digest(__file__, hlod_ir.__file__, hlod_targets.__file__)


@cache
def _source_digest(*modules: str) -> str:
    """Hashes the source of the packages that these files are in."""
    digest = hashlib.sha256()
    for package in (Path(file).parent for file in modules):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]
