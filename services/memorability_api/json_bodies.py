"""Reading a request's JSON within limits. FastAPI would read a body of any size, on the event loop."""

import numpy as np
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError

from memorability_api.failures import from_validation
from memorability_api.uploads import chunks
from memorability_core.errors import ErrorCode, MemorabilityError

MAX_SMALL_BYTES = 1024
MAX_JSON_BYTES = 1024**2
MAX_VALUES = 2000
VALUES_AN_ITEM = 20  # For a body that lists a batch's items.
_CHUNK_BYTES = 1024**2


def count_values(data: bytes) -> int:
    """Parsing costs by the value, not by the byte. An empty list or object counts twice."""
    plain = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, in_text = 1, False
    for start in range(0, len(plain), _CHUNK_BYTES):
        chunk = plain[start : start + _CHUNK_BYTES]
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_text
        count += int(
            np.count_nonzero(((chunk == ord(",")) | (chunk == ord("[")) | (chunk == ord("{"))) & ~quoted)
        )
        in_text = bool(quoted[-1])
    return count


async def _read_whole(request: Request, limit_bytes: int) -> list[bytes]:
    refusal = MemorabilityError(ErrorCode.TOO_LARGE, f"This request takes at most {limit_bytes:,} bytes.")
    return [chunk async for chunk in chunks(request, limit_bytes, refusal)]


async def read_small(request: Request) -> None:
    await _read_whole(request, MAX_SMALL_BYTES)


def _parse[M: BaseModel](parts: list[bytes], body: type[M], most_items: int) -> M:
    data, most_values = b"".join(parts), MAX_VALUES + VALUES_AN_ITEM * most_items
    if len(data) > most_values and count_values(data) > most_values:
        items = f"{most_items:,} items (MEMORABILITY_MAX_BATCH_FILES), and at most " if most_items else ""
        raise MemorabilityError(
            ErrorCode.TOO_LARGE, f"This request takes at most {items}{most_values:,} JSON values."
        )
    try:
        return body.model_validate_json(data)
    except ValidationError as error:
        raise from_validation(error) from None


async def read_json[M: BaseModel](
    request: Request, body: type[M], limit_bytes: int = MAX_SMALL_BYTES, most_items: int = 0
) -> M:
    return await run_in_threadpool(_parse, await _read_whole(request, limit_bytes), body, most_items)
