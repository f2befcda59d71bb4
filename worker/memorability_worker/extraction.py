"""Runs extractors on sampled frames and validates their output."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.features import FeatureMetadata, Features
from memorability_core.job_progress import track_stages
from memorability_worker.extractors.base import Extractor
from memorability_worker.media.decoding.sampled_frames import SampledFrames
from memorability_worker.media.transforms.blank_frames import find_non_blank_indices

COLOR_SIGNATURE_SIZE = 8


def run_extractors(sampled_frames: SampledFrames, extractors: Sequence[Extractor]) -> dict[str, Features]:
    """Run each of `extractors` on its frames in `sampled_frames`, and return the features by extractor name.

    `sampled_frames` must hold one frame array for each extractor, in the same order.
    """
    features_by_name = {}
    for extractor, frames, frame_seconds in zip(
        track_stages(extractors, "inference"),
        sampled_frames.frames,
        sampled_frames.frame_seconds,
        strict=True,
    ):
        input_frames, is_blank = drop_blank_frames(extractor, frames)
        metadata = FeatureMetadata(
            duration_seconds=sampled_frames.duration_seconds,
            warnings=sampled_frames.warnings,
            sampled_seconds=np.unique(frame_seconds.round(3)).tolist(),
            blank=is_blank,
            mosaic=_compute_color_signature(input_frames),
        )
        parts = run_and_validate_extractor(extractor, input_frames)
        features_by_name[extractor.name] = Features(parts, metadata)
    return features_by_name


def drop_blank_frames(extractor: Extractor, frames: Array) -> tuple[Array, bool]:
    """Return the non-blank `frames`, and whether all frames are blank.

    If all are blank, return them all, so that no feature is empty. If the sampling of `extractor` does not
    set `skip_blank`, return `frames` and False.
    """
    if not extractor.sampling.skip_blank:
        return frames, False
    return (frames[indices], False) if (indices := find_non_blank_indices(frames)) else (frames, True)


def run_and_validate_extractor(extractor: Extractor, items: Array | list[str]) -> dict[str, Array]:
    """Run `extractor` on `items` (frames or captions), and return its arrays by part name.

    Raise `MemorabilityError` unless the output is a non-empty dict of valid feature arrays. A third-party
    extractor may return anything, and stored features are not validated again.
    """
    parts: object = extractor(items)
    if not (isinstance(parts, dict) and parts and all(map(_is_valid_feature_array, parts.values()))):
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"The extractor {extractor.name} must return a dict of arrays, each non-empty, finite and with "
            "at least 2 dimensions.",
        )
    return parts


def _is_valid_feature_array(value: object) -> bool:
    """Return whether `value` is a non-empty array of finite numbers with at least two dimensions."""
    return (
        isinstance(value, np.ndarray) and value.ndim > 1 and value.size > 0 and bool(np.isfinite(value).all())
    )


def _compute_color_signature(frames: Array) -> list[int]:
    """Return the mean of `frames` downscaled to 8×8, as a flat list of RGB values for duplicate detection."""
    thumbnails = [
        Image.fromarray(frame).resize((COLOR_SIGNATURE_SIZE, COLOR_SIGNATURE_SIZE), Image.Resampling.BOX)
        for frame in frames
    ]
    mean_thumbnail = np.mean([np.asarray(thumbnail) for thumbnail in thumbnails], axis=0)
    return mean_thumbnail.round().astype(int).ravel().tolist()
