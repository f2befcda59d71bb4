"""The format version of stored records."""

from pydantic import BaseModel, field_validator

from memorability_core.errors import ErrorCode, UnreadableRecordError

FORMAT_VERSION = 4


class VersionedRecord(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The base class of stored JSON records. A field's alias is its JSON key.

    Validation raises `UnreadableRecordError` if `format_version` is greater than `FORMAT_VERSION`.
    """

    format_version: int = FORMAT_VERSION

    @field_validator("format_version")
    @classmethod
    def _validate_format_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise UnreadableRecordError(
                ErrorCode.NEWER_FORMAT,
                f"The record was stored in format {version}, by a newer memorability. "
                f"This release reads formats up to {FORMAT_VERSION}. Upgrade.",
            )
        return version

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()
