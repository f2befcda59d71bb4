"""Encodes study clips: silent MP4 files of a fixed duration and resolution, for playback in browsers."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from memorability_core.job_progress import report_progress
from memorability_worker.media.decoding.sampled_frames import open_media
from memorability_worker.media.encoding.mp4 import create_centered_frame, open_mp4
from memorability_worker.media.frame_source import FrameSource
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import View
from memorability_worker.media.transforms.frame_converter import FrameConverter, resize_image

# A square frame gives portrait and landscape clips the same display size. The letterbox bars match the page's
# black background.
SIDE_PIXELS, FPS = 640, 30
_VIEW, _SIZE = View("fit", SIDE_PIXELS), (SIDE_PIXELS, SIDE_PIXELS)
_X264_OPTIONS = {"profile": "main", "preset": "veryfast", "crf": "23", "maxrate": "1200k", "bufsize": "2400k"}


def _decode_clip_frames(frame_source: FrameSource, frame_count: int) -> Iterator[av.VideoFrame]:
    """Yield the first `frame_count` frames of `frame_source` resampled to `FPS`, resized and letterboxed."""
    converter, frame_index = FrameConverter(), None
    times = [output_index / FPS for output_index in range(frame_count)]
    for decoded_frame in frame_source.decode_frames_at(times):
        if decoded_frame.frame_index != frame_index:
            frame_index = decoded_frame.frame_index
            frame = create_centered_frame(Image.fromarray(converter(decoded_frame, _VIEW)), _SIZE)
        yield frame


def write_study_clip(media: MediaFile, duration_seconds: float, output_path: Path) -> Path:
    """Encode the first `duration_seconds` of `media` as H.264 in MP4 at `output_path`, and return that path.

    A still image, or the last frame of a shorter video, is repeated to fill the duration.
    """
    source, frame_count = open_media(media), round(duration_seconds * FPS)
    if isinstance(source, Image.Image):
        still_frame = create_centered_frame(Image.fromarray(resize_image(source, _VIEW)), _SIZE)
        frames = iter([still_frame] * frame_count)
    else:
        frames = _decode_clip_frames(source, frame_count)
    mp4_writer = open_mp4(output_path, Fraction(FPS), _SIZE, _X264_OPTIONS, media.thread_count)
    with mp4_writer as (container, stream):
        for frame_index, frame in enumerate(frames):
            report_progress()
            frame.pts = frame_index
            container.mux(stream.encode(frame))
    return output_path
