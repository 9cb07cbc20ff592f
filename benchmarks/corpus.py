"""The programs that are measured. They come from a folder of shared material, which is no part of the repository."""

import importlib.util
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from hlod_runtime.tensors import Array

ROOT = Path(__file__).resolve().parents[1]
MEMORY_BOUND = ("softmax", "layernorm", "bias_gelu", "transpose", "column_reduce", "row_reduce", "adam_update")


class Unavailable(Exception):
    """Something that a measurement needs is not on this machine."""


@dataclass(frozen=True)
class Program:
    name: str
    text: str  # empty if the case is a file of another format
    case: dict[str, Any]  # as the corpus has it

    @property
    def label(self) -> str:
        return f"{self.case['group']}/{self.name}"

    def tensors(self, field: str = "inputs") -> list[Array]:
        return [case_format().decode(tensor) for tensor in self.case.get(field, ())]


def shared(relative: str) -> Path:
    chosen = os.environ.get("HLOD_SHARED")
    folders = [Path(chosen)] if chosen else [ROOT.parent / "shared", ROOT / "shared"]
    for folder in folders:
        if (folder / relative).exists():
            return folder / relative
    raise Unavailable(f"there is no {folders[0] / relative}; set HLOD_SHARED to the folder that holds {relative}")


@cache
def case_format() -> ModuleType:
    """The corpus's own reader and judge."""
    spec = importlib.util.spec_from_file_location("cases", shared("tools/cases.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def read(folder: Path) -> list[Program]:
    return [Program(case["name"], case.get("hlo", ""), case) for case in case_format().read(folder)]


def models() -> list[Program]:
    return read(shared("corpus/models"))


def networks() -> list[Program]:
    return _bench("networks")


def kernels() -> list[Program]:
    return _bench("kernels")


def gpu_sized() -> list[Program]:
    return [*read(shared("corpus/bench")), *read(shared("corpus/wide"))]


def memory_bound() -> list[Program]:
    return [program for program in kernels() if program.name in MEMORY_BOUND]


def _bench(group: str) -> list[Program]:
    return [program for program in read(shared("corpus/bench")) if program.case["group"] == group]
