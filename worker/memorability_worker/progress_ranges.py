"""The fraction of a job's progress that each extraction stage covers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressRanges:
    """The start and end of each stage, as fractions of the job from 0 to 1."""

    decoding: tuple[float, float]
    inference: tuple[float, float]
    heatmap: tuple[float, float]


def estimate_progress_ranges(has_samplings: bool, has_timeline: bool, has_heatmap: bool) -> ProgressRanges:
    """Return ranges in rough proportion to each stage's duration.

    `has_samplings` is whether the job samples frames of the whole video. With `has_timeline`, the windows'
    inference overlaps the decoding stage.
    """
    inference_end = 1.0 if not has_heatmap else 0.6 if has_timeline else 0.2 if has_samplings else 0.0
    decoding_end = inference_end * (0.9 if has_timeline else 0.5)
    return ProgressRanges((0.0, decoding_end), (decoding_end, inference_end), (inference_end, 1.0))
