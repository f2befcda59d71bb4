"""The object store interface."""

import errno
import logging
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from memorability_core.errors import ErrorCode, MemorabilityError, UnreadableRecordError
from memorability_core.versioning import VersionedRecord

log = logging.getLogger(__name__)
WRITE_THREAD_COUNT = 8
FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_TEMPORARY_FILE_AGE_SECONDS = 6 * 3600
PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE = 0o700, 0o600
_STORE_SUBDIRECTORIES = (
    "incoming",
    "videos",
    "features",
    "previews",
    "highlights",
    "idempotency",
    "jobs",
    "outcomes",
    "pending",
    "tries",
    "users",
    "batches",
    "bundles",
    "studies",
    "lists",
    "orders",
    "callbacks",
    "keys",
)


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Convert an `OSError` in the block to `storage_full` if the disk is full, or else to `unavailable`."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK_ERRNOS:
            raise create_storage_full_error() from error
        raise MemorabilityError(
            ErrorCode.UNAVAILABLE,
            f"The data directory cannot be used ({error.strerror}). Check MEMORABILITY_DATA_DIR.",
        ) from error


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_storage_full_error() -> MemorabilityError:
    return MemorabilityError(
        ErrorCode.STORAGE_FULL, "The store is full. Delete old jobs or add space, then retry."
    )


def create_lost_video_error() -> MemorabilityError:
    return MemorabilityError(ErrorCode.LOST_VIDEO, "The store no longer has this video. Upload it again.")


@lru_cache(1000)  # Log once per record, however often it is read.
def _log_unreadable_record(key: str, code: str) -> None:
    log.error("The store's %s cannot be read (%s).", key, code)


class Store(ABC):
    """An object store with slash-separated keys. Writes are atomic: readers never see a partial object.

    A `prefix` argument consists of whole key components, with no trailing slash. Backend failures raise
    `unavailable` or `storage_full`.
    """

    read_thread_count = 1  # The thread count that reads many small objects fastest.

    def __init__(self, data_dir: Path) -> None:
        self._temporary_directory = data_dir / "incoming"
        with translate_disk_errors():
            data_dir.mkdir(mode=PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
            self._temporary_directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
        # `data_dir` may be shared with other users, so restrict only the store's own subdirectories.
        for name in _STORE_SUBDIRECTORIES:
            with suppress(OSError):
                (data_dir / name).chmod(PRIVATE_DIRECTORY_MODE)

    @contextmanager
    def create_temporary_file(self) -> Iterator[Path]:
        """Yield the path of an empty private file for an upload or download, and delete it on exit."""
        path = self._temporary_directory / secrets.token_hex(16)
        with translate_disk_errors():
            path.touch(PRIVATE_FILE_MODE)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def delete_stale_temporary_files(self) -> None:
        """Delete temporary files older than `MAX_TEMPORARY_FILE_AGE_SECONDS`, left by killed processes."""
        for path in self._temporary_directory.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > MAX_TEMPORARY_FILE_AGE_SECONDS:
                    path.unlink()

    def check_health(self) -> None:
        """Write, read, list and delete a probe object. Raise `MemorabilityError` if an operation fails."""
        with translate_disk_errors(), self.create_temporary_file() as temporary_path:
            temporary_path.write_bytes(b"?")
        key = f"probe-{secrets.token_hex(8)}"
        self.put(key, b"?")
        try:
            self.get(key)
            self.list_first_names("pending/none", 1)
        finally:
            self.delete(key)

    def read_record[S: VersionedRecord](self, key: str, record_type: type[S]) -> S | None:
        """Return the object at `key` parsed as `record_type`, or None if it does not exist.

        Raise `UnreadableRecordError` if it is corrupt or has a newer format. Only the log names `key`.
        """
        try:
            return None if (data := self.get(key)) is None else record_type.model_validate_json(data)
        except ValidationError:
            record_error = UnreadableRecordError(
                ErrorCode.DAMAGED_RECORD, "The stored record is damaged. Delete it, and submit it again."
            )
        except UnreadableRecordError as error:
            record_error = error
        _log_unreadable_record(key, record_error.code)
        raise record_error

    def try_read_record[S: VersionedRecord](self, key: str, record_type: type[S]) -> S | None:
        """Return the record at `key`, or None if it is missing or unreadable."""
        with suppress(UnreadableRecordError):
            return self.read_record(key, record_type)
        return None

    def read_records[S: VersionedRecord](self, prefix: str, record_type: type[S]) -> list[S]:
        """Return the readable records directly under `prefix`, sorted by object name."""
        records = (self.try_read_record(f"{prefix}/{name}", record_type) for name in self.list_names(prefix))
        return list(filter(None, records))

    def map_reads[T, U](self, read_item: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Return `read_item(item)` for each of `items`, in order, using `read_thread_count` threads."""
        if self.read_thread_count == 1:
            return list(map(read_item, items))
        with ThreadPoolExecutor(self.read_thread_count) as executor:
            return list(executor.map(read_item, items))

    def map_writes[T, U](self, write_item: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Return `write_item(item)` for each of `items`, in order, using `WRITE_THREAD_COUNT` threads.

        Writes block on `fsync`, so threads also speed up the file system store.
        """
        with ThreadPoolExecutor(WRITE_THREAD_COUNT) as executor:
            return list(executor.map(write_item, items))

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write `data` to `key`, replacing any existing object."""

    @abstractmethod
    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Write `data` only if `key` does not exist, and return whether it was written.

        Several callers that write identical `data` may all get True.
        """

    @abstractmethod
    def put_file(self, key: str, temporary_path: Path) -> None:
        """Store a file from `create_temporary_file` at `key`, without reading it into memory.

        `temporary_path` remains valid, and can be stored again.
        """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Return the object at `key`, or None if it does not exist."""

    @abstractmethod
    def iter_chunks(self, key: str, byte_range: range | None = None) -> Iterator[bytes]:
        """Yield the object at `key`, or only its `byte_range`, in chunks. The object and range must exist."""

    @abstractmethod
    def open_as_file(self, key: str) -> AbstractContextManager[Path]:
        """Return a context manager that yields a local path to the video at `key`.

        Raise `lost_video` if the object does not exist.
        """

    @abstractmethod
    def get_size(self, key: str) -> int | None:
        """Return the size in bytes of the object at `key`, or None if it does not exist."""

    @abstractmethod
    def list_names(self, prefix: str) -> list[str]:
        """Return the sorted names of the objects directly under `prefix`."""

    @abstractmethod
    def list_first_names(self, prefix: str, limit: int) -> list[str]:
        """Return up to `limit` object names under `prefix`, in any order, without listing all objects.

        `prefix` must have no nested prefixes.
        """

    @abstractmethod
    def walk_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        """Lazily yield the keys under `prefix`, relative to it and sorted, that are greater than `after`.

        All key components at the same depth must have equal length.
        """

    @abstractmethod
    def get_modification_times(self, prefix: str) -> dict[str, datetime]:
        """Return the modification time of each object directly under `prefix`, by name."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete the object at `key`. Do nothing if it does not exist."""

    @abstractmethod
    def delete_tree(self, prefix: str) -> None:
        """Delete every object under `prefix`, at any depth."""

    def exists(self, key: str) -> bool:
        return self.get_size(key) is not None
