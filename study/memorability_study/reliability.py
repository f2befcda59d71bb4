"""Split-half reliability of labels, and the number of additional viewers needed for a target reliability."""

import math

import numpy as np
from pydantic import BaseModel, Field

from memorability_core.array_type import Array
from memorability_core.correlations import compute_spearman, round_metric

SPLIT_COUNT = 100
MIN_VIDEO_COUNT = 5
DEFAULT_TARGET_RELIABILITY = 0.8
# Below this split-half correlation, noise dominates the estimate of the required viewers.
_MIN_CORRELATION_FOR_EXTRAPOLATION = 0.05


class Reliability(BaseModel, frozen=True):
    """The reliability of one target's labels. `videos` is a count, and `wanted` is the target reliability."""

    videos: int
    viewers: float = Field(description="The mean number of viewers per video.")
    split_half: float | None = Field(description="Mean Spearman's ρ between random halves of the viewers.")
    whole: float | None = Field(description="The Spearman-Brown reliability for all viewers.")
    wanted: float
    more_viewers: int | None = Field(
        description="Additional viewers per video for `whole` to reach `wanted`. Null if unknown."
    )
    more_participants: int | None


def _compute_split_half_correlation(participant_indices: Array, video_indices: Array, hits: Array) -> float:
    """Return the mean Spearman correlation of per-video hit rates between random halves of the participants.

    `participant_indices`, `video_indices` and `hits` have one item per answer. Return NaN if no split gives a
    finite correlation over at least `MIN_VIDEO_COUNT` videos.
    """
    rng, correlations, video_count = np.random.default_rng(0), [], video_indices.max() + 1
    for _ in range(SPLIT_COUNT):
        bin_indices = (
            2 * video_indices + rng.permutation(participant_indices.max() + 1)[participant_indices] % 2
        )
        view_counts, hit_counts = (
            np.bincount(bin_indices, weights, 2 * video_count).reshape(-1, 2) for weights in (None, hits)
        )
        if (is_in_both_halves := view_counts.all(1)).sum() >= MIN_VIDEO_COUNT:
            correlations.append(
                compute_spearman(*(hit_counts[is_in_both_halves] / view_counts[is_in_both_halves]).T)
            )
    finite_correlations = [correlation for correlation in correlations if np.isfinite(correlation)]
    return float(np.mean(finite_correlations)) if finite_correlations else np.nan


def measure_reliability(answers: list[tuple[str, str, bool]], target_reliability: float) -> Reliability:
    """Return the reliability of `answers`, and the additional viewers needed for `target_reliability`.

    `answers` has one (participant id, video name, pressed) tuple per target repeat.
    """
    participant_ids, video_names, hits = zip(*answers, strict=True)
    participant_indices, video_indices = (_encode_names(names) for names in (participant_ids, video_names))
    split_half = _compute_split_half_correlation(participant_indices, video_indices, np.array(hits, float))
    mean_viewer_count = len(answers) / len(set(video_names))
    additional_viewer_count = additional_participant_count = None
    if split_half >= _MIN_CORRELATION_FOR_EXTRAPOLATION:
        additional_fraction = max(
            0.0, target_reliability * (1 - split_half) / (2 * split_half * (1 - target_reliability)) - 1
        )
        additional_viewer_count = math.ceil(additional_fraction * mean_viewer_count)
        additional_participant_count = math.ceil(additional_fraction * len(set(participant_ids)))
    return Reliability(
        videos=len(set(video_names)),
        viewers=round(mean_viewer_count, 1),
        split_half=round_metric(split_half),
        whole=0.0 if split_half <= 0 else round_metric(2 * split_half / (1 + split_half)),
        wanted=target_reliability,
        more_viewers=additional_viewer_count,
        more_participants=additional_participant_count,
    )


def _encode_names(names: tuple[str, ...]) -> Array:
    """Return the index of each of `names` among the sorted unique names.

    Sorting makes the indices independent of the row order of the input file.
    """
    index_by_name = {name: index for index, name in enumerate(sorted(set(names)))}
    return np.array([index_by_name[name] for name in names])
