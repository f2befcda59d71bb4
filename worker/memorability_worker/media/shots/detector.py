"""Detects shot boundaries: hard cuts, slide changes, fades and dissolves."""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from memorability_core.array_type import Array
from memorability_worker.media.sampling import TimeRange
from memorability_worker.media.shots.windows import MIN_SHOT_SECONDS
from memorability_worker.media.transforms.frame_converter import create_filter_graph, reformat_frame

DETECTION_DELAY_SECONDS = 3.0  # A dissolve is detectable only after part of the next shot is decoded.
SCENE_SCORE_THRESHOLD = 0.25  # FFmpeg's scene score ranges from 0 to 1.
# A slide change alters a small fraction of the pixels, and the video is static before and after it.
MIN_SLIDE_CHANGE_FRACTION, MIN_STATIC_SECONDS = 0.003, 1.5
_PIXEL_CHANGE_THRESHOLD = 24
# Contrast is the range of 8-bit levels in a frame. Two thresholds provide hysteresis for dark video.
BLANK_CONTRAST_THRESHOLD, VISIBLE_CONTRAST_THRESHOLD = 16, 24
# A low-contrast frame next to a blank frame indicates a fade, so the excluded range is extended by a margin.
LOW_CONTRAST_THRESHOLD, FADE_MARGIN_SECONDS = 64, 0.4
# In a dissolve, a frame is the mean of two dissimilar frames at equal distances before and after it.
_DISSOLVE_RADII_SECONDS = (0.25, 0.5, 1.0)
MAX_RESIDUAL, MAX_CORRELATION, MIN_CHANGE_LEVELS = 0.3, 0.6, 8.0
_STEP_SECONDS = 1 / 12
_WIDTH, _HEIGHT, _BLOCK_SIDE = 96, 54, 6


class _DissolveDetector:
    """Detects dissolves in block-averaged frames that are resampled at intervals of `_STEP_SECONDS`."""

    def __init__(self) -> None:
        self._radii = [round(seconds / _STEP_SECONDS) for seconds in _DISSOLVE_RADII_SECONDS]
        self._block_means: deque[Array] = deque(maxlen=2 * max(self._radii) + 1)
        self._step_count = 0
        self._best_candidate: tuple[float, TimeRange] | None = None

    def process_frame(self, end_seconds: float, pixels: Array) -> Iterator[TimeRange]:
        """Add the frame `pixels`, displayed until `end_seconds`, and yield confirmed dissolve ranges."""
        target_step_count = int(end_seconds / _STEP_SECONDS)
        # Bounds the cost of a long static frame.
        self._step_count = max(self._step_count, target_step_count - 4 * max(self._radii))
        if self._step_count < target_step_count:
            blocks = pixels.reshape(-1, _BLOCK_SIDE, _WIDTH // _BLOCK_SIDE, _BLOCK_SIDE, 3)
            block_means = blocks.mean((1, 3)).reshape(-1, 3)
        while self._step_count < target_step_count:
            self._step_count += 1
            self._block_means.append(block_means)
            step_seconds = self._step_count * _STEP_SECONDS
            for radius in self._radii:
                residual = self._compute_residual(radius)
                if residual < (self._best_candidate[0] if self._best_candidate else MAX_RESIDUAL):
                    self._best_candidate = residual, (step_seconds - 2 * radius * _STEP_SECONDS, step_seconds)
            if (
                self._best_candidate
                and step_seconds - sum(self._best_candidate[1]) / 2 > DETECTION_DELAY_SECONDS - 1
            ):
                yield from self.flush()

    def flush(self) -> Iterator[TimeRange]:
        """Yield the time range of the pending dissolve candidate, if any, and clear it."""
        if self._best_candidate:
            yield self._best_candidate[1]
            self._best_candidate = None

    def _compute_residual(self, radius: int) -> float:
        """Return the distance of the middle frame from the mean of the frames `radius` steps to either side.

        It is relative to the distance between those two. Return 1.0 if they cannot be the ends of a dissolve.
        """
        if len(self._block_means) <= 2 * radius:
            return 1.0
        start_frame, middle_frame, end_frame = (
            self._block_means[-1 - multiple * radius] for multiple in (2, 1, 0)
        )
        difference = end_frame - start_frame
        # Exclude lighting changes, which keep the frames correlated, and moving objects, which change only
        # some blocks.
        start_centered, end_centered = start_frame - start_frame.mean(0), end_frame - end_frame.mean(0)
        start_norm, end_norm = np.linalg.norm(start_centered), np.linalg.norm(end_centered)
        if (start_centered * end_centered).sum() >= MAX_CORRELATION * start_norm * end_norm:
            return 1.0
        if np.median(np.abs(difference - np.median(difference, 0))) < MIN_CHANGE_LEVELS:
            return 1.0
        residual = middle_frame - (start_frame + end_frame) / 2
        return float(np.linalg.norm(residual) / np.linalg.norm(difference))


class ShotBoundaryDetector:
    """A streaming detector that takes every frame and yields the shot boundary times in ascending order.

    Each boundary is yielded `DETECTION_DELAY_SECONDS` after its timestamp.
    """

    def __init__(self) -> None:
        self._graph = graph = create_filter_graph()
        pixel_format = av.VideoFormat("rgb24")
        graph.link_nodes(
            graph.add_buffer(width=_WIDTH, height=_HEIGHT, format=pixel_format, time_base=Fraction(1)),
            graph.add("select", f"gt(scene,{SCENE_SCORE_THRESHOLD})"),
            graph.add("buffersink"),
        ).configure()
        self._scaler, self._dissolve_detector = VideoReformatter(), _DissolveDetector()
        self._pending_boundaries: list[float] = []  # A min-heap.
        self._recent_boundaries = -np.inf, 0.0  # The last two yielded boundaries.
        self._previous_pixels: Array | None = None
        self._last_motion_seconds = 0.0
        # The time of a change that is a slide change if the following frames are static.
        self._slide_candidate_seconds: float | None = None
        self._contrast = 255
        self._blank_start_seconds: float | None = None
        self._excluded_ranges: list[TimeRange] = []

    def process_frame(self, seconds: float, frame: av.VideoFrame) -> Iterator[float]:
        """Add `frame`, presented at `seconds`, and yield the boundaries whose detection delay has elapsed."""
        self._advance_time(seconds)
        thumbnail = reformat_frame(self._scaler, frame, (_WIDTH, _HEIGHT), "rgb24", Interpolation.AREA)
        pixels = thumbnail.to_ndarray().astype(np.int16)
        self._detect_slide_change(seconds, pixels)
        self._detect_fade(seconds, pixels)
        self._previous_pixels = pixels
        self._graph.vpush(thumbnail)
        with suppress(BlockingIOError):
            self._graph.vpull()
            heapq.heappush(self._pending_boundaries, seconds)
        while self._pending_boundaries and self._pending_boundaries[0] <= seconds - DETECTION_DELAY_SECONDS:
            yield self._pop_boundary()

    def flush(self, end_seconds: float) -> list[float]:
        """Return the remaining boundary times of a video that ends at `end_seconds`."""
        self._advance_time(end_seconds)
        self._add_dissolves(self._dissolve_detector.flush())
        if self._pending_boundaries or self._recent_boundaries[1]:  # The last shot can also be a flash.
            heapq.heappush(self._pending_boundaries, end_seconds)
        return [self._pop_boundary() for _ in range(len(self._pending_boundaries))]

    def find_clear_range(self, start: float, end: float) -> TimeRange | None:
        """Return the longest range from `start` to `end` (seconds) with no blank frame, flash or dissolve.

        Return None if there is none. Windows must be queried in ascending order.
        """
        self._excluded_ranges = sorted(
            time_range for time_range in self._excluded_ranges if time_range[1] > start
        )
        clear_ranges = []
        blank_ranges = [] if self._blank_start_seconds is None else [(self._blank_start_seconds, np.inf)]
        for excluded_start, excluded_end in sorted([*self._excluded_ranges, *blank_ranges, (end, end)]):
            clear_ranges.append((start, min(excluded_start, end)))
            start = max(start, excluded_end)
        clear_start, clear_end = max(clear_ranges, key=lambda clear_range: clear_range[1] - clear_range[0])
        return (round(clear_start, 3), round(clear_end, 3)) if clear_end > clear_start else None

    def _pop_boundary(self) -> float:
        """Remove and return the earliest pending boundary time.

        An isolated shot under `MIN_SHOT_SECONDS` is excluded from the clear ranges, because it is merged into
        a window that may not sample it. Consecutive short shots, as in a montage, are not excluded.
        """
        boundary = heapq.heappop(self._pending_boundaries)
        second_last_boundary, last_boundary = self._recent_boundaries
        later_boundaries = (seconds for seconds in self._pending_boundaries if seconds > boundary)
        next_boundary = min(later_boundaries, default=np.inf)
        if boundary > last_boundary:
            adjacent_shot_seconds = min(last_boundary - second_last_boundary, next_boundary - boundary)
            if boundary - last_boundary < MIN_SHOT_SECONDS <= adjacent_shot_seconds:
                self._excluded_ranges.append((last_boundary, boundary))
            self._recent_boundaries = last_boundary, boundary
        return boundary

    def _advance_time(self, seconds: float) -> None:
        """Extend the previous frame until `seconds`, and record confirmed slide changes and dissolves."""
        if (
            self._slide_candidate_seconds is not None
            and seconds - self._slide_candidate_seconds >= MIN_SHOT_SECONDS
        ):
            heapq.heappush(self._pending_boundaries, self._slide_candidate_seconds)
            self._slide_candidate_seconds = None
        if self._previous_pixels is not None:
            self._add_dissolves(self._dissolve_detector.process_frame(seconds, self._previous_pixels))

    def _add_dissolves(self, time_ranges: Iterator[TimeRange]) -> None:
        """Exclude each of `time_ranges`, and add a boundary at its midpoint if it contains none."""
        for start, end in time_ranges:
            if not any(start <= boundary <= end for boundary in self._pending_boundaries):
                heapq.heappush(self._pending_boundaries, (start + end) / 2)
            self._excluded_ranges.append((start, end))

    def _detect_slide_change(self, seconds: float, pixels: Array) -> None:
        """Mark `seconds` as a possible slide change if `pixels` changed after a static period."""
        changed_fraction = (
            0
            if self._previous_pixels is None
            else (np.abs(pixels - self._previous_pixels) > _PIXEL_CHANGE_THRESHOLD).mean()
        )
        if changed_fraction > MIN_SLIDE_CHANGE_FRACTION / 4:
            was_static = seconds - self._last_motion_seconds >= MIN_STATIC_SECONDS
            is_candidate = was_static and changed_fraction > MIN_SLIDE_CHANGE_FRACTION
            self._last_motion_seconds = seconds
            self._slide_candidate_seconds = seconds if is_candidate else None

    def _detect_fade(self, seconds: float, pixels: Array) -> None:
        """Add a boundary at `seconds` if the frame `pixels` starts or ends a run of blank frames."""
        previous_contrast = self._contrast
        self._contrast = max(int(np.ptp(pixels[..., channel])) for channel in range(3))
        if self._blank_start_seconds is None and self._contrast < BLANK_CONTRAST_THRESHOLD:
            margin_seconds = FADE_MARGIN_SECONDS * (previous_contrast < LOW_CONTRAST_THRESHOLD)
            self._blank_start_seconds = seconds - margin_seconds
            heapq.heappush(self._pending_boundaries, seconds)
        elif self._blank_start_seconds is not None and self._contrast > VISIBLE_CONTRAST_THRESHOLD:
            margin_seconds = FADE_MARGIN_SECONDS * (self._contrast < LOW_CONTRAST_THRESHOLD)
            self._excluded_ranges.append((self._blank_start_seconds, seconds + margin_seconds))
            self._blank_start_seconds = None
            heapq.heappush(self._pending_boundaries, seconds)
