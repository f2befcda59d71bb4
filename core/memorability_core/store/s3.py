"""The object store implementation for an S3-compatible bucket."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, GenericError

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.job_progress import report_progress, suspend_stall_detection
from memorability_core.store.base import (
    Store,
    create_lost_video_error,
    create_storage_full_error,
    translate_disk_errors,
)

log = logging.getLogger(__name__)
RETRY_TIMEOUT_SECONDS = 20  # The total time for the retries of one request.
READ_TIMEOUT_SECONDS = 8
LARGE_WRITE_THRESHOLD_BYTES = 256 * 1024
LARGE_WRITE_TIMEOUT_SECONDS = 50  # Enough to send 5 MB, which counts toward the read timeout.
_MESSAGES_BY_ERROR_MARKERS = {
    ("403 Forbidden", "401 Unauthorized"): "The bucket denies access. Check the AWS_* credentials, and that "
    "they may list the bucket and get, put and delete objects.",
    ("404 Not Found",): "There is no such bucket. Create it, or correct MEMORABILITY_STORE_URL.",
    ("SlowDown", "429 Too Many", "409 Conflict"): "The bucket is too busy. Try again shortly.",
}


@contextmanager
def _translate_bucket_errors() -> Iterator[None]:
    """Log an S3 client error in the block, and convert it to `storage_full` or `unavailable`."""
    try:
        yield
    except (BaseError, OSError) as error:
        log.warning("The bucket refused a request: %s", (error_text := str(error)).splitlines()[0])
        if "Insufficient Storage" in error_text or "QuotaExceeded" in error_text:
            raise create_storage_full_error() from error
        message = next(
            (
                message
                for markers, message in _MESSAGES_BY_ERROR_MARKERS.items()
                if any(marker in error_text for marker in markers)
            ),
            "The store does not respond. Check MEMORABILITY_STORE_URL and the AWS_* variables.",
        )
        raise MemorabilityError(ErrorCode.UNAVAILABLE, message) from error


def _create_client(url: str, read_timeout_seconds: float) -> obstore.store.S3Store:
    return obstore.store.S3Store.from_url(
        url,
        disable_bulk_delete=True,  # Not all servers support it, and objects are deleted individually.
        client_options={
            "allow_http": True,  # Applies only if the endpoint URL is http://.
            "timeout": timedelta(minutes=30),  # The total for a large video, while data keeps arriving.
            "read_timeout": timedelta(seconds=read_timeout_seconds),
        },
        retry_config={
            "max_retries": 10,
            "retry_timeout": timedelta(seconds=RETRY_TIMEOUT_SECONDS),
            "backoff": {
                "init_backoff": timedelta(seconds=0.3),
                "max_backoff": timedelta(seconds=4),
                "base": 3,
            },
        },
    )


def _retry_write[T](write_object: Callable[[], T]) -> T:
    """Return `write_object()`, retrying conflicts and timeouts for up to `RETRY_TIMEOUT_SECONDS`.

    obstore retries neither HTTP 409, which is transient, nor the timeouts of some writes.
    """
    deadline, backoff_seconds = time.monotonic() + RETRY_TIMEOUT_SECONDS, 0.1
    with _translate_bucket_errors():
        while True:
            try:
                return write_object()
            except (AlreadyExistsError, GenericError) as error:
                is_transient = isinstance(error, AlreadyExistsError) or "timeout" in str(error).lower()
                if not is_transient or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(backoff_seconds, backoff_seconds := min(2 * backoff_seconds, 4)))


class S3Store(Store):
    """A store at an `s3://bucket/prefix` URL. The server must support conditional writes."""

    read_thread_count = 16

    def __init__(self, url: str, data_dir: Path) -> None:
        super().__init__(data_dir)
        with _translate_bucket_errors():
            self._client = _create_client(url, READ_TIMEOUT_SECONDS)
            self._large_write_client = _create_client(url, LARGE_WRITE_TIMEOUT_SECONDS)

    def _get_write_client(self, size_bytes: int) -> obstore.store.S3Store:
        return self._large_write_client if size_bytes > LARGE_WRITE_THRESHOLD_BYTES else self._client

    def put(self, key: str, data: bytes) -> None:
        _retry_write(lambda: self._get_write_client(len(data)).put(key, data))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        def write_if_absent() -> bool:
            try:
                self._get_write_client(len(data)).put(key, data, mode="create")
            except AlreadyExistsError:
                stored_data = self.get(key)
                if stored_data is None:  # HTTP 409: a concurrent write is in progress, and may fail.
                    raise
                # Equal data means that an earlier attempt succeeded, but its response was lost.
                return stored_data == data
            return True

        return _retry_write(write_if_absent)

    def put_file(self, key: str, temporary_path: Path) -> None:
        with suspend_stall_detection():
            _retry_write(
                lambda: self._get_write_client(temporary_path.stat().st_size).put(
                    key, temporary_path, max_concurrency=2
                )
            )

    def get(self, key: str) -> bytes | None:
        with _translate_bucket_errors(), suppress(FileNotFoundError):
            return bytes(self._client.get(key).bytes())
        return None

    def iter_chunks(self, key: str, byte_range: range | None = None) -> Iterator[bytes]:
        with _translate_bucket_errors():
            response = self._client.get(
                key, options={"range": (byte_range.start, byte_range.stop)} if byte_range else None
            )
            for chunk in response.stream(min_chunk_size=1 << 20):
                report_progress()
                yield bytes(chunk)

    @contextmanager
    def open_as_file(self, key: str) -> Iterator[Path]:
        if not self.exists(key):
            raise create_lost_video_error()
        with self.create_temporary_file() as path:
            with translate_disk_errors(), path.open("wb") as file:
                file.writelines(self.iter_chunks(key))
            yield path

    def get_size(self, key: str) -> int | None:
        with _translate_bucket_errors(), suppress(FileNotFoundError):
            return self._client.head(key)["size"]
        return None

    def list_names(self, prefix: str) -> list[str]:
        return sorted(self.get_modification_times(prefix))

    def list_first_names(self, prefix: str, limit: int) -> list[str]:
        with _translate_bucket_errors():
            page = next(iter(self._client.list(prefix, chunk_size=limit)), [])
        return [entry["path"].rpartition("/")[2] for entry in page]

    def walk_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        with _translate_bucket_errors():
            for page in self._client.list(prefix, offset=f"{prefix}/{after}" if after else None):
                yield from (entry["path"].removeprefix(f"{prefix}/") for entry in page)

    def get_modification_times(self, prefix: str) -> dict[str, datetime]:
        with _translate_bucket_errors():
            objects = self._client.list_with_delimiter(prefix)["objects"]
        return {entry["path"].rpartition("/")[2]: entry["last_modified"] for entry in objects}

    def delete(self, key: str) -> None:
        with _translate_bucket_errors(), suppress(FileNotFoundError):
            self._client.delete(key)

    def delete_tree(self, prefix: str) -> None:
        with _translate_bucket_errors():
            for page in self._client.list(prefix, chunk_size=1000):
                self.map_reads(self.delete, [entry["path"] for entry in page])
