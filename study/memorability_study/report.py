"""The progress and results report for a study's owner."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from memorability_core.results import TARGETS
from memorability_study.analysis import compare_version_groups, compute_agreement_by_target
from memorability_study.http_bodies import ParticipantView, Report, SessionView, StudyView
from memorability_study.labels import compute_labels
from memorability_study.participation import IDLE_TIMEOUT, Participation
from memorability_study.records import Study
from memorability_study.trials import DEFAULT_CHECKS, Trial, compute_false_alarm_rate, compute_vigilance_rate


def _build_participant_view(participation: Participation, now: datetime) -> ParticipantView:
    """Return the progress of `participation` at time `now`.

    The stage is "waiting" until the second session starts, and "away" after `IDLE_TIMEOUT` in a session.
    """
    stage = participation.get_stage(now)
    if stage == "playing" and participation.second_session_window:
        stage = "waiting"
    return ParticipantView(
        id=participation.participant.id,
        stage="away" if stage == "playing" and now - participation.last_seen_at > IDLE_TIMEOUT else stage,
        answered=participation.next_trial_index,
        sessions_finished=participation.finished_session_count,
        last_seen=participation.last_seen_at,
        sessions=[
            SessionView(
                session=trials[0].session,
                counted=len(trials),
                vigilance=compute_vigilance_rate(trials),
                false_alarms=compute_false_alarm_rate(trials),
                dropped_for=DEFAULT_CHECKS.get_drop_reason(trials),
            )
            for trials in participation.valid_trials_by_session
        ],
    )


def build_report(
    study: Study, study_view: StudyView, participations: Iterable[Participation], now: datetime
) -> Report:
    """Return the report on `study` at time `now`, iterating over `participations` once."""
    participant_views = []

    def generate_sessions() -> Iterator[list[Trial]]:
        """Yield each session's trials, and append each participant's view to `participant_views`.

        Only one participant's trials are in memory at a time.
        """
        for participation in participations:
            participant_views.append(_build_participant_view(participation, now))
            yield from participation.valid_trials_by_session

    labels = compute_labels(generate_sessions())
    viewer_counts = {
        target: [label.measured[target].viewers for label in labels.videos if target in label.measured]
        for target in TARGETS[: study.game.sessions]
    }
    return Report(
        study=study_view,
        participants=sorted(
            participant_views, key=lambda participant_view: participant_view.last_seen, reverse=True
        ),
        fewest_viewers={
            target: min(counts) if len(counts) == study_view.targets else 0
            for target, counts in viewer_counts.items()
        },
        labels=labels,
        model=study.model,
        predicted={clip.video: clip.predicted for clip in study.clips if clip.is_target},
        agreement=compute_agreement_by_target(study, labels),
        verdicts=compare_version_groups(study, labels),
    )
