"""Construction of a `Result`, with optional timeline and heatmap, from extracted features."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from memorability_core.array_type import Array
from memorability_core.bundles import create_missing_input_error
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.features import Features, FeaturesByScope, Segment
from memorability_core.results import TARGETS, Contribution, Detail, Frame, Heatmap, Result, Target, Window
from memorability_scorer.bundle import Bundle, ReferenceDistribution
from memorability_scorer.predictor import Prediction
from memorability_scorer.screening import is_blank, screen_input
from memorability_scorer.sources import InputFeatures

SCORE_DECIMALS = 6
_SCORING_BATCH_SIZE = 500  # Limits memory: a kernel head allocates one value per frame and support vector.


def build_result(
    video_name: str, features_by_scope: FeaturesByScope, caption: str | None, bundle: Bundle
) -> Result:
    """Score `features_by_scope` and `caption` with `bundle`, and return the result for `video_name`.

    Each line of `caption` is a separate caption. The result has a timeline or a heatmap if
    `features_by_scope` has that scope. Raise `MemorabilityError` if the model requires a missing modality.
    """
    manifest = bundle.manifest
    unscreened_input = InputFeatures(features_by_scope["whole"], tuple((caption or "").splitlines()))
    screened_input, screening_warnings = screen_input(unscreened_input, manifest.caption_match)
    predictions = manifest.predict([screened_input])
    scores = {
        target: _round_score(predictions[target].scores[0]) if target in predictions else None
        for target in TARGETS
    }
    if not screening_warnings and all(score is None for score in scores.values()):
        raise create_missing_input_error("both a video and a caption")
    video_metadata = [
        features.description
        for features in features_by_scope["whole"].values()
        if features.description.duration_seconds is not None
    ]
    distribution_warnings = manifest.get_warnings(screened_input)
    references = {} if distribution_warnings else manifest.references
    return Result(
        video=video_name,
        short_term=scores["short_term"],
        long_term=scores["long_term"],
        detail={
            target: _build_detail(target, predictions[target], references.get(target))
            for target in TARGETS
            if scores[target] is not None
        },
        unfamiliar=bool(distribution_warnings) or is_blank(unscreened_input),
        warnings=[
            *max((metadata.warnings for metadata in video_metadata), key=len, default=[]),
            *screening_warnings,
            *distribution_warnings,
        ],
        duration_seconds=round(video_metadata[0].duration_seconds or 0, 3) if video_metadata else None,
        sampled_seconds=sorted(
            {seconds for metadata in video_metadata for seconds in metadata.sampled_seconds}
        ),
        model=manifest.name,
        model_id=bundle.files.id,
        timeline=_build_timeline(features_by_scope["timeline"], bundle)
        if "timeline" in features_by_scope
        else None,
        heatmap=_build_heatmap(features_by_scope["heatmap"], bundle)
        if "heatmap" in features_by_scope
        else None,
    )


def _round_score(value: float) -> float | None:
    """Return `value` rounded to `SCORE_DECIMALS`, or None if it is not finite."""
    return round(float(value), SCORE_DECIMALS) if np.isfinite(value) else None


def _build_detail(target: Target, prediction: Prediction, reference: ReferenceDistribution | None) -> Detail:
    """Return the interval, percentile, margin and head contributions of the first input in `prediction`."""
    contributions = prediction.contributions
    low = _round_score(prediction.interval_low[0])
    high = _round_score(prediction.interval_high[0])
    head_contributions = [
        Contribution(
            name=output_key.format_label(target),
            score=round(score, SCORE_DECIMALS),
            weight=round(weight, SCORE_DECIMALS),
        )
        for output_key, score, weight in zip(
            contributions.output_keys, contributions.scores[:, 0], contributions.weights[:, 0], strict=True
        )
        if weight > 0
    ]
    margin = _round_score(prediction.margin[0])
    # Without a margin, the ranking is unreliable, so omit the percentile.
    reference = None if margin is None else reference
    percentile = None
    if reference:
        percentiles = np.linspace(0, 100, len(reference.quantiles))
        percentile = round(float(np.interp(prediction.scores[0], reference.quantiles, percentiles)), 1)
    return Detail(
        interval=None if low is None or high is None else (low, high),
        percentile=percentile,
        reference=reference.name if reference else None,
        margin=margin,
        heads=sorted(head_contributions, key=lambda contribution: -contribution.weight),
    )


def _split_by_segment(features: dict[str, Features]) -> list[InputFeatures]:
    """Return one input per segment of `features`. Omit the captions, which describe the entire video."""
    features_by_segment = zip(*(feature.iter_segments() for feature in features.values()), strict=True)
    return [
        InputFeatures(dict(zip(features, segment_features, strict=True)))
        for segment_features in features_by_segment
    ]


def _score_frames(inputs: list[InputFeatures], bundle: Bundle) -> dict[Target, Array]:
    """Return the scores of the frame-only `inputs` by target, with NaN for blank inputs.

    Omit targets with no finite score. Raise `MemorabilityError` if the model cannot score without a caption.
    """
    predictions = bundle.manifest.predict(inputs)
    scores = {
        target: prediction.scores
        for target, prediction in predictions.items()
        if np.isfinite(prediction.scores).any()
    }
    if not scores and not all(map(is_blank, inputs)):
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST,
            "This model cannot score frames without a caption, so it cannot compute a timeline or a heatmap.",
        )
    return scores


def _generate_score_fields(inputs: list[InputFeatures], bundle: Bundle) -> Iterator[dict[str, Any]]:
    """Yield, for each of `inputs`, the fields common to `Window` and `Frame`: scores and `unfamiliar`."""
    for start in range(0, len(inputs), _SCORING_BATCH_SIZE):
        scores = _score_frames(batch := inputs[start : start + _SCORING_BATCH_SIZE], bundle)
        for index, input_features in enumerate(batch):
            score_fields = {
                target: _round_score(scores[target][index]) if target in scores else None
                for target in TARGETS
            }
            yield score_fields | {
                "unfamiliar": is_blank(input_features) or bool(bundle.manifest.get_warnings(input_features))
            }


def _split_window_by_frame(
    window_features: InputFeatures, segments: Sequence[Segment]
) -> dict[float, InputFeatures]:
    """Return one input per non-blank frame of `window_features`, keyed by timestamp in seconds.

    `segments` has the window's segment for each feature. Unless every feature has one row for each of the
    same frames, return only the middle frame's timestamp, mapped to the entire window.
    """
    frame_seconds = segments[0].visible_seconds
    if not all(
        segment.visible_seconds == frame_seconds and segment.rows == len(frame_seconds)
        for segment in segments
    ):
        return dict.fromkeys(frame_seconds[len(frame_seconds) // 2 :][:1], window_features)
    return {
        seconds: InputFeatures(
            {name: feature.slice_rows(row_index) for name, feature in window_features.features.items()}
        )
        for row_index, seconds in enumerate(frame_seconds)
    }


def _build_timeline(features: dict[str, Features], bundle: Bundle) -> list[Window]:
    """Return one scored `Window`, including its frame scores, per segment of `features`."""
    window_inputs = _split_by_segment(features)
    segments_by_window = list(
        zip(*(feature.description.segments for feature in features.values()), strict=True)
    )
    frames_by_window = list(map(_split_window_by_frame, window_inputs, segments_by_window))
    frame_fields = _generate_score_fields(
        [frame for window_frames in frames_by_window for frame in window_frames.values()], bundle
    )
    return [
        Window(
            start_seconds=round(segment.start_seconds, 3),
            end_seconds=round(segment.end_seconds, 3),
            thumbnail=segment.image,
            frames=[Frame(seconds=seconds, **next(frame_fields)) for seconds in frame_seconds],
            **dict(segment.place or {}),
            **window_fields,
        )
        for (segment, *_), frame_seconds, window_fields in zip(
            segments_by_window, frames_by_window, _generate_score_fields(window_inputs, bundle), strict=True
        )
    ]


def _build_heatmap(features: dict[str, Features], bundle: Bundle) -> Heatmap:
    """Return the occlusion heatmap: the score decrease from occluding each grid cell of a frame.

    The first segment of `features` is the unoccluded frame, and each later one has one block occluded.
    """
    unoccluded_segment, *occluded_segments = next(iter(features.values())).description.segments
    scores = _score_frames(_split_by_segment(features), bundle)
    blocks_per_side = round(len(occluded_segments) ** 0.5)

    def average_by_cell(block_drops: Array) -> list[list[float]]:
        """Return, for each cell, the mean of `block_drops` over the blocks that occlude the cell."""
        neighborhoods = sliding_window_view(
            np.pad(block_drops.reshape(blocks_per_side, blocks_per_side), 1, "edge"), (2, 2)
        )
        return neighborhoods.mean((2, 3)).round(SCORE_DECIMALS).tolist()

    score_drops = {
        target: average_by_cell(target_scores[0] - target_scores[1:])
        for target, target_scores in scores.items()
    }
    return Heatmap(
        seconds=unoccluded_segment.start_seconds,
        frame=unoccluded_segment.image,
        **{target: score_drops.get(target) for target in TARGETS},
    )
