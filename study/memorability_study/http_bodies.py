"""The HTTP request and response bodies for studies, shared by the API and the client."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from memorability_core.jobs.records import ID_PATTERN
from memorability_core.results import Target
from memorability_study.analysis import Agreement, Verdict
from memorability_study.labels import Labels
from memorability_study.participation import ParticipantStage
from memorability_study.records import MAX_PARTICIPANTS, Answer, Options
from memorability_study.trials import DropReason

PARTICIPANT_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
StudyStatus = Literal["preparing", "failed", "open", "closed"]


class StudyRequest(BaseModel, frozen=True, extra="forbid"):
    """A request to create a study from the videos of a finished batch."""

    batch_id: str = Field(pattern=ID_PATTERN, description="The id of a finished batch with all the clips.")
    fillers: list[str] = Field(
        [], fail_fast=True, description="The batch item names of the fillers. All other items are targets."
    )
    groups: dict[str, Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        {}, description="The group name by batch item name. A participant sees at most one clip per group."
    )
    options: Options = Options()


class StudyChange(BaseModel, frozen=True, extra="forbid"):
    """A partial update of a study. A null field leaves that setting unchanged."""

    closed: bool | None = None
    max_participants: int | None = Field(None, ge=1, le=MAX_PARTICIPANTS)


class StudyView(BaseModel, frozen=True):
    """A study's status and configuration, as returned to its owner. `targets` and `fillers` are counts."""

    id: str
    name: str
    created_at: datetime
    status: StudyStatus
    problem: str | None = Field(description="The error message, if `status` is `failed`.")
    public_url: str | None = Field(description="The base URL for participants, before /play/ and the id.")
    targets: int
    fillers: int
    prepared: int = Field(description="The number of clips that have been transcoded for the study.")
    clip_seconds: float
    trials: list[int] = Field(description="The number of trials in each session.")
    minutes: list[int] = Field(description="The duration of each session, in minutes.")
    lags: tuple[int, int] = Field(description="The minimum and maximum first-session target lag, in clips.")
    second_session_hours: tuple[float, float] | None
    viewers: int = Field(description="The requested number of viewers per target and session.")
    participants_needed: int = Field(description="The number required if all finish and none is dropped.")
    max_participants: int
    notes: list[str]


class SessionView(BaseModel, frozen=True):
    """The attention check results of one participant's session.

    `vigilance` is the hit rate on vigilance repeats, and `false_alarms` is the false alarm rate.
    """

    session: int
    counted: int = Field(description="The number of trials that were answered and are not void.")
    vigilance: float | None
    false_alarms: float | None
    dropped_for: DropReason | None


class ParticipantView(BaseModel, frozen=True):
    """One participant's progress, as returned to the study's owner. `answered` is a trial count."""

    id: str
    stage: ParticipantStage | Literal["away"] = Field(
        description="`away` is `playing` with no activity for 10 minutes."
    )
    answered: int
    sessions_finished: int
    last_seen: datetime
    sessions: list[SessionView]


class Report(BaseModel, frozen=True):
    """A study's participants, labels, agreement with the model, and version comparisons."""

    study: StudyView
    participants: list[ParticipantView]
    fewest_viewers: dict[Target, int] = Field(description="The minimum viewer count over all target clips.")
    labels: Labels
    model: str
    predicted: dict[str, dict[Target, float]] = Field(description="The model's scores, by video name.")
    agreement: dict[Target, Agreement]
    verdicts: list[Verdict]


class PlayView(BaseModel, frozen=True):
    """The study state that is sent to a participant. It excludes clip identities and answers."""

    stage: ParticipantStage | Literal["new", "full", "closed"]
    consent: str
    clip_seconds: float
    gap_seconds: float
    minutes: list[int]
    second_session_hours: tuple[float, float] | None
    sessions_finished: int = 0
    start: int = Field(0, description="The index of the session's first trial.")
    next: int = Field(0, description="The index of the first unanswered trial.")
    end: int = Field(0, description="The index of the session's last trial, plus 1.")
    window: tuple[datetime, datetime] | None = Field(None, description="When the second session can start.")
    completion: str | None = Field(
        None, description="The completion code or URL of the last finished session."
    )
    is_portable: bool = Field(False, description="Whether the participant id is accepted from any browser.")


class AnswerBody(BaseModel, frozen=True, extra="forbid"):
    """A participant's answer to one trial."""

    answer: Answer
