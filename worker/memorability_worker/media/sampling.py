"""Frame samplers, which are pure functions from a duration to timestamps, and frame resizing options."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

TimeRange = tuple[float, float]  # Start and end, in seconds.


class Sampler(Protocol):
    """A function that returns the timestamps to sample, in seconds, for a video of `duration_seconds`."""

    def __call__(self, duration_seconds: float) -> list[float]: ...


@dataclass(frozen=True)
class Spread:
    """A sampler that divides the video into equal intervals and returns one timestamp in each.

    Parameters
    ----------
    least
        The minimum number of timestamps.
    most
        The maximum number of timestamps.
    seconds_each
        The target interval length in seconds. The interval count is the duration divided by this value,
        rounded, and clamped between `least` and `most`.
    place
        The offset of each timestamp as a fraction of its interval. 0.5 is the midpoint.

    Examples
    --------
    >>> Spread(least=3, most=12)(6.0)
    [1.0, 3.0, 5.0]
    """

    least: int
    most: int
    seconds_each: float = 4.0
    place: float = 0.5

    def __call__(self, duration_seconds: float) -> list[float]:
        interval_count = min(self.most, max(self.least, round(duration_seconds / self.seconds_each)))
        return [duration_seconds * (index + self.place) / interval_count for index in range(interval_count)]


@dataclass(frozen=True)
class Stacks:
    """A sampler that returns fixed-length clips, for networks that take several frames as one input.

    The timestamps of all clips are concatenated. A clip is shifted to lie within the video. If the video is
    shorter than one clip, its last frame is repeated.

    Parameters
    ----------
    frames
        The number of frames in each clip.
    fps
        The sampling rate within a clip, in frames per second.
    centres
        The sampler that returns the center timestamp of each clip.

    Examples
    --------
    >>> Stacks(frames=4, fps=2.0, centres=Spread(least=1, most=1))(10.0)
    [4.0, 4.5, 5.0, 5.5]
    """

    frames: int
    fps: float
    centres: Spread

    def __call__(self, duration_seconds: float) -> list[float]:
        clip_seconds = self.frames / self.fps
        clip_starts = [
            max(0.0, min(center - clip_seconds / 2, duration_seconds - clip_seconds))
            for center in self.centres(duration_seconds)
        ]
        return [start + frame_index / self.fps for start in clip_starts for frame_index in range(self.frames)]


@dataclass(frozen=True)
class At:
    """A sampler that returns fixed timestamps.

    Parameters
    ----------
    seconds
        The timestamps in seconds. A timestamp after the end of the video is clamped to the duration, which
        selects the last frame.

    Examples
    --------
    >>> At((0.0, 1.5, 60.0))(10.0)
    [0.0, 1.5, 10.0]
    """

    seconds: tuple[float, ...]

    def __call__(self, duration_seconds: float) -> list[float]:
        return [min(timestamp, duration_seconds) for timestamp in self.seconds]


@dataclass(frozen=True)
class Every:
    """A sampler that returns timestamps at a regular interval, starting at 0.

    Parameters
    ----------
    seconds
        The interval between timestamps in seconds.
    most
        The maximum number of timestamps. If `seconds` would give more, the interval is increased so that
        `most` timestamps cover the whole video.

    Examples
    --------
    >>> Every(seconds=2.0, most=4)(5.0)
    [0.0, 2.0, 4.0]
    >>> Every(seconds=2.0, most=4)(20.0)
    [0.0, 5.0, 10.0, 15.0]
    """

    seconds: float
    most: int

    def __call__(self, duration_seconds: float) -> list[float]:
        timestamp_count = max(1, math.ceil(duration_seconds / self.seconds))
        interval_seconds = self.seconds if timestamp_count <= self.most else duration_seconds / self.most
        return [index * interval_seconds for index in range(min(timestamp_count, self.most))]


@dataclass(frozen=True)
class MiddleFrameSampler:
    """A sampler that returns the middle timestamp of the sampler `times`, so no extra frame is decoded."""

    times: Sampler

    def __call__(self, duration_seconds: float) -> list[float]:
        timestamps = self.times(duration_seconds)
        return [timestamps[len(timestamps) // 2]]


@dataclass(frozen=True)
class View:
    """The resizing and cropping applied to each sampled frame.

    Parameters
    ----------
    mode
        "squash" resizes to `side` × `side` and ignores the aspect ratio. "crop" resizes the short side to
        `side`, then takes a square center crop. "fit" resizes the long side to `side`.
    side
        The target side length in pixels.
    crop_side
        The side length of the center crop in pixels. Set it only for the mode "crop".
    filter
        The interpolation filter.
    crop_bars
        Whether to remove black or blurred letterbox bars before resizing.

    Raises
    ------
    ValueError
        If `crop_bars` is true and `mode` is not "squash".

    Examples
    --------
    >>> square_view = View("squash", 224, crop_bars=True)  # 224 × 224, without letterbox bars.
    >>> imagenet_view = View("crop", 256, crop_side=224)  # The standard ImageNet resize and center crop.
    """

    mode: Literal["squash", "crop", "fit"]
    side: int
    crop_side: int = 0
    filter: Literal["BICUBIC", "BILINEAR"] = "BICUBIC"
    crop_bars: bool = False

    def __post_init__(self) -> None:
        if self.crop_bars and self.mode != "squash":
            raise ValueError(f'`crop_bars=True` requires mode="squash", got mode={self.mode!r}.')

    def compute_scaled_size(self, width: float, height: float) -> tuple[int, int]:
        """Return the (width, height) of a `width` × `height` frame after resizing, before cropping."""
        if self.mode == "squash":
            return self.side, self.side
        scale = self.side / (min(width, height) if self.mode == "crop" else max(width, height))
        max_side = 16 * self.side  # Bounds the output size for extreme aspect ratios.
        return min(max_side, max(2, round(width * scale))), min(max_side, max(2, round(height * scale)))


@dataclass(frozen=True)
class Sampling:
    """The frames that an extractor receives: which timestamps to decode, and how to resize each frame.

    The frames are passed to the extractor as a uint8 RGB array of shape (frames, height, width, 3).

    Parameters
    ----------
    times
        A function from the video's duration to timestamps, both in seconds, such as a `Spread`, `Every`, `At`
        or `Stacks`.
    view
        The resizing and cropping of each frame.
    skip_blank
        Whether to exclude blank (uniform color) frames from the feature rows. If all sampled frames are
        blank, the video is resampled more densely. If those are blank too, it gets no score.

    Examples
    --------
    >>> sampling = Sampling(Spread(least=3, most=12), View("squash", 224), skip_blank=True)
    >>> sampling.times(6.0)
    [1.0, 3.0, 5.0]
    """

    times: Sampler
    view: View
    skip_blank: bool = False
