"""Pages of jobs and of batches, newest first, read from the store's lists."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from memorability_api.context import Context
from memorability_api.job_views import summary_of, view_of
from memorability_core.errors import ErrorCode, MemorabilityError, UnreadableRecordError
from memorability_core.http_bodies import BatchPage, BatchStatus, BatchSummary, JobPage, JobStatus, JobSummary
from memorability_core.jobs.ledger import LISTED, Ledger, outcome_key, pending_key
from memorability_core.jobs.lists import Ended, batch_scope, key_scope, scopes
from memorability_core.jobs.records import ID_PATTERN, Job, State
from memorability_core.store import Store

Listed = tuple[str, State]
MOST_EXAMINED = 1000


class Filter(BaseModel, extra="forbid"):
    limit: int = Field(50, ge=1, le=200)
    before: str | None = Field(None, pattern=ID_PATTERN, description="The `next` of the page before.")
    model: str | None = Field(None, description="A model's name.")
    model_id: str | None = None
    metadata: str | None = Field(
        None, pattern=":", description="`NAME:VALUE`, for one field of the metadata."
    )

    def admits(self, model: str, model_id: str, metadata: dict[str, Any]) -> bool:
        name, _, value = (self.metadata or "").partition(":")
        has_field = name in metadata and value in (metadata[name], json.dumps(metadata[name]))
        return (
            self.model in (None, model)
            and self.model_id in (None, model_id)
            and (has_field or not self.metadata)
        )


class JobFilter(Filter):
    status: JobStatus | None = None
    batch_id: str | None = Field(None, pattern=ID_PATTERN)


class BatchFilter(Filter):
    status: BatchStatus | None = None


def _fill[T](
    store: Store, listed: Iterator[Listed], read: Callable[[Listed], T | None], limit: int
) -> tuple[list[T], str | None]:
    """What `read` keeps, and the id before which to go on. A filter that finds few may give a short page."""
    found: list[T] = []
    ahead, examined = list(islice(listed, 1)), 0
    while ahead:
        some = [*ahead, *islice(listed, max(limit - len(found), min(examined, 50)) - 1)]
        ahead, examined = list(islice(listed, 1)), examined + len(some)
        for entry, kept in zip(some, store.map_reads(read, some), strict=True):
            found += [kept] if kept else []
            if len(found) == limit:
                return found, entry[0] if ahead or entry != some[-1] else None
        if ahead and examined >= MOST_EXAMINED:
            return found, some[-1][0]
    return found, None


def _summary(ledger: Ledger, job: Job, scope: str, state: State) -> JobSummary:
    """No result is read, unless the list disagrees with the store."""
    entry, exists = ledger.lists.key(scope, state, job.id), ledger.store.exists
    if state != "open" and state != "deleted" and not job.unreadable:
        ended = ledger.store.try_read_record(entry, Ended)
        if ended and ended.outcome_bytes == ledger.store.get_size(outcome_key(job.id)):
            return summary_of(job, state, ended.finished_at)
    view = view_of(ledger, job)
    if view.finished_at and not job.unreadable and not exists(pending_key(job.id)) and exists(entry):
        ledger.refile(job)
    return summary_of(job, view.status, view.finished_at, view.progress)


def _running(ledger: Ledger, scope: str, before: str | None) -> Iterator[Listed]:
    """They are few, and may lie anywhere among thousands that wait."""
    for job_id in reversed(ledger.store.list_names("tries")):
        if (not before or job_id < before) and ledger.store.exists(ledger.lists.key(scope, "open", job_id)):
            yield job_id, "open"


def list_of_jobs(service: Context, owner: str | None, asked: JobFilter) -> JobPage:
    ledger, scope = service.ledger, batch_scope(asked.batch_id) if asked.batch_id else key_scope(owner)
    is_hidden = cache(service.batches.is_being_deleted)

    def read(entry: Listed) -> JobSummary | None:
        if (job := ledger.job(entry[0])) is None:
            ledger.lists.remove(entry[0], scopes(owner), [entry[1]])  # Left by a deletion that met a write.
            return None
        if is_hidden(job.batch_id) or not asked.admits(job.model, job.model_id, job.metadata):
            return None
        summary = _summary(ledger, job, scope, entry[1])
        return summary if asked.status in (None, summary.status) else None

    if asked.status == "running":
        listed = _running(ledger, scope, asked.before)
    else:
        states = ("open" if asked.status == "queued" else asked.status,) if asked.status else LISTED
        listed = ledger.lists.newest(scope, states, asked.before)
    jobs, before = _fill(service.store, listed, read, asked.limit)
    return JobPage(jobs=jobs, next=before)


def list_of_batches(service: Context, owner: str | None, asked: BatchFilter) -> BatchPage:
    def read(batch_id: str) -> BatchSummary | None:
        batch = service.batches.readable(batch_id)
        if batch is None or not asked.admits(batch.model, batch.model_id, batch.metadata):
            return None
        try:
            view = service.batches.view(batch)
        except MemorabilityError as error:  # Its items are damaged, or were deleted just now.
            if isinstance(error, UnreadableRecordError) or error.code == ErrorCode.NOT_FOUND:
                return None
            raise
        return BatchSummary(**dict(view)) if asked.status in (None, view.status) else None

    # One that has just ended is still listed as open.
    states: tuple[State, ...] = ("open", "done") if asked.status in (None, "done") else ("open",)
    listed = service.batches.lists.newest(key_scope(owner), states, asked.before)
    batches, before = _fill(service.store, listed, lambda entry: read(entry[0]), asked.limit)
    return BatchPage(batches=batches, next=before)
