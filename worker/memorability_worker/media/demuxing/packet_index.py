"""Indexes the packets of a video stream: their timestamps, and the packets that each frame depends on.

Timestamps come from the packets, because a header's duration and frame count are often wrong. A packet index
is a packet's zero-based index in its stream, in decoding order.
"""

import math
from array import array
from dataclasses import dataclass
from functools import cached_property

import av
import numpy as np

from memorability_core.array_type import Array
from memorability_worker.media.demuxing.random_access import RandomAccessPointDetector
from memorability_worker.media.media_file import MediaFile

_MAX_BACKWARD_JUMP_SECONDS = 1.0  # Larger than any frame reordering delay.
MAX_FORWARD_JUMP_SECONDS = 10.0
DISCONTINUOUS_FORMATS = ("mpegts", "mpeg")  # Concatenated recordings have timestamp discontinuities.
_MAX_PLACEHOLDER_BYTES = 12
_FORMATS_WITH_PTS = ("mov", "matroska", "flv", "mpegts", "mxf", "nut")


@dataclass(frozen=True)
class Track:
    """The timestamps and decoding dependencies of one video stream's packets.

    Attributes
    ----------
    options
        The demuxer options to open the container with.
    stream_index
        The index of the stream in the container.
    packet_seconds
        The timestamp of each packet.
    packet_indices
        The packet index of each frame, in presentation order. It excludes frames that an edit list discards
        and frames before the first key frame.
    first_key_frame_index
        The packet index of the first key frame.
    random_access_points
        The packet indices where decoding can start. Empty if random access is not known to be exact.
    oriented_key_frames
        The packet indices of key frames whose GOP has a display orientation message.
    is_placeholder
        For each frame index, whether the packet only repeats the preceding frame.
    duration_seconds
        The time from the start of the first frame to the end of the last.
    """

    options: dict[str, str]
    stream_index: int
    packet_seconds: Array
    packet_indices: Array
    first_key_frame_index: int
    random_access_points: Array
    oriented_key_frames: frozenset[int]
    is_placeholder: Array
    duration_seconds: float

    @property
    def frame_seconds(self) -> Array:
        """The presentation time of each frame, relative to the first frame."""
        return self.packet_seconds[self.packet_indices] - self.packet_seconds[self.packet_indices[0]]

    @cached_property
    def frame_indices(self) -> Array:
        """The frame index of each packet, or -1 for a packet that is not presented."""
        frame_indices = np.full(len(self.packet_seconds), -1)
        frame_indices[self.packet_indices] = np.arange(len(self.packet_indices))
        return frame_indices

    def is_leading_packet(self, packet_index: int) -> bool:
        """Return whether `packet_index` precedes the first key frame in decoding or presentation order.

        Such a packet may reference frames from before the start of the recording.
        """
        return bool(
            packet_index < self.first_key_frame_index
            or self.packet_seconds[packet_index] < self.packet_seconds[self.first_key_frame_index]
        )

    def find_packet_ranges(self, packet_indices: set[int]) -> list[tuple[int, int]]:
        """Return the inclusive (first, last) packet ranges that are required to decode `packet_indices`.

        The first key frame is always included, because it initializes the decoder.
        """
        packet_ranges = [(0, self.first_key_frame_index)]
        for last_index in sorted(packet_indices):
            access_point_index = int(np.searchsorted(self.random_access_points, last_index, "right")) - 1
            # In an open GOP, a frame presented before its key frame references the previous GOP.
            if (
                access_point_index >= 0
                and self.packet_seconds[self.random_access_points[access_point_index]]
                > self.packet_seconds[last_index]
            ):
                access_point_index -= 1
            first_index = int(self.random_access_points[access_point_index]) if access_point_index >= 0 else 0
            while packet_ranges and first_index <= packet_ranges[-1][1] + 1:
                previous_first_index, previous_last_index = packet_ranges.pop()
                first_index = min(first_index, previous_first_index)
                last_index = max(last_index, previous_last_index)
            packet_ranges.append((first_index, last_index))
        return packet_ranges


class TrackIndexer:
    """Builds a `Track` from the packets of one stream, which must be added in decoding order."""

    def __init__(self, stream: av.VideoStream, format_name: str, media: MediaFile) -> None:
        self.stream, self._format_name, self._media = stream, format_name, media
        self._access_point_detector = RandomAccessPointDetector(stream)
        self._time_base = float(stream.time_base or 0)
        self._default_frame_duration = 1 / float(stream.guessed_rate or 25)
        self._pts_seconds, self._dts_seconds, self._random_access_points = array("d"), array("d"), array("q")
        self._is_discarded, self._is_placeholder = array("b"), array("b")
        self._key_frame_indices = array("q")
        self._oriented_key_frames: set[int] = set()
        self._has_every_pts = True
        self._offset_seconds = self._last_frame_duration = 0.0
        self._min_pts_seconds, self._max_pts_seconds = math.inf, -math.inf
        self.first_packet_offset, self.last_packet_offset = math.inf, -1
        self.ends_mid_frame = False

    @property
    def frame_count(self) -> int:
        return len(self._is_discarded) - sum(self._is_discarded)

    @property
    def duration_seconds(self) -> float:
        return max(0.0, self._max_pts_seconds + self._last_frame_duration - self._min_pts_seconds)

    def add_packet(self, packet: av.Packet) -> None:  # type: ignore[type-arg]
        """Index `packet`. Raise `MemorabilityError` as soon as the stream exceeds the duration limit."""
        packet_index, is_discarded = len(self._pts_seconds), packet.is_discard
        packet_duration = (packet.duration or 0) * self._time_base or self._default_frame_duration
        pts_seconds, dts_seconds = self._compute_timestamps(packet, packet_duration)
        self._pts_seconds.append(pts_seconds)
        self._dts_seconds.append(dts_seconds)
        self._is_discarded.append(is_discarded)
        self._is_placeholder.append(packet.size <= _MAX_PLACEHOLDER_BYTES)
        if packet.is_keyframe:
            self._key_frame_indices.append(packet_index)
        previous_orientation_count = self._access_point_detector.orientation_count
        if self._access_point_detector.is_random_access_point(packet):
            self._random_access_points.append(packet_index)
        if self._access_point_detector.orientation_count > previous_orientation_count:
            self._oriented_key_frames.update(self._key_frame_indices[-1:])
        if not is_discarded:
            self._min_pts_seconds = min(self._min_pts_seconds, pts_seconds)
            if pts_seconds >= self._max_pts_seconds:
                self._max_pts_seconds, self._last_frame_duration = pts_seconds, packet_duration
        if packet.pos is not None:
            self.first_packet_offset = min(self.first_packet_offset, packet.pos)
            self.last_packet_offset = max(self.last_packet_offset, packet.pos)
        self.ends_mid_frame = packet.is_corrupt
        self._media.validate_duration(self._max_pts_seconds - self._min_pts_seconds, packet_index)

    def _compute_timestamps(self, packet: av.Packet, packet_duration: float) -> tuple[float, float]:  # type: ignore[type-arg]
        """Return the (PTS, DTS) of `packet` in seconds, corrected for timestamp discontinuities.

        A missing PTS defaults to the DTS, and a missing DTS to the previous DTS plus `packet_duration`.
        """
        pts, dts = packet.pts, packet.dts
        self._has_every_pts &= pts is not None
        previous_dts_seconds = self._dts_seconds[-1] if self._dts_seconds else -packet_duration
        dts_seconds = (
            previous_dts_seconds + packet_duration
            if dts is None
            else dts * self._time_base + self._offset_seconds
        )
        pts_seconds = dts_seconds if pts is None else pts * self._time_base + self._offset_seconds
        if dts is None and not self._dts_seconds:
            dts_seconds = pts_seconds
        if self._format_name in DISCONTINUOUS_FORMATS and math.isfinite(self._max_pts_seconds):
            is_backward_jump = (
                packet.is_keyframe and self._has_every_pts and pts_seconds < self._max_pts_seconds
            )
            jump_seconds = pts_seconds - self._max_pts_seconds
            if is_backward_jump or not -_MAX_BACKWARD_JUMP_SECONDS < jump_seconds < MAX_FORWARD_JUMP_SECONDS:
                correction_seconds = self._max_pts_seconds + self._last_frame_duration - pts_seconds
                self._offset_seconds += correction_seconds
                pts_seconds += correction_seconds
                dts_seconds += correction_seconds
        return pts_seconds, dts_seconds

    def build_track(self, options: dict[str, str]) -> Track:
        """Return the `Track` of the added packets, which were demuxed with `options`."""
        packet_seconds = np.asarray(self._pts_seconds if self._has_every_pts else self._dts_seconds)
        first_key_frame_index = self._key_frame_indices[0] if self._key_frame_indices else 0
        is_presented = np.asarray(self._is_discarded) == 0
        is_decodable = (
            is_presented
            & (np.arange(len(packet_seconds)) >= first_key_frame_index)
            & (packet_seconds >= packet_seconds[first_key_frame_index])
        )
        packet_indices = np.flatnonzero(
            is_decodable if first_key_frame_index and is_decodable.any() else is_presented
        )
        presentation_order = packet_indices[np.argsort(packet_seconds[packet_indices], kind="stable")]
        is_reliable = self._access_point_detector.is_reliable
        has_random_access = is_reliable and self._has_presentation_order(packet_seconds)
        return Track(
            options=options,
            stream_index=self.stream.index,
            packet_seconds=packet_seconds,
            packet_indices=presentation_order,
            first_key_frame_index=first_key_frame_index,
            random_access_points=np.asarray(self._random_access_points if has_random_access else [], int),
            oriented_key_frames=frozenset(self._oriented_key_frames),
            is_placeholder=np.asarray(self._is_placeholder, bool)[presentation_order],
            duration_seconds=float(
                packet_seconds[presentation_order[-1]]
                - packet_seconds[presentation_order[0]]
                + self._last_frame_duration
            ),
        )

    def _has_presentation_order(self, packet_seconds: Array) -> bool:
        """Return whether sorting `packet_seconds` is known to give the frames' presentation order."""
        is_intra_only = len(self._random_access_points) == len(packet_seconds)
        if not self.stream.codec_context.has_b_frames or is_intra_only:
            return True
        # An elementary stream that was remuxed into a container has timestamps in decoding order.
        is_reordered = bool((np.diff(packet_seconds) < 0).any())
        return self._format_name in _FORMATS_WITH_PTS and self._has_every_pts and is_reordered
