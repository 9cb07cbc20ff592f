"""Examines this machine for `hlod doctor`. Where it can, it tries a thing and does not just find it."""

import ctypes
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Literal, NamedTuple

from hlod_targets import DEFAULT_GPU

_INSTALL_CUDA = "In hlod's source folder: pip install '.[cuda]'"
_INSTALL_STABLEHLO = "In hlod's source folder: pip install '.[stablehlo]'"
_COMPILER_TOOLS = {"LLVM": "llvmlite", "ptxas": "nvidia.cuda_nvcc"}  # which the smaller installations leave out
_PROBE = "HloModule probe\nENTRY main {\n  x = f32[4] parameter(0)\n  ROOT y = f32[4] exponential(x)\n}"


class Finding(NamedTuple):
    state: Literal["ok", "absent", "broken"]
    found: str
    advice: str = ""


def examine(server: str | None, redis: str | None) -> dict[str, Finding]:
    checks: dict[str, tuple[Callable[[], Finding], str]] = {  # and what to do if the check itself fails
        "compiler": (_compiler, "It needs Linux on x86-64, and hlod's dependencies: install hlod again"),
        "driver": (_driver, "Install NVIDIA's driver again"),
        "GPU": (_gpus, "See what nvidia-smi says, and check CUDA_VISIBLE_DEVICES"),
        "cuDNN": (_cudnn, _INSTALL_CUDA),
        "self-check": (partial(_self_check, redis), "See the lines for the GPU, the store and Redis"),
        "store": (_store, "Set HLOD_DATA to a folder that you can write to, and check the other HLOD_* variables"),
        "Redis": (partial(_redis, redis), "Start it, or check --redis and HLOD_REDIS"),
        "service": (partial(_service, server), "Start `hlod serve`, or check HLOD_SERVER and HLOD_API_KEY"),
        "StableHLO": (_stablehlo, _INSTALL_STABLEHLO),
        "JAX": (_jax, "pip install jax"),
    }
    return {name: _run_check(check, remedy) for name, (check, remedy) in checks.items()}


def why_no_compiler() -> str | None:
    missing = [tool for tool, module in _COMPILER_TOOLS.items() if not _is_installed(module)]
    return f"there is no {' and no '.join(missing)}" if missing else None


def _run_check(check: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return check()
    except ModuleNotFoundError as error:
        return Finding(
            "broken", f"it needs {error.name}, which is not installed", "Install hlod again, without --no-deps"
        )
    except Exception as error:
        return Finding("broken", " ".join(str(error).split()) or type(error).__name__, remedy)


def _compiler() -> Finding:
    if reason := why_no_compiler():
        return Finding(
            "absent",
            f"it is not installed: {reason}",
            "To compile with no service, install hlod again without --no-deps",
        )
    import hlod_compiler as compiler

    for target in ("host", DEFAULT_GPU):
        compiler.build(compiler.prepare(_PROBE, compiler.Options(target)))
    parts = compiler.fingerprint(DEFAULT_GPU)
    return Finding("ok", f"hlod {version('hlod')}, LLVM {parts['llvm']}, ptxas {parts['ptxas']}")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # nor is the package that would hold it
        return False


def _driver() -> Finding:
    try:
        driver, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return Finding("absent", "no libcuda.so.1", "To run on a GPU, install NVIDIA's driver. Compiling needs none")
    if status := driver.cuDriverGetVersion(ctypes.byref(number)):
        raise OSError(f"cuDriverGetVersion failed with status {status}")
    found = f"for CUDA {number.value // 1000}.{number.value % 1000 // 10}"
    return (
        Finding("ok", found) if number.value >= 12000 else Finding("broken", found, "Install one for CUDA 12 or later")
    )


def _gpus() -> Finding:
    from hlod_runtime import gpu_count, open_device

    if not find_spec("cupy"):
        return Finding("absent", "CuPy, which drives GPUs, is not installed", _INSTALL_CUDA)
    if not (count := gpu_count()):
        return Finding("absent", "none is visible", "--target host and --emulate run without one")
    devices = (open_device(f"cuda:{ordinal}") for ordinal in range(count))
    return Finding("ok", "; ".join(f"{device.name} is {device.plan_device}" for device in devices))


def _cudnn() -> Finding:
    absent = Finding("absent", "only convolutions on a GPU need it", _INSTALL_CUDA)
    if not find_spec("cupy"):
        return absent
    from hlod_runtime.devices.cuda.cudnn import version_name

    return Finding("ok", name) if (name := version_name()).startswith("cuDNN") else absent


def _self_check(redis: str | None) -> Finding:
    """Reads the stored verdict on each GPU, and runs nothing."""
    from hlod_runtime import gpu_count, open_device

    if not (count := gpu_count()):
        return Finding("absent", "there is no GPU to check", "`hlod doctor --check` checks the host or the emulator")
    from hlod_schemas.settings import Settings
    from hlod_store import Store
    from hlod_worker import stored_reports
    from hlod_worker.self_check.environment import environment_of

    with closing(Store(Settings.read(redis=redis or None))) as store:
        names = (f"cuda:{ordinal}" for ordinal in range(count))
        reports = {name: stored_reports.load(store.artifacts, environment_of(open_device(name))) for name in names}
    for name, report in reports.items():
        if report and report.why_unfit:
            found = f"{name} failed at {report.finished_at}: {report.why_unfit}"
            return Finding("broken", found, f"Run `hlod doctor --check --device {name}`, and report what it prints")
    found = "; ".join(
        f"{name} passed at {report.finished_at} ({report.summary()})" if report else f"{name} has not been checked"
        for name, report in reports.items()
    )
    if all(reports.values()):
        return Finding("ok", found)
    return Finding("absent", found, "A worker checks its GPU when it starts, and so does `hlod doctor --check`")


def _store() -> Finding:
    from hlod_schemas.settings import Settings

    folder = Settings.read().data
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return Finding("ok", f"{folder}, {shutil.disk_usage(folder).free / 2**30:.0f} GiB free")


def _redis(url: str | None) -> Finding:
    if not url:
        return Finding("absent", "none is set, and only a cluster needs one", "Install Redis 7, and set HLOD_REDIS")
    from hlod_schemas.settings import Settings
    from hlod_store.redis_clients import connect_redis

    Settings.read(redis=url)  # redis-py's own complaint about a URL may quote its password
    with closing(connect_redis(url, retry_seconds=0)) as client:
        return Finding("ok", f"version {client.info('server')['redis_version']}")


def _service(url: str | None) -> Finding:
    if not url:
        return Finding("absent", "none is set, so commands work in process", "To use one, set HLOD_SERVER")
    from hlod._remote import RemoteService

    with closing(RemoteService(url, api_key=None, timeout=None, retries=0, progress=None)) as service:
        workers = service.workers()
    if workers.unavailable:
        found = "; ".join(f"{worker.id} takes no job: {worker.reason}" for worker in workers.unavailable)
        return Finding("broken", found, "See that worker's log")
    targets = [worker.target for worker in workers.items]
    if not targets:
        return Finding("broken", "it has no worker", "Start `hlod worker --redis URL`")
    return Finding("ok", "workers: " + ", ".join(f"{targets.count(each)} for {each}" for each in sorted(set(targets))))


def _stablehlo() -> Finding:
    if not all(map(find_spec, ("jax", "jaxlib", "flatbuffers"))):
        return Finding("absent", "only the formats other than HLO text need it", _INSTALL_STABLEHLO)
    return Finding("ok", f"read by jaxlib {version('jaxlib')}")


def _jax() -> Finding:
    if not find_spec("jax"):
        return Finding("absent", "only hlod.jit needs it", "pip install jax")
    return Finding("ok", f"version {version('jax')}")
