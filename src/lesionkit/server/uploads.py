"""Reading of uploads into memory, with admission control. No upload is written to disk."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from io import BytesIO
from urllib.parse import unquote

from fastapi import HTTPException, Request
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

_FORM_HINT = "Send images as files in multipart/form-data, as `curl -F files=@photo.jpg` does."


@dataclass(frozen=True)
class UploadLimits:
    max_body_bytes: int = 100_000_000
    max_files: int = 128  # in one request
    max_queued_requests: int = 128
    max_queued_files: int = 512
    max_queued_bytes: int = 400_000_000
    timeout_seconds: float = 120


class Upload(BytesIO):
    def __init__(self, file: UploadFile) -> None:
        super().__init__(file.file.read())
        # Browsers and curl percent-encode these three characters in a file name, and no others.
        name = re.sub("%22|%0D|%0A", lambda match: unquote(match[0]), file.filename or "")
        self.name = name or "the image"  # the decoder's messages use it


class UploadQueue:
    """Counts the resources of the requests in progress. Only the event loop uses it, so it needs no lock."""

    def __init__(self, limits: UploadLimits) -> None:
        self._limits = limits
        self._available = Counter(
            requests=limits.max_queued_requests, files=limits.max_queued_files, bytes=limits.max_queued_bytes
        )

    @asynccontextmanager
    async def read_uploads(self, request: Request, max_files: int) -> AsyncIterator[list[Upload]]:
        """Yield the files of `request`. They count against the queue's limits until the block ends."""
        reserved: Counter[str] = Counter()
        uploads: list[Upload] = []

        def reserve_resource(resource: str, amount: int) -> None:
            if amount > self._available[resource]:
                raise HTTPException(503, "The server's queue is full. Retry after a second.", {"Retry-After": "1"})
            self._available[resource] -= amount
            reserved[resource] += amount

        async def stream_body() -> AsyncGenerator[bytes]:
            # Bytes are reserved as they arrive, so a large Content-Length alone blocks no other request.
            async for chunk in request.stream():
                self._check_body_size(reserved["bytes"] + len(chunk))
                reserve_resource("bytes", len(chunk))
                yield chunk

        self._check_body_size(int(request.headers.get("content-length", 0)))
        try:
            reserve_resource("requests", 1)
            uploads = await _read_form(request.headers, stream_body(), max_files, self._limits.timeout_seconds)
            reserve_resource("files", len(uploads))
            yield uploads
        finally:
            self._available += reserved
            for upload in uploads:  # a traceback may refer to them until the next garbage collection
                upload.close()

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_body_bytes:
            limit = f"{self._limits.max_body_bytes / 1e6:g} MB"
            raise HTTPException(413, f"The request is larger than the limit of {limit}. Send fewer or smaller files.")


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # never spool a file to disk
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


async def _read_form(headers: Headers, body: AsyncGenerator[bytes], max_files: int, timeout: float) -> list[Upload]:
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, f"The request is not a form with files. {_FORM_HINT}")
    parser = _InMemoryParser(headers, body, max_files=max_files)
    try:
        form = await asyncio.wait_for(parser.parse(), timeout)
    except (TimeoutError, ClientDisconnect):
        detail = "The upload was interrupted or timed out. Send it again, with fewer or smaller files."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message} {_FORM_HINT}") from None
    try:
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        if not parser.is_complete:  # the parser would silently drop the last file
            raise HTTPException(400, f"The form is empty or truncated. {_FORM_HINT}")
        if not files or len(files) < len(form.multi_items()):
            raise HTTPException(422, f"The form must contain files and no text fields. {_FORM_HINT}")
        return [Upload(file) for file in files]
    finally:
        await form.close()
