"""An input that is opened once, so that its hash and its frames come from the same bytes."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from errno import EINVAL
from functools import cached_property
from pathlib import Path
from typing import Self

from memorability_core.errors import ErrorCode, MemorabilityError

_TIMESTAMP_RESOLUTION_SECONDS = 2  # FAT's resolution, the coarsest of common file systems.


class _PositionalReader(io.RawIOBase):
    """A reader with an independent offset. Duplicated descriptors share an offset, even across processes."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        byte_count = os.preadv(self._descriptor, [buffer], self._offset)
        self._offset += byte_count
        return byte_count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._offset if whence == os.SEEK_CUR else os.fstat(self._descriptor).st_size
        if offset < 0:
            raise OSError(EINVAL, os.strerror(EINVAL))
        self._offset = offset
        return offset


def open_descriptor(descriptor: int) -> io.BufferedReader:
    """Return a new reader of `descriptor`, at offset 0. Closing it leaves `descriptor` open."""
    return io.BufferedReader(_PositionalReader(descriptor), 1 << 16)


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert an `OSError` in the block to an `unreadable_file` error, whose message has no path."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MemorabilityError(
            ErrorCode.UNREADABLE_FILE, "There is no such file. Check the path."
        ) from error
    except OSError as error:
        raise MemorabilityError(
            ErrorCode.UNREADABLE_FILE, f"Cannot read the file: {error.strerror}."
        ) from error


class InputFile:
    """The regular file at `path`, open until the `with` block ends. All errors are `unreadable_file`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors():
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe would block.
        self._initial_stat = os.fstat(self.descriptor)
        self._is_recently_changed = time.time() - self._initial_stat.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS
        self.size = self._initial_stat.st_size
        if not stat.S_ISREG(self._initial_stat.st_mode):
            os.close(self.descriptor)
            raise MemorabilityError(ErrorCode.UNREADABLE_FILE, "This is not a regular file. Check the path.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.descriptor)

    def open(self) -> io.BufferedReader:
        """Return a new reader at offset 0, independent of other readers of this file."""
        return open_descriptor(self.descriptor)

    def _compute_hash(self) -> str:
        with translate_read_errors(), self.open() as reader:
            return hashlib.file_digest(reader, "sha256").hexdigest()

    @cached_property
    def sha256(self) -> str:
        return self._compute_hash()

    def check_unchanged(self) -> None:
        """Raise `unreadable_file` if the file was modified, replaced or removed since it was opened."""
        with translate_read_errors():
            initial_stat, current_stat = self._initial_stat, self.path.stat()
        has_changed = (
            not os.path.samestat(initial_stat, current_stat)
            or (initial_stat.st_size, initial_stat.st_mtime_ns)
            != (current_stat.st_size, current_stat.st_mtime_ns)
            # `cp -p` restores the modification time, and a write within one clock tick does not change it.
            or (
                (self._is_recently_changed or initial_stat.st_ctime_ns != current_stat.st_ctime_ns)
                and self.sha256 != self._compute_hash()
            )
        )
        if has_changed:
            raise MemorabilityError(
                ErrorCode.UNREADABLE_FILE,
                "The file changed while it was being read. Try again once it is complete.",
            )
