"""Describes an open device, and this installation of hlod."""

import hashlib
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import hlod_compiler
import hlod_runtime
from hlod_runtime import Device
from hlod_runtime.devices import description
from hlod_worker.self_check.report import Environment

_SOURCE_SUFFIXES = (".py", ".ptx", ".ll")


def environment_of(device: Device) -> Environment:
    found, fingerprint = description.describe(device), hlod_compiler.fingerprint(device.target)
    tools = {name: value for name, value in fingerprint.items() if name in ("compiler", "llvm", "ptxas")}
    release = {"hlod": _version(), **tools, "runtime": _source_digest(), "Python": platform.python_version()}
    return Environment(device.name, found.hardware, found.identity, found.versions, release)


def _version() -> str:
    try:
        return version("hlod")
    except PackageNotFoundError:
        return "(not installed)"


def _source_digest() -> str:
    """Hashes the source of the runtime and of the self-check, so that a change to either is checked anew."""
    digest = hashlib.sha256()
    for package in (Path(hlod_runtime.__file__).parent, Path(__file__).parent):
        for path in sorted(path for path in package.rglob("*") if path.suffix in _SOURCE_SUFFIXES):
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]
