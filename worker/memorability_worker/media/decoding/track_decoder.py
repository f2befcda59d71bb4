"""Decodes one video track, either sequentially or only the packets that the requested frames depend on."""

import heapq
import struct
from collections import deque
from collections.abc import Iterator

import av
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer

from memorability_core.job_progress import report_progress
from memorability_worker.media.demuxing.container import demux_packets, open_container, read_crop
from memorability_worker.media.demuxing.packet_index import Track
from memorability_worker.media.frame_source import (
    MAX_REORDER_FRAMES,
    DecodedFrame,
    DisplayGeometry,
    FullDecodeRequired,
)
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.transforms.tone_mapping import BT709, BT2020, UNSPECIFIED

_BT601 = 6
_UNSPECIFIED_COLORSPACES = (0, UNSPECIFIED, 3)  # 0 means RGB, but untagged YUV frames also have it.
# FFmpeg's native decoders drop WebM's alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def decode_track(
    media: MediaFile, track: Track, frame_indices: set[int] | None
) -> Iterator[DecodedFrame | None]:
    """Yield the frames of `track` at `frame_indices`, or all frames if it is None.

    See `FrameSource.decode_frames` for the handling of corrupt packets.
    """
    with open_container(media, **track.options) as container:
        stream = container.streams[track.stream_index]
        assert isinstance(stream, av.VideoStream)
        # With frame threading, a decoding error also drops the adjacent frames.
        decoder = _configure_decoder(stream, media, "SLICE" if frame_indices is None else "AUTO")
        skips_packets = frame_indices is not None and len(track.random_access_points) > 0
        frames = _decode_packets(container, stream, decoder, track, frame_indices if skips_packets else None)
        frames = frames if skips_packets else _reassign_frame_indices(frames)
        yield from frames if frame_indices is None else _select_frames(frames, frame_indices, skips_packets)


def _configure_decoder(stream: av.VideoStream, media: MediaFile, thread_type: str) -> av.VideoCodecContext:
    """Return a decoder for `stream` with `thread_type` and the thread count and pixel limit of `media`."""
    decoder = default_decoder = stream.codec_context
    if default_decoder.name in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        alpha_decoder = av.CodecContext.create(_ALPHA_DECODERS[default_decoder.name], "r")
        assert isinstance(alpha_decoder, av.VideoCodecContext)
        decoder = alpha_decoder
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(default_decoder, tag))
    decoder.thread_type = thread_type
    decoder.thread_count = media.thread_count
    # The resolution can change mid-stream. The margin allows for the decoder's frame padding.
    decoder.options = {"max_pixels": str(min(2 * media.max_pixels + 65536, 2**31 - 1))}
    return decoder


def _decode_packets(
    container: InputContainer,
    stream: av.VideoStream,
    decoder: av.VideoCodecContext,
    track: Track,
    frame_indices: set[int] | None,
) -> Iterator[DecodedFrame | None]:
    """Yield frames in decoder output order, each with its packet's frame index, and None for each error.

    If `frame_indices` is not None, decode only the packets that those frames depend on. Packets are demuxed
    and skipped, because seeking is inexact.
    """
    max_packet_index = len(track.packet_seconds) - 1
    if frame_indices is None:
        requested_packets = None
        packet_ranges = deque([(0, max_packet_index)])
    else:
        requested_packets = {int(track.packet_indices[frame_index]) for frame_index in frame_indices}
        # A field-coded frame has two packets, one per field.
        second_field_packets = {min(index + 1, max_packet_index) for index in requested_packets}
        packet_ranges = deque(track.find_packet_ranges(requested_packets | second_field_packets))
    geometry = stream_geometry = DisplayGeometry(read_crop(stream), float(stream.sample_aspect_ratio or 1))
    for packet_index, packet in enumerate(demux_packets(container, stream)):
        report_progress("decoding", min(1, packet_index / (max_packet_index + 1)))
        first_index, last_index = packet_ranges[0]
        if packet_index < first_index:
            continue
        packet.pts, packet.dts = packet_index, None
        if requested_packets is not None and decoder.name == "h264":
            is_requested = bool(requested_packets & {packet_index - 1, packet_index, packet_index + 1})
            decoder.skip_frame = "DEFAULT" if is_requested else "NONREF"
        for decoder_input in (packet, None) if packet_index == last_index else (packet,):
            try:
                frames = decoder.decode(decoder_input)
            except av.FFmpegError:
                if not track.is_leading_packet(packet_index):
                    yield None
                continue
            for frame in frames:
                # A display matrix in the bitstream applies until the next GOP that has none.
                is_matrix_expired = frame.key_frame and frame.pts not in track.oriented_key_frames
                geometry = _update_display_matrix(frame, stream_geometry if is_matrix_expired else geometry)
                if (
                    frame.pts is None
                    or not 0 <= frame.pts <= max_packet_index
                    or track.frame_indices[frame.pts] < 0
                ):
                    continue
                if not frame.is_corrupt:
                    frame_index = int(track.frame_indices[frame.pts])
                    yield DecodedFrame(frame_index, _set_default_colorspace(frame), geometry)
                elif not track.is_leading_packet(frame.pts):
                    yield None
        if packet_index == last_index:
            packet_ranges.popleft()
            if not packet_ranges:
                return
            decoder.flush_buffers()


def _update_display_matrix(frame: av.VideoFrame, geometry: DisplayGeometry) -> DisplayGeometry:
    """Return `geometry` with the display matrix of `frame`, or unchanged if `frame` has none."""
    # `frame.side_data` would create a reference cycle, which delays freeing large frames.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
        return geometry
    a, b, _, c, d = struct.unpack("=5i", bytes(matrix)[:20])
    return geometry._replace(display_matrix=(a, b, c, d))


def _set_default_colorspace(frame: av.VideoFrame) -> av.VideoFrame:
    """Return `frame`, with an unspecified YUV colorspace inferred from its primaries and resolution.

    Video players use the same heuristic.
    """
    if (
        frame.colorspace in _UNSPECIFIED_COLORSPACES
        and not frame.format.is_rgb
        and not frame.format.has_palette
    ):
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        frame.colorspace = BT2020 if frame.color_primaries == BT2020 else BT709 if is_hd else _BT601
    return frame


def _reassign_frame_indices(frames: Iterator[DecodedFrame | None]) -> Iterator[DecodedFrame | None]:
    """Yield `frames` in the same order, with their frame indices reassigned in ascending order.

    A decoder outputs frames in presentation order, but AVI files and elementary streams timestamp their
    packets in decoding order.
    """
    reorder_buffer: deque[DecodedFrame] = deque()
    index_heap: list[int] = []
    next_index = 0
    for decoded_frame in frames:
        if decoded_frame is None:
            yield None
            continue
        reorder_buffer.append(decoded_frame)
        heapq.heappush(index_heap, decoded_frame.frame_index)
        while reorder_buffer and (index_heap[0] <= next_index or len(reorder_buffer) > MAX_REORDER_FRAMES):
            next_index = index_heap[0] + 1
            yield reorder_buffer.popleft()._replace(frame_index=heapq.heappop(index_heap))
    for decoded_frame in reorder_buffer:
        yield decoded_frame._replace(frame_index=heapq.heappop(index_heap))


def _select_frames(
    frames: Iterator[DecodedFrame | None], frame_indices: set[int], skips_packets: bool
) -> Iterator[DecodedFrame]:
    """Yield the frame displayed at each of `frame_indices`, in ascending order.

    A missing frame is replaced by one within `MAX_REORDER_FRAMES`, or with `skips_packets`, only by an
    adjacent interlaced frame. Raise `FullDecodeRequired` if there is no replacement, or if `frames` has an
    error or is out of order.
    """
    pending_indices = deque(sorted(frame_indices))

    def assign_next_index(decoded_frame: DecodedFrame | None) -> DecodedFrame:
        frame_index = pending_indices.popleft()
        max_distance = (
            decoded_frame.frame.interlaced_frame if decoded_frame and skips_packets else MAX_REORDER_FRAMES
        )
        if not decoded_frame or abs(frame_index - decoded_frame.frame_index) > max_distance:
            raise FullDecodeRequired
        return decoded_frame._replace(frame_index=frame_index)

    previous_frame = None
    for decoded_frame in frames:
        if decoded_frame is None or (
            previous_frame and decoded_frame.frame_index < previous_frame.frame_index
        ):
            raise FullDecodeRequired
        while pending_indices and pending_indices[0] <= decoded_frame.frame_index:
            is_exact_match = pending_indices[0] == decoded_frame.frame_index
            yield assign_next_index(decoded_frame if is_exact_match else previous_frame or decoded_frame)
        if not pending_indices:
            return
        previous_frame = decoded_frame
    while pending_indices:
        yield assign_next_index(previous_frame)
