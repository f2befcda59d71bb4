"""/v1/library and /v1/compare: earlier results, and which of them is likely remembered better."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from memorability_api.access import Who, find_job
from memorability_api.context import Context, Id, Service
from memorability_api.guard import Caller
from memorability_api.idempotency import Once
from memorability_api.job_views import view_of
from memorability_api.json_bodies import MAX_JSON_BYTES, read_json
from memorability_api.listing import Column, Listing, Rank, Row
from memorability_api.openapi import gives, takes
from memorability_core.comparison import Comparison, compare_results
from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.export import format_library_csv
from memorability_core.http_bodies import CompareRequest, JobView, ModelView
from memorability_core.jobs.records import created_at
from memorability_core.results import Target

router = APIRouter(prefix="/v1", tags=["library"])


class Entry(BaseModel, frozen=True):
    id: str = Field(description="Of the job that uploaded it. Deleting that job deletes its revisions too.")
    name: str = Field(description="The file's, with a number if an earlier one has the same.")
    added_at: datetime
    job: JobView = Field(description="Its newest with a result, less any timeline or heat map.")
    open_jobs: list[str]
    ranks: dict[Target, Rank]
    video_url: str | None = Field(
        description="Relative to the service's root. It needs no key, for 12 to 13 hours."
    )
    thumbnail_url: str | None


class LibraryPage(BaseModel, frozen=True):
    entries: list[Entry]
    found: int
    total: int
    open: int = Field(description="How many of the total are being scored, or wait for it.")
    models: list[ModelView] = Field(description="Those that scored any of the total.")


class Search(BaseModel):
    search: str = Field("", max_length=200, description="Words from the name, caption or model.")
    sort: Column = "added"
    order: Literal["ascending", "descending"] = "descending"

    def run(self, listing: Listing) -> list[Row]:
        return listing.find(self.search, self.sort, self.order == "descending")


def _entry(caller: Caller, listing: Listing, row: Row) -> Entry:
    record = row.shown
    base = record.sha256 and record.status == "done" and f"v1/jobs/{record.row_id}"
    ticket = caller.ticket_query(record.row_id)
    return Entry(
        id=record.row_id,
        name=row.name,
        added_at=created_at(record.row_id),
        job=record.view(),
        open_jobs=row.open_jobs,
        ranks=listing.ranks(record),
        video_url=f"{base}/video?aligned=true&{ticket}" if base else None,
        thumbnail_url=f"{base}/thumbnail?{ticket}" if base else None,
    )


def _model(service: Context, model_id: str, name: str) -> ModelView:
    """Results outlast a bundle that was removed from the store."""
    with suppress(MemorabilityError):
        return ModelView.from_bundle(service.stored_bundle(model_id))
    return ModelView(name=name, id=model_id, description="", features=[])


@router.get("/library")
def search_library(
    service: Service,
    caller: Who,
    search: Annotated[Search, Depends()],
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> LibraryPage:
    """One row an upload, with its latest result. Scores are sorted model by model."""
    listing = service.library.listing(caller.owner)
    found = search.run(listing)
    return LibraryPage(
        entries=[_entry(caller, listing, row) for row in found[offset : offset + limit]],
        found=len(found),
        total=len(listing.rows),
        open=listing.open,
        models=[_model(service, model_id, name) for model_id, name in listing.models.items()],
    )


@router.get("/library.csv", **gives("text/csv"))
def export_library(service: Service, caller: Who, search: Annotated[Search, Depends()]) -> Response:
    """Every row that is found, with its model, margins and caption."""
    rows = search.run(service.library.listing(caller.owner))
    outcomes = (row.shown.view().get_outcome().model_copy(update={"video": row.name}) for row in rows)
    text = format_library_csv(zip(outcomes, (row.shown.caption for row in rows), strict=True))
    return Response(text, media_type="text/csv")


@router.get("/library/{row_id}")
def get_entry(service: Service, caller: Who, row_id: Id) -> Entry:
    """One row, with its rank among the videos of the same model."""
    listing = service.library.listing(caller.owner)
    return _entry(caller, listing, listing.row(row_id))


@router.post("/compare", openapi_extra=takes(CompareRequest), response_model=Comparison)
async def compare_jobs(service: Service, caller: Who, request: Request, once: Once) -> Response:
    """A ranking of jobs that have ended, and the chance for each pair."""
    asked, ledger = await read_json(request, CompareRequest, MAX_JSON_BYTES), service.ledger
    if asked.names and len(asked.names) != len(asked.jobs):
        raise create_invalid_request_error("Give one name for each job, or none.")

    def compare() -> str:
        once.claim(asked.model_dump_json())
        outcomes = []
        for job_id, name in zip(asked.jobs, asked.names or [""] * len(asked.jobs), strict=True):
            if not (view := view_of(ledger, find_job(service, caller, job_id))).finished_at:
                raise MemorabilityError(
                    ErrorCode.NOT_FINISHED, f"The job {job_id} has not finished. Wait for it."
                )
            brief = view.get_outcome().drop_explanations()  # So that only one timeline is held at a time.
            outcomes.append(brief.model_copy(update={"video": name or view.video}))
        return compare_results(outcomes).model_dump_json()

    return Response(await run_in_threadpool(compare), media_type="application/json")
