"""Turns each format that a caller may send into HLO text. jaxlib converts, in a process that starts at first use."""

from hlod_compiler.frontends.converter import translate
from hlod_compiler.frontends.detection import language_of
from hlod_compiler.frontends.table import FRONT_ENDS
from hlod_compiler.frontends.translation import Request, Translation, check_sizes

__all__ = ["FRONT_ENDS", "Request", "Translation", "check_sizes", "language_of", "translate"]
