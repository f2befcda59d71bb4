"""Opens a video as a `FrameSource`, using a demuxing pass to index its tracks and detect truncation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.job_progress import report_progress
from memorability_worker.media.decoding.track_decoder import decode_track
from memorability_worker.media.demuxing.container import (
    count_video_streams,
    demux_packets,
    find_video_streams,
    get_format_name,
    get_resolution,
    open_container,
)
from memorability_worker.media.demuxing.packet_index import Track, TrackIndexer
from memorability_worker.media.demuxing.truncation import is_file_truncated
from memorability_worker.media.frame_source import DecodedFrame, FrameSource, StreamMetadata
from memorability_worker.media.media_file import MediaFile, create_damaged_video_error

MAX_PROGRAM_COUNT = 16  # Each MPEG-TS program requires a pass over the rest of the file.


@dataclass(frozen=True)
class _ScanResult:
    """The result of one demuxing pass over a container.

    Attributes
    ----------
    tracks
        The selected tracks, in file order.
    stream_metadata
        The metadata of the first track.
    last_packet_offset
        The byte offset of the last packet of `tracks`.
    missing_seconds
        The header's duration minus the demuxed duration if the file is truncated, else 0.
    ends_mid_frame
        Whether the last packet is flagged as corrupt.
    has_unselected_streams
        Whether an MPEG-TS file has video streams that are not in `tracks`.
    has_late_streams
        Whether a video stream was first detected after the container was opened. PyAV drops its packets.
    """

    tracks: list[Track]
    stream_metadata: StreamMetadata
    last_packet_offset: int
    missing_seconds: float
    ends_mid_frame: bool
    has_unselected_streams: bool
    has_late_streams: bool


def open_video(media: MediaFile) -> FrameSource:
    """Index the packets of `media` and return a `FrameSource` that concatenates its selected tracks.

    Raise `MemorabilityError` if `media` has no decodable video stream or exceeds a limit.
    """
    scan = _scan_container(media)
    if scan.has_unselected_streams:
        # FFmpeg can merge a program's PIDs, but that drops a frame at each PID change and requires a single
        # codec.
        merged_scan = _scan_container(media, merge_pmt_versions="1")
        candidate_scans = _scan_subsequent_programs(scan, media), merged_scan
        scan = max(
            candidate_scans,
            key=lambda candidate: sum(len(track.packet_indices) for track in candidate.tracks),
        )
    tracks = scan.tracks
    track_start_times = np.cumsum([0, *(track.duration_seconds for track in tracks)])
    track_start_indices = np.cumsum([0, *(len(track.packet_indices) for track in tracks)]).tolist()
    media.validate_duration(duration_seconds := float(track_start_times[-1]), track_start_indices[-1])

    def decode_frames(frame_indices: set[int] | None) -> Iterator[DecodedFrame | None]:
        for track, start_index, end_index in zip(
            tracks, track_start_indices, track_start_indices[1:], strict=False
        ):
            track_frame_indices = None
            if frame_indices is not None:
                track_frame_indices = {
                    index - start_index for index in frame_indices if start_index <= index < end_index
                }
                if not track_frame_indices:
                    continue
            for decoded_frame in decode_track(media, track, track_frame_indices):
                yield decoded_frame and decoded_frame._replace(
                    frame_index=start_index + decoded_frame.frame_index
                )

    frame_seconds_by_track = [
        start_seconds + track.frame_seconds
        for start_seconds, track in zip(track_start_times, tracks, strict=False)
    ]
    return FrameSource(
        np.concatenate(frame_seconds_by_track),
        duration_seconds,
        decode_frames,
        np.concatenate([track.is_placeholder for track in tracks]),
        _format_truncation_message(scan, duration_seconds),
        scan.stream_metadata,
    )


def _format_truncation_message(scan: _ScanResult, duration_seconds: float) -> str | None:
    """Return a sentence that describes the truncation found by `scan`, or None if the file is complete."""
    if scan.missing_seconds:
        header_seconds = duration_seconds + scan.missing_seconds
        fraction_text = (
            f"{duration_seconds / header_seconds:.0%} of the {header_seconds:.1f} s that its header states"
        )
        return f"The file ends after {duration_seconds:.1f} s, {fraction_text}."
    if scan.ends_mid_frame:
        return f"The file ends in the middle of a frame, after {duration_seconds:.1f} s."
    return None


def _scan_subsequent_programs(scan: _ScanResult, media: MediaFile) -> _ScanResult:
    """Extend `scan` with the tracks of later MPEG-TS programs, by reopening `media` after the last packet.

    Stop when no program follows or the track count reaches `MAX_PROGRAM_COUNT`.
    """
    while scan.has_late_streams and len(scan.tracks) < MAX_PROGRAM_COUNT:
        try:
            next_scan = _scan_container(media, skip_initial_bytes=str(scan.last_packet_offset + 1))
        except MemorabilityError as error:
            if error.code in (ErrorCode.TOO_LONG, ErrorCode.RESOLUTION_TOO_HIGH):
                raise
            break
        scan = replace(next_scan, tracks=scan.tracks + next_scan.tracks, stream_metadata=scan.stream_metadata)
    return scan


def _scan_container(media: MediaFile, **options: str) -> _ScanResult:
    """Demux all packets of `media` with the demuxer `options`, and return the selected tracks."""
    end_seconds, end_offset = 0.0, 0
    with open_container(media, **options) as container:
        format_name, header_seconds = get_format_name(container), (container.duration or 0) / av.time_base
        indexers = {
            stream.index: TrackIndexer(stream, format_name, media)
            for stream in find_video_streams(container, media)
        }
        time_bases = [float(stream.time_base or 0) for stream in container.streams]
        for packet in demux_packets(container):
            report_progress()
            if (timestamp := packet.pts if packet.pts is not None else packet.dts) is not None:
                end_seconds = max(
                    end_seconds, (timestamp + (packet.duration or 0)) * time_bases[packet.stream_index]
                )
            end_offset = max(end_offset, (packet.pos or 0) + packet.size)
            if indexer := indexers.get(packet.stream_index):
                indexer.add_packet(packet)
        selected_indexers = _select_tracks(
            [indexer for indexer in indexers.values() if indexer.frame_count], format_name
        )
        for indexer in selected_indexers:
            media.validate_resolution(*get_resolution(indexer.stream))
        missing_seconds = header_seconds - end_seconds if end_seconds else 0.0
        is_truncated = missing_seconds > max(0.25, 0.02 * header_seconds) and is_file_truncated(
            media, format_name, end_offset
        )
        video_stream_count = count_video_streams(container) if format_name == "mpegts" else 0
        tracks = [indexer.build_track(options) for indexer in selected_indexers]
        return _ScanResult(
            tracks=tracks,
            stream_metadata=_read_stream_metadata(container, selected_indexers[0].stream, tracks[0]),
            last_packet_offset=selected_indexers[-1].last_packet_offset,
            missing_seconds=missing_seconds if is_truncated else 0.0,
            ends_mid_frame=selected_indexers[-1].ends_mid_frame,
            has_unselected_streams=video_stream_count > len(selected_indexers),
            has_late_streams=video_stream_count > len(container.streams.video),
        )


def _read_stream_metadata(container: InputContainer, stream: av.VideoStream, track: Track) -> StreamMetadata:
    """Return the metadata of `stream`. The timecode may also come from `container` or any other stream."""
    metadata_dicts = [
        stream.metadata,
        container.metadata,
        *(container_stream.metadata for container_stream in container.streams),
    ]
    timecodes = (
        value for metadata in metadata_dicts for tag, value in metadata.items() if tag.lower() == "timecode"
    )
    start_seconds = float(track.packet_seconds[track.packet_indices[0]])
    has_audio = bool(container.streams.audio)
    frame_rate = Fraction(rate.num, rate.den) if (rate := stream.guessed_rate) else None
    return StreamMetadata(stream.index, start_seconds, frame_rate, next(timecodes, None), has_audio)


def _select_tracks(indexers: list[TrackIndexer], format_name: str) -> list[TrackIndexer]:
    """Return the indexer of the main track and, for MPEG-TS, those with disjoint byte ranges, in file order.

    Raise `MemorabilityError` if `indexers` is empty.
    """
    if not indexers:
        raise create_damaged_video_error("The video stream has no frames; the file may be truncated.")
    # Cover art and the still images of a motion photo are also tracks, often with the highest resolution.
    max_frame_count = max(indexer.frame_count for indexer in indexers)
    video_indexers = [indexer for indexer in indexers if 4 * indexer.frame_count > max_frame_count]
    max_duration_seconds = max(indexer.duration_seconds for indexer in video_indexers)

    def compute_priority(indexer: TrackIndexer) -> tuple[bool, bool, bool, int]:
        width, height = get_resolution(indexer.stream)
        is_long = indexer in video_indexers and 2 * indexer.duration_seconds >= max_duration_seconds
        is_default = bool(indexer.stream.disposition & Disposition.default)
        return is_long, indexer.frame_count > 2, is_default, width * height

    selected_indexers: list[TrackIndexer] = []
    for indexer in sorted(indexers, key=compute_priority, reverse=True):
        is_disjoint = all(
            indexer.last_packet_offset < selected_indexer.first_packet_offset
            or selected_indexer.last_packet_offset < indexer.first_packet_offset
            for selected_indexer in selected_indexers
        )
        if not selected_indexers or (format_name == "mpegts" and is_disjoint):
            selected_indexers.append(indexer)
    return sorted(selected_indexers, key=lambda indexer: indexer.first_packet_offset)
