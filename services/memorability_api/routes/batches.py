"""/v1/batches: a test set and its progress."""

from itertools import islice
from pathlib import Path as FilePath
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field, ValidationError

from memorability_api.access import OwnBatch, Who, find_batch
from memorability_api.context import Context, Id, Service
from memorability_api.failures import from_validation
from memorability_api.forms import MAX_TEXT_BYTES, FormOptions, MultipartForm, scratch_space, too_many_items
from memorability_api.idempotency import IdempotencyKey, Once
from memorability_api.json_bodies import read_json
from memorability_api.openapi import BINARY, gives, takes
from memorability_api.pages import BatchFilter, list_of_batches
from memorability_api.uploads import Upload, chunks
from memorability_core.errors import (
    ErrorCode,
    MemorabilityError,
    UnreadableRecordError,
    create_invalid_request_error,
    create_too_large_error,
)
from memorability_core.export import to_csv, to_json_lines
from memorability_core.files.captions import MAX_CAPTIONS, match_captions, parse_captions
from memorability_core.http_bodies import SHA256_PATTERN, BatchItem, BatchPage, BatchRequest, BatchView

router = APIRouter(prefix="/v1/batches", tags=["batches"])
_CELLS_AN_ITEM = 50


class BatchForm(FormOptions):
    captions: str = Field("", description="A captions file.")


def _from_form(form: MultipartForm, most_items: int) -> BatchRequest:
    options, names = form.options(BatchForm), [upload.name for upload in form.files]
    text = options.captions.removeprefix("\ufeff")
    most_lines, most_cells = MAX_CAPTIONS * most_items, _CELLS_AN_ITEM * most_items
    if max(map(text.count, "\n\r")) > most_lines or max(map(text.count, "\t,;|")) > most_cells:
        raise MemorabilityError(
            ErrorCode.TOO_LARGE,
            f"The captions file takes at most {most_lines:,} lines, and {most_cells:,} of each separator.",
        )
    captions = match_captions(parse_captions(text, "captions"), names, "captions") if text else {}
    items = [
        BatchItem(video=u.name, sha256=u.sha256, size=u.size, caption=captions.get(u.name))
        for u in form.files
    ]
    chosen = options.model_dump(include={"model", "model_id", "timeline"})
    try:
        return BatchRequest(items=items, metadata=options.read_metadata(), **chosen)
    except ValidationError as error:
        raise from_validation(error) from error


def _check_room(service: Context, once: IdempotencyKey) -> None:
    starting = sum(order.jobs for order in service.batch_orders.orders.open() if order.owner == once.owner)
    once.check_room(lambda: service.check_room(once.owner, bulk=True, starting=starting))


def _create(
    service: Context, once: IdempotencyKey, asked: BatchRequest, uploads: dict[str, FilePath]
) -> BatchView:
    if len(asked.items) > service.settings.max_batch_files:
        raise too_many_items(service.settings.max_batch_files)
    bundle = service.bundle(asked.model, asked.model_id)
    batch_id = once.claim(asked.model_dump_json())
    # A hash can be guessed, so it stands in for a stored video only with an API key.
    reuses_videos = not once.is_anonymous
    batch = service.batch_orders.create(batch_id, asked, bundle, once.owner, uploads, reuses_videos)
    return service.batches.view(batch)


@router.post("", status_code=202, openapi_extra=takes(BatchRequest))
async def create_batch(service: Service, request: Request, response: Response, once: Once) -> BatchView:
    """List the files, and then PUT those that the answer calls missing.

    A small set can also come as multipart/form-data: each video as `file`, and a file of `captions`.
    """
    await run_in_threadpool(_check_room, service, once)
    most_items = service.settings.max_batch_files
    async with scratch_space() as scratch:
        if request.headers.get("content-type", "").lower().startswith("application/json"):
            asked, files = await read_json(request, BatchRequest, MAX_TEXT_BYTES, most_items), []
        else:
            form = MultipartForm(service.store, scratch, service.settings.max_upload_bytes, most_items)
            await form.read(request, BatchForm)
            asked, files = await run_in_threadpool(_from_form, form, most_items), form.files
        view = await run_in_threadpool(
            lambda: _create(service, once, asked, {u.sha256: u.path for u in files})
        )
    response.headers["Location"] = f"/v1/batches/{view.id}"
    return view


@router.get("")
def list_batches(service: Service, caller: Who, asked: Annotated[BatchFilter, Query()]) -> BatchPage:
    """Batches, newest first. Go on until `next` is null: a page may be short."""
    return list_of_batches(service, caller.owner, asked)


@router.put(
    "/{batch_id}/videos/{sha256}",
    status_code=204,
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/octet-stream": {"schema": BINARY}}}
    },
)
async def put_video(
    service: Service, request: Request, batch: OwnBatch, sha256: Annotated[str, Path(pattern=SHA256_PATTERN)]
) -> None:
    """Upload one missing video, which starts its jobs. Safe to repeat."""
    if not (jobs := await run_in_threadpool(service.batch_orders.jobs_for, batch, sha256)):
        raise MemorabilityError(ErrorCode.NOT_FOUND, "The batch lists no video with this SHA-256.")
    await run_in_threadpool(service.check_room, batch.owner, bulk=True)
    limit = service.settings.max_upload_bytes
    async with scratch_space() as scratch:
        upload = Upload(
            sha256, await run_in_threadpool(scratch.enter_context, service.store.create_temporary_file())
        )
        async for chunk in chunks(request, limit, create_too_large_error(limit)):
            await run_in_threadpool(upload.write, chunk, limit)
        if upload.sha256 != sha256:
            raise create_invalid_request_error(
                "The bytes do not have this SHA-256. Did the file change? Submit it again."
            )
        await run_in_threadpool(service.batch_orders.start, batch, jobs, upload.path)


@router.get("/{batch_id}")
def get_batch(service: Service, batch: OwnBatch) -> BatchView:
    """A batch's progress."""
    return service.batches.view(batch)


@router.get("/{batch_id}/results.csv", **gives("text/csv"))
def get_csv(service: Service, batch: OwnBatch) -> Response:
    """One row an item, in the order given."""
    return Response(to_csv(outcome for _, outcome in service.batches.outcomes(batch)), media_type="text/csv")


@router.get("/{batch_id}/results.jsonl", **gives("application/jsonl"))
def get_json_lines(service: Service, batch: OwnBatch) -> Response:
    """One line an item, as `score --json` prints it, with any timeline."""
    lines = (to_json_lines([outcome]) for _, outcome in service.batches.outcomes(batch))
    return StreamingResponse(iter(lambda: "".join(islice(lines, 64)), ""), media_type="application/jsonl")


@router.post("/{batch_id}/cancel")
def cancel_batch(service: Service, batch: OwnBatch, once: Once) -> BatchView:
    """Cancel every item that has not ended."""
    once.claim()
    service.batch_orders.cancel(batch)
    return service.batches.view(batch)


@router.delete("/{batch_id}", status_code=204)
def delete_batch(service: Service, caller: Who, batch_id: Id) -> None:
    """Delete a batch and its jobs."""
    try:
        owner = find_batch(service, caller, batch_id).owner
    except UnreadableRecordError:
        if owner := caller.owner:  # Whose it is cannot be told.
            raise
    service.batch_orders.delete(batch_id, owner)
