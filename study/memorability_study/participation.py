"""A participant's progress through a study, and the selection of their valid trials."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from memorability_core.array_type import Array
from memorability_study.records import AnswerHistory, Clip, Participant, Study, TrialRole
from memorability_study.trials import DEFAULT_CHECKS, Trial

ParticipantStage = Literal["playing", "waiting", "done"]
IDLE_TIMEOUT = timedelta(minutes=10)  # A participant who is inactive for longer has probably left.
# Maximum delay of a repeat beyond its planned lag, per session. A later repeat measures a different retention
# interval.
_REPEAT_DELAY_TOLERANCE_SECONDS = (15 * 60, 3 * 3600)


class PlannedTrial(NamedTuple):
    """A trial in a participant's sequence, without its answer. `session` and `position` start at 1."""

    session: int
    position: int
    clip_index: int
    role: TrialRole


@dataclass(frozen=True)
class ViewerContribution:
    """One participant's contribution to the viewer counts of the targets.

    `completed_views` and `reserved_views` have rows of (session index, clip index). Reserved views are
    unanswered targets, which count until `reserved_until`.
    """

    answer_count: int
    completed_views: Array
    reserved_views: Array
    reserved_until: datetime
    is_final: bool  # True if the participant cannot submit any more answers.


@dataclass(frozen=True)
class Participation:
    """A participant's state in a study, derived from their sequence and answers.

    Trial indices start at 0 and continue across both sessions.
    """

    study: Study
    participant: Participant
    answers: AnswerHistory

    @cached_property
    def planned_trials(self) -> list[PlannedTrial]:
        return [
            PlannedTrial(session, position, *clip_and_role)
            for session, session_sequence in enumerate(self.participant.sequence, 1)
            for position, clip_and_role in enumerate(
                zip(session_sequence.clips, session_sequence.roles, strict=True), 1
            )
        ]

    def get_clip(self, trial_index: int) -> Clip:
        """Return the clip of trial `trial_index`.

        This runs for every clip request, so it avoids building `planned_trials`.
        """
        clip_indices = [
            clip_index
            for session_sequence in self.participant.sequence
            for clip_index in session_sequence.clips
        ]
        return self.study.clips[clip_indices[trial_index]]

    @property
    def next_trial_index(self) -> int:
        return len(self.answers.given)

    @property
    def last_seen_at(self) -> datetime:
        """The time of the last answer, or of enrollment if there is none."""
        return self.participant.enrolled_at + timedelta(seconds=max(self.answers.seconds, default=0))

    @property
    def _is_at_first_session_end(self) -> bool:
        return self.next_trial_index == self.study.game.trial_counts[0]

    @cached_property
    def _is_finished(self) -> bool:
        """Whether all trials are answered, or the first session has ended without passing the checks.

        The second session has no vigilance clips, so it requires a passed first session.
        """
        if self.next_trial_index == sum(
            len(session_sequence.clips) for session_sequence in self.participant.sequence
        ):
            return True
        return self._is_at_first_session_end and not (
            self.valid_trials_by_session
            and DEFAULT_CHECKS.get_drop_reason(self.valid_trials_by_session[0]) is None
        )

    @property
    def second_session_window(self) -> tuple[datetime, datetime] | None:
        """The earliest and latest start time of the second session, or None unless it is pending."""
        if not self._is_at_first_session_end or self._is_finished:
            return None
        options, ended_at = self.study.options, self.last_seen_at
        opens_at = ended_at + timedelta(hours=options.earliest_hours)
        closes_at = ended_at + timedelta(hours=options.latest_hours)
        return opens_at, closes_at

    def get_stage(self, now: datetime) -> ParticipantStage:
        """Return the participant's stage at time `now`. A missed second session window gives "done"."""
        if window := self.second_session_window:
            return "waiting" if now < window[0] else "playing" if now <= window[1] else "done"
        return "done" if self._is_finished else "playing"

    @property
    def finished_session_count(self) -> int:
        return int((self.next_trial_index >= np.cumsum(self.study.game.trial_counts)).sum())

    @property
    def current_session_range(self) -> range:
        """The trial indices of the session that contains the next trial."""
        trial_counts, finished_count = self.study.game.trial_counts, self.finished_session_count
        return range(sum(trial_counts[:finished_count]), sum(trial_counts[: finished_count + 1]))

    def _generate_valid_trials(self) -> Iterator[tuple[PlannedTrial, bool, bool]]:
        """Yield `(planned_trial, is_repeat, is_pressed)` for each valid answered trial.

        Skip void trials, repeats of void trials, and repeats that exceed the delay tolerance.
        """
        game, answers, answer_seconds = self.study.game, self.answers.given, self.answers.seconds
        planned_lag_seconds = (
            game.lag_bounds[1] * game.trial_seconds,
            self.study.options.latest_hours * 3600,
        )
        first_index_by_clip: dict[int, int] = {}
        for trial_index, planned_trial in enumerate(self.planned_trials[: self.next_trial_index]):
            first_index = first_index_by_clip.setdefault(planned_trial.clip_index, trial_index)
            max_lag_seconds = (
                planned_lag_seconds[planned_trial.session - 1]
                + _REPEAT_DELAY_TOLERANCE_SECONDS[planned_trial.session - 1]
            )
            if (
                "void" not in (answers[first_index], answers[trial_index])
                and answer_seconds[trial_index] - answer_seconds[first_index] <= max_lag_seconds
            ):
                yield planned_trial, first_index != trial_index, answers[trial_index] == "pressed"

    @cached_property
    def valid_trials_by_session(self) -> list[list[Trial]]:
        """The valid trials of each session that has at least one."""
        trials_by_session: dict[int, list[Trial]] = {}
        for (session, position, clip_index, role), is_repeat, is_pressed in self._generate_valid_trials():
            video = self.study.clips[clip_index].video
            trial = Trial(self.participant.id, session, position, video, role, is_repeat, is_pressed)
            trials_by_session.setdefault(session, []).append(trial)
        return list(trials_by_session.values())

    def compute_viewer_contribution(self) -> ViewerContribution:
        """Return the targets answered in sessions that pass the checks, and the targets not yet answered."""

        def select_target_views(trials: list[PlannedTrial]) -> Array:
            pairs = {(trial.session - 1, trial.clip_index) for trial in trials if trial.role == "target"}
            return np.array(list(pairs), np.int32).reshape(-1, 2)

        passed_sessions = {
            session[0].session
            for session in self.valid_trials_by_session
            if not DEFAULT_CHECKS.get_drop_reason(session)
        }
        completed_trials = [
            trial
            for trial, is_repeat, _ in self._generate_valid_trials()
            if is_repeat and trial.session in passed_sessions
        ]
        remaining_trials = [] if self._is_finished else self.planned_trials[self.next_trial_index :]
        reserved_until = (
            window[1] if (window := self.second_session_window) else self.last_seen_at + IDLE_TIMEOUT
        )
        return ViewerContribution(
            self.next_trial_index,
            select_target_views(completed_trials),
            select_target_views(remaining_trials),
            reserved_until,
            self._is_finished,
        )


def count_viewers(study: Study, contributions: Iterable[ViewerContribution], now: datetime) -> Array:
    """Return each clip's viewer count as a target, with shape (sessions, clips).

    Include the reserved views of `contributions` that have not expired at time `now`.
    """
    rows = [np.empty((0, 2), np.int32)]
    for contribution in contributions:
        rows.append(contribution.completed_views)
        if now <= contribution.reserved_until:
            rows.append(contribution.reserved_views)
    viewer_counts = np.zeros((study.game.sessions, len(study.clips)), int)
    np.add.at(viewer_counts, tuple(np.concatenate(rows).T), 1)
    return viewer_counts
