"""Decodes the audio of time ranges that are relative to the first video frame."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import av
import numpy as np

from memorability_core.array_type import Array
from memorability_core.job_progress import report_progress
from memorability_worker.media.demuxing.container import demux_packets, get_format_name, open_container
from memorability_worker.media.demuxing.packet_index import DISCONTINUOUS_FORMATS, MAX_FORWARD_JUMP_SECONDS
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.sampling import TimeRange

SAMPLE_RATE = 48_000
_FADE_SAMPLES = 240  # Prevents an audible click at each splice.
# Containers round timestamps, so frames within this tolerance count as contiguous.
_MAX_JITTER_SAMPLES = 1000
_PREROLL_SECONDS = 1.0  # Audio decoders need preceding packets to converge.


def _decode_audio_chunks(
    media: MediaFile, offset_seconds: float, time_ranges: Sequence[TimeRange]
) -> Iterator[tuple[int, Array]]:
    """Yield the audio within `_PREROLL_SECONDS` of `time_ranges` as (first sample index, samples) pairs.

    The samples have shape (2, sample_count). `offset_seconds` is the container timestamp of sample 0. Corrupt
    packets are skipped.
    """
    with open_container(media) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            return
        allows_discontinuity = get_format_name(container) in DISCONTINUOUS_FORMATS
        resamplers: dict[tuple[str, str, int], av.AudioResampler] = defaultdict(
            lambda: av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
        )
        expected_seconds: float | None = None
        next_sample_index = 0
        for packet in demux_packets(container, stream):
            report_progress()
            time_base = float(packet.time_base or 0)
            packet_seconds = (
                expected_seconds or 0.0 if packet.pts is None else packet.pts * time_base - offset_seconds
            )
            if (
                allows_discontinuity
                and expected_seconds is not None
                and not -0.1 < packet_seconds - expected_seconds < MAX_FORWARD_JUMP_SECONDS
            ):
                offset_seconds = offset_seconds + packet_seconds - expected_seconds
                packet_seconds = expected_seconds
            expected_seconds = packet_seconds + (packet.duration or 0) * time_base
            if packet_seconds > time_ranges[-1][1] + _PREROLL_SECONDS:
                return
            if not any(
                range_start - _PREROLL_SECONDS < expected_seconds
                and packet_seconds < range_end + _PREROLL_SECONDS
                for range_start, range_end in time_ranges
            ):
                continue
            with suppress(av.FFmpegError):
                for frame in stream.codec_context.decode(packet):
                    frame_seconds = packet_seconds if frame.time is None else frame.time - offset_seconds
                    sample_index = round(frame_seconds * SAMPLE_RATE)
                    if abs(sample_index - next_sample_index) >= _MAX_JITTER_SAMPLES:
                        next_sample_index = sample_index
                    audio_format = frame.format.name, frame.layout.name, frame.rate
                    frame.pts = None
                    for stereo_frame in resamplers[audio_format].resample(frame):
                        yield next_sample_index, stereo_frame.to_ndarray()
                        next_sample_index += stereo_frame.samples


def read_audio(media: MediaFile, start_seconds: float, time_ranges: Sequence[TimeRange]) -> Array:
    """Return the concatenated audio of `time_ranges` as a float32 array of shape (2, samples).

    `start_seconds` is the container timestamp of time 0. Missing audio is filled with silence, and
    non-contiguous ranges are joined with a short fade.
    """
    sample_ranges = [(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)) for start, end in time_ranges]
    segments = [np.zeros((2, end - start), np.float32) for start, end in sample_ranges]
    for chunk_start, samples in _decode_audio_chunks(media, start_seconds, time_ranges):
        for segment, (start, end) in zip(segments, sample_ranges, strict=True):
            overlap_start, overlap_end = max(chunk_start, start), min(chunk_start + samples.shape[1], end)
            if overlap_start < overlap_end:
                overlap_samples = samples[:, overlap_start - chunk_start : overlap_end - chunk_start]
                segment[:, overlap_start - start : overlap_end - start] = overlap_samples
    for index in range(1, len(segments)):
        if sample_ranges[index - 1][1] != sample_ranges[index][0]:
            for fade_region in (
                segments[index - 1][:, ::-1][:, :_FADE_SAMPLES],
                segments[index][:, :_FADE_SAMPLES],
            ):
                fade_region *= np.linspace(0, 1, fade_region.shape[1])
    return np.concatenate(segments, axis=1)
