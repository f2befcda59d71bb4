"""Video previews for the web page, created from the same decode as the features."""

from collections.abc import Sequence
from dataclasses import dataclass

from memorability_worker.media.decoding.sampled_frames import SampledFrames
from memorability_worker.media.encoding.remux import has_start_offset
from memorability_worker.media.sampling import MiddleFrameSampler, Sampling, Spread, View
from memorability_worker.media.transforms.frame_converter import to_jpeg

_THUMBNAIL_VIEW = View("fit", 480, filter="BILINEAR")


@dataclass(frozen=True)
class Preview:
    """A video's thumbnail, and whether its first frame starts late enough to need a remux for playback."""

    thumbnail: bytes  # JPEG-encoded.
    has_start_offset: bool


def create_preview_sampling(samplings: Sequence[Sampling]) -> Sampling:
    """Return a one-frame sampling for the thumbnail.

    It reuses the middle timestamp of `samplings[0]`, if there is one, so that no extra frame is decoded.
    """
    return Sampling(
        MiddleFrameSampler(samplings[0].times) if samplings else Spread(1, 1),
        _THUMBNAIL_VIEW,
        skip_blank=True,
    )


def pop_preview(sampled_frames: SampledFrames) -> Preview:
    """Remove the last sampling's frame from `sampled_frames`, and return it as a preview."""
    (frame,), _ = sampled_frames.frames.pop(), sampled_frames.frame_seconds.pop()
    return Preview(to_jpeg(frame), has_start_offset(sampled_frames.stream_metadata))
