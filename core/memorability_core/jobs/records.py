"""What the store keeps about a job. Each record but `Tries` is written once."""

import secrets
import time
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field, model_validator

from memorability_core.errors import ErrorInfo
from memorability_core.feature_store import DECODING_REVISION
from memorability_core.hashing import hash_text
from memorability_core.results import Result
from memorability_core.settings import Precision
from memorability_core.tasks import Task
from memorability_core.versioning import VersionedRecord

ID_PATTERN = r"^[0-9a-f]{46}$"
Ending = Literal["done", "failed", "cancelled"]
ENDINGS: tuple[Ending, ...] = ("done", "failed", "cancelled")
# As lists and tallies know a job. Only a batch keeps the last. Later ones supersede.
State = Literal["open", "done", "failed", "cancelled", "deleted"]
STATES: tuple[State, ...] = ("open", *ENDINGS, "deleted")
Stage = Literal["extract", "score"]
STAGES: tuple[Stage, ...] = ("extract", "score")


def new_id() -> str:
    """Microseconds, so that ids sort by age, then 128 random bits."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(16)}"


def derived_id(parent_id: str, text: str, place: int = 0) -> str:
    """The same whenever it is made from the same text. It sorts `place` microseconds after its parent."""
    return f"{int(parent_id[:14], 16) + place:014x}{hash_text(parent_id, text)[:32]}"


def created_at(any_id: str) -> datetime:
    return datetime.fromtimestamp(int(any_id[:14], 16) / 1e6, UTC)


def now() -> datetime:
    return datetime.now(UTC)


class Job(VersionedRecord, frozen=True):
    id: str = Field(default_factory=new_id)
    video: str
    task: Task = Field(alias="inputs")
    model: str
    model_id: str
    batch_id: str | None = None
    parent_id: str | None = None
    decoding_revision: int = DECODING_REVISION
    precision: Precision = "auto"
    metadata: dict[str, Any] = {}
    calls_back: bool = False
    unreadable: ErrorInfo | None = Field(None, exclude=True)  # Set on the stand-in for such a record.

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        is_first = isinstance(fields, dict) and fields.get("format_version") == 1
        return fields | {"decoding_revision": 1} if is_first else fields

    @property
    def work(self) -> str:
        """Equal for jobs whose results are equal."""
        kind = "work" if self.decoding_revision == 1 else f"work{self.decoding_revision}"
        kind += "" if self.precision == "auto" else f"-{self.precision}"
        return hash_text(kind, self.model_id + self.task.model_dump_json(exclude_defaults=True))

    @property
    def is_errand(self) -> bool:
        """It makes a study's copy, a highlight, or another job's heat map. It is no row of the library."""
        task = self.task
        return bool(task.playable or task.highlight or (self.parent_id and task.heatmap_seconds is not None))

    @property
    def owner(self) -> str | None:
        return self.task.owner


class Pending(VersionedRecord, frozen=True):
    """Says that a job has steps left. It is written before them, and removed after the last."""

    job: Job
    since: datetime = Field(default_factory=now)


class Tries(VersionedRecord, frozen=True):
    count: int = 0  # How often its present stage has been begun, and not ended or handed back.
    is_extracted: bool = False
    sent_back: int = 0  # By a scorer that found no features.

    @property
    def has_begun(self) -> bool:
        return self.count > 0 or self.is_extracted


class Outcome(VersionedRecord, frozen=True):
    status: Ending
    finished_at: datetime = Field(default_factory=now)
    result: Result | None = None
    error: ErrorInfo | None = None


class Callback(VersionedRecord, frozen=True):
    """A message that has not been delivered. Its body is made when it is sent."""

    about: Literal["job", "batch"]
    id: str
    ended_at: datetime
    due: datetime | None = None  # After a failure.
    failures: int = 0

    @property
    def key(self) -> str:
        """Keys sort by when they are due."""
        return f"callbacks/{int((self.due or self.ended_at).timestamp() * 1000):013}-{self.id}"
