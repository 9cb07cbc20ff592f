"""Collects a tensor that is uploaded in pieces, in any order and through any API."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_files import file_header
from hlod_schemas.tensors import DTYPES, canonical_bytes, ref_digest
from hlod_store.artifacts import Artifacts
from hlod_store.tensors import Tensors

MAX_PIECES = 10_000
_HOLD_SECONDS = 900  # after which the pieces of an upload that nobody resumes may be evicted

Span = tuple[int, int]  # a first byte, and the one after the last


@dataclass(frozen=True)
class Upload:
    """One owner's upload of one tensor. Owners share no pieces, so one cannot spoil another's."""

    owner: str
    ref: str
    dtype: str
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def name(self, span: Span | None = None) -> str:
        """Names a piece's artifact or, with no span, the empty one whose labels list the pieces."""
        parts = self.owner, self.ref, self.dtype, list(self.shape), span
        return "pieces/" + hashlib.sha256(repr(parts).encode()).hexdigest()


class _PieceLost(Exception):
    """A piece was evicted or damaged."""


class Uploads:
    def __init__(self, artifacts: Artifacts, tensors: Tensors) -> None:
        self._artifacts, self._tensors = artifacts, tensors

    def add(self, upload: Upload, start: int, data: bytes) -> list[Span]:
        """Takes a piece, which may be empty, and returns what is still missing. With nothing, the tensor is stored."""
        if self._tensors.has(upload.ref):
            self._tensors.claim(upload.ref, upload.owner)
            return []
        # The pieces and the joined tensor lie on the disk together.
        unsent = sum(end - first for first, end in _gaps(self._spans(upload), upload.nbytes))
        self._tensors.check_fits(upload.nbytes, on_disk=upload.nbytes + unsent)
        if data:
            self._store_piece(upload, (start, start + len(data)), data)
        spans = self._spans(upload)
        if missing := _gaps(spans, upload.nbytes):
            return missing
        try:
            self._assemble(upload, spans)
        except _PieceLost:
            if not self._tensors.has(upload.ref):  # or another request has just put the pieces together
                return _gaps(self._spans(upload), upload.nbytes) or [(0, upload.nbytes)]
        self._tensors.claim(upload.ref, upload.owner)
        self._discard(upload, spans)
        return []

    def _store_piece(self, upload: Upload, span: Span, data: bytes) -> None:
        if len(self._artifacts.labels(upload.name())) >= MAX_PIECES:
            self._discard(upload, self._spans(upload))
            raise Failure.of(ErrorCode.INVALID_REQUEST, f"a tensor may have {MAX_PIECES} pieces; send larger ones")
        self._artifacts.put(upload.name(), b"", _HOLD_SECONDS)
        self._artifacts.put(upload.name(span), data, _HOLD_SECONDS)
        self._artifacts.add_label(upload.name(), f"{span[0]} {span[1]}")

    def _spans(self, upload: Upload) -> list[Span]:
        labels = (label.split() for label in self._artifacts.labels(upload.name()))
        spans = sorted((int(start), int(end)) for start, end in labels)
        stored = self._artifacts.touch_all([upload.name(span) for span in spans], _HOLD_SECONDS)
        return [span for span, is_stored in zip(spans, stored, strict=True) if is_stored]

    def _assemble(self, upload: Upload, spans: list[Span]) -> None:
        for _ in self._checked_chunks(upload, spans):  # first, so that wrong bytes never touch the tensor's entry
            pass
        header = file_header(upload.dtype, upload.shape)
        self._artifacts.put_chunks(
            f"tensors/{upload.ref}",
            len(header) + upload.nbytes,
            lambda: chain([header], self._checked_chunks(upload, spans)),
        )

    def _checked_chunks(self, upload: Upload, spans: list[Span]) -> Iterator[memoryview]:
        """Yields the tensor's bytes, and raises at their end unless they match its reference."""
        digest, done = ref_digest(upload.dtype, upload.shape), 0
        for start, end in spans:
            if end > done:
                if (piece := self._artifacts.view(upload.name((start, end)))) is None:
                    self._artifacts.discard(upload.name((start, end)))
                    raise _PieceLost
                chunk, done = canonical_bytes(piece[done - start :], upload.dtype), end
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != upload.ref:
            self._discard(upload, spans)
            detail = f"these bytes have the reference {digest.hexdigest()}, and not the one in the path"
            raise Failure.of(ErrorCode.INVALID_REQUEST, f"{detail}. All their pieces were dropped")

    def _discard(self, upload: Upload, spans: list[Span]) -> None:
        for span in [*spans, None]:
            self._artifacts.discard(upload.name(span))


def _gaps(spans: list[Span], total: int) -> list[Span]:
    gaps, done = [], 0
    for start, end in [*spans, (total, total)]:
        if start > done:
            gaps.append((done, start))
        done = max(done, end)
    return gaps
