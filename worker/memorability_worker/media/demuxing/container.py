"""Opens containers with a restricted set of FFmpeg demuxers, and reads their stream headers and packets."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import av
from av.container import InputContainer
from av.stream import Disposition

from memorability_core.errors import ErrorCode, MemorabilityError, create_empty_file_error
from memorability_worker.media.media_file import MediaFile

# An allowlist, because FFmpeg also opens playlists and concat scripts, which reference other files and URLs.
_VIDEO_FORMATS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,ogg,mxf,gif,apng,ivf,nut,dv,rm,yuv4mpegpipe,h264,hevc,m4v"
)
_AUDIO_FORMATS = "mp3,wav,flac,aac,aiff,ac3,amr,caf"  # Opened only to report that they have no video stream.
_CONTAINER_OPTIONS = {"format_whitelist": f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}", "protocol_whitelist": "none"}
_PLAYLIST_SIGNATURES = (b"#extm3u", b"ffconcat", b"<mpd", b"[playlist]", b"<playlist", b"file '")
_THUMBNAIL_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails


def _create_open_error(header: bytes) -> MemorabilityError:
    """Return the error for a file that FFmpeg cannot open, classified by its first bytes, `header`."""
    if not header:
        return create_empty_file_error()
    if header[4:8] == b"ftyp" or header.startswith(b"\x1aE\xdf\xa3"):
        return MemorabilityError(
            ErrorCode.DAMAGED_VIDEO,
            "The container index is missing or corrupt; the file may be truncated. Copy or export it again.",
        )
    if any(signature in header.lower() for signature in _PLAYLIST_SIGNATURES):
        return MemorabilityError(
            ErrorCode.PLAYLIST,
            "This is a playlist, which only references videos. Send the video file itself.",
        )
    return MemorabilityError(
        ErrorCode.NOT_A_VIDEO,
        "This is not a video or an image. Send a file such as MP4, MOV, WebM, MKV or JPEG.",
    )


@contextmanager
def open_container(media: MediaFile, **options: str) -> Iterator[InputContainer]:
    """Yield `media` as an input container, opened with the extra demuxer `options`.

    Raise `MemorabilityError` if it is empty, corrupt or not in an allowed format.
    """
    # The reader has no file name, so FFmpeg probes the format from the content only.
    with media.open() as file:
        header = file.read(512)
        file.seek(0)
        try:
            container = av.open(file, "r", container_options=_CONTAINER_OPTIONS | options)
        except (av.FFmpegError, OSError) as error:
            raise _create_open_error(header) from error
        with container:
            yield container


def get_format_name(container: InputContainer) -> str:
    """Return the first name of the demuxer of `container`, such as "mov" for an MP4 file."""
    return container.format.name.partition(",")[0]


def find_video_streams(container: InputContainer, media: MediaFile) -> list[av.VideoStream]:
    """Return the video streams of `container` that have a decoder, excluding cover art and thumbnails.

    Raise `MemorabilityError` if there are none, or if the smallest exceeds the resolution limit of `media`.
    """
    streams = [
        stream for stream in container.streams.video if not stream.disposition & _THUMBNAIL_DISPOSITIONS
    ]
    if not streams:
        raise MemorabilityError(
            ErrorCode.NO_VIDEO_STREAM, "The file has no video stream. Send a video or an image."
        )
    if not (streams := [stream for stream in streams if stream.codec_context is not None]):
        raise MemorabilityError(
            ErrorCode.UNSUPPORTED_CODEC, "The video codec is not supported. Export the video as H.264."
        )
    media.validate_resolution(*min(map(get_resolution, streams), key=lambda size: size[0] * size[1]))
    return streams


def get_resolution(stream: av.VideoStream) -> tuple[int, int]:
    """Return the (width, height) of `stream` in pixels."""
    return stream.codec_context.width, stream.codec_context.height


def count_video_streams(container: InputContainer) -> int:
    """Return the number of video streams, including those detected after `container` was opened.

    Only FFmpeg's format dump lists those streams.
    """
    previous_log_level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        return len(set(re.findall(r"(?m)^  Stream #0:(\d+)\S*: Video", container.dumps_format())))
    finally:
        av.logging.set_level(previous_log_level)


def read_crop(stream: av.VideoStream) -> tuple[int, int, int, int]:
    """Return the (left, right, top, bottom) crop in pixels from an MP4 clean aperture or Matroska crop."""
    side_data = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    top, bottom, left, right = struct.unpack("<4I", side_data)
    return left, right, top, bottom


def demux_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:  # type: ignore[type-arg]
    """Yield the non-empty packets of `streams` (default: all) until the end of file or a demuxing error."""
    is_mpegts, last_offsets = get_format_name(container) == "mpegts", dict[int, int]()
    with suppress(av.FFmpegError, OSError, IndexError):
        for packet in container.demux(*streams):
            if is_mpegts and packet.pos is not None:
                # FFmpeg buffers the last packet of a merged PID until the end of the file.
                if packet.pos < last_offsets.get(packet.stream_index, 0):
                    continue
                last_offsets[packet.stream_index] = packet.pos
            if packet.size:
                yield packet
