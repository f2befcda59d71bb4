"""Request bodies, read in pieces while they are counted and hashed."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastapi import Request

from memorability_core.errors import MemorabilityError, create_invalid_request_error, create_too_large_error
from memorability_core.store.base import translate_disk_errors

STALL_SECONDS = 60


@dataclass
class Upload:
    name: str
    path: Path
    size: int = 0
    digest: Any = field(default_factory=hashlib.sha256)

    def write(self, data: bytes, limit_bytes: int) -> None:
        self.size += len(data)
        if self.size > limit_bytes:
            raise create_too_large_error(limit_bytes)
        self.digest.update(data)
        with translate_disk_errors(), self.path.open("ab") as file:
            file.write(data)

    @property
    def sha256(self) -> str:
        return self.digest.hexdigest()


async def chunks(request: Request, limit_bytes: int, refusal: MemorabilityError) -> AsyncIterator[bytes]:
    """Raises `refusal` past the limit."""
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise refusal
    stream, seen = request.stream(), 0
    try:
        while chunk := await asyncio.wait_for(anext(stream, b""), STALL_SECONDS):
            if (seen := seen + len(chunk)) > limit_bytes:
                raise refusal
            yield chunk
    except TimeoutError:
        raise create_invalid_request_error(
            f"The upload stalled for {STALL_SECONDS} s. Send it again."
        ) from None
