"""A job's files: its video, thumbnail, timeline and highlight."""

import base64
import re
from typing import Annotated

import filetype
from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse

from memorability_api.access import OwnJob
from memorability_api.context import Service
from memorability_api.failures import error_response
from memorability_api.job_views import result_of
from memorability_api.openapi import gives
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.export import format_timelines_csv
from memorability_core.jobs.ledger import aligned_key, highlight_key, thumbnail_key, video_key
from memorability_core.store import Store

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"], default_response_class=Response)
Range = Annotated[str, Header(alias="range", description="One run of bytes, as in `bytes=0-1023`.")]
_HEAD_BYTES = 8192
_ANY_PART = gives("*/*", 206)


def _part(header: str, size: int) -> range | None:
    """None asks for all of it, as does anything but one well-formed range."""
    if not (match := re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header.strip().lower())):
        return None
    first, last = (int(digits) if digits else None for digits in match.groups())
    if first is None:
        return None if last is None else range(max(0, size - last), size)
    return (
        None if last is not None and last < first else range(size)[first : last if last is None else last + 1]
    )


def _streamed(store: Store, key: str, range_header: str) -> Response:
    if (size := store.get_size(key)) is None:
        raise MemorabilityError(ErrorCode.NOT_FOUND, "This job has no such file.")
    if (part := _part(range_header, size)) is not None and not part:
        problem = MemorabilityError(ErrorCode.OUT_OF_RANGE, f"The file has {size:,} bytes.")
        return error_response(problem, {"Content-Range": f"bytes */{size}"})
    # Only types that a browser cannot run, whatever was uploaded.
    head = b"".join(store.iter_chunks(key, range(min(size, _HEAD_BYTES))))
    kind = filetype.video_match(head) or filetype.image_match(head)
    headers = {"Accept-Ranges": "bytes", "Content-Disposition": "attachment"}
    headers["Content-Length"] = str(len(part) if part else size)
    if part:
        headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{size}"
    media_type = kind.mime if kind else "application/octet-stream"
    return StreamingResponse(store.iter_chunks(key, part), 206 if part else 200, headers, media_type)


@router.get("/video", **_ANY_PART)
def get_video(
    service: Service,
    job: OwnJob,
    aligned: Annotated[bool, Query(description="For a player: its first picture is at time 0.")] = False,
    range_header: Range = "",
) -> Response:
    """The uploaded file."""
    name = job.task.video_hash
    has_copy = aligned and service.store.exists(aligned_key(name))
    return _streamed(service.store, aligned_key(name) if has_copy else video_key(name), range_header)


@router.get("/thumbnail", **gives("image/jpeg"))
def get_thumbnail(service: Service, job: OwnJob) -> Response:
    """A frame from near the middle of the video."""
    if (jpeg := service.store.get(thumbnail_key(job.task.video_hash))) is None:
        if not (windows := result_of(service.ledger, job).timeline):
            raise MemorabilityError(ErrorCode.NOT_FOUND, "This job has no thumbnail.")
        jpeg = base64.b64decode(windows[len(windows) // 2].thumbnail.partition(",")[2])
    return Response(jpeg, headers={"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg")


@router.get("/timeline.csv", **gives("text/csv"))
def get_timeline(service: Service, job: OwnJob) -> Response:
    """One row a window."""
    if not (result := result_of(service.ledger, job)).timeline:
        raise MemorabilityError(ErrorCode.NOT_FOUND, "This job has no timeline. Revise it, to get one.")
    return Response(format_timelines_csv([result]), media_type="text/csv")


@router.get("/file", **_ANY_PART)
def get_highlight(service: Service, job: OwnJob, range_header: Range = "") -> Response:
    """What a highlight's job wrote."""
    result_of(service.ledger, job)
    return _streamed(service.store, highlight_key(job), range_header)
