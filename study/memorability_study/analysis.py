"""Analysis of a study's labels: correlation with the model's scores, and comparison of video versions."""

from collections import defaultdict
from math import comb

import numpy as np
from pydantic import BaseModel, Field

from memorability_core.correlations import compute_bootstrap_interval, compute_spearman, round_metric
from memorability_core.results import TARGETS, Target
from memorability_study.labels import Labels, Measured
from memorability_study.records import Study
from memorability_study.reliability import MIN_VIDEO_COUNT

_ONE_SIDED_ALPHA = 0.025


class Agreement(BaseModel, frozen=True):
    """The rank correlation between measured and predicted scores. `videos` is the video count."""

    videos: int
    spearman: float | None = Field(description="Spearman's ρ between measured and predicted scores.")
    interval: tuple[float, float] | None = Field(description="The 95% bootstrap interval over videos.")


class Verdict(BaseModel, frozen=True):
    """The comparison of the `versions` in one `group` on one `target`."""

    group: str
    target: Target
    versions: dict[str, Measured | None]
    winner: str | None = Field(description="The version significantly higher than all others, or null.")


def compute_agreement_by_target(study: Study, labels: Labels) -> dict[Target, Agreement]:
    """Return the correlation of `labels` with the predictions in `study`, by target.

    Omit a target if fewer than `MIN_VIDEO_COUNT` videos have both scores.
    """
    clips_by_name, agreements = {clip.video: clip for clip in study.clips}, {}
    for target in TARGETS:
        rows = [
            (label.measured[target].score, clip.predicted[target], ":".join(clip.group_key))
            for label in labels.videos
            if target in label.measured and target in (clip := clips_by_name[label.video]).predicted
        ]
        if len(rows) >= MIN_VIDEO_COUNT:
            agreements[target] = _compute_agreement(rows)
    return agreements


def _compute_agreement(rows: list[tuple[float, float, str]]) -> Agreement:
    """Return the agreement over `rows` of (measured score, predicted score, group).

    The bootstrap resamples groups. With fewer than `MIN_VIDEO_COUNT` groups, the interval is None.
    """
    measured_scores, predicted_scores, groups = map(np.array, zip(*rows, strict=True))
    interval = None
    if len(set(groups)) >= MIN_VIDEO_COUNT:
        interval = compute_bootstrap_interval(
            lambda indices: compute_spearman(measured_scores[indices], predicted_scores[indices]), groups
        )
    return Agreement(
        videos=len(rows),
        spearman=round_metric(compute_spearman(measured_scores, predicted_scores)),
        interval=interval,
    )


def is_significantly_higher(first: Measured | None, second: Measured | None) -> bool:
    """Return whether `first` has a higher hit rate than `second`, by a one-sided Fisher's exact test.

    The test is valid for small samples, and requires disjoint viewers. Return False if either is None.
    """
    if not (first and second):
        return False
    first_hit_count, second_hit_count = (
        round(measurement.score * measurement.viewers) for measurement in (first, second)
    )
    total_hit_count = first_hit_count + second_hit_count
    tail_count = sum(
        comb(first.viewers, hit_count) * comb(second.viewers, total_hit_count - hit_count)
        for hit_count in range(first_hit_count, total_hit_count + 1)
    )
    return tail_count / comb(first.viewers + second.viewers, total_hit_count) < _ONE_SIDED_ALPHA


def compare_version_groups(study: Study, labels: Labels) -> list[Verdict]:
    """Compare the `labels` within each group of `study` that has several target clips, once per session."""
    measurements_by_video = {label.video: label.measured for label in labels.videos}
    videos_by_group = defaultdict(list)
    for clip in study.clips:
        if clip.group and clip.is_target:
            videos_by_group[clip.group].append(clip.video)
    return [
        _compare_versions(
            group, target, {video: measurements_by_video.get(video, {}).get(target) for video in videos}
        )
        for group, videos in sorted(videos_by_group.items())
        for target in TARGETS[: study.game.sessions]
        if len(videos) > 1
    ]


def _compare_versions(group: str, target: Target, versions: dict[str, Measured | None]) -> Verdict:
    """Return the comparison of `versions`. A winner must be significantly higher than every other version."""
    best_version = max(
        versions, key=lambda video: measurement.score if (measurement := versions[video]) else -1
    )
    is_significant = all(
        is_significantly_higher(versions[best_version], measurement)
        for video, measurement in versions.items()
        if video != best_version
    )
    return Verdict(
        group=group, target=target, versions=versions, winner=best_version if is_significant else None
    )
