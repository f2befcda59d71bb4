"""Whose request this is, and the jobs, batches and studies that it may name. Another's are not found."""

from typing import Annotated

from fastapi import Depends, Request

from memorability_api.batch_records import Batch, no_batch
from memorability_api.context import Context, Id, Service
from memorability_api.guard import Caller
from memorability_api.job_views import no_job
from memorability_api.studies import no_study
from memorability_core.jobs.records import Job
from memorability_study.records import Study


async def _caller(request: Request) -> Caller:
    return request.scope["caller"]


Who = Annotated[Caller, Depends(_caller)]


def find_job(service: Context, caller: Caller, job_id: str) -> Job:
    job = service.ledger.job(job_id)
    if job is None or not caller.sees(job.owner) or service.batches.is_being_deleted(job.batch_id):
        raise no_job()
    return job


def find_batch(service: Context, caller: Caller, batch_id: str) -> Batch:
    if not caller.sees((batch := service.batches.get(batch_id)).owner):
        raise no_batch()
    return batch


def _own_job(service: Service, caller: Who, job_id: Id) -> Job:
    return find_job(service, caller, job_id)


def _own_batch(service: Service, caller: Who, batch_id: Id) -> Batch:
    return find_batch(service, caller, batch_id)


def _own_study(service: Service, caller: Who, study_id: Id) -> Study:
    if not caller.sees((study := service.studies.get(study_id)).owner):
        raise no_study()
    return study


OwnJob = Annotated[Job, Depends(_own_job)]
OwnBatch = Annotated[Batch, Depends(_own_batch)]
OwnStudy = Annotated[Study, Depends(_own_study)]
