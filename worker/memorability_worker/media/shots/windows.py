"""Splits shots into windows of about `WINDOW_SECONDS`, incrementally during decoding."""

from collections.abc import Iterator
from itertools import pairwise

from memorability_worker.media.sampling import TimeRange

WINDOW_SECONDS = 3.0
# Only the last part of a long shot is split evenly, because its frames are buffered until the shot ends.
MAX_EVEN_SPLIT_SECONDS = 12.0
MIN_SHOT_SECONDS = 0.5  # A shorter shot counts as a flash, and is merged with an adjacent shot.


class WindowSplitter:
    """Takes shot boundaries in ascending order, and yields each window's time range as soon as it is final.

    `shot_index` is the index of the shot that contains the last yielded window.
    """

    def __init__(self, duration_seconds: float) -> None:
        self._duration_seconds = duration_seconds
        self._shot_start_seconds = self._window_start_seconds = 0.0
        self.shot_index = 0

    def extend_shot(self, seconds: float) -> Iterator[TimeRange]:
        """Yield the windows that are final, given that the current shot lasts at least until `seconds`."""
        while seconds - self._window_start_seconds > MAX_EVEN_SPLIT_SECONDS:
            start_seconds = self._window_start_seconds
            self._window_start_seconds += WINDOW_SECONDS
            yield start_seconds, self._window_start_seconds

    def add_boundary(self, seconds: float) -> Iterator[TimeRange]:
        """End the current shot at `seconds`, and yield its remaining windows.

        Ignore a boundary less than `MIN_SHOT_SECONDS` from the shot's start or the video's end.
        """
        if min(seconds - self._shot_start_seconds, self._duration_seconds - seconds) >= MIN_SHOT_SECONDS:
            yield from self._end_shot(seconds)
            self.shot_index += 1

    def flush(self) -> Iterator[TimeRange]:
        """Yield the remaining windows of the last shot."""
        return self._end_shot(self._duration_seconds)

    def _end_shot(self, end_seconds: float) -> Iterator[TimeRange]:
        """Yield the remaining windows of the shot that ends at `end_seconds`, and start the next shot."""
        yield from self.extend_shot(end_seconds)
        start_seconds = self._window_start_seconds
        self._window_start_seconds = self._shot_start_seconds = end_seconds
        remaining_seconds = end_seconds - start_seconds
        window_count = max(1, round(remaining_seconds / WINDOW_SECONDS))
        starts = [start_seconds + remaining_seconds * index / window_count for index in range(window_count)]
        yield from pairwise([*starts, end_seconds])
