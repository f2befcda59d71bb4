"""Detects random access points: packets from which decoding gives the same frames as a sequential decode.

Note: why the key frame flag is insufficient
--------------------------------------------
Xvid flags placeholder packets as key frames. A palette or a new parameter set is stored in one packet, and
all later frames depend on it. Random access points are therefore parsed from the bitstream, only for codecs
whose specification guarantees exact output from them, and only if the parameter sets stay equal to those of
the first key frame. All other streams are decoded sequentially.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final

import av

_PARAMETER_CHANGE_SIDE_DATA: Final = ("new_extradata", "param_change", "palette")
_INTRA_ONLY_CODECS = (
    "prores",
    "dnxhd",
    "dvvideo",
    "v210",
    "rawvideo",
    "huffyuv",
    "utvideo",
    "ffv1",
    "jpeg2000",
)
_START_CODE = re.compile(b"\0\0\1")
# Film grain and display orientation SEI messages also apply to later frames.
_SEI_RECOVERY_POINT, _SEI_FILM_GRAIN, _SEI_ORIENTATION = 6, 19, 47


def _iter_nal_units(data: memoryview, length_prefix_bytes: int) -> Iterator[memoryview]:
    """Yield the NAL units in `data`: length-prefixed, or Annex B if `length_prefix_bytes` is 0."""
    if not length_prefix_bytes:
        start_offsets = [match.end() for match in _START_CODE.finditer(data)]
        for start, next_start in zip(start_offsets, [*start_offsets[1:], len(data) + 3], strict=False):
            yield data[start : next_start - 3]
        return
    offset = 0
    while (start := offset + length_prefix_bytes) < len(data) and (
        length := int.from_bytes(data[offset:start])
    ):
        yield data[start : (offset := start + length)]


def _iter_sei_messages(nal_payload: memoryview) -> Iterator[tuple[int, bytes]]:
    """Yield the payload type and the first payload byte of each SEI message in `nal_payload`."""
    data, offset = bytes(nal_payload).replace(b"\0\0\3", b"\0\0").rstrip(b"\0"), 0
    while offset + 2 < len(data):
        type_and_size = []
        for _ in ("type", "size"):
            start = offset
            while data[offset] == 255:
                offset += 1
            type_and_size.append(255 * (offset - start) + data[offset])
            offset += 1
        yield type_and_size[0], data[offset : offset + 1]
        offset += type_and_size[1]


def _is_vp9_random_access_point(data: memoryview) -> bool:
    """Return whether the VP9 frame header in `data` has `show_existing_frame` and `frame_type` both 0.

    These two flags follow the frame marker and the profile, and `frame_type` 0 is a key frame.
    """
    return not data[0] & (0b0110 if data[0] & 0x30 == 0x30 else 0b1100)


def _is_av1_random_access_point(data: memoryview) -> bool:
    """Return whether `data` has an AV1 sequence header followed by a key frame with `show_frame` set."""
    offset, has_sequence_header = 0, False
    while data[offset] & 2:  # obu_has_size_field
        obu_type = data[offset] >> 3 & 15
        offset += 1 + (data[offset] >> 2 & 1)  # The header byte and the optional extension byte.
        obu_size = shift = 0
        while shift == 0 or (data[offset - 1] & 0x80 and shift < 56):  # The size is LEB128-encoded.
            obu_size |= (data[offset] & 0x7F) << shift
            offset, shift = offset + 1, shift + 7
        if obu_type in (3, 6):  # OBU_FRAME_HEADER and OBU_FRAME.
            return has_sequence_header and data[offset] >> 4 == 1
        has_sequence_header = has_sequence_header or obu_type == 1
        offset += obu_size
    return False


def _create_marker_predicate(marker: bytes) -> Callable[[memoryview], bool]:
    """Return a predicate that tests whether a packet's data contains `marker`."""
    return lambda data: re.search(re.escape(marker), data) is not None


_RANDOM_ACCESS_PREDICATES: dict[str, Callable[[memoryview], bool]] = {
    "vp8": lambda data: not data[0] & 1,
    "vp9": _is_vp9_random_access_point,
    "av1": _is_av1_random_access_point,
    # A sequence header resets the quantization tables.
    "mpeg2video": _create_marker_predicate(b"\0\0\1\xb3"),
    "mjpeg": _create_marker_predicate(b"\xff\xdb"),  # The frame defines its quantization tables.
    **dict.fromkeys(_INTRA_ONLY_CODECS, lambda data: True),
}


class RandomAccessPointDetector:
    """Detects the random access points in the packets of one stream, which must be passed in decoding order.

    `is_reliable` is false if the codec is unsupported or a packet has changed persistent decoder state.
    `orientation_count` is the number of display orientation SEI messages parsed so far.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self._codec_name = stream.codec_context.codec.canonical_name
        extradata = stream.codec_context.extradata or b""
        length_size_offset = 21 if self._codec_name == "hevc" else 4
        self._length_prefix_bytes = (
            (extradata[length_size_offset] & 3) + 1
            if len(extradata) > length_size_offset and extradata[0] == 1
            else 0
        )
        self._parameter_sets: set[bytes] | None = None
        self.is_reliable = self._codec_name in (*_RANDOM_ACCESS_PREDICATES, "h264", "hevc")
        self.orientation_count = 0

    def is_random_access_point(self, packet: av.Packet) -> bool:  # type: ignore[type-arg]
        """Return whether decoding can start at `packet`, and update `is_reliable` and `orientation_count`."""
        self.is_reliable = self.is_reliable and not any(
            packet.has_sidedata(side_data_type) for side_data_type in _PARAMETER_CHANGE_SIDE_DATA
        )
        if self._codec_name in ("h264", "hevc"):
            return self._is_nal_random_access_point(packet)
        with suppress(IndexError):
            return (
                self.is_reliable
                and packet.is_keyframe
                and _RANDOM_ACCESS_PREDICATES[self._codec_name](memoryview(packet))
            )
        return False

    def _is_nal_random_access_point(self, packet: av.Packet) -> bool:  # type: ignore[type-arg]
        """Return whether the H.264 or HEVC `packet` is an IDR, CRA or exact recovery point key frame."""
        is_hevc = self._codec_name == "hevc"
        is_access_point, parameter_sets = False, set()
        with suppress(IndexError):
            for nal_unit in _iter_nal_units(memoryview(packet), self._length_prefix_bytes):
                nal_type = nal_unit[0] >> 1 & 63 if is_hevc else nal_unit[0] & 31
                if nal_type in ((32, 33, 34) if is_hevc else (7, 8)):
                    parameter_sets.add(bytes(nal_unit).rstrip(b"\0"))
                elif nal_type in ((19, 20, 21) if is_hevc else (5,)):  # IDR and CRA.
                    is_access_point = True
                elif nal_type == (39 if is_hevc else 6):
                    for sei_type, first_byte in _iter_sei_messages(nal_unit[1 + is_hevc :]):
                        self.is_reliable &= sei_type not in (_SEI_FILM_GRAIN, _SEI_ORIENTATION)
                        self.orientation_count += sei_type == _SEI_ORIENTATION
                        # The two high bits encode recovery_frame_cnt = 0 and exact_match_flag = 1.
                        is_access_point |= (
                            not is_hevc and sei_type == _SEI_RECOVERY_POINT and first_byte >= b"\xc0"
                        )
        if self._parameter_sets is not None:
            self.is_reliable &= parameter_sets <= self._parameter_sets
        elif packet.is_keyframe:
            self._parameter_sets = parameter_sets
        return is_access_point and packet.is_keyframe
