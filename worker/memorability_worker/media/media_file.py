"""An input media file with its resolution and duration limits."""

import os
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.files.input_file import open_descriptor

MAX_FPS = 1000
IMAGE_PIXEL_LIMIT_FACTOR = 4  # Phone photos have far more pixels than 8K video.
MAX_SIDE_PIXELS = 100_000  # Each image row has a memory overhead, regardless of its width.


@dataclass(frozen=True)
class MediaFile:
    """A file to decode, with its input limits and the number of decoder threads.

    `source` is a path or a file descriptor. A decoder process receives a descriptor, so that it reads the
    same file that was hashed.
    """

    source: Path | int
    max_duration_seconds: float
    max_pixels: int
    thread_count: int = 1

    def open(self) -> BufferedReader:
        """Return a new reader at offset 0. The reader does not expose the file name."""
        if isinstance(self.source, int):
            return open_descriptor(self.source)
        return os.fdopen(os.open(self.source, os.O_RDONLY), "rb")

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def validate_resolution(self, width: int, height: int, is_image: bool = False) -> None:
        """Raise `MemorabilityError` if `width` × `height` exceeds `max_pixels` or a side is too long.

        The limit per side is `MAX_SIDE_PIXELS`. With `is_image`, the pixel limit is
        `IMAGE_PIXEL_LIMIT_FACTOR` times higher.
        """
        pixel_limit = self.max_pixels * (IMAGE_PIXEL_LIMIT_FACTOR if is_image else 1)
        if width * height > pixel_limit:
            limit_message = f"{pixel_limit:,} pixels. Scale it down, or raise MEMORABILITY_MAX_PIXELS."
        elif max(width, height) > MAX_SIDE_PIXELS:
            limit_message = f"{MAX_SIDE_PIXELS:,} pixels per side. Crop it."
        else:
            return
        raise MemorabilityError(
            ErrorCode.RESOLUTION_TOO_HIGH,
            f"The resolution is {width}×{height}, over the limit of {limit_message}",
        )

    def validate_duration(self, duration_seconds: float, frame_count: int) -> None:
        """Raise `MemorabilityError` if `duration_seconds` or `frame_count` exceeds its limit.

        The limits are `max_duration_seconds` and the frame count of that duration at `MAX_FPS`.
        """
        max_frame_count = MAX_FPS * (self.max_duration_seconds + 1)
        # Containers round timestamps, so the tolerance accepts a video of exactly the maximum duration.
        if duration_seconds > self.max_duration_seconds + 0.01 or frame_count > max_frame_count:
            raise MemorabilityError(
                ErrorCode.TOO_LONG,
                f"The video is over the limit of {self.max_duration_seconds:g} seconds: "
                f"it has at least {duration_seconds:.2f} s and {frame_count:,} frames. "
                "Trim it, or raise MEMORABILITY_MAX_DURATION_SECONDS.",
            )


def create_damaged_video_error(message: str) -> MemorabilityError:
    """Return a `damaged_video` error with `message`, followed by advice to copy or export the file again."""
    return MemorabilityError(ErrorCode.DAMAGED_VIDEO, f"{message} Copy or export it again.")
