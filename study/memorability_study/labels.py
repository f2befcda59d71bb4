"""Computation of per-video labels from trials, and their CSV export."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel, Field

from memorability_core.results import TARGETS, Target
from memorability_study.reliability import DEFAULT_TARGET_RELIABILITY, Reliability, measure_reliability
from memorability_study.trials import DEFAULT_CHECKS, AttentionChecks, DropReason, Trial, format_grouped_csv

_Z_SCORE_95 = 1.96
_COLUMN_SUFFIXES = ("viewers", "low", "high")
LABEL_COLUMNS = [
    "video",
    *TARGETS,
    *(f"{target}_{suffix}" for target in TARGETS for suffix in _COLUMN_SUFFIXES),
    "false_alarm_rate",
]


class Measured(BaseModel, frozen=True):
    """The measured hit rate of one video in one session. `viewers` is the sample size."""

    score: float = Field(description="The fraction of the video's target repeats that were recognized.")
    viewers: int
    interval: tuple[float, float] = Field(description="The 95% Wilson score interval.")

    @classmethod
    def from_presses(cls, presses: Sequence[bool]) -> "Measured":
        """Return the hit rate and its interval for the non-empty `presses`, one flag per viewer."""
        hit_count, viewer_count = sum(presses), len(presses)
        scaled_half_width = _Z_SCORE_95 * math.sqrt(
            hit_count * (viewer_count - hit_count) / viewer_count + _Z_SCORE_95**2 / 4
        )
        low, high = (
            abs(hit_count + _Z_SCORE_95**2 / 2 + sign * scaled_half_width) / (viewer_count + _Z_SCORE_95**2)
            for sign in (-1, 1)
        )
        return cls(
            score=hit_count / viewer_count, viewers=viewer_count, interval=(round(low, 6), round(high, 6))
        )


class Label(BaseModel, frozen=True):
    """The measured scores and false alarm rate of one video."""

    video: str
    measured: dict[Target, Measured]
    false_alarm_rate: float | None = Field(description="The fraction of first presentations with a press.")


class Labels(BaseModel, frozen=True):
    """The labels of all target videos, with their reliability. `sessions` counts dropped sessions too."""

    sessions: int
    dropped: dict[DropReason, int] = Field(
        description="The number of dropped sessions, by first failed check."
    )
    reliability: dict[Target, Reliability]
    videos: list[Label]


def compute_labels(
    sessions: Iterable[Sequence[Trial]],
    checks: AttentionChecks = DEFAULT_CHECKS,
    target_reliability: float = DEFAULT_TARGET_RELIABILITY,
) -> Labels:
    """Return a label for every video that is a target in `sessions`.

    Each session that fails `checks` is dropped, independently of the participant's other session.
    `target_reliability` is used to estimate how many more viewers are needed.
    """
    drop_reason_counts = Counter[DropReason | None]()
    presentation_counts = Counter[str]()
    false_alarm_counts = Counter[str]()
    answers_by_target: dict[Target, list[tuple[str, str, bool]]] = {target: [] for target in TARGETS}
    presses_by_video: dict[str, dict[Target, list[bool]]] = {}
    for session in sessions:
        drop_reason_counts[drop_reason := checks.get_drop_reason(session)] += 1
        for trial in session:
            if trial.role == "target" and trial.video not in presses_by_video:
                presses_by_video[trial.video] = defaultdict(list)
        for trial in [] if drop_reason else session:
            if trial.is_target_repeat:
                target = TARGETS[trial.session - 1]
                answers_by_target[target].append((trial.participant, trial.video, trial.pressed))
                presses_by_video[trial.video][target].append(trial.pressed)
            elif not trial.repeat:
                presentation_counts[trial.video] += 1
                false_alarm_counts[trial.video] += trial.pressed
    video_labels = [
        Label(
            video=video,
            measured={
                target: Measured.from_presses(video_presses[target])
                for target in TARGETS
                if target in video_presses
            },
            false_alarm_rate=false_alarm_counts[video] / presentation_counts[video]
            if presentation_counts[video]
            else None,
        )
        for video, video_presses in sorted(presses_by_video.items())
    ]
    return Labels(
        sessions=drop_reason_counts.total(),
        dropped={
            "vigilance": drop_reason_counts["vigilance"],
            "false_alarms": drop_reason_counts["false_alarms"],
        },
        reliability={
            target: measure_reliability(target_answers, target_reliability)
            for target, target_answers in answers_by_target.items()
            if target_answers
        },
        videos=video_labels,
    )


def format_labels_csv(labels: Labels, groups: Mapping[str, str]) -> str:
    """Return `labels` as CSV text, with a version group column if `groups` (by video name) is not empty."""

    def format_cells(label: Label) -> list[str | float | None]:
        measurements = [label.measured.get(target) for target in TARGETS]
        row: list[str | float | None] = [
            label.video,
            *(measurement.score if measurement else None for measurement in measurements),
        ]
        for measurement in measurements:
            row += [str(measurement.viewers), *measurement.interval] if measurement else ["0", None, None]
        return [*row, label.false_alarm_rate]

    return format_grouped_csv(
        LABEL_COLUMNS, ((label.video, format_cells(label)) for label in labels.videos), groups
    )
