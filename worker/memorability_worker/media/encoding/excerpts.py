"""Exports a frame or a clip of a video, at full resolution and in display orientation."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageFilter, ImageOps
from PIL.PngImagePlugin import PngInfo

from memorability_core.highlights import HIGHLIGHT_DISCLAIMER
from memorability_core.job_progress import report_progress
from memorability_core.results import TIMESTAMP_TOLERANCE_SECONDS, Moment
from memorability_core.store.base import translate_disk_errors
from memorability_worker.media.decoding.audio import SAMPLE_RATE, read_audio
from memorability_worker.media.decoding.sampled_frames import open_media
from memorability_worker.media.encoding.mp4 import create_centered_frame, open_mp4
from memorability_worker.media.frame_source import FrameSource
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.transforms.frame_converter import FrameConverter, create_full_resolution_view
from memorability_worker.media.transforms.tone_mapping import UNSPECIFIED, ColorTags

DEFAULT_FPS, MAX_EXPORT_FPS = 30, 120  # Browser recordings declare 1,000 fps or no frame rate.
_X264_OPTIONS = {"preset": "veryfast", "crf": "17"}
_LUT_SIZE = 49


class ExportMetadata(NamedTuple):
    """The frame rate, start timecode and audio presence that an export of a video uses."""

    frame_rate: Fraction
    timecode: str | None
    has_audio: bool


def _get_export_metadata(frame_source: FrameSource) -> ExportMetadata:
    """Return the export metadata of `frame_source`. A missing or out-of-range rate becomes `DEFAULT_FPS`."""
    if not (stream_metadata := frame_source.stream_metadata):
        return ExportMetadata(Fraction(DEFAULT_FPS), None, False)
    frame_rate = (
        stream_metadata.frame_rate
        if stream_metadata.frame_rate and 1 <= stream_metadata.frame_rate <= MAX_EXPORT_FPS
        else DEFAULT_FPS
    )
    return ExportMetadata(Fraction(frame_rate), stream_metadata.timecode, stream_metadata.has_audio)


def _open_frame_source(media: MediaFile) -> FrameSource:
    frame_source = open_media(media)
    assert isinstance(frame_source, FrameSource)  # Callers never request a time range of a still image.
    return frame_source


def read_export_metadata(media: MediaFile) -> ExportMetadata:
    """Index the video `media` and return its `ExportMetadata`."""
    return _get_export_metadata(_open_frame_source(media))


def compute_frame_range(start_seconds: float, end_seconds: float, frame_rate: Fraction) -> range:
    """Return the indices of the frames at `frame_rate` that start in [`start_seconds`, `end_seconds`).

    The range has at least one index.
    """
    start_index, stop_index = (
        math.ceil((seconds - TIMESTAMP_TOLERANCE_SECONDS) * frame_rate)
        for seconds in (start_seconds, end_seconds)
    )
    return range(start_index, max(stop_index, start_index + 1))


def write_frame(media: MediaFile, seconds: float, format: str, output_path: Path) -> Path:
    """Write the frame of `media` displayed at `seconds` to `output_path`, and return that path.

    The file is a PNG if `format` is "png", and a JPEG otherwise.
    """
    if isinstance(image := open_media(media), FrameSource):
        decoded_frame = next(image.decode_frames_at([seconds]))
        image = Image.fromarray(FrameConverter()(decoded_frame, create_full_resolution_view(decoded_frame)))
    png_info = PngInfo()
    png_info.add_text("Comment", HIGHLIGHT_DISCLAIMER)
    with translate_disk_errors():
        if format == "png":
            image.save(output_path, "PNG", pnginfo=png_info)
        else:
            image.save(output_path, "JPEG", quality=95, subsampling=0, comment=HIGHLIGHT_DISCLAIMER)
    return output_path


@cache
def _build_tone_mapping_lut(color_tags: ColorTags) -> ImageFilter.Color3DLUT:
    """Return a 3D LUT that converts RGB with `color_tags` to SDR BT.709.

    A LUT is faster than tone mapping each frame, and a fixed curve prevents flicker in bright regions.
    """
    levels = np.linspace(0, 1, _LUT_SIZE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)
    return ImageFilter.Color3DLUT(_LUT_SIZE, (color_tags.convert_to_sdr(signal) / 255).ravel().tolist())


def _decode_images(frame_source: FrameSource, times: list[float]) -> Iterator[Image.Image]:
    """Yield the frame displayed at each of `times` (seconds) as a full-resolution SDR image."""
    converter, frame_index = FrameConverter(), None
    for decoded_frame in frame_source.decode_frames_at(times):
        if decoded_frame.frame_index != frame_index:
            frame_index, frame = decoded_frame.frame_index, decoded_frame.frame
            color_tags = ColorTags(frame.color_primaries, frame.color_trc)
            frame.color_primaries = frame.color_trc = UNSPECIFIED
            image = Image.fromarray(converter(decoded_frame, create_full_resolution_view(decoded_frame)))
            frame.color_primaries, frame.color_trc = color_tags.primaries, color_tags.transfer
            if color_tags.is_hdr_or_wide_gamut:
                image = image.filter(_build_tone_mapping_lut(color_tags))
        yield image


def write_clip(media: MediaFile, moments: Sequence[Moment], output_path: Path) -> Path:
    """Concatenate `moments` of `media` into an H.264 and AAC MP4 at `output_path`, and return that path.

    The clip keeps the source frame rate, and has audio only if the source does.
    """
    frame_source = _open_frame_source(media)
    frame_rate, _, has_audio = _get_export_metadata(frame_source)
    frame_ranges = [
        compute_frame_range(moment.start_seconds, moment.end_seconds, frame_rate) for moment in moments
    ]
    times = [float(frame_index / frame_rate) for frame_index in chain(*frame_ranges)]
    images = _decode_images(frame_source, times)
    first_image = next(images)
    # H.264 requires even dimensions.
    size = max(2, first_image.width // 2 * 2), max(2, first_image.height // 2 * 2)
    mp4_writer = open_mp4(output_path, frame_rate, size, _X264_OPTIONS, media.thread_count)
    with mp4_writer as (container, video_stream):
        container.metadata["comment"] = HIGHLIGHT_DISCLAIMER
        audio_stream = None
        if has_audio and frame_source.stream_metadata:
            audio_stream = container.add_stream("aac", SAMPLE_RATE, layout="stereo")
            audio_stream.codec_context.bit_rate = 192_000
            time_ranges = [
                (float(frame_range.start / frame_rate), float(frame_range.stop / frame_rate))
                for frame_range in frame_ranges
            ]
            waveform = read_audio(media, frame_source.stream_metadata.start_seconds, time_ranges)
        for frame_index, image in enumerate(chain([first_image], images)):
            report_progress()
            # The resolution can change mid-stream.
            frame = create_centered_frame(
                image if image.size == first_image.size else ImageOps.contain(image, size), size
            )
            frame.pts = frame_index
            container.mux(video_stream.encode(frame))
            start_sample, end_sample = (
                round(index / frame_rate * SAMPLE_RATE) for index in (frame_index, frame_index + 1)
            )
            if audio_stream and waveform[:, start_sample:end_sample].size:
                audio_frame = av.AudioFrame.from_ndarray(
                    waveform[:, start_sample:end_sample].copy(), "fltp", "stereo"
                )
                audio_frame.sample_rate, audio_frame.pts = SAMPLE_RATE, start_sample
                container.mux(audio_stream.encode(audio_frame))
        if audio_stream:
            container.mux(audio_stream.encode())
    return output_path
