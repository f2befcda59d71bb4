"""Feature extraction for timelines and heat maps. The scorer scores each segment like a whole video."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.features import FeatureMetadata, Features, Segment
from memorability_core.job_progress import track_stages
from memorability_worker.extraction import drop_blank_frames
from memorability_worker.extractors.base import Extractor
from memorability_worker.media.decoding.sampled_frames import SampledFrames, sample_frames
from memorability_worker.media.sampling import At, Sampling, Spread, View
from memorability_worker.media.shots.timeline import WindowFrames
from memorability_worker.media.transforms.blank_frames import find_non_blank_indices
from memorability_worker.media.transforms.frame_converter import resize_image, to_jpeg_data_uri
from memorability_worker.media.transforms.letterbox import SEARCH_SIDE, CropBox, detect_active_area

HEATMAP_GRID_SIZE = 6
THUMBNAIL_SAMPLING = Sampling(Spread(1, 1), View("fit", 192))
HEATMAP_VIEW = View("fit", 640)
# A segment's arrays by part name, and its `Segment` fields.
SegmentData = tuple[dict[str, Array], dict[str, Any]]


def _concatenate_segments(segment_data: list[SegmentData]) -> Features:
    """Concatenate the arrays of `segment_data` by part name, and record the segments in the metadata."""
    concatenated_parts = {
        name: np.concatenate([parts[name] for parts, _ in segment_data]) for name in segment_data[0][0]
    }
    segments = [Segment(rows=Features(parts).row_count, **fields) for parts, fields in segment_data]
    return Features(concatenated_parts, FeatureMetadata(segments=segments))


def get_window_samplings(extractors: Sequence[Extractor]) -> list[Sampling]:
    """Return the samplings for each timeline window: the thumbnail's, then those of `extractors`."""
    return [THUMBNAIL_SAMPLING, *(extractor.sampling for extractor in extractors)]


def extract_timeline(
    frame_stream: Iterable[WindowFrames | SampledFrames], extractors: Sequence[Extractor]
) -> tuple[dict[str, Features], SampledFrames]:
    """Return the timeline features by extractor name, and the frames sampled from the whole video.

    `frame_stream` yields each window's frames, and finally the whole video's. Each window is embedded while
    the next is decoded.
    """
    segments_by_extractor: list[list[SegmentData]] = [[] for _ in extractors]
    for window in frame_stream:
        if isinstance(window, SampledFrames):
            whole_video_frames = window
            continue
        (thumbnail,), *frames_by_extractor = window.frames
        common_fields = _create_time_fields(window.start_seconds, window.end_seconds)
        common_fields |= {"image": to_jpeg_data_uri(thumbnail), "place": window.shot_info}
        for extractor, frames, frame_seconds, segments in zip(
            extractors, frames_by_extractor, window.frame_seconds[1:], segments_by_extractor, strict=True
        ):
            input_frames, is_blank = drop_blank_frames(extractor, frames)
            visible_seconds = [round(frame_seconds[index], 3) for index in find_non_blank_indices(frames)]
            fields = common_fields | {"blank": is_blank, "visible_seconds": visible_seconds}
            segments.append((extractor(input_frames), fields))
    features_by_name = {
        extractor.name: _concatenate_segments(segments)
        for extractor, segments in zip(extractors, segments_by_extractor, strict=True)
    }
    return features_by_name, whole_video_frames


def _create_time_fields(start_seconds: float, end_seconds: float) -> dict[str, Any]:
    return {"start_seconds": start_seconds, "end_seconds": end_seconds}


def occlude_cells(frame: Array, cell_indices: Sequence[int]) -> Array:
    """Return a copy of `frame` with the grid cells at `cell_indices` (row-major) set to its mean color."""
    occluded_frame, mean_color = frame.copy(), frame.mean((0, 1)).round()
    cell_height, cell_width = frame.shape[0] / HEATMAP_GRID_SIZE, frame.shape[1] / HEATMAP_GRID_SIZE
    for row, column in (divmod(cell_index, HEATMAP_GRID_SIZE) for cell_index in cell_indices):
        top, left = math.floor(row * cell_height), math.floor(column * cell_width)
        bottom, right = math.ceil((row + 1) * cell_height), math.ceil((column + 1) * cell_width)
        occluded_frame[top:bottom, left:right] = mean_color
    return occluded_frame


def create_heatmap_sampling(seconds: float) -> Sampling:
    """Return the sampling of the single frame at `seconds`, sized for a heat map."""
    return Sampling(At((seconds,)), HEATMAP_VIEW)


def extract_heatmap(
    sampled_frames: SampledFrames, seconds: float, extractors: Sequence[Extractor]
) -> dict[str, Features]:
    """Return occlusion features of the frame at `seconds`, by extractor name.

    The first segment is the unmodified frame. Each later one has one block of 2×2 grid cells occluded. Raise
    `MemorabilityError` if `seconds` is more than 0.5 s past the end of the video.
    """
    if seconds > sampled_frames.duration_seconds + 0.5:
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST,
            f"The heat map time {seconds:g} s is past the end of the video, which lasts "
            f"{sampled_frames.duration_seconds:.1f} s. Choose an earlier frame.",
        )
    frame = sampled_frames.frames[0][0]
    # Occlude 2×2 blocks: one cell rarely covers an object, so the network would still recognize it.
    top_left_indices = [
        row * HEATMAP_GRID_SIZE + column
        for row in range(HEATMAP_GRID_SIZE - 1)
        for column in range(HEATMAP_GRID_SIZE - 1)
    ]
    blocks = [
        [index, index + 1, index + HEATMAP_GRID_SIZE, index + HEATMAP_GRID_SIZE + 1]
        for index in top_left_indices
    ]
    images = [occlude_cells(frame, cell_indices) for cell_indices in [[], *blocks]]
    return {
        extractor.name: _concatenate_segments(_embed_images(images, seconds, extractor))
        for extractor in track_stages(extractors, "inference")
    }


def _embed_images(images: list[Array], seconds: float, extractor: Extractor) -> list[SegmentData]:
    """Return one segment for each of `images`, embedded by `extractor` as a still image at `seconds`.

    `images[0]` is the unmodified frame. It determines the letterbox crop and the blank flag for all images.
    """
    view, active_area = extractor.sampling.view, CropBox()
    if view.crop_bars:
        search_frame = resize_image(Image.fromarray(images[0]), View("squash", SEARCH_SIDE))
        active_area = detect_active_area(search_frame)
    sampling = replace(extractor.sampling, view=replace(view, crop_bars=False))
    frame_sequences = [
        sample_frames(Image.fromarray(active_area.crop_frame(image)), [sampling]).frames[0]
        for image in images
    ]
    _, is_blank = drop_blank_frames(extractor, frame_sequences[0])
    fields = _create_time_fields(seconds, seconds) | {"blank": is_blank}
    original_parts, *occluded_parts = extractor.extract_batch(frame_sequences)
    return [
        (original_parts, fields | {"image": to_jpeg_data_uri(images[0])}),
        *((parts, fields) for parts in occluded_parts),
    ]
