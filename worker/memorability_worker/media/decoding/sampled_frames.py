"""Decodes the frames of several samplings in one pass over a file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from memorability_core.array_type import Array
from memorability_core.results import Notice
from memorability_worker.media.decoding.images import open_image
from memorability_worker.media.decoding.video import open_video
from memorability_worker.media.frame_source import (
    MAX_REORDER_FRAMES,
    DecodedFrame,
    FrameSource,
    FullDecodeRequired,
    StreamMetadata,
    find_frame_indices,
)
from memorability_worker.media.media_file import MediaFile, create_damaged_video_error
from memorability_worker.media.sampling import At, Sampling, Spread, View
from memorability_worker.media.transforms.blank_frames import find_non_blank_indices
from memorability_worker.media.transforms.frame_converter import FrameConverter, resize_image

DENSE_SAMPLER = Spread(24, 120, seconds_each=0.25)  # Used when all sampled frames are blank.


@dataclass(frozen=True)
class SampledFrames:
    """The decoded frames of one file, with one list item per sampling.

    Each array in `frames` is uint8 RGB of shape (frames, height, width, 3), and `frame_seconds` has the
    presentation time of each frame. `stream_metadata` is None for a file that Pillow decodes.
    """

    frames: list[Array]
    frame_seconds: list[Array]
    duration_seconds: float
    warnings: list[Notice]
    stream_metadata: StreamMetadata | None = None


def open_media(media: MediaFile) -> Image.Image | FrameSource:
    """Open `media` as an sRGB still image, or as a `FrameSource` if it is a video or an animated image."""
    return open_image(media) or open_video(media)


def decode_sampled_frames(media: MediaFile, samplings: Sequence[Sampling]) -> SampledFrames:
    """Open `media` and return the frames of each of `samplings`.

    The frames are identical to those of a sequential decode. A still image is treated as a one-frame video.
    """
    return sample_frames(open_media(media), samplings)


def sample_frames(source: Image.Image | FrameSource, samplings: Sequence[Sampling]) -> SampledFrames:
    """Return the frames of each of `samplings` from `source`, an opened image or video."""
    if isinstance(source, Image.Image):
        frame_stacks = [
            np.stack([resize_image(source, sampling.view)] * len(sampling.times(0))) for sampling in samplings
        ]
        return SampledFrames(frame_stacks, [np.zeros(len(frames)) for frames in frame_stacks], 0.0, [])
    return resample_blank_frames(_sample_video_frames(source, samplings), source, samplings)


def _sample_video_frames(frame_source: FrameSource, samplings: Sequence[Sampling]) -> SampledFrames:
    """Decode only the frames that `samplings` select, or fall back to a sequential decode on corruption."""
    indices_by_sampling = compute_frame_indices(frame_source, samplings)
    try:
        decoded_frames = frame_source.decode_frames(
            {int(frame_index) for frame_indices in indices_by_sampling for frame_index in frame_indices}
        )
        collector = _collect_frames(decoded_frames, samplings, indices_by_sampling)
        return collector.build_sampled_frames(frame_source)
    except FullDecodeRequired:
        return _sample_decodable_frames(frame_source, samplings)


def resample_blank_frames(
    sampled_frames: SampledFrames, frame_source: FrameSource, samplings: Sequence[Sampling]
) -> SampledFrames:
    """Return `sampled_frames`, resampling each `skip_blank` sampling whose frames are all blank.

    Its frames are replaced by at most the same number of non-blank frames from `DENSE_SAMPLER`, if any exist.
    """
    frames, frame_seconds = [*sampled_frames.frames], [*sampled_frames.frame_seconds]
    for index, sampling in enumerate(samplings):
        if sampling.skip_blank and not find_non_blank_indices(frames[index]):
            dense_samples = _sample_video_frames(frame_source, [replace(sampling, times=DENSE_SAMPLER)])
            if non_blank_indices := find_non_blank_indices(dense_samples.frames[0], len(frames[index])):
                frames[index] = dense_samples.frames[0][non_blank_indices]
                frame_seconds[index] = dense_samples.frame_seconds[0][non_blank_indices]
    return replace(sampled_frames, frames=frames, frame_seconds=frame_seconds)


def compute_frame_indices(frame_source: FrameSource, samplings: Sequence[Sampling]) -> list[Array]:
    """Return, for each of `samplings`, the indices of the frames that it selects from `frame_source`."""
    return [
        find_frame_indices(frame_source.frame_seconds, sampling.times(frame_source.duration_seconds))
        for sampling in samplings
    ]


class DecodeStatistics:
    """Records which frames a sequential decode produced (`has_frame`), and how many packets failed."""

    def __init__(self, frame_source: FrameSource) -> None:
        self.has_frame = np.zeros(len(frame_source.frame_seconds), bool)
        self._is_valid = frame_source.is_placeholder.copy()
        self._error_count = 0

    def record_frame(self, decoded_frame: DecodedFrame | None) -> None:
        """Record `decoded_frame` as valid, or count a decoding error if it is None."""
        if decoded_frame is None:
            self._error_count += 1
        else:
            frame_index = decoded_frame.frame_index
            self.has_frame[frame_index] = True
            self._is_valid[frame_index : frame_index + 1 + decoded_frame.frame.interlaced_frame] = True

    def get_valid_mask(self) -> Array:
        """Return a boolean mask by frame index. Placeholders and second fields count as valid."""
        # Decoders drop a few frames at a splice, which is not corruption. Some also drop many frames without
        # reporting an error, so the gap length is checked too.
        longest_gap = np.diff(np.flatnonzero(np.r_[True, self._is_valid, True])).max() - 1
        return self._is_valid | (not self._error_count and longest_gap <= MAX_REORDER_FRAMES)

    def require_valid_fraction(self) -> float:
        """Return the fraction of valid frames. Raise `MemorabilityError` if it is below 0.5."""
        valid_fraction = float(self.get_valid_mask().mean()) if self.has_frame.any() else 0.0
        if valid_fraction < 0.5:
            raise create_damaged_video_error(f"Only {valid_fraction:.0%} of the video decodes.")
        return valid_fraction


def _sample_decodable_frames(frame_source: FrameSource, samplings: Sequence[Sampling]) -> SampledFrames:
    """Find the decodable frames with a sequential decode, then sample them as if they were the whole video.

    An `At` sampler keeps its original timestamps. Raise `MemorabilityError` if less than half of the frames
    are valid, or if a second decode does not reproduce the selected frames.
    """
    statistics = DecodeStatistics(frame_source)
    for decoded_frame in frame_source.decode_frames(None):
        statistics.record_frame(decoded_frame)
    valid_fraction = statistics.require_valid_fraction()
    decodable_indices = np.flatnonzero(statistics.has_frame)
    frame_durations = (
        np.diff(frame_source.frame_seconds, append=frame_source.duration_seconds)
        * statistics.get_valid_mask()
    )
    original_times = frame_source.frame_seconds[decodable_indices]
    gapless_times = (np.cumsum(frame_durations) - frame_durations)[decodable_indices]
    valid_seconds = float(frame_durations.sum())
    indices_by_sampling = [
        decodable_indices[find_frame_indices(original_times, sampling.times(frame_source.duration_seconds))]
        if isinstance(sampling.times, At)
        else decodable_indices[find_frame_indices(gapless_times, sampling.times(valid_seconds))]
        for sampling in samplings
    ]
    try:
        collector = _collect_frames(frame_source.decode_frames(None), samplings, indices_by_sampling)
        return collector.build_sampled_frames(frame_source, valid_fraction)
    except FullDecodeRequired:
        raise create_damaged_video_error(
            "Two decoding passes over the video produced different frames."
        ) from None


def _create_warnings(frame_source: FrameSource, valid_fraction: float) -> list[Notice]:
    """Return a `partial_video` warning if `frame_source` is truncated or `valid_fraction` is below 1."""
    sentences = [frame_source.truncation_message] if frame_source.truncation_message else []
    if valid_fraction < 1:
        sentences.append(f"Only {min(valid_fraction, 0.99):.0%} of its frames decode.")
    message = " ".join([*sentences, "The score is for that part."])
    return [Notice(code="partial_video", message=message)] if sentences else []


class FrameCollector:
    """Converts and stores the requested frames of several samplings during one decoding pass."""

    def __init__(self, samplings: Sequence[Sampling], indices_by_sampling: list[Array]) -> None:
        self._requests = [
            (sampling.view, frame_indices)
            for sampling, frame_indices in zip(samplings, indices_by_sampling, strict=True)
        ]
        self._pending_views: dict[int, set[View]] = defaultdict(set)
        for view, frame_indices in self._requests:
            for frame_index in frame_indices:
                self._pending_views[int(frame_index)].add(view)
        self._converted_frames: dict[tuple[int, View], Array] = {}
        self._converter = FrameConverter()

    def add_frame(self, decoded_frame: DecodedFrame) -> None:
        """Convert and store `decoded_frame` for each view that requests its frame index."""
        for view in self._pending_views.pop(decoded_frame.frame_index, ()):
            self._converted_frames[decoded_frame.frame_index, view] = self._converter(decoded_frame, view)

    @property
    def is_complete(self) -> bool:
        return not self._pending_views

    def build_sampled_frames(self, frame_source: FrameSource, valid_fraction: float = 1.0) -> SampledFrames:
        """Return the collected frames, with a warning if the file is truncated or `valid_fraction` < 1."""
        return SampledFrames(
            [
                stack_frames([self._converted_frames[frame_index, view] for frame_index in frame_indices])
                for view, frame_indices in self._requests
            ],
            [frame_source.frame_seconds[frame_indices] for _, frame_indices in self._requests],
            frame_source.duration_seconds,
            _create_warnings(frame_source, valid_fraction),
            frame_source.stream_metadata,
        )


def _collect_frames(
    decoded_frames: Iterator[DecodedFrame | None],
    samplings: Sequence[Sampling],
    indices_by_sampling: list[Array],
) -> FrameCollector:
    """Consume `decoded_frames` until all of `indices_by_sampling` are collected, and return the collector.

    Raise `FullDecodeRequired` if a requested frame is missing.
    """
    collector, valid_frames = FrameCollector(samplings, indices_by_sampling), filter(None, decoded_frames)
    while not collector.is_complete:
        if (decoded_frame := next(valid_frames, None)) is None:
            raise FullDecodeRequired
        collector.add_frame(decoded_frame)
    return collector


def stack_frames(frames: list[Array]) -> Array:
    """Stack `frames` into one (frames, height, width, 3) array, centering smaller frames on black.

    Sizes differ when a "fit" view is applied to a stream whose aspect ratio changes.
    """
    height, width, _ = np.max([frame.shape for frame in frames], axis=0)
    frame_stack = np.zeros((len(frames), height, width, 3), np.uint8)
    for canvas, frame in zip(frame_stack, frames, strict=True):
        top, left = (height - frame.shape[0]) // 2, (width - frame.shape[1]) // 2
        canvas[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
    return frame_stack
