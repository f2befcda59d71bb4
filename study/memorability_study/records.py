"""The stored records of a study. All are immutable except `StudyControls`."""

from datetime import datetime
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, field_validator, model_validator

from memorability_core.results import Target
from memorability_core.versioning import VersionedRecord
from memorability_study.game import GameConfig

MAX_PARTICIPANTS = 10_000
MAX_CLIP_SECONDS = 60
TrialRole = Literal["target", "vigilance", "filler"]
Answer = Literal["pressed", "passed", "void"]
DEFAULT_CONSENT = (
    "This is a study of which clips people remember. You will watch silent clips, and say which of them you "
    "have seen before.\n\n"
    "The study keeps your answers, their times and a participant id. It does not keep your name or your IP "
    "address. Taking part is your choice, and you can stop at any time by closing this page."
)


class Options(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The study settings that the owner chooses."""

    name: str = Field(
        "Memory study", min_length=1, max_length=200, description="A name that only the owner sees."
    )
    viewers: int = Field(40, ge=1, le=1000, description="The number of viewers per target and session.")
    sessions: int = Field(2, ge=1, le=2, description="The number of sessions. Long-term scores require 2.")
    seconds: float | None = Field(
        None,
        ge=0.2,
        le=MAX_CLIP_SECONDS,
        description="The clip duration. By default, derived from the targets.",
    )
    gap_seconds: float = Field(
        1, ge=0.1, le=10, description="The blank interval after each clip. A press during it counts."
    )
    earliest_hours: float = Field(
        24, ge=0, le=8760, description="Hours after the first session at which the second opens."
    )
    latest_hours: float = Field(
        72, gt=0, le=8760, description="Hours after the first session at which the second closes."
    )
    consent: str = Field(DEFAULT_CONSENT, min_length=1, max_length=20_000)
    completion: list[str] = Field(
        [], max_length=2, description="A completion code or URL for each session, or one for both."
    )
    max_participants: int | None = Field(
        None,
        ge=1,
        le=MAX_PARTICIPANTS,
        description="The enrollment limit. By default, 3 times the required number.",
    )
    public_url: str | None = Field(
        None, pattern=r"^https?://[^\s?#]+$", max_length=500, description="The base URL for participants."
    )
    seed: int | None = Field(
        None, ge=0, lt=2**63, description="The seed of the sequences. Random by default."
    )

    @field_validator("completion")
    @classmethod
    def _validate_completion(cls, values: list[str]) -> list[str]:
        """Raise `ValueError` unless each of `values` is a code or an HTTP(S) URL of 1 to 500 characters."""
        for value in values:
            if not 0 < len(value) <= 500 or urlsplit(value).scheme not in ("", "http", "https"):
                raise ValueError("must be a code or an http(s) URL of 1 to 500 characters")
        return values

    @model_validator(mode="after")
    def _validate_second_session_window(self) -> "Options":
        if self.earliest_hours >= self.latest_hours:
            raise ValueError(
                "the second session must open before it closes, but "
                f"earliest_hours is {self.earliest_hours:g} and latest_hours is {self.latest_hours:g}"
            )
        return self


class Clip(BaseModel, frozen=True):
    """A target or filler of a study. `video` is its name, and `predicted` has the model's scores."""

    video: str
    sha256: str
    is_target: bool
    group: str | None = None
    predicted: dict[Target, float] = {}

    @property
    def group_key(self) -> tuple[str, str]:
        """A key that is equal for all versions in a group, and unique for an ungrouped clip."""
        return ("group", self.group) if self.group else ("alone", self.sha256)


class Study(VersionedRecord, frozen=True):
    """The immutable definition of a study. `model` names the model that predicted the clips' scores."""

    id: str
    options: Options
    seed: int
    game: GameConfig
    clips: list[Clip]
    model: str
    participants_needed: int
    notes: list[str]
    owner: str | None = None  # The name of the API key that owns the source batch.

    @property
    def second_session_hours(self) -> tuple[float, float] | None:
        return (self.options.earliest_hours, self.options.latest_hours) if self.game.sessions > 1 else None

    @cached_property
    def version_groups(self) -> dict[str, str]:
        """The group name of each grouped clip, keyed by video name."""
        return {clip.video: clip.group for clip in self.clips if clip.group}


class StudyControls(VersionedRecord, frozen=True):
    """The study settings that can change after creation. `closed_at` is None unless the study is closed."""

    max_participants: int
    closed_at: datetime | None = None


class SessionSequence(BaseModel, frozen=True):
    """One session's trials in order: `clips` has indices into `Study.clips`, and `roles` has their roles."""

    clips: list[int]
    roles: list[TrialRole]


class Participant(VersionedRecord, frozen=True):
    """An enrolled participant. `sequence` has one item per session."""

    id: str
    secret_hash: str
    enrolled_at: datetime
    sequence: list[SessionSequence]


class AnswerHistory(VersionedRecord, frozen=True):
    """A participant's answers in trial order (`given`), and their times in `seconds` since enrollment."""

    given: list[Answer] = []
    seconds: list[float] = []
