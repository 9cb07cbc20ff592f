"""Reads and writes the 64-bit, little-endian ELF files that cubins are."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

SYMBOL_TABLE, NO_BITS = 2, 8  # kinds of section
IS_LOADED, IS_CODE, INFO_IS_SECTION = 0x2, 0x4, 0x40  # a section's flags

_HEADER = struct.Struct("<32sQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SECTION_NAMES, _SYMBOL_NAMES, _SYMBOLS = 1, 2, 3  # where ptxas puts these sections
_WRITABLE = 0x2  # a segment's flag
_TABLE_ALIGNMENT = 8


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    link: int
    info: int
    alignment: int
    entry_size: int
    data: bytes  # zeros in a section of NO_BITS, which the file does not hold


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int


class Segment(NamedTuple):
    kind: int
    flags: int
    alignment: int
    sections: list[int]  # none in a segment that holds the table of segments itself


class Elf(NamedTuple):
    identity: bytes  # the start of the header, which says what kind of file this is
    flags: int
    sections: list[Section]
    symbols: list[Symbol]
    segments: list[Segment]


def read(file: bytes) -> Elf:
    identity, segments_at, sections_at, flags, _, _, segment_count, _, section_count, _ = _HEADER.unpack_from(file)
    headers = list(_SECTION.iter_unpack(file[sections_at : sections_at + section_count * _SECTION.size]))

    def name_at(table: int, offset: int) -> str:
        start = headers[table][4] + offset
        return file[start : file.index(0, start)].decode()

    sections, offsets = [], {}
    for number, (name, kind, section_flags, _, offset, size, *rest) in enumerate(headers):
        data = bytes(size) if kind == NO_BITS else file[offset : offset + size]
        sections.append(Section._make((name_at(_SECTION_NAMES, name), kind, section_flags, *rest, data)))
        if section_flags & IS_LOADED:
            offsets[number] = offset
    entries = _SYMBOL.iter_unpack(sections[_SYMBOLS].data)
    symbols = [Symbol(name_at(_SYMBOL_NAMES, name), *rest) for name, *rest in entries]
    segments, table = [], file[segments_at : segments_at + segment_count * _SEGMENT.size]
    for kind, segment_flags, start, _, _, size, _, alignment in _SEGMENT.iter_unpack(table):
        if segment_flags & _WRITABLE:
            held = [n for n in offsets if sections[n].kind == NO_BITS]
        else:
            held = [n for n, offset in offsets.items() if sections[n].kind != NO_BITS and 0 <= offset - start < size]
        segments.append(Segment(kind, segment_flags, alignment, held))
    return Elf(identity, flags, sections, symbols, segments)


def write(elf: Elf) -> bytes:
    """Lays the file out as ptxas does: the header, the sections, their table, and the table of segments."""
    section_names, section_name_at = _string_table(section.name for section in elf.sections)
    symbol_names, symbol_name_at = _string_table(symbol.name for symbol in elf.symbols)
    symbols = b"".join(_SYMBOL.pack(symbol_name_at[name], *rest) for name, *rest in elf.symbols)
    tables = {_SECTION_NAMES: section_names, _SYMBOL_NAMES: symbol_names, _SYMBOLS: symbols}

    file, headers, offsets = bytearray(_HEADER.size), [], []
    for number, (name, kind, flags, link, info, alignment, entry_size, data) in enumerate(elf.sections):
        data = tables.get(number, data)
        offsets.append(_align(file, alignment) if number else 0)
        place = offsets[-1], len(data)
        headers.append(_SECTION.pack(section_name_at[name], kind, flags, 0, *place, link, info, alignment, entry_size))
        file += b"" if kind == NO_BITS else data
    sections_at = _align(file, _TABLE_ALIGNMENT)
    file += b"".join(headers)

    segments_at = len(file)
    for kind, flags, alignment, held in elf.segments:
        if not held:
            start, size = segments_at, len(elf.segments) * _SEGMENT.size
        elif flags & _WRITABLE:
            start, size = offsets[held[0]], sum(len(elf.sections[number].data) for number in held)
        else:
            start, size = offsets[held[0]], offsets[held[-1]] + len(elf.sections[held[-1]].data) - offsets[held[0]]
        file += _SEGMENT.pack(kind, flags, start, 0, 0, 0 if flags & _WRITABLE else size, size, alignment)

    counts = _SEGMENT.size, len(elf.segments), _SECTION.size, len(elf.sections)
    _HEADER.pack_into(file, 0, elf.identity, segments_at, sections_at, elf.flags, _HEADER.size, *counts, _SECTION_NAMES)
    return bytes(file)


def _string_table(names: Iterable[str]) -> tuple[bytes, dict[str, int]]:
    table, offsets = bytearray(), {}
    for name in dict.fromkeys(("", *names)):
        offsets[name] = len(table)
        table += name.encode() + b"\0"
    return bytes(table), offsets


def _align(file: bytearray, alignment: int) -> int:
    file += bytes(-len(file) % alignment)
    return len(file)
