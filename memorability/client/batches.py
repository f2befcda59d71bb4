"""Batch submission: create the batch, upload the missing videos, poll its status and download the results."""

import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from memorability.client.transport import HttpTransport
from memorability_core.errors import ErrorCode, ErrorInfo, MemorabilityError
from memorability_core.files.input_file import InputFile
from memorability_core.files.inputs import LocalInput
from memorability_core.files.outputs import write_output
from memorability_core.hashing import hash_text
from memorability_core.http_bodies import BatchItem, BatchRequest, BatchView
from memorability_core.progress_bar import show_progress_bar, stderr
from memorability_core.results import Failure, Result
from memorability_core.versioning import VersionedRecord

MAX_CONCURRENT_UPLOADS = 4
_PER_FILE_ERROR_CODES = (ErrorCode.UNREADABLE_FILE, ErrorCode.TOO_LARGE, ErrorCode.INVALID_REQUEST)


class BatchResumeState(VersionedRecord, frozen=True):
    """State that lets a repeated command resume its batch.

    `idempotency_key` is saved before the batch is created, so resuming works even if the response containing
    `batch_id` was lost.
    """

    request_hash: str
    idempotency_key: str = ""
    batch_id: str | None = None


def _create_or_resume_batch(
    transport: HttpTransport, request: BatchRequest, resume_state_path: Path | None
) -> BatchView:
    """Resume the batch saved at `resume_state_path` if it matches `request`, or else create a batch.

    No state is read or written if `resume_state_path` is None.
    """
    if resume_state_path is None:
        return transport.create_batch(request)
    request_hash = hash_text("batch", request.model_dump_json(exclude_defaults=True))
    resume_state = BatchResumeState(request_hash=request_hash, idempotency_key=secrets.token_hex(16))
    with suppress(FileNotFoundError, ValidationError):
        saved_state = BatchResumeState.model_validate_json(resume_state_path.read_bytes())
        if saved_state.request_hash == request_hash:
            try:
                if saved_state.batch_id:
                    return transport.get_batch(saved_state.batch_id)
                resume_state = saved_state
            except MemorabilityError as error:
                if error.code != ErrorCode.NOT_FOUND:
                    raise
    write_output(resume_state_path, resume_state.to_bytes())
    try:
        batch = transport.create_batch(request, resume_state.idempotency_key)
    except MemorabilityError as error:
        if error.code != ErrorCode.UNAVAILABLE:
            resume_state_path.unlink()
        raise
    write_output(resume_state_path, resume_state.model_copy(update={"batch_id": batch.id}).to_bytes())
    return batch


def _create_batch_item(local_input: LocalInput) -> BatchItem | Failure:
    """Return the batch item for `local_input`, or a `Failure` if its file cannot be read."""
    if local_input.path is None:
        return BatchItem(video=local_input.name, caption=local_input.caption)
    try:
        with InputFile(local_input.path) as file:
            return BatchItem(
                video=local_input.name, sha256=file.sha256, size=file.size, caption=local_input.caption
            )
    except MemorabilityError as error:
        return Failure(video=local_input.name, error=error.info)


def _upload_videos(
    transport: HttpTransport,
    batch_id: str,
    missing_hashes: list[str],
    paths_by_hash: dict[str, Path],
    update_progress: Callable[[int], object],
) -> dict[str, ErrorInfo]:
    """Upload the videos in `missing_hashes` concurrently, and return the per-file errors by SHA-256 hash.

    Any error whose code is not in `_PER_FILE_ERROR_CODES` is raised.
    """
    upload_errors = {}

    def upload_video(sha256: str) -> None:
        try:
            transport.upload_video(batch_id, sha256, paths_by_hash[sha256])
        except MemorabilityError as error:
            if error.code not in _PER_FILE_ERROR_CODES:
                raise
            upload_errors[sha256] = error.info

    executor = ThreadPoolExecutor(MAX_CONCURRENT_UPLOADS)
    try:
        for _ in executor.map(upload_video, missing_hashes):
            update_progress(1)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    return upload_errors


def run_batch(
    transport: HttpTransport,
    inputs: Sequence[LocalInput],
    resume_state_path: Path | None = None,
    **options: Any,
) -> tuple[str | None, list[Result | Failure]]:
    """Score `inputs` as one batch, and return the batch ID and one outcome per input, in order.

    The batch ID is None if no input is readable. `resume_state_path` stores the `BatchResumeState`, and
    `options` are fields of `BatchRequest`.
    """
    items_or_failures = []
    with show_progress_bar("Reading", len(inputs)) as update_progress:
        for local_input in inputs:
            items_or_failures.append(_create_batch_item(local_input))
            update_progress(1)
    batch_items = [item for item in items_or_failures if isinstance(item, BatchItem)]
    if not batch_items:
        return None, [item for item in items_or_failures if isinstance(item, Failure)]
    batch = _create_or_resume_batch(transport, BatchRequest(items=batch_items, **options), resume_state_path)
    stderr.print(f"Batch {batch.id}: {batch.total} items, {len(batch.missing)} to upload.")
    paths_by_hash = {
        item.sha256: local_input.path
        for item, local_input in zip(items_or_failures, inputs, strict=True)
        if isinstance(item, BatchItem) and item.sha256 and local_input.path
    }
    with show_progress_bar("Uploading", len(batch.missing)) as update_progress:
        upload_errors = _upload_videos(transport, batch.id, batch.missing, paths_by_hash, update_progress)
    stderr.print("The service has the videos, and will score them even if you leave now.")
    finished_count = 0
    with show_progress_bar("Scoring", len(batch_items)) as update_progress:
        while (
            remaining_count := sum(item.sha256 not in upload_errors for item in batch_items) - finished_count
        ) > 0:
            time.sleep(min(3, 0.2 + remaining_count / 50))
            batch = transport.get_batch(batch.id)
            update_progress(batch.done + batch.failed + batch.cancelled - finished_count)
            finished_count = batch.done + batch.failed + batch.cancelled
            # A video that was already stored may have been deleted before its job started.
            if missing_hashes := [sha256 for sha256 in batch.missing if sha256 not in upload_errors]:
                upload_errors |= _upload_videos(
                    transport, batch.id, missing_hashes, paths_by_hash, lambda count: None
                )
    batch_outcomes = iter(transport.download_batch_results(batch.id))

    def get_next_outcome(item: BatchItem) -> Result | Failure:
        batch_outcome = next(batch_outcomes)
        if item.sha256 in upload_errors:
            return Failure(video=item.video, error=upload_errors[item.sha256])
        # The service does not retain the video name of a deleted job.
        return batch_outcome.model_copy(update={"video": item.video})

    return batch.id, [
        get_next_outcome(item) if isinstance(item, BatchItem) else item for item in items_or_failures
    ]
