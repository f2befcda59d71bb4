"""Detects blank frames, which have a uniform color apart from noise."""

import numpy as np
from PIL import Image

from memorability_core.array_type import Array

# Maximum minus minimum 8-bit level. Block averaging removes noise, but not small bright details such as
# stars.
MAX_PIXEL_RANGE, MAX_BLOCK_RANGE = 32, 8
_BLOCK_SIDE = 8


def _compute_level_range(image: Image.Image) -> int:
    """Return the largest difference between the maximum and minimum level in any channel of `image`."""
    return max(int(np.ptp(channel_extrema)) for channel_extrema in image.getextrema())


def is_blank_frame(frame: Array) -> bool:
    """Return whether the uint8 RGB `frame` has a uniform color, apart from noise."""
    image = Image.fromarray(frame)
    return (
        _compute_level_range(image) <= MAX_PIXEL_RANGE
        and _compute_level_range(image.reduce(_BLOCK_SIDE)) <= MAX_BLOCK_RANGE
    )


def find_non_blank_indices(frames: Array | list[Array], max_count: int | None = None) -> list[int]:
    """Return the indices of the non-blank `frames`, evenly subsampled to `max_count` if it is given."""
    indices = [index for index, frame in enumerate(frames) if not is_blank_frame(frame)]
    selected_count = min(len(indices), max_count or len(indices))
    return [
        indices[int(len(indices) * (interval_index + 0.5) / selected_count)]
        for interval_index in range(selected_count)
    ]
