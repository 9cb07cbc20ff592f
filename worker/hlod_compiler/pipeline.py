"""The ways through the stages: to one stage's text, or to a bundle."""

import gc
import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import hlod_ir
from hlod_compiler import backends
from hlod_compiler.hlo.printer import canonicalize
from hlod_compiler.hlo.source_map import SourceMap
from hlod_compiler.kernel_cache import KernelCache, compiled_kernels
from hlod_compiler.options import HOST, Limits, Options
from hlod_compiler.stages import STAGES, Work, read_module
from hlod_ir.diagnostics import NOWHERE, Diagnostic, InvalidModule, Location
from hlod_ir.printer import print_module
from hlod_runtime.bundle import Bundle, Manifest, executable_id

_USUAL_LIMITS = Limits()
_OPTIONS_IN_KEY = ("language", "optimize", "precision", "elided_constants")
_DEEPEST_FUSION = 200_000  # frames; the emitter recurses along operands, in Python frames that take no C stack


class Prepared(NamedTuple):
    """A module that has been parsed and identified. It can be built once."""

    key: dict[str, str]
    name: str
    work: Work
    parse_ms: float
    warnings: Sequence[Diagnostic]
    source_map: SourceMap | None  # None for LMHLO

    @property
    def id(self) -> str:
        return executable_id(self.key)

    def locate(self, path: Sequence[int]) -> Location:
        """Where this module's text has the instruction that a manifest names by its path."""
        return self.source_map.locate(path) if self.source_map and path else NOWHERE


class Compiled(NamedTuple):
    bundle: Bundle
    timings_ms: dict[str, float]


def lower(source: str, stage: str, options: Options, limits: Limits = _USUAL_LIMITS, *, canonical: bool = False) -> str:
    """The text of a stage. With `canonical`, it is that of the module from which a bundle is built."""
    try:
        with _compiling():
            work = read_module(source, options, limits, canonical, must_run=canonical)
            for name, (run, show) in STAGES.items():
                run(work)
                if name == stage:
                    return show(work)
    except Exception as error:
        if options.verify or isinstance(error, InvalidModule):
            raise
        # Without the checks, shapes that disagree can stop a stage. The checks then say which ones.
        return lower(source, stage, replace(options, verify=True), limits, canonical=canonical)
    raise ValueError(f"there is no stage {stage!r}; there are {', '.join(STAGES)}")


def prepare(source: str, options: Options, limits: Limits = _USUAL_LIMITS) -> Prepared:
    start = time.perf_counter()
    with _compiling():
        work = read_module(source, replace(options, verify=True), limits, canonical=False, must_run=True)
        digest = canonicalize(work.hlo) if work.hlo else hashlib.sha256(print_module(work.mlir).encode()).hexdigest()
        warnings, source_map = (work.hlo.warnings, SourceMap(work.hlo)) if work.hlo else ([], None)
    chosen = {name: str(getattr(options, name)).lower() for name in _OPTIONS_IN_KEY}
    key = {"module": digest, "entry": work.entry or "", **chosen, **fingerprint(options.target)}
    name = work.hlo.name if work.hlo else str(work.mlir.attrs.get("sym_name", work.entry))
    return Prepared(key, name, work, (time.perf_counter() - start) * 1e3, warnings, source_map)


def build(
    prepared: Prepared, kernel_cache: KernelCache | None = None, on_stage: Callable[[str], None] | None = None
) -> Compiled:
    work, target, timings = prepared.work, prepared.work.options.target, {"parse": prepared.parse_ms}

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        if on_stage:
            on_stage(stage)
        start = time.perf_counter()
        yield
        timings[stage] = (time.perf_counter() - start) * 1e3

    with _compiling():
        for name in ("hlo", "lmhlo", "gpu", "tfrt_gpu"):
            with timed(name):
                STAGES[name].run(work)
        if on_stage:
            on_stage("llvm")
        kernels = compiled_kernels(work.kernels, target, fingerprint(target), kernel_cache, timings)
        with timed("bundle"):
            return Compiled(_bundle(prepared, kernels), timings)


def fingerprint(target: str) -> dict[str, str]:
    """All that decides a bundle's bytes, besides the module and the options."""
    return {"target": target, "compiler": _source_digest(), **backends.versions(target)}


def warm_up() -> None:
    _source_digest()
    backends.warm_up()
    gc.freeze()


def _bundle(prepared: Prepared, kernels: list[backends.CompiledKernel]) -> Bundle:
    work, target = prepared.work, prepared.work.options.target
    assert work.signature and work.program and work.entry
    manifest = Manifest(
        key=prepared.key,
        name=prepared.name,
        target=target,
        entry=work.entry,
        kernels=tuple(kernel.info for kernel in kernels),
        launches=work.program.launches,
        library_calls=work.program.library_calls,
        convolutions=work.program.convolutions,
        peak=work.peak,
        host_features=backends.host_features() if target == HOST else (),
        **work.signature._asdict(),
    )
    files = {path: data for kernel in kernels for path, data in kernel.files.items()}
    return Bundle(manifest, print_module(work.program.module), work.program.files | files)


@contextmanager
def _compiling() -> Iterator[None]:
    """A compile makes millions of objects that live to its end: looking for garbage among them is time lost."""
    was_collecting, depth = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(max(depth, _DEEPEST_FUSION))
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        if was_collecting:
            gc.enable()


@cache
def _source_digest() -> str:
    """The compiler's version is its source: any change to it makes new ids, and no cache can go stale."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(hlod_ir.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]
