"""Bringing a store of format 1 or 2 up to date, once. It had no lists, and each batch was a single record."""

import logging
from contextlib import suppress
from functools import partial

from pydantic import BaseModel, Field, ValidationError

from memorability_api.batch_records import BatchJob, batch_key, describe, write_shards
from memorability_api.batches import Batches
from memorability_core.errors import ErrorCode, MemorabilityError, UnreadableRecordError
from memorability_core.jobs.ledger import Ledger, job_key, stopped_key
from memorability_core.jobs.lists import ALL, batch_scope, scopes
from memorability_core.versioning import VersionedRecord

log = logging.getLogger(__name__)
LAYOUT = "layout.json"  # Without it, the lists are made again.


class _WholeBatch(BaseModel):
    entries: list[BatchJob] = Field(min_length=1)


def upgrade(ledger: Ledger, batches: Batches) -> None:
    """Safe to cut short, and to repeat."""
    store = ledger.store
    try:
        if store.read_record(LAYOUT, VersionedRecord):
            return
    except UnreadableRecordError as error:
        if error.code == ErrorCode.NEWER_FORMAT:
            raise
    if job_ids := ledger.job_ids():
        log.info("Listing the store's %d jobs. This is done once.", len(job_ids))
    try:
        store.map_reads(partial(_list_job, ledger), job_ids)
        for batch_id in batches.ids():
            marks = [name for name in store.list_names(f"batches/{batch_id}") if "." in name]
            _split(ledger, batch_id, marks)
            if batch := batches.readable(batch_id):
                store.map_reads(store.delete, [f"batches/{batch_id}/{mark}" for mark in marks])
                if not store.exists(batches.lists.key(ALL, "done", batch_id)):
                    batches.lists.add(batch_id, scopes(batch.owner), "open")
        store.put(LAYOUT, VersionedRecord().to_bytes())
    except MemorabilityError as error:
        if error.code != ErrorCode.STORAGE_FULL:
            raise
        log.error(
            "The store is too full to upgrade, so older batches cannot be read. Make room, and restart."
        )


def _list_job(ledger: Ledger, job_id: str) -> None:
    if job := ledger.job(job_id):
        ledger.refile(job)


def _split(ledger: Ledger, batch_id: str, marks: list[str]) -> None:
    """Marks, named `JOB.STATE`, told how far each item was."""
    store = ledger.store
    with suppress(ValidationError, UnreadableRecordError):  # Split already, or damaged.
        whole = _WholeBatch.model_validate_json(store.get(batch_key(batch_id)) or b"")
        cancelled, deleted = (
            {mark.removesuffix(end) for mark in marks if mark.endswith(end)}
            for end in (".cancelled", ".deleted")
        )
        for job_id in deleted:
            ledger.lists.add(job_id, [batch_scope(batch_id)], "deleted")
        # An item that was cancelled before its upload was cancelled with its batch.
        if not all(store.exists(job_key(job_id)) for job_id in cancelled - deleted):
            store.put(stopped_key(batch_id), b"")
        batch_jobs = [each.model_copy(update={"place": place}) for place, each in enumerate(whole.entries)]
        write_shards(store, batch := describe(batch_id, batch_jobs), batch_jobs)
        store.put(batch_key(batch_id), batch.to_bytes())
