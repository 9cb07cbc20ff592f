"""Serves `/` and `/docs`: plain files, with no build step, that call the same API as any other client.

The third-party code in static/vendor is built by `make vendor`, and committed.
"""

import html
from pathlib import Path

from fastapi import APIRouter, Response

from hlod_schemas.problems import ErrorCode, Failure
from hlod_targets import DEFAULT_GPU, TARGETS

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".hlo": "text/plain",
    ".mlir": "text/plain",
    ".txt": "text/plain",
}
_FILES = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES}
# The browser holds the page to its promises: nothing comes from another site, and no string is ever parsed as markup.
# Inline styles are allowed for the editor, and for the browser's own editing of it.
_POLICY = (
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "style-src 'self' 'unsafe-inline'; require-trusted-types-for 'script'"
)

router = APIRouter(include_in_schema=False)


@router.get("/")
def get_page() -> Response:
    return get_file("index.html")


@router.get("/docs")
def get_reference() -> Response:
    return get_file("docs.html")


@router.get("/explorer/{name:path}")
def get_file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise Failure.of(ErrorCode.NOT_FOUND, "the explorer has no such file")
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    content = path.read_bytes().replace(b"<!-- targets -->", _target_options().encode())
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])


def _target_options() -> str:
    return "".join(
        f'<option value="{name}"{" selected" * (name == DEFAULT_GPU)}>{name} · {html.escape(target.product)}</option>'
        for name, target in TARGETS.items()
    )
