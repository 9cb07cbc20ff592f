"""Runs a module through the stages, either to the text of one stage or all the way to a bundle."""

import gc
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from hlod_compiler import backends
from hlod_compiler.compilation import Compilation, read_module, refusal
from hlod_compiler.frontends import Translation
from hlod_compiler.hlo.printer import canonicalize
from hlod_compiler.hlo.source_map import SourceMap
from hlod_compiler.kernel_cache import KernelCache
from hlod_compiler.kernel_code import machine_code
from hlod_compiler.options import Limits, Options
from hlod_compiler.passes.order import PASSES
from hlod_compiler.stages import STAGES, stages_for
from hlod_compiler.tunable import TunableKernel, Variant
from hlod_compiler.versions import backend_fingerprint, compiler_version, fingerprint
from hlod_ir.diagnostics import NOWHERE, Diagnostic, InvalidModule, Location
from hlod_ir.garbage import without_garbage_collection
from hlod_ir.printer import print_module
from hlod_runtime.bundle import Bundle, Manifest, executable_id
from hlod_targets import HOST

_USUAL_LIMITS = Limits()
_OPTIONS_IN_KEY = ("language", "optimize", "precision", "elided_constants")
_DEEPEST_FUSION = 200_000  # frames; the emitter recurses along operands, in Python frames that take no C stack
_SWITCH_SECONDS = 1e-4  # LLVM's thread waits this long for Python's lock after each of a kernel's dozen calls


class Prepared(NamedTuple):
    """A module that has been parsed and identified. It can be built once."""

    key: dict[str, str]
    name: str
    compilation: Compilation
    parse_ms: float
    warnings: Sequence[Diagnostic]
    source_map: SourceMap | None  # None for LMHLO

    @property
    def id(self) -> str:
        return executable_id(self.key)

    def locate(self, path: Sequence[int]) -> Location:
        """Finds where this module's text has the instruction that a manifest names by its path."""
        return self.source_map.locate(path) if self.source_map and path else NOWHERE


class Compiled(NamedTuple):
    bundle: Bundle
    timings_ms: dict[str, float]
    tunable: list[TunableKernel]


def lower(
    source: str | Translation,
    stage: str,
    options: Options,
    limits: Limits = _USUAL_LIMITS,
    *,
    canonical: bool = False,
    after: str | None = None,
    configs: Mapping[str, Mapping[str, int]] | None = None,
) -> str:
    """Gives the text of a stage. With `canonical`, it is that of the module from which a bundle is built.

    `after` names the last pass to run, for the stage hlo. `configs` are tuned ones, as `build` takes them.
    """
    if not (show := STAGES[stage].show if stage in STAGES else None):
        raise ValueError(f"there is no stage {stage!r}; there are {', '.join(n for n in STAGES if STAGES[n].show)}")
    if after is not None and (stage != "hlo" or after not in PASSES):
        raise refusal(f"`after` goes with the stage hlo, and names one of its passes: {', '.join(PASSES)}")
    try:
        with _compiling():
            compilation = read_module(source, options, limits, canonical, must_run=canonical)
            compilation.last_pass, compilation.configs = after, configs or {}
            compilation.prints_lmhlo = stage == "lmhlo"
            for each in stages_for(compilation, stage).values():
                each.run(compilation)
            return show(compilation)
    except Exception as error:
        if options.verify or isinstance(error, InvalidModule):
            raise
        # Without the checks, shapes that disagree can stop a stage. The checks then say which ones.
        return lower(source, stage, replace(options, verify=True), limits, canonical=canonical, after=after)


def prepare(source: str | Translation, options: Options, limits: Limits = _USUAL_LIMITS) -> Prepared:
    """Parses a module and works out its cache key, so that a caller can look for the bundle before building it."""
    start = time.perf_counter()
    with _compiling():
        compilation = read_module(source, replace(options, verify=True), limits, canonical=False, must_run=True)
        digest = (
            canonicalize(compilation.hlo)
            if compilation.hlo
            else hashlib.sha256(print_module(compilation.mlir).encode()).hexdigest()
        )
        warnings, source_map = (compilation.hlo.warnings, SourceMap(compilation.hlo)) if compilation.hlo else ([], None)
    chosen = {name: str(getattr(options, name)).lower() for name in _OPTIONS_IN_KEY}
    key = {"module": digest, "entry": compilation.entry or "", **chosen, **fingerprint(options.target)}
    name = compilation.hlo.name if compilation.hlo else str(compilation.mlir.attrs.get("sym_name", compilation.entry))
    return Prepared(key, name, compilation, (time.perf_counter() - start) * 1e3, warnings, source_map)


def build(
    prepared: Prepared,
    kernel_cache: KernelCache | None = None,
    on_stage: Callable[[str], None] | None = None,
    configs: Mapping[str, Mapping[str, int]] | None = None,
) -> Compiled:
    """Runs every stage of a prepared module, and returns its bundle.

    `configs` has tuned configs by the digests of their kernels' problems. They become a part of the id.
    """
    if configs:
        prepared.compilation.configs = configs
        digest = hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()
        prepared = prepared._replace(key=prepared.key | {"configs": digest})
    compilation, timings = prepared.compilation, {"parse": prepared.parse_ms}

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        if on_stage:
            on_stage(stage)
        start = time.perf_counter()
        yield
        timings[stage] = (time.perf_counter() - start) * 1e3

    with _compiling(), machine_code(compilation.options.machine, kernel_cache) as compilation.code:
        for name, stage in stages_for(compilation).items():
            with timed(name):
                stage.run(compilation)
        with timed("bundle"):
            return Compiled(_bundle(prepared), timings, compilation.tunable)


def compile_variant(kernel: TunableKernel, config: Mapping[str, int], cache: KernelCache | None = None) -> Variant:
    """Compiles one config of a kernel, with the room for recursion that a long fusion needs."""
    with _compiling():
        return kernel.variant(config, cache)


def warm_up() -> None:
    """Pays the costs of starting, and hashes the compiler's source while that is still what has been loaded.

    After an upgrade in place, a later hash would file this code's output under the keys of the new release.
    """
    compiler_version()
    backend_fingerprint(HOST)
    backends.warm_up()
    gc.freeze()


def _bundle(prepared: Prepared) -> Bundle:
    compilation, target = prepared.compilation, prepared.compilation.options.target
    assert compilation.signature and compilation.program and compilation.entry and compilation.code
    kernels = compilation.code.compiled()
    manifest = Manifest(
        key=prepared.key,
        name=prepared.name,
        target=target,
        entry=compilation.entry,
        kernels=tuple(kernel.info for kernel in kernels),
        launches=compilation.program.launches,
        library_calls=compilation.program.library_calls,
        convolutions=compilation.program.convolutions,
        peak=compilation.peak,
        problems=compilation.problems,
        estimate=compilation.estimate,
        host_features=backends.host_features() if target == HOST else (),
        **compilation.signature._asdict(),
    )
    files = {path: data for kernel in kernels for path, data in kernel.files.items()}
    return Bundle(manifest, compilation.program.text, compilation.program.files | files)


@contextmanager
def _compiling() -> Iterator[None]:
    """Pauses the garbage collector, raises the recursion limit, and lets the threads take turns more often."""
    depth, interval = sys.getrecursionlimit(), sys.getswitchinterval()
    sys.setrecursionlimit(max(depth, _DEEPEST_FUSION))
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with without_garbage_collection():
            yield
    finally:
        sys.setswitchinterval(interval)
        sys.setrecursionlimit(depth)
