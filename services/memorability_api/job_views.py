"""A job as clients see it."""

from datetime import datetime

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.http_bodies import (
    CANCELLED_ERROR,
    NOT_FINISHED_ERROR,
    JobStatus,
    JobSummary,
    JobView,
    Progress,
)
from memorability_core.jobs.ledger import Ledger
from memorability_core.jobs.records import Job, Outcome, Tries, created_at
from memorability_core.results import Result

EXTRACTED = 0.99  # Of a job's time. Scoring takes milliseconds.


def no_job() -> MemorabilityError:
    return MemorabilityError(ErrorCode.NOT_FOUND, "There is no job with this id; it may have been deleted.")


def summary_of(
    job: Job, status: JobStatus, finished_at: datetime | None, progress: Progress | None = None
) -> JobSummary:
    return JobSummary(
        id=job.id,
        status=status,
        video=job.video,
        caption=job.task.caption,
        model=job.model,
        model_id=job.model_id,
        batch_id=job.batch_id,
        owner=job.owner,
        metadata=job.metadata,
        created_at=created_at(job.id),
        finished_at=finished_at,
        progress=progress,
    )


def _progress(ledger: Ledger, job: Job, tries: Tries) -> Progress:
    if tries.is_extracted:
        return Progress(stage="score", fraction=EXTRACTED)
    return Progress(stage="extract", fraction=round(EXTRACTED * ledger.broker.queues.progress(job.id), 3))


def _outcome(ledger: Ledger, job: Job) -> Outcome | None:
    if job.unreadable:
        return Outcome(status="failed", finished_at=created_at(job.id), error=job.unreadable)
    return ledger.outcome(job.id)


def view_of(ledger: Ledger, job: Job) -> JobView:
    tries = ledger.tries(job.id)  # Read first: it is removed after the outcome is written.
    if outcome := _outcome(ledger, job):
        summary = summary_of(job, outcome.status, outcome.finished_at)
        return JobView(**dict(summary), result=outcome.result, error=outcome.error)
    if tries.has_begun:
        return JobView(**dict(summary_of(job, "running", None, _progress(ledger, job, tries))))
    return JobView(**dict(summary_of(job, "queued", None)))


def result_of(ledger: Ledger, job: Job) -> Result:
    """Raises why there is none."""
    if (outcome := _outcome(ledger, job)) and outcome.result:
        return outcome.result
    error = outcome.error or CANCELLED_ERROR if outcome else NOT_FINISHED_ERROR
    raise MemorabilityError(
        ErrorCode.INVALID_REQUEST if outcome else ErrorCode.NOT_FINISHED,
        f"This job has no result. {error.message}",
    )
