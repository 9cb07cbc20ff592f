"""Native code: loading functions, and calling many functions for the price of one call from Python."""

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import numpy as np

from hlod_runtime.bundle import BadBundle
from hlod_runtime.devices.calls import Action
from hlod_runtime.devices.host import linker
from hlod_runtime.tensors import Array

_MOST_ARGUMENTS = 13  # gemm's
_CYCLES_BETWEEN_PAUSES = 1 << 28
_JUMPS_BETWEEN_LOOKS = 32  # at the clock, which takes as long as a tiny kernel
_libraries: WeakValueDictionary[tuple[bytes, str], linker.Library] = WeakValueDictionary()


class Function(NamedTuple):
    address: int
    owner: object = None  # the code is unloaded when this is freed


class CallList:
    """Calls of functions whose arguments are all integers or pointers, made by a native loop that holds no GIL.

    A row is a function's address and then its arguments. On x86-64 a function ignores those that it does not take.
    A row that starts with zero is a jump: a function and its arguments follow, and it returns how many rows to move on.
    """

    def __init__(self, rows: Array, owners: object) -> None:
        self.rows = rows
        self.owners = owners  # of the code and the memory that the rows point to
        self._play = _interpreter()
        self._first, self._end = rows.ctypes.data, rows.ctypes.data + rows.nbytes

    @classmethod
    def of(cls, function: Function, *arguments: int | Array, count: int = 1, owners: object = None) -> "CallList":
        """Returns `count` calls of the function. An argument that is an array has a value for each."""
        rows = np.zeros((count, 1 + _MOST_ARGUMENTS), np.int64)
        for column, argument in enumerate((function.address, *arguments)):
            rows[:, column] = argument
        return cls(rows, (function, owners))

    @classmethod
    def jump(cls, decide: Function, *arguments: int, owners: object = None) -> "CallList":
        return cls.of(Function(0), decide.address, *arguments, owners=(decide, owners))

    @classmethod
    def joined(cls, lists: Sequence["CallList"]) -> "CallList":
        empty = np.zeros((0, 1 + _MOST_ARGUMENTS), np.int64)
        return cls(np.concatenate([empty, *(each.rows for each in lists)]), lists)

    def __call__(self) -> None:
        row = self._first
        while row != self._end:  # a long loop pauses a few times a second, so that Python can handle signals
            row = self._play(row, self._end)


def splice(actions: Iterable[Action]) -> list[Action]:
    """Joins the call lists that follow one another."""
    spliced: list[Action] = []
    for are_lists, group in itertools.groupby(actions, lambda action: isinstance(action, CallList)):
        run: list[Any] = list(group)
        spliced += [CallList.joined(run)] if are_lists and len(run) > 1 else run
    return spliced


def in_order(actions: Sequence[Action]) -> Action:
    spliced = splice(actions)

    def run() -> None:
        for action in spliced:
            action()

    return spliced[0] if len(spliced) == 1 else run


def load_function(image: bytes, name: str) -> Function:
    """Loads the function `name` of an object file. Replicas and executables that have the same one share it."""
    try:
        library = _libraries[image, name] = _libraries.get((image, name)) or linker.link(image, name)
    except RuntimeError as error:
        raise BadBundle(f"the kernel {name} does not load: {error}") from error
    return Function(library[name], library)


def compile_function(source: str, name: str) -> Function:
    """Compiles the function `name` of some LLVM IR for this CPU. The IR is not optimised first."""
    return load_function(assemble(source), name)


def assemble(source: str) -> bytes:
    """Returns an object file of some LLVM IR, for this CPU."""
    return bytes(_machine().emit_object(llvm.parse_assembly(source, llvm.create_context())))


def clear(array: Array) -> CallList:
    """Zeroes an array that has no gaps."""
    return CallList.of(libc_function("memset"), array.ctypes.data, 0, array.nbytes, owners=array)


@cache
def libc_function(name: str) -> Function:
    return Function(ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0)


@cache
def features() -> frozenset[str]:
    """Returns what a bundle's objects may rely on: LLVM's names for this CPU's features, and `libmvec`."""
    linker.initialize()
    enabled = {name for name, present in llvm.get_host_cpu_features().items() if present}
    return frozenset(enabled | {"libmvec"} if linker.load_vector_maths() else enabled)


def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def _machine() -> Any:
    linker.initialize()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu_name(), llvm.get_host_cpu_features().flatten(), reloc="pic", codemodel="small"
    )


@cache
def _interpreter() -> Any:
    """Returns the loop that plays rows from one address to another, and gives the address at which it paused."""
    slots, row = range(1, 1 + _MOST_ARGUMENTS), f"[{1 + _MOST_ARGUMENTS} x i64]"
    loads = "\n".join(f"%at{n} = getelementptr i64, ptr %row, i64 {n}\n%word{n} = load i64, ptr %at{n}" for n in slots)
    source = f"""
        define ptr @play(ptr %first, ptr %end) {{
        entry:
          %start = call i64 @llvm.readcyclecounter()
          br label %test
        test:
          %row = phi ptr [%first, %entry], [%next, %call], [%target, %jump], [%target, %clock]
          %jumps = phi i64 [0, %entry], [%jumps, %call], [%one_more, %jump], [0, %clock]
          %done = icmp eq ptr %row, %end
          br i1 %done, label %exit, label %fetch
        fetch:
          %function = load ptr, ptr %row
          {loads}
          %is_jump = icmp eq ptr %function, null
          br i1 %is_jump, label %jump, label %call
        call:
          call void %function({", ".join(f"i64 %word{n}" for n in slots)})
          %next = getelementptr {row}, ptr %row, i64 1
          br label %test
        jump:
          %decide = inttoptr i64 %word1 to ptr
          %rows = call i64 %decide(i64 %word2, i64 %word3, i64 %word4, i64 %word5, i64 %word6)
          %target = getelementptr {row}, ptr %row, i64 %rows
          %one_more = add i64 %jumps, 1
          %looks = icmp eq i64 %one_more, {_JUMPS_BETWEEN_LOOKS}
          br i1 %looks, label %clock, label %test
        clock:
          %now = call i64 @llvm.readcyclecounter()
          %spent = sub i64 %now, %start
          %pauses = icmp ugt i64 %spent, {_CYCLES_BETWEEN_PAUSES}
          br i1 %pauses, label %exit, label %test
        exit:
          %resume = phi ptr [%end, %test], [%target, %clock]
          ret ptr %resume
        }}
        declare i64 @llvm.readcyclecounter()"""
    function = compile_function(source, "play")
    play: Any = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(function.address)
    play.code = function
    return play
