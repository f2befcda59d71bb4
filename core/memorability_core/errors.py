"""User-facing errors, each with a stable code and an actionable message."""

from enum import StrEnum

from pydantic import BaseModel


class ErrorCode(StrEnum):
    """The stable error codes, which docs/reference.md describes."""

    # Errors in the media file.
    EMPTY_FILE = "empty_file"
    NOT_A_VIDEO = "not_a_video"
    NO_VIDEO_STREAM = "no_video_stream"
    PLAYLIST = "playlist"
    UNSUPPORTED_CODEC = "unsupported_codec"
    DAMAGED_VIDEO = "damaged_video"
    TOO_LARGE = "too_large"
    TOO_LONG = "too_long"
    RESOLUTION_TOO_HIGH = "resolution_too_high"
    DECODER_CRASHED = "decoder_crashed"
    DECODER_TIMEOUT = "decoder_timeout"
    UNREADABLE_FILE = "unreadable_file"
    # Errors in the request.
    INVALID_REQUEST = "invalid_request"
    MISSING_INPUT = "missing_input"
    UNKNOWN_MODEL = "unknown_model"
    NOT_FOUND = "not_found"
    OUT_OF_RANGE = "out_of_range"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    CANCELLED = "cancelled"
    NOT_FINISHED = "not_finished"
    NO_HIGHLIGHT = "no_highlight"
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused"
    # Study errors.
    STUDY_NOT_OPEN = "study_not_open"
    STUDY_FULL = "study_full"
    OUT_OF_TURN = "out_of_turn"
    # Errors in models and training data.
    INVALID_BUNDLE = "invalid_bundle"
    INVALID_RECIPE = "invalid_recipe"
    INVALID_DATA = "invalid_data"
    FEATURE_MISMATCH = "feature_mismatch"
    WEIGHTS_MISSING = "weights_missing"
    WEIGHTS_INVALID = "weights_invalid"
    # Service errors.
    INVALID_SETTING = "invalid_setting"
    NEWER_FORMAT = "newer_format"
    DAMAGED_RECORD = "damaged_record"
    LOST_VIDEO = "lost_video"
    QUEUE_FULL = "queue_full"
    STORAGE_FULL = "storage_full"
    UNAVAILABLE = "unavailable"
    WORKER_LOST = "worker_lost"
    INTERNAL = "internal_error"


# The codes that mean that the file's content cannot be scored.
INVALID_MEDIA_CODES = (
    ErrorCode.EMPTY_FILE,
    ErrorCode.NOT_A_VIDEO,
    ErrorCode.NO_VIDEO_STREAM,
    ErrorCode.PLAYLIST,
    ErrorCode.UNSUPPORTED_CODEC,
    ErrorCode.DAMAGED_VIDEO,
    ErrorCode.TOO_LONG,
    ErrorCode.RESOLUTION_TOO_HIGH,
)


class ErrorInfo(BaseModel, frozen=True):
    """A stable error `code`, and a `message` for the user."""

    code: str
    message: str


class MemorabilityError(Exception):
    """An expected failure, with a stable code and a message that is safe to show to users.

    The message has no traceback, and no server path if a job can raise the error.

    Parameters
    ----------
    code : str
        The error code.

    message : str
        The cause, and how to correct it.

    Attributes
    ----------
    code : str
        A stable identifier such as `"not_a_video"`. docs/reference.md lists all codes.

    message : str
        The cause, and how to correct it. `str(error)` returns the same text.

    info : ErrorInfo
        `code` and `message` as a serializable record.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(code=self.code, message=self.message)


class FatalProcessError(MemorabilityError):
    """An error after which this process cannot run more jobs. A new process may retry the job."""


class UnreadableRecordError(MemorabilityError):
    """An error for one stored record that is corrupt or has a newer format. The store is still usable."""


def create_invalid_request_error(message: str) -> MemorabilityError:
    return MemorabilityError(ErrorCode.INVALID_REQUEST, message)


def create_too_large_error(limit_bytes: int) -> MemorabilityError:
    """Return a `too_large` error for an upload that exceeds `limit_bytes`."""
    return MemorabilityError(
        ErrorCode.TOO_LARGE,
        f"The upload is over the limit of {limit_bytes:,} bytes. "
        "Trim or compress it, or raise MEMORABILITY_MAX_UPLOAD_BYTES.",
    )


def create_empty_file_error() -> MemorabilityError:
    return MemorabilityError(ErrorCode.EMPTY_FILE, "The file is empty. Export or copy the video again.")


def format_name_list(names: list[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of those omitted."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
