"""Serves a worker's /healthz and /readyz, for an orchestrator. Any answer shows that the event loop is alive."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from hlod_schemas.problems import MEDIA_TYPE, ErrorCode, Failure

_READ_TIMEOUT_SECONDS = 5


async def answer_probes(host: str, port: int, why_not_ready: Callable[[], Awaitable[str | None]]) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                method, _, path = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
            status, body = "200 OK", b""
            if not path.startswith(b"/healthz") and (reason := await why_not_ready()):
                status = f"503 Service Unavailable\r\nContent-Type: {MEDIA_TYPE}"
                body = ErrorCode.UNAVAILABLE.problem(reason).model_dump_json().encode()
            head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
            writer.write(head.encode() + (b"" if method == b"HEAD" else body))

    try:
        return await asyncio.start_server(answer, host, port)
    except OSError as error:
        raise Failure.of(ErrorCode.UNAVAILABLE, f"HLOD_PROBE_PORT: {error.strerror}") from None
