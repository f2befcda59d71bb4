"""/v1/jobs: submit one video, poll, list, cancel and delete."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from memorability_api.access import OwnJob, Who, find_batch, find_job
from memorability_api.context import Context, Service
from memorability_api.forms import FormOptions, MultipartForm, scratch_space
from memorability_api.guard import Caller
from memorability_api.idempotency import IdempotencyKey, Once, taken_back
from memorability_api.job_answers import ACCEPTED, Answer, preference
from memorability_api.job_views import no_job, view_of
from memorability_api.openapi import FormFile, takes
from memorability_api.pages import JobFilter, list_of_jobs
from memorability_core.errors import create_empty_file_error, create_invalid_request_error
from memorability_core.files.captions import normalize_caption
from memorability_core.http_bodies import JobPage, JobView, ModelView
from memorability_core.jobs.records import Job
from memorability_core.tasks import MAX_HEATMAP_SECONDS, Task

router = APIRouter(prefix="/v1", tags=["jobs"])
UploadKey = Annotated[str, Path(description="The upload's `Idempotency-Key`.")]


class JobForm(FormOptions):
    file: FormFile = Field(default_factory=bytes, description="A video or a still.")
    caption: str | None = Field(None, description="One sentence on what the video shows.")
    heatmap: float | None = Field(
        None, ge=0, le=MAX_HEATMAP_SECONDS, description="Map the frame at this second."
    )


def _submit(service: Context, once: IdempotencyKey, form: MultipartForm, is_lenient: bool) -> Job:
    options, upload = form.options(JobForm), form.files[0] if form.files else None
    if upload and not upload.size and not is_lenient:
        raise create_empty_file_error()
    task = Task(
        sha256=upload.sha256 if upload else None,
        caption=normalize_caption(options.caption),
        timeline=options.timeline,
        heatmap_seconds=options.heatmap,
        owner=once.owner,
    )
    if not upload and not task.caption:
        raise create_invalid_request_error(
            "Add the video as the field `file`, as in `curl -F file=@clip.mp4`."
        )
    (bundle := service.bundle(options.model, options.model_id)).validate_task(task)
    name, metadata, ledger = upload.name if upload else "caption", options.read_metadata(), service.ledger
    job_id = once.claim(f"{task.sha256} {options.model_dump_json()} {name}")
    job = ledger.job(job_id) or Job(
        id=job_id,
        video=name,
        task=task,
        model=bundle.manifest.name,
        model_id=bundle.id,
        precision=service.settings.precision,
        metadata=metadata,
        calls_back=bool(service.courier),
    )
    ledger.submit(job, upload.path if upload else None)
    if (claim := once.read()) and claim.withdrawn:  # While the video was being stored.
        ledger.delete(job)
        raise taken_back()
    return job


@router.post("/jobs", **ACCEPTED, openapi_extra=takes(JobForm, "multipart/form-data"))
async def submit_job(service: Service, request: Request, once: Once, answer: Answer) -> Response:
    """Score a video, a still or a caption. With `Prefer: handling=lenient`, an empty file is a failed job."""
    await run_in_threadpool(once.check_room, lambda: service.check_room(once.owner, bulk=False))
    async with scratch_space() as scratch:
        form = MultipartForm(service.store, scratch, service.settings.max_upload_bytes, most_files=1)
        await form.read(request, JobForm)
        is_lenient = preference(answer.prefer, "handling") == "lenient"
        job = await run_in_threadpool(_submit, service, once, form, is_lenient)
    return await answer.accepted(job)


def _list_idempotency_keys(service: Context, caller: Caller, text: str) -> list[IdempotencyKey]:
    """The main key also finds an upload that was sent with no API key."""
    namespaces = [False] if caller.owner else [False, True]
    return [IdempotencyKey(service.store, caller.owner, text, is_anonymous=each) for each in namespaces]


@router.get("/uploads/{key}")
def get_upload(service: Service, caller: Who, key: UploadKey) -> JobView:
    """The job that an upload became, for a sender who never got the answer."""
    for once in _list_idempotency_keys(service, caller, key):
        if (claim := once.read()) and claim.chosen_id:
            return view_of(service.ledger, find_job(service, caller, claim.chosen_id))
    raise no_job()


@router.delete("/uploads/{key}", status_code=204)
def withdraw_upload(service: Service, caller: Who, key: UploadKey) -> None:
    """Take an upload back, whether or not it has become a job. Nothing of it is kept."""
    for once in _list_idempotency_keys(service, caller, key):
        if (job_id := once.withdraw()) and (job := service.ledger.job(job_id)):
            service.ledger.delete(job)


@router.get("/jobs")
def list_jobs(service: Service, caller: Who, asked: Annotated[JobFilter, Query()]) -> JobPage:
    """Jobs, newest first. Go on until `next` is null: a page may be short."""
    if asked.batch_id:
        find_batch(service, caller, asked.batch_id)
    return list_of_jobs(service, caller.owner, asked)


@router.get("/jobs/{job_id}", response_model=JobView)
async def get_job(job: OwnJob, answer: Answer) -> Response:
    """A job's status and progress, with its result or error once it has ended."""
    return await answer.found(job)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(service: Service, job: OwnJob, once: Once) -> JobView:
    """Cancel a job, even while it runs. One that has ended stays as it is."""
    once.claim()
    service.ledger.cancel(job)
    return view_of(service.ledger, job)


@router.delete("/jobs/{job_id}", status_code=204)
def delete_job(service: Service, job: OwnJob) -> None:
    """Delete a job and those that followed it up, with the video and features that nothing else uses."""
    service.ledger.delete(job)
    if job.batch_id:
        service.batch_orders.erase_deleted(job.batch_id, job)


@router.get("/models")
def list_models(service: Service) -> list[ModelView]:
    """The bundles served. The first is the default, and a name alone chooses the first of that name."""
    return [ModelView.from_bundle(bundle) for bundle in service.bundles.values()]
