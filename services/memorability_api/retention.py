"""Deleting what has outlived the retention time. What cannot be read or deleted holds up nothing else."""

from datetime import datetime, timedelta
from functools import partial

from memorability_api.batch_records import read_items
from memorability_api.context import Context
from memorability_api.idempotency import forget_old_keys
from memorability_core.jobs.chores import survive
from memorability_core.jobs.ledger import job_key
from memorability_core.jobs.records import created_at, now


def finish_deletions(service: Context) -> None:
    """A crash or a full store may have left a deleted job's name in its batch's items."""
    for batch_id in service.batches.ids():
        service.batch_orders.erase_deleted(batch_id)


def sweep(service: Context) -> None:
    service.store.delete_stale_temporary_files()
    forget_old_keys(service.store)
    if service.settings.retention_days is None:
        return
    cutoff = now() - timedelta(days=service.settings.retention_days)
    for study_id in service.studies.ids():
        survive(partial(_expire_clips, service, study_id, cutoff))
    # What a callback has yet to report stays until it has.
    unreported = {name.partition("-")[2] for name in service.store.list_names("callbacks") if service.courier}
    for batch_id in service.batches.ids():
        if created_at(batch_id) < cutoff and batch_id not in unreported:
            survive(partial(_expire_batch, service, batch_id, cutoff, unreported))
    kept = set(service.batches.ids())
    for job_id in service.ledger.job_ids():
        if created_at(job_id) >= cutoff:
            break
        job = service.ledger.job(job_id)
        if job and job.batch_id not in kept and _has_expired(service, job_id, cutoff, unreported):
            survive(partial(service.ledger.delete, job))


def _has_expired(service: Context, job_id: str, cutoff: datetime, unreported: set[str]) -> bool:
    outcome = None if job_id in unreported else service.ledger.outcome(job_id)
    return outcome is not None and outcome.finished_at < cutoff


def _expire_clips(service: Context, study_id: str, cutoff: datetime) -> None:
    """Answers cost money and cannot be computed again, so only the owner deletes them."""
    study = service.studies.get(study_id)
    if (closed_at := service.studies.controls(study).closed_at) and closed_at < cutoff:
        service.studies.delete_clips(study)


def _expire_batch(service: Context, batch_id: str, cutoff: datetime, unreported: set[str]) -> None:
    """A batch goes whole, so that its first results are still there when its last job ends."""
    batch = service.batches.get(batch_id)
    if service.batches.view(batch).status == "running":
        return
    ids = (each.job.id for each in read_items(service.store, batch))
    if all(
        _has_expired(service, each, cutoff, unreported) for each in ids if service.store.exists(job_key(each))
    ):
        service.batch_orders.delete(batch.id, batch.owner)
