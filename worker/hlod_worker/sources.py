"""Reads a request's source, in whatever language, as the text that the compiler takes."""

from typing import NamedTuple

from hlod_compiler import Limits, frontends
from hlod_schemas.executables import CompileOptions
from hlod_schemas.file_kinds import mistaken_for_program
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.sources import parse_sizes
from hlod_schemas.text import decode_text, with_line_feeds


class Source(NamedTuple):
    """HLO or LMHLO text, and the options that compile it. The store keeps these, so later jobs need no front end."""

    module: str | frontends.Translation
    options: CompileOptions

    @property
    def data(self) -> bytes:
        return (self.module if isinstance(self.module, str) else self.module.text).encode()


def read_source(data: bytes, options: CompileOptions, limits: Limits) -> Source:
    if kind := mistaken_for_program(data):
        raise Failure.of(ErrorCode.INVALID_MODULE, f"this is not a module: it is {kind}")
    data = with_line_feeds(data)
    language = frontends.language_of(data) if options.language == "auto" else options.language
    sizes = parse_sizes(options.sizes)
    if language not in frontends.FRONT_ENDS:
        frontends.check_sizes(sizes, ())
        return Source(decode_text(data), options.model_copy(update={"language": language}))
    translation = frontends.translate(language, frontends.Request(data, options.entry, sizes, limits))
    return Source(translation, options.model_copy(update={"language": "hlo", "sizes": "", "entry": None}))
