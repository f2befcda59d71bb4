"""Remuxes a video, without re-encoding, so that its first frame has timestamp 0.

Browsers handle a nonzero start time inconsistently: Chromium keeps the container's timestamps, Firefox
applies a different offset, and WebKitGTK may fail to seek. In the remuxed file, the playback time equals the
timeline's time in all three.
"""

from pathlib import Path

import av
from av.container import InputContainer
from PIL import Image

from memorability_core.job_progress import report_progress
from memorability_core.store.base import translate_disk_errors
from memorability_worker.media.decoding.sampled_frames import open_media
from memorability_worker.media.demuxing.container import demux_packets, get_format_name, open_container
from memorability_worker.media.frame_source import StreamMetadata
from memorability_worker.media.media_file import MediaFile

MAX_START_OFFSET_SECONDS = 0.1  # Many files have a start offset of one or two frames.
_MUXERS = {"mov": "mp4", "matroska": "matroska", "mpegts": "mp4"}


def has_start_offset(stream_metadata: StreamMetadata | None) -> bool:
    """Return whether `stream_metadata` has a start time greater than `MAX_START_OFFSET_SECONDS`."""
    return stream_metadata is not None and stream_metadata.start_seconds > MAX_START_OFFSET_SECONDS


def remux_from_zero(media: MediaFile, output_path: Path) -> bool:
    """Remux `media` to `output_path` with its first frame at timestamp 0, dropping any earlier audio.

    Return False if `media` has no start offset or cannot be remuxed, and True otherwise.
    """
    frame_source = open_media(media)
    if isinstance(frame_source, Image.Image) or not (
        frame_source.stream_metadata and has_start_offset(frame_source.stream_metadata)
    ):
        return False
    with open_container(media) as input_container, translate_disk_errors():
        try:
            return get_format_name(input_container) in _MUXERS and _remux_packets(
                input_container, frame_source.stream_metadata, output_path
            )
        except ValueError:  # The muxer rejects the codec or timestamps, and so would a browser.
            return False


def _remux_packets(
    input_container: InputContainer, stream_metadata: StreamMetadata, output_path: Path
) -> bool:
    """Copy the video stream and the first supported audio stream to `output_path`, and return True.

    `stream_metadata.start_seconds` is subtracted from all timestamps.
    """
    video_stream = next(
        stream for stream in input_container.streams.video if stream.index == stream_metadata.stream_index
    )
    muxer = _MUXERS[get_format_name(input_container)]
    muxer = "webm" if muxer == "matroska" and video_stream.codec_context.name in ("vp8", "vp9") else muxer
    options = {"movflags": "faststart"} if muxer == "mp4" else {}
    with av.open(str(output_path), "w", muxer, options=options) as output_container:
        audio_streams = [
            stream
            for stream in input_container.streams.audio
            if stream.codec_context
            and stream.codec_context.codec.canonical_name in output_container.supported_codecs
        ]
        output_streams = {
            stream.index: output_container.add_stream_from_template(stream, opaque=True)
            for stream in (video_stream, *audio_streams[:1])
        }
        for packet in demux_packets(input_container):
            report_progress()
            if packet.stream_index not in output_streams or packet.pts is None or not packet.time_base:
                continue
            timestamp_offset = round(stream_metadata.start_seconds / packet.time_base)
            if packet.pts >= timestamp_offset or packet.stream_index == video_stream.index:
                packet.pts -= timestamp_offset
                packet.dts = None if packet.dts is None else packet.dts - timestamp_offset
                packet.stream = output_streams[packet.stream_index]
                output_container.mux(packet)
    return True
