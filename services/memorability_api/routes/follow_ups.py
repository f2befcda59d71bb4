"""Jobs on the video of an earlier one, with no second upload: revisions, heat maps and highlights."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from memorability_api.access import OwnJob, find_job
from memorability_api.context import Service
from memorability_api.idempotency import IdempotencyKey, Once
from memorability_api.job_answers import ACCEPTED, Answer, JobAnswer
from memorability_api.job_views import no_job, result_of
from memorability_api.json_bodies import MAX_JSON_BYTES, read_json
from memorability_api.openapi import takes
from memorability_core.errors import create_invalid_request_error
from memorability_core.files.captions import normalize_caption
from memorability_core.highlights import HighlightOptions, choose_highlight
from memorability_core.jobs.records import Job
from memorability_core.tasks import MAX_HEATMAP_SECONDS, Task

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])


class Revision(BaseModel, frozen=True, extra="forbid"):
    caption: str | None = Field(None, description="Empty for none. Left out, it stays.")
    timeline: bool | None = Field(None, description="Left out, it stays.")


async def _follow(
    earlier: Job, make_task: Callable[[], Task], once: IdempotencyKey, answer: JobAnswer
) -> Response:
    """The new job has the earlier one's model, owner and metadata."""
    service, ledger = answer.service, answer.service.ledger

    def submit() -> Job:
        once.check_room(lambda: service.check_room(earlier.owner, bulk=False))
        if earlier.task.playable or earlier.task.highlight or earlier.unreadable:
            raise create_invalid_request_error("This job scored nothing. Name the one that scored the video.")
        task, parent = make_task().model_copy(update={"owner": earlier.owner}), earlier
        service.stored_bundle(earlier.model_id).validate_task(task)
        job = Job(
            id=once.claim(task.model_dump_json()),
            video=earlier.video,
            task=task,
            model=earlier.model,
            model_id=earlier.model_id,
            parent_id=earlier.id,
            precision=service.settings.precision,
            metadata=earlier.metadata,
            calls_back=bool(service.courier),
        )
        if not job.is_errand:  # Every revision hangs on the job that uploaded the video.
            while parent.parent_id:
                parent = find_job(service, answer.caller, parent.parent_id)
            job = job.model_copy(update={"parent_id": parent.id})
        ledger.submit(job)
        if not ledger.job(parent.id):  # Deleted meanwhile, before it could know of this one.
            ledger.delete(job)
            raise no_job()
        return job

    return await answer.accepted(await run_in_threadpool(submit))


@router.post("/revise", **ACCEPTED, openapi_extra=takes(Revision))
async def revise_job(job: OwnJob, request: Request, once: Once, answer: Answer) -> Response:
    """Score the video again with another caption, or with a timeline. The library then shows that."""
    asked = await read_json(request, Revision, MAX_JSON_BYTES)

    def make_task() -> Task:
        caption = job.task.caption if asked.caption is None else normalize_caption(asked.caption)
        timeline = job.task.timeline if asked.timeline is None else asked.timeline
        return Task(sha256=job.task.sha256, caption=caption, timeline=timeline)

    return await _follow(job, make_task, once, answer)


@router.post("/heatmap", **ACCEPTED)
async def request_heatmap(
    job: OwnJob, seconds: Annotated[float, Query(ge=0, le=MAX_HEATMAP_SECONDS)], once: Once, answer: Answer
) -> Response:
    """Start a job that maps one frame of this job's video, with this job's model."""
    task = Task(sha256=job.task.sha256, caption=job.task.caption, heatmap_seconds=seconds)
    return await _follow(job, lambda: task, once, answer)


@router.post("/highlight", **ACCEPTED, openapi_extra=takes(HighlightOptions))
async def request_highlight(
    service: Service, job: OwnJob, request: Request, once: Once, answer: Answer
) -> Response:
    """Start a job that writes the best frame or seconds of this job's timeline. GET its `file` afterwards."""
    options = await read_json(request, HighlightOptions)

    def make_task() -> Task:
        choose_highlight(result_of(service.ledger, job), options)  # To refuse at once.
        return Task(sha256=job.task.sha256, highlight=options)

    return await _follow(job, make_task, once, answer)
