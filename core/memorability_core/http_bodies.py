"""HTTP request and response bodies, shared by the API and the client."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from memorability_core.bundles import BundleFiles
from memorability_core.comparison import MAX_COMPARED_VIDEOS
from memorability_core.errors import ErrorCode, ErrorInfo
from memorability_core.jobs.records import ID_PATTERN, Stage
from memorability_core.results import Failure, Result

SHA256_PATTERN = r"^[0-9a-f]{64}$"
MAX_NAME_CHARACTERS = 1000
MAX_METADATA_BYTES, MAX_METADATA_DEPTH = 4096, 10
JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]
BatchStatus = Literal["uploading", "running", "done"]
CANCELLED_ERROR = ErrorInfo(code=ErrorCode.CANCELLED, message="The job was cancelled or deleted.")
NOT_FINISHED_ERROR = ErrorInfo(code=ErrorCode.NOT_FINISHED, message="The job has not finished yet.")


def _validate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata`. Raise `ValueError` if it exceeds `MAX_METADATA_BYTES` or `MAX_METADATA_DEPTH`."""
    text = json.dumps(metadata, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    if (size_bytes := len(text.encode())) > MAX_METADATA_BYTES:
        raise ValueError(f"metadata takes at most {MAX_METADATA_BYTES:,} bytes, not {size_bytes:,}")
    containers: list[Any] = [metadata]
    for _ in range(MAX_METADATA_DEPTH):
        nested_values = (
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
        )
        if not (containers := [value for value in nested_values if isinstance(value, dict | list)]):
            return metadata
    raise ValueError(f"metadata exceeds the maximum nesting depth of {MAX_METADATA_DEPTH}")


UserMetadata = Annotated[
    dict[str, Any],
    AfterValidator(_validate_metadata),
    Field(description="User-defined JSON, returned unchanged."),
]
OwnerName = Annotated[str | None, Field(description="The name of the API key that submitted it.")]
NextPageCursor = Annotated[
    str | None, Field(description="Pass as `before` for the next page; null on the last page.")
]


class ErrorView(BaseModel, frozen=True):
    """The body of an error response."""

    error: ErrorInfo


class Progress(BaseModel, frozen=True):
    """The progress of a running job."""

    stage: Stage
    fraction: float = Field(description="The estimated completed fraction of the job, from 0 to 1.")


class JobSummary(BaseModel, frozen=True):
    """The status and metadata of a job, without its result."""

    id: str
    status: JobStatus
    video: str
    caption: str | None
    model: str
    model_id: str
    batch_id: str | None
    owner: OwnerName
    metadata: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None
    progress: Progress | None = Field(None, description="Null unless the job is running.")


class JobView(JobSummary, frozen=True):
    """A job, with its `result` or `error` if it has one."""

    result: Result | None = Field(None, exclude_if=lambda value: value is None)
    error: ErrorInfo | None = Field(None, exclude_if=lambda value: value is None)

    def get_outcome(self) -> Result | Failure:
        """Return `result`, or a `Failure` if the job failed, was cancelled or has not finished."""
        default_error = CANCELLED_ERROR if self.finished_at else NOT_FINISHED_ERROR
        return self.result or Failure(video=self.video, error=self.error or default_error)


class JobPage(BaseModel, frozen=True):
    """One page of the job list."""

    jobs: list[JobSummary]
    next: NextPageCursor


class BatchItem(BaseModel, frozen=True, extra="forbid"):
    """One input of a batch: a video identified by `sha256`, a `caption`, or both."""

    video: str = Field(min_length=1, max_length=MAX_NAME_CHARACTERS, description="The name in the results.")
    sha256: str | None = Field(None, pattern=SHA256_PATTERN)
    size: int | None = Field(
        None, ge=0, description="File size in bytes. An empty or oversized file then fails without an upload."
    )
    caption: str | None = None
    metadata: UserMetadata = Field(default_factory=dict)


class BatchRequest(BaseModel, frozen=True, extra="forbid"):
    """The request body that creates a batch."""

    items: list[BatchItem] = Field(min_length=1, fail_fast=True)
    model: str | None = Field(None, description="A name from /v1/models.")
    model_id: str | None = Field(None, description="An id from /v1/models.")
    timeline: bool = Field(False, description="Also score each video's windows.")
    metadata: UserMetadata = Field(default_factory=dict)


class BatchSummary(BaseModel, frozen=True):
    """The status and metadata of a batch, with its item counts by status."""

    id: str
    status: BatchStatus
    model: str
    model_id: str
    owner: OwnerName
    metadata: dict[str, Any]
    created_at: datetime
    total: int
    done: int
    failed: int
    cancelled: int


class BatchView(BatchSummary, frozen=True):
    """A batch, with the videos that it still needs."""

    missing: list[str] = Field(description="The SHA-256 of each video that must still be uploaded with PUT.")


class BatchPage(BaseModel, frozen=True):
    """One page of the batch list."""

    batches: list[BatchSummary]
    next: NextPageCursor


class ModelView(BaseModel, frozen=True):
    """A model, with the names of the features that it uses."""

    name: str
    id: str
    description: str
    features: list[str]

    @classmethod
    def from_bundle(cls, bundle: BundleFiles) -> Self:
        manifest, features = bundle.manifest, [spec.name for spec in bundle.manifest.features]
        return cls(name=manifest.name, id=bundle.id, description=manifest.description, features=features)


class CompareRequest(BaseModel, frozen=True, extra="forbid"):
    """The request body that compares the results of `jobs`."""

    jobs: list[Annotated[str, Field(pattern=ID_PATTERN)]] = Field(
        min_length=2, max_length=MAX_COMPARED_VIDEOS
    )
    names: list[Annotated[str, Field(max_length=MAX_NAME_CHARACTERS + 20)]] = Field(
        [],
        max_length=MAX_COMPARED_VIDEOS,
        description="Display names for `jobs`, which replace the filenames.",
    )
