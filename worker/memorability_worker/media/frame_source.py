"""The decoder-independent interface to the frames of a video or an animated image.

A frame index is a frame's zero-based index in presentation order.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from memorability_core.array_type import Array
from memorability_core.results import TIMESTAMP_TOLERANCE_SECONDS
from memorability_worker.media.media_file import create_damaged_video_error

MAX_REORDER_FRAMES = 16  # No codec's presentation order and decoding order differ by more frames.


class DisplayGeometry(NamedTuple):
    """The cropping, sample aspect ratio and display matrix to apply to a decoded frame.

    `crop` is the number of pixels to remove at the left, right, top and bottom. `display_matrix` (a, b, c, d)
    maps (x, y) to (a x + c y, b x + d y).
    """

    crop: tuple[int, int, int, int] = (0, 0, 0, 0)
    sample_aspect_ratio: float = 1.0
    display_matrix: tuple[int, int, int, int] = (1, 0, 0, 1)


class DecodedFrame(NamedTuple):
    """A decoded `frame` with its index in presentation order and its display `geometry`."""

    frame_index: int
    frame: av.VideoFrame
    geometry: DisplayGeometry = DisplayGeometry()


class StreamMetadata(NamedTuple):
    """Metadata of the decoded video stream and its container.

    `start_seconds` is the first frame's presentation timestamp in the container. All other times in this
    package are relative to it.
    """

    stream_index: int
    start_seconds: float
    frame_rate: Fraction | None
    timecode: str | None
    has_audio: bool


@dataclass(frozen=True)
class FrameSource:
    """The frame timestamps of a video or an animated image, and a function that decodes its frames.

    Attributes
    ----------
    frame_seconds
        The presentation time of each frame, relative to the first frame.
    duration_seconds
        The time from the start of the first frame to the end of the last.
    decode_frames
        Given None, decodes sequentially and yields None for each corrupt packet. Given a set of frame
        indices, yields the same frames for those indices only, skipping packets where that is exact, or
        raises `FullDecodeRequired`. An index without a frame, such as a second field, gets the preceding
        frame.
    is_placeholder
        For each frame index, whether the packet only repeats the preceding frame.
    truncation_message
        A sentence that describes the truncation, or None if the file is complete.
    stream_metadata
        None for an animated image that Pillow decodes.
    """

    frame_seconds: Array
    duration_seconds: float
    decode_frames: Callable[[set[int] | None], Iterator[DecodedFrame | None]]
    is_placeholder: Array
    truncation_message: str | None = None
    stream_metadata: StreamMetadata | None = None

    def decode_frames_at(self, times: list[float]) -> Iterator[DecodedFrame]:
        """Yield the frame displayed at each of the ascending `times`, in seconds.

        A frame that fails to decode is replaced by the last decoded frame. Raise `MemorabilityError` if no
        frame decodes.
        """
        pending_indices = deque(find_frame_indices(self.frame_seconds, times).tolist())
        with suppress(FullDecodeRequired):
            for decoded_frame in filter(None, self.decode_frames(set(pending_indices))):
                while pending_indices and pending_indices[0] <= decoded_frame.frame_index:
                    pending_indices.popleft()
                    yield decoded_frame
        previous_frame = None
        for decoded_frame in filter(None, self.decode_frames(None)) if pending_indices else ():
            while pending_indices and pending_indices[0] < decoded_frame.frame_index:
                pending_indices.popleft()
                yield previous_frame or decoded_frame
            if not pending_indices:
                return
            previous_frame = decoded_frame
        for _ in pending_indices:
            if previous_frame is None:
                raise create_damaged_video_error("No frame of the video decodes.")
            yield previous_frame


class FullDecodeRequired(Exception):
    """A requested frame is missing or corrupt, so a sequential decode must determine the valid frames."""


def find_frame_indices(frame_seconds: Array | list[float], times: list[float]) -> Array:
    """Return the index of the frame that is displayed at each of `times`, in seconds.

    That is the last frame whose timestamp in `frame_seconds` is not later, within
    `TIMESTAMP_TOLERANCE_SECONDS`. A time before the first frame gives 0.
    """
    insertion_indices = np.searchsorted(frame_seconds, np.add(times, TIMESTAMP_TOLERANCE_SECONDS), "right")
    return np.maximum(insertion_indices - 1, 0)
