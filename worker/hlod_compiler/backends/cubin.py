"""Splits a cubin of many kernels into one cubin for each.

A cubin is an ELF file. Each kernel has sections of its own, named for it, and rows in a few that all share:

    .text.NAME            its code, and that of the routines which ptxas adds, such as a division's slow path
    .nv.info.NAME         its attributes: parameters, threads, exits
    .nv.constant0.NAME    room for its parameters
    .nv.shared.NAME       its shared memory
    .nv.info              the registers and the stack of each function
    .debug_frame          how to unwind each function, with relocations that say which one

A kernel's cubin keeps its own sections, symbols and rows, and numbers them afresh. It then equals what ptxas makes of
that kernel alone, except for unused strings, and the tests hold it to that. So it does not depend on the other kernels.
"""

import re
import struct
from bisect import bisect
from collections.abc import Collection, Iterator
from itertools import count

from hlod_compiler.backends import elf
from hlod_compiler.backends.elf import Elf, Section

# From sm_100 on, a cubin holds each kernel a second time, in a form that has no public description.
MOST_CAPABILITY = 90

_WORD = struct.Struct("<I")
_ATTRIBUTE = struct.Struct("<BBH")  # a format, a name, and a value or the size of one that follows
_SIZED_FORMAT = 4
_PARAMETER_BANK = 0x0A  # the one attribute of a kernel that names a symbol
_SYMBOL_MASK = 0xFFFFFF  # in the `info` of code, below its count of registers
_RELOCATION = struct.Struct("<QII")  # an offset, a kind and a symbol
_FRAMES = ".debug_frame"
_FRAME_LENGTH = struct.Struct("<4xQ")  # after DWARF's mark of the 64-bit form
_OFFSET = struct.Struct("<q")
_ROUTINE = re.compile(r"^\$__internal_\d+_")


def split(image: bytes, names: Collection[str]) -> dict[str, bytes]:
    """Gives each kernel's cubin. The kernels must share no variable and call no function."""
    whole = elf.read(image)
    last_words = (section.name.rpartition(".")[2] for section in whole.sections)
    section_owners = [word if word in names else "" for word in last_words]
    symbol_owners = [section_owners[symbol.section] for symbol in whole.symbols]

    def cubin_of(name: str) -> bytes:
        sections = [number for number, owner in enumerate(section_owners) if owner in ("", name)]
        symbols = [number for number, owner in enumerate(symbol_owners) if owner in ("", name)]
        return elf.write(_Share(whole, *_as_if_alone(whole, name, sections, symbols)).cubin(name))

    return {name: cubin_of(name) for name in names}


def _as_if_alone(whole: Elf, name: str, sections: list[int], symbols: list[int]) -> tuple[list[int], list[int]]:
    """Undoes what the other kernels did to the entries for the shared memory that sm_90 reserves.

    ptxas puts those after the first kernel's code and shared memory, and adds a symbol with no name if any kernel has
    shared memory.
    """
    own = f".text.{name}", f".nv.shared.{name}"
    shared = [number for number in sections if whole.sections[number].kind == elf.NO_BITS]
    in_order = iter(sorted(shared, key=lambda number: whole.sections[number].name not in own))
    has_shared = any(whole.sections[number].name in own for number in shared)
    needed = [number for number in symbols[1:] if has_shared or whole.symbols[number].name]
    return (
        [next(in_order) if number in shared else number for number in sections],
        [0, *sorted(needed, key=lambda number: whole.symbols[number].name not in own)],
    )


class _Share:
    """Some of a cubin's sections and symbols, each with its old number mapped to its new one."""

    def __init__(self, whole: Elf, sections: list[int], symbols: list[int]) -> None:
        self.whole = whole
        self.sections = {old: new for new, old in enumerate(sections)}
        self.symbols = {old: new for new, old in enumerate(symbols)}
        self.frames = self._own_frames()

    def cubin(self, name: str) -> Elf:
        symbols, routines = [], count()
        for symbol in (self.whole.symbols[number] for number in self.symbols):
            renamed = _ROUTINE.sub(lambda _: f"$__internal_{next(routines)}_", symbol.name)
            symbols.append(symbol._replace(name=renamed, section=self.sections[symbol.section]))
        kernel = [symbol.name for symbol in symbols].index(name)
        sections = [self._section(self.whole.sections[number], kernel) for number in self.sections]
        segments = []
        for segment in self.whole.segments:
            held = sorted(self.sections[number] for number in segment.sections if number in self.sections)
            segments += [segment._replace(sections=held)] if held or not segment.sections else []
        return self.whole._replace(sections=sections, symbols=symbols, segments=segments)

    def _section(self, section: Section, kernel: int) -> Section:
        """Renumbers what a section refers to. `kernel` is the new number of the kernel's symbol."""
        info, data = section.info, section.data
        if section.flags & elf.INFO_IS_SECTION:
            info = self.sections[info]
        elif section.flags & elf.IS_CODE:
            info = info & ~_SYMBOL_MASK | kernel
        elif section.kind == elf.SYMBOL_TABLE:  # it names the first global symbol
            info = kernel
        if section.name == ".nv.info":
            data = b"".join(self._renumbered(each) for each in _attributes(data) if _symbol_in(each) in self.symbols)
        elif section.name.startswith(".nv.info."):
            data = b"".join(
                self._renumbered(each) if each[1] == _PARAMETER_BANK else each for each in _attributes(data)
            )
        elif section.name == _FRAMES:
            data = self._frame_entries(data)
        elif section.name.endswith(_FRAMES):
            data = b"".join(
                _RELOCATION.pack(offset - self.frames.start, kind, self.symbols[symbol]) + addend
                for offset, kind, symbol, addend in _relocations(section)
                if symbol in self.symbols
            )
        return section._replace(link=self.sections[section.link], info=info, data=data)

    def _renumbered(self, attribute: bytes) -> bytes:
        symbol = _WORD.pack(self.symbols[_symbol_in(attribute)])
        return attribute[: _ATTRIBUTE.size] + symbol + attribute[_ATTRIBUTE.size + _WORD.size :]

    def _own_frames(self) -> range:
        """Finds the kernel's bytes in .debug_frame, where each of its functions has two entries in a row."""
        frames, relocations = (section for section in self.whole.sections if section.name.endswith(_FRAMES))
        used = [offset for offset, _, symbol, _ in _relocations(relocations) if symbol in self.symbols]
        starts = [start for start, common in _frame_starts(frames.data) if common is None] + [len(frames.data)]
        return range(starts[bisect(starts, min(used)) - 1], starts[bisect(starts, max(used))])

    def _frame_entries(self, data: bytes) -> bytes:
        entries = bytearray(data[self.frames.start : self.frames.stop])
        for start, common in list(_frame_starts(entries)):
            if common is not None:
                _OFFSET.pack_into(entries, start + _FRAME_LENGTH.size, common - self.frames.start)
        return bytes(entries)


def _attributes(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        form, _, size = _ATTRIBUTE.unpack_from(data, start)
        end = start + _ATTRIBUTE.size + (size if form == _SIZED_FORMAT else 0)
        yield data[start:end]
        start = end


def _symbol_in(attribute: bytes) -> int:
    return int(_WORD.unpack_from(attribute, _ATTRIBUTE.size)[0])


def _relocations(section: Section) -> Iterator[tuple[int, int, int, bytes]]:
    """Gives each relocation's offset, kind, symbol and addend. Those of sm_80 have no addend."""
    return struct.iter_unpack(f"{_RELOCATION.format}{section.entry_size - _RELOCATION.size}s", section.data)


def _frame_starts(data: bytes | bytearray) -> Iterator[tuple[int, int | None]]:
    """Gives where each entry of DWARF's starts, and where the common entry that it extends does, if it has one."""
    start = 0
    while start < len(data):
        (length,) = _FRAME_LENGTH.unpack_from(data, start)
        (common,) = _OFFSET.unpack_from(data, start + _FRAME_LENGTH.size)
        yield start, None if common < 0 else common
        start += _FRAME_LENGTH.size + length
