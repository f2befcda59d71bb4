"""/v1/studies: what a study's owner can do."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from memorability_api.access import OwnStudy, Who, find_batch
from memorability_api.context import Context, Service
from memorability_api.forms import MAX_TEXT_BYTES
from memorability_api.idempotency import Once
from memorability_api.json_bodies import read_json
from memorability_api.openapi import gives, takes
from memorability_core.errors import UnreadableRecordError
from memorability_core.jobs.records import now
from memorability_study.http_bodies import PARTICIPANT_PATTERN, Report, StudyChange, StudyRequest, StudyView
from memorability_study.labels import compute_labels, format_labels_csv
from memorability_study.records import Study
from memorability_study.report import build_report
from memorability_study.trials import Trial, format_trials_csv

router = APIRouter(prefix="/v1/studies", tags=["studies"])


@router.post("", status_code=202, openapi_extra=takes(StudyRequest))
async def create_study(
    service: Service, caller: Who, request: Request, response: Response, once: Once
) -> StudyView:
    """Make a study of a finished batch, which can then be deleted. It opens once its clips are prepared."""
    asked = await read_json(request, StudyRequest, MAX_TEXT_BYTES, service.settings.max_batch_files)

    def create() -> StudyView:
        batch = find_batch(service, caller, asked.batch_id)
        once.check_room(lambda: service.check_room(batch.owner, bulk=True))
        once.claim(asked.model_dump_json())
        return service.studies.view(service.studies.create(asked, batch))

    view = await run_in_threadpool(create)
    response.headers["Location"] = f"/v1/studies/{view.id}"
    return view


@router.get("")
def list_studies(service: Service, caller: Who) -> list[StudyView]:
    """Every study, newest first."""
    views = []
    for study_id in reversed(service.studies.ids()):
        with suppress(UnreadableRecordError):
            if caller.sees((study := service.studies.get(study_id)).owner):
                views.append(service.studies.view(study))
    return views


@router.get("/{study_id}")
def get_study(service: Service, study: OwnStudy) -> StudyView:
    """A study's plan, and whether it is open."""
    return service.studies.view(study)


@router.patch("/{study_id}", openapi_extra=takes(StudyChange))
async def change_study(service: Service, request: Request, study: OwnStudy) -> StudyView:
    """Close a study, open it again, or change how many may enrol."""
    await run_in_threadpool(service.studies.change, study, await read_json(request, StudyChange))
    return await run_in_threadpool(service.studies.view, study)


@router.delete("/{study_id}", status_code=204)
def delete_study(service: Service, study: OwnStudy) -> None:
    """Delete a study with its clips, participants and answers."""
    service.studies.delete(study)


@router.delete("/{study_id}/participants/{participant_id}", status_code=204)
def delete_participant(
    service: Service, study: OwnStudy, participant_id: Annotated[str, Path(pattern=PARTICIPANT_PATTERN)]
) -> None:
    """Delete one participant and their answers."""
    service.roster(study).delete(participant_id)


@router.get("/{study_id}/report")
def get_report(service: Service, study: OwnStudy) -> Report:
    """Progress, labels, reliability, agreement with the model, and which versions won."""
    return build_report(study, service.studies.view(study), service.roster(study).everyone(), now())


def _sessions(service: Context, study: Study) -> Iterator[list[Trial]]:
    return (session for one in service.roster(study).everyone() for session in one.valid_trials_by_session)


@router.get("/{study_id}/trials.csv", **gives("text/csv"))
def get_trials(service: Service, study: OwnStudy) -> Response:
    """Every trial that was answered and is not void."""
    return Response(format_trials_csv(_sessions(service, study), study.version_groups), media_type="text/csv")


@router.get("/{study_id}/labels.csv", **gives("text/csv"))
def get_labels(service: Service, study: OwnStudy) -> Response:
    """What `study labels` makes of the trials by default."""
    labels = compute_labels(_sessions(service, study))
    return Response(format_labels_csv(labels, study.version_groups), media_type="text/csv")
