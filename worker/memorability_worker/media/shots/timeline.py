"""Detects shot boundaries and samples each window and the whole video, in one sequential decode.

Note: why window frames are sampled from a grid
-----------------------------------------------
A window's timestamps depend on the end of its shot, which is detected later. Frames are therefore converted
and buffered at a fixed rate, and each timestamp is rounded to the nearest grid point inside its window.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from memorability_core.array_type import Array
from memorability_core.features import ShotInfo
from memorability_worker.media.decoding.sampled_frames import (
    DecodeStatistics,
    FrameCollector,
    SampledFrames,
    compute_frame_indices,
    open_media,
    resample_blank_frames,
    sample_frames,
    stack_frames,
)
from memorability_worker.media.frame_source import DecodedFrame, FrameSource, find_frame_indices
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import Sampling, Stacks, TimeRange
from memorability_worker.media.shots.detector import DETECTION_DELAY_SECONDS, ShotBoundaryDetector
from memorability_worker.media.shots.windows import WindowSplitter
from memorability_worker.media.transforms.blank_frames import find_non_blank_indices
from memorability_worker.media.transforms.frame_converter import FrameConverter

GRID_FPS = 4.0  # A `Stacks` sampler uses its `fps` instead.
_END_MARGIN_SECONDS = 0.005  # The frame at a window's end time belongs to the next shot.


@dataclass(frozen=True)
class WindowFrames:
    """The sampled frames of one timeline window, with one list item per sampling.

    Each array in `frames` is uint8 RGB of shape (frames, height, width, 3), and `frame_seconds` has the
    presentation time of each frame.
    """

    start_seconds: float
    end_seconds: float
    shot_info: ShotInfo
    frames: list[Array]
    frame_seconds: list[list[float]]


class _FrameGridBuffer:
    """Buffers one sampling's converted frames at a fixed rate, from the start of the current window."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._fps = sampling.times.fps if isinstance(sampling.times, Stacks) else GRID_FPS
        self._converter = FrameConverter()
        self._frame_seconds: list[float] = []
        self._frames: list[Array] = []

    def add_frame(self, decoded_frame: DecodedFrame, display_range: TimeRange) -> None:
        """Buffer `decoded_frame` if `display_range` contains a grid point or the buffer is empty."""
        grid_index = math.floor(display_range[0] * self._fps)
        grid_times = [grid_index / self._fps, (grid_index + 1) / self._fps]
        is_displayed = find_frame_indices([-math.inf, *display_range], grid_times) == 1
        if is_displayed.any() or not self._frames:
            self._frame_seconds.append(display_range[0])
            self._frames.append(self._converter(decoded_frame, self._sampling.view))

    def pop_window_frames(self, start_seconds: float, end_seconds: float) -> tuple[Array, list[float]]:
        """Return the sampled frames from `start_seconds` to `end_seconds`, and their timestamps.

        Discard the buffered frames that later windows do not need.
        """
        first_grid_index = math.ceil(start_seconds * self._fps - 1e-6)
        last_grid_index = max(first_grid_index, math.floor((end_seconds - _END_MARGIN_SECONDS) * self._fps))
        nearest_grid_indices = (
            math.floor((start_seconds + timestamp) * self._fps + 0.501)
            for timestamp in self._sampling.times(end_seconds - start_seconds)
        )
        grid_times = [
            min(max(grid_index, first_grid_index), last_grid_index) / self._fps
            for grid_index in nearest_grid_indices
        ]
        buffer_indices = find_frame_indices(self._frame_seconds, grid_times)
        selected_frames = [self._frames[index] for index in buffer_indices]
        if self._sampling.skip_blank and not find_non_blank_indices(selected_frames):
            first_buffer_index, last_buffer_index = find_frame_indices(
                self._frame_seconds, [first_grid_index / self._fps, last_grid_index / self._fps]
            )
            buffered_frames = self._frames[first_buffer_index : last_buffer_index + 1]
            if non_blank_indices := find_non_blank_indices(buffered_frames, len(buffer_indices)):
                buffer_indices = first_buffer_index + np.array(non_blank_indices)
        window_samples = (
            stack_frames([self._frames[index] for index in buffer_indices]),
            [self._frame_seconds[index] for index in buffer_indices],
        )
        (first_retained_index,) = find_frame_indices(self._frame_seconds, [end_seconds])
        del self._frame_seconds[:first_retained_index], self._frames[:first_retained_index]
        return window_samples


def _iter_window_ranges(
    frame_source: FrameSource,
    decoded_frames: Iterable[DecodedFrame],
    grids: list[_FrameGridBuffer],
    detector: ShotBoundaryDetector,
    splitter: WindowSplitter,
) -> Iterator[TimeRange]:
    """Pass `decoded_frames` to `grids` and `detector`, and yield each window's time range in seconds.

    A range is yielded only after its frames are buffered.
    """
    previous_frame: DecodedFrame | None = None

    def buffer_frame(decoded_frame: DecodedFrame, end_seconds: float) -> None:
        start_seconds = float(frame_source.frame_seconds[decoded_frame.frame_index])
        for grid in grids:
            grid.add_frame(decoded_frame, (start_seconds, end_seconds))

    def split_at_boundaries(boundaries: Iterable[float]) -> Iterator[TimeRange]:
        for boundary in boundaries:  # A dissolve's midpoint can lie between two frames.
            frame_index = np.searchsorted(frame_source.frame_seconds, boundary)
            if frame_index < len(frame_source.frame_seconds):
                yield from splitter.add_boundary(float(frame_source.frame_seconds[frame_index]))

    for decoded_frame in decoded_frames:
        seconds = float(frame_source.frame_seconds[decoded_frame.frame_index])
        buffer_frame(previous_frame or decoded_frame, seconds)
        previous_frame = decoded_frame
        yield from split_at_boundaries(detector.process_frame(seconds, decoded_frame.frame))
        yield from splitter.extend_shot(seconds - DETECTION_DELAY_SECONDS)
    if previous_frame:
        buffer_frame(previous_frame, math.inf)
        yield from split_at_boundaries(detector.flush(frame_source.duration_seconds))
        yield from splitter.flush()


def _merge_single_frame_windows(
    time_ranges: Iterable[TimeRange], frame_source: FrameSource
) -> Iterator[TimeRange]:
    """Yield `time_ranges`, merging each range in which the displayed frame does not change into the next.

    This avoids duplicate windows for a frame with a long duration.
    """
    start = 0.0
    for _, end in time_ranges:
        if (
            end == frame_source.duration_seconds
            or len(set(find_frame_indices(frame_source.frame_seconds, [start, end]))) > 1
        ):
            yield start, end
            start = end


def decode_timeline(
    media: MediaFile, window_samplings: Sequence[Sampling], video_samplings: Sequence[Sampling]
) -> Iterator[WindowFrames | SampledFrames]:
    """Yield a `WindowFrames` for each window of `media`, then one `SampledFrames` for the whole video.

    `window_samplings` are applied to each window as if it were a separate clip. The last item equals
    `decode_sampled_frames(media, video_samplings)`.
    """
    frame_source = open_media(media)
    if isinstance(frame_source, Image.Image):
        image_samples = sample_frames(frame_source, window_samplings)
        shot_info = ShotInfo(shot=0, clear_seconds=(0, 0))
        frame_seconds = [timestamps.tolist() for timestamps in image_samples.frame_seconds]
        yield WindowFrames(0.0, 0.0, shot_info, image_samples.frames, frame_seconds)
        yield sample_frames(frame_source, video_samplings)
        return
    statistics = DecodeStatistics(frame_source)
    collector = FrameCollector(video_samplings, compute_frame_indices(frame_source, video_samplings))
    grids = [_FrameGridBuffer(sampling) for sampling in window_samplings]

    def iter_decoded_frames() -> Iterator[DecodedFrame]:
        last_frame_index = -1
        for decoded_frame in frame_source.decode_frames(None):
            statistics.record_frame(decoded_frame)
            if decoded_frame and decoded_frame.frame_index > last_frame_index:
                last_frame_index = decoded_frame.frame_index
                collector.add_frame(decoded_frame)
                yield decoded_frame

    detector, splitter = ShotBoundaryDetector(), WindowSplitter(frame_source.duration_seconds)
    window_ranges = _iter_window_ranges(frame_source, iter_decoded_frames(), grids, detector, splitter)
    for start, end in _merge_single_frame_windows(window_ranges, frame_source):
        shot_info = ShotInfo(shot=splitter.shot_index, clear_seconds=detector.find_clear_range(start, end))
        window_samples = [grid.pop_window_frames(start, end) for grid in grids]
        yield WindowFrames(
            start,
            end,
            shot_info,
            [samples[0] for samples in window_samples],
            [samples[1] for samples in window_samples],
        )
    if statistics.require_valid_fraction() == 1 and collector.is_complete:
        sampled_frames = collector.build_sampled_frames(frame_source)
        yield resample_blank_frames(sampled_frames, frame_source, video_samplings)
    else:
        # Corrupt frames can change the sampled timestamps.
        yield sample_frames(frame_source, video_samplings)
