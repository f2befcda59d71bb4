"""Detects truncated files from the sizes that the container declares.

The header's duration alone is insufficient, because edit lists and muxers overstate it.
"""

import os
import struct
from collections.abc import Callable
from typing import BinaryIO

from memorability_worker.media.media_file import MediaFile

_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


def _read_mp4_declared_size(file: BinaryIO) -> int:
    """Return the sum of the declared sizes of the top-level MP4 boxes in `file`, in bytes."""
    end_offset = 0
    while len(header := file.read(16)) >= 8 and header[4:8].isalpha():
        box_size = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        end_offset += box_size
        if box_size < 8 or end_offset >= 2**62:
            break
        file.seek(end_offset)
    return end_offset


def _read_matroska_declared_size(file: BinaryIO) -> int:
    """Return the declared end offset of the Matroska segment in `file`, or 0 if its size is unknown."""
    header = file.read(4096)
    offset = header.find(_MATROSKA_SEGMENT_ID) + len(_MATROSKA_SEGMENT_ID)
    size_field_bytes = 9 - header[offset].bit_length()
    unknown_size = (1 << 7 * size_field_bytes) - 1  # All bits set, as in a live recording.
    segment_size = int.from_bytes(header[offset : offset + size_field_bytes]) & unknown_size
    return 0 if segment_size == unknown_size else offset + size_field_bytes + segment_size


def _read_avi_declared_size(file: BinaryIO) -> int:
    """Return the declared end offset of the last top-level RIFF chunk in `file`."""
    end_offset = 0
    while len(header := file.read(8)) == 8 and header[:4] == b"RIFF":
        chunk_size = struct.unpack("<I", header[4:])[0]
        end_offset = file.seek(end_offset + end_offset % 2 + 8 + chunk_size)
    return end_offset


_DECLARED_SIZE_READERS: dict[str, Callable[[BinaryIO], int]] = {
    "mov": _read_mp4_declared_size,
    "matroska": _read_matroska_declared_size,
    "avi": _read_avi_declared_size,
}
_DURATION_ONLY_FORMATS = ("flv", "asf", "mxf")


def is_file_truncated(media: MediaFile, format_name: str, demuxed_end_offset: int) -> bool:
    """Return whether `media` is truncated, given that its packets end before the header's duration.

    `demuxed_end_offset` is the byte offset of the end of the last demuxed packet.
    """
    if format_name not in _DECLARED_SIZE_READERS:
        return format_name in _DURATION_ONLY_FORMATS
    with media.open() as file:
        file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # An incomplete preallocated download has the full size, but demuxing stops early.
        return _DECLARED_SIZE_READERS[format_name](file) > file_size or (
            format_name != "mov" and demuxed_end_offset < 0.9 * file_size - 8192
        )
