"""Atomic writes of output files: a killed process or a full disk leaves the previous file unchanged."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from errno import ENOSPC
from pathlib import Path

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.store.base import FULL_DISK_ERRNOS, sync_path


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert a write failure in the block to a `MemorabilityError` that names `path`."""

    def create_error(code: ErrorCode, cause: str | None) -> MemorabilityError:
        return MemorabilityError(code, f"Cannot write {path}: {cause}. It is unchanged.")

    try:
        yield
    except OSError as error:
        code = ErrorCode.STORAGE_FULL if error.errno in FULL_DISK_ERRNOS else ErrorCode.INVALID_REQUEST
        raise create_error(code, error.strerror) from error
    except MemorabilityError as error:  # A decoder process reports any full disk as a full store.
        if error.code != ErrorCode.STORAGE_FULL:
            raise
        raise create_error(ErrorCode.STORAGE_FULL, os.strerror(ENOSPC)) from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, none of which can be replaced."""
    absolute_path = path.absolute()
    is_descriptor = absolute_path.parent.name == "fd" or absolute_path.parent == Path("/dev")
    return path.exists() and (not path.is_file() or (is_descriptor and path.is_symlink()))


@contextmanager
def replace_output(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block ends without an exception.

    A symbolic link is followed, and an existing file's permissions are preserved. A stream is appended to.
    """
    with translate_write_errors(path):
        if is_stream(path):
            with tempfile.NamedTemporaryFile() as buffer:
                yield Path(buffer.name)
                with path.open("ab") as stream:
                    shutil.copyfileobj(buffer, stream)
            return
        target_path = path.resolve()
        temporary_path = target_path.with_name(f".partial-{secrets.token_hex(8)}")
        try:
            temporary_path.touch()
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            yield temporary_path
            sync_path(temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_output(path: Path, data: bytes) -> None:
    """Replace the contents of `path` with `data` atomically."""
    with replace_output(path) as temporary_path:
        temporary_path.write_bytes(data)
