"""Extracted feature arrays, their metadata and their serialization."""

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field

from memorability_core.array_type import Array
from memorability_core.results import Notice
from memorability_core.versioning import VersionedRecord

MAIN_PART = "main"
_FIRST_FORMAT_WITH_CHECKSUM = 4
_SECTOR_BYTES = 512


def format_part_key(feature: str, part: str) -> str:
    """Return the array name in `features.npz`: `feature:part`, or `feature` if `part` is `MAIN_PART`."""
    return feature if part == MAIN_PART else f"{feature}:{part}"


class ShotInfo(BaseModel, frozen=True):
    """The output of shot detection for one window. The fields have the same meaning as in `Window`."""

    shot: int
    clear_seconds: tuple[float, float] | None


class Segment(BaseModel, frozen=True):
    """A range of `rows` consecutive feature rows: a timeline window, or an occluded heat map frame."""

    start_seconds: float
    end_seconds: float
    rows: int
    image: str = ""
    blank: bool = False  # See `FeatureMetadata.blank`.
    place: ShotInfo | None = None
    # Timestamps of the window's non-blank frames. If their count equals `rows`, they map to rows one to one.
    visible_seconds: list[float] = []


class FeatureMetadata(VersionedRecord, frozen=True):
    """Metadata stored with feature arrays. `sampled_seconds` has the timestamps of the sampled frames."""

    duration_seconds: float | None = None
    warnings: list[Notice] = []
    sampled_seconds: list[float] = []
    blank: bool = Field(False, description="Every frame is blank, so the rows must not be scored.")
    segments: list[Segment] = []
    mosaic: list[int] = Field([], description="Mean frame colors on a coarse grid, for duplicate detection.")
    precision: str | None = Field(
        None, description="The lowest numeric precision used to compute the rows. Null before format 4."
    )


@dataclass(frozen=True)
class Features:
    """Named arrays with one row for each frame, stack of frames or caption."""

    parts: Mapping[str, Array]
    description: FeatureMetadata = field(default_factory=FeatureMetadata)

    @property
    def row_count(self) -> int:
        """The number of rows, which is equal in all parts."""
        return len(next(iter(self.parts.values())))

    def slice_rows(self, start_index: int, row_count: int = 1) -> "Features":
        """Return `row_count` rows of each part from `start_index`, with default metadata."""
        return Features(
            {name: rows[start_index : start_index + row_count] for name, rows in self.parts.items()}
        )

    def iter_segments(self) -> Iterator["Features"]:
        """Yield the rows of each item of `description.segments`, with only its `blank` flag as metadata."""
        start_index = 0
        for segment in self.description.segments:
            yield replace(
                self.slice_rows(start_index, segment.rows), description=FeatureMetadata(blank=segment.blank)
            )
            start_index += segment.rows

    def to_bytes(self) -> bytes:
        """Serialize as safetensors, with `description` and a CRC-32 checksum in the header metadata."""
        parts = {name: np.ascontiguousarray(rows) for name, rows in self.parts.items()}
        description = self.description.model_dump_json()
        metadata = {"description": description, "crc32": _compute_checksum(description, parts)}
        return safetensors.numpy.save(parts, metadata)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Features":
        """Deserialize the output of `to_bytes`.

        Raise `ValueError`, `LookupError`, `TypeError` or `SafetensorError` if `data` is corrupt.
        """
        # safetensors reads metadata only from a path.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        description = FeatureMetadata.model_validate_json(metadata["description"])
        parts = safetensors.numpy.load(data)
        if description.format_version >= _FIRST_FORMAT_WITH_CHECKSUM or "crc32" in metadata:
            is_corrupt = metadata["crc32"] != _compute_checksum(metadata["description"], parts)
        else:
            # A lost write leaves zeroed bytes. A false positive costs only one repeated extraction.
            is_corrupt = data.endswith(bytes(8)) or bytes(_SECTOR_BYTES) in data
        if is_corrupt:
            raise ValueError(f"The feature file of {len(data):,} bytes fails its integrity check.")
        return cls(parts, description)


def _compute_checksum(description: str, parts: Mapping[str, Array]) -> str:
    """Return the hexadecimal CRC-32 of `description` and of each part's name, dtype, shape and values."""
    checksum = zlib.crc32(description.encode())
    for name, rows in sorted(parts.items()):
        checksum = zlib.crc32(f"{name} {rows.dtype.name} {rows.shape}".encode(), checksum)
        checksum = zlib.crc32(rows.astype(rows.dtype.newbyteorder("<"), copy=False).tobytes(), checksum)
    return f"{checksum:08x}"


FeatureScope = Literal["whole", "timeline", "heatmap"]
FeaturesByScope = dict[FeatureScope, dict[str, Features]]
