"""Wraps the parts of llvmlite that both the GPU and the host need."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))


@cache
def target(triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


@contextmanager
def parsed(source: str | bytes) -> Iterator[tuple[Any, Any]]:
    """Parses a module from text or bitcode.

    It gets a context of its own, which keeps the output independent of earlier work.
    """
    parse = llvm.parse_assembly if isinstance(source, str) else llvm.parse_bitcode
    with llvm.create_context() as context, parse(source, context) as module:
        module.verify()  # code generation would end the process instead
        yield module, context


@cache
def disable_passes(*names: str) -> None:
    """Has this process's LLVM skip some passes of code generation, which are named as on its command line."""
    llvm.set_option("hlod", f"-opt-disable={','.join(names)}")


def run_passes(module: Any, target_machine: Any, *names: str) -> None:
    """Runs some of LLVM's passes, which are named as in llvmlite's `add_NAME_pass`."""
    with _pass_builder(target_machine) as builder, llvm.create_new_module_pass_manager() as passes:
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)


def optimise(module: Any, target_machine: Any) -> None:
    """Runs all of -O2, which is too slow to spend on each kernel."""
    with _pass_builder(target_machine) as builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)


@contextmanager
def _pass_builder(target_machine: Any) -> Iterator[Any]:
    with llvm.create_pipeline_tuning_options(2) as tuning, llvm.create_pass_builder(target_machine, tuning) as builder:
        yield builder
