"""The object store implementation for a local directory."""

import bisect
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from memorability_core.store.base import (
    PRIVATE_DIRECTORY_MODE,
    Store,
    create_lost_video_error,
    sync_path,
    translate_disk_errors,
)

_MAX_COMMIT_ATTEMPTS = 20


class FileSystemStore(Store):
    """A store with one file per object under `root`. Writes are flushed to disk before they return."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._root = root

    def _commit_file(
        self, temporary_path: Path, key: str, move_or_link: Callable[[Path, Path], None]
    ) -> None:
        """Flush `temporary_path` and install it at `key` with `move_or_link`. Create missing parents."""
        path = self._root / key
        sync_path(temporary_path)
        # A concurrent `delete` may remove an empty directory between its creation and its use.
        for remaining_attempts in reversed(range(_MAX_COMMIT_ATTEMPTS)):
            try:
                move_or_link(temporary_path, path)
                break
            except FileNotFoundError:
                if not remaining_attempts:
                    raise
                for directory in reversed(Path(key).parents):
                    with suppress(FileExistsError, FileNotFoundError):
                        (self._root / directory).mkdir(PRIVATE_DIRECTORY_MODE)
        with suppress(FileNotFoundError):  # A concurrent `delete` removed the directory.
            sync_path(path.parent)

    def put(self, key: str, data: bytes) -> None:
        with translate_disk_errors(), self.create_temporary_file() as temporary_path:
            temporary_path.write_bytes(data)
            self._commit_file(temporary_path, key, os.replace)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with translate_disk_errors(), self.create_temporary_file() as temporary_path:
            temporary_path.write_bytes(data)
            try:
                self._commit_file(temporary_path, key, os.link)
            except FileExistsError:
                return False
        return True

    def put_file(self, key: str, temporary_path: Path) -> None:
        with translate_disk_errors(), self.create_temporary_file() as link_path:
            link_path.unlink()
            link_path.hardlink_to(temporary_path)
            self._commit_file(link_path, key, os.replace)

    def get(self, key: str) -> bytes | None:
        with translate_disk_errors(), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def iter_chunks(self, key: str, byte_range: range | None = None) -> Iterator[bytes]:
        byte_range = byte_range or range(sys.maxsize)
        with translate_disk_errors(), (self._root / key).open("rb") as file:
            file.seek(byte_range.start)
            while chunk := file.read(min(1 << 20, byte_range.stop - file.tell())):
                yield chunk

    @contextmanager
    def open_as_file(self, key: str) -> Iterator[Path]:
        if not self.exists(key):
            raise create_lost_video_error()
        yield self._root / key

    def get_size(self, key: str) -> int | None:
        with translate_disk_errors(), suppress(FileNotFoundError):
            return (self._root / key).stat().st_size
        return None

    def _iter_files(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        with translate_disk_errors(), suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            # Skip hidden files, which file managers create.
            yield from (entry for entry in entries if entry.is_file() and entry.name[0] != ".")

    def list_names(self, prefix: str) -> list[str]:
        return sorted(entry.name for entry in self._iter_files(prefix))

    def list_first_names(self, prefix: str, limit: int) -> list[str]:
        return [entry.name for entry in islice(self._iter_files(prefix), limit)]

    def walk_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        entries: dict[str, os.DirEntry[str]] = {}
        with (
            translate_disk_errors(),
            suppress(FileNotFoundError),
            os.scandir(self._root / prefix) as directory_entries,
        ):
            entries = {entry.name: entry for entry in directory_entries if entry.name[0] != "."}
        (after_name, _, after_remainder), names = after.partition("/"), sorted(entries)
        for name in names[bisect.bisect_left(names, after_name) :]:
            if entries[name].is_dir():
                nested_keys = self.walk_keys(
                    f"{prefix}/{name}", after_remainder if name == after_name else ""
                )
                yield from (f"{name}/{nested_key}" for nested_key in nested_keys)
            elif name != after_name:
                yield name

    def get_modification_times(self, prefix: str) -> dict[str, datetime]:
        modification_times = {}
        for entry in self._iter_files(prefix):
            with suppress(FileNotFoundError):
                modification_times[entry.name] = datetime.fromtimestamp(entry.stat().st_mtime, UTC)
        return modification_times

    def delete(self, key: str) -> None:
        with translate_disk_errors():
            (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):
            for directory in Path(key).parents[:-2]:
                (self._root / directory).rmdir()

    def delete_tree(self, prefix: str) -> None:
        # Retry, because a concurrent write or delete under `prefix` can make an attempt fail.
        for _ in range(2):
            shutil.rmtree(self._root / prefix, ignore_errors=True)
        with translate_disk_errors(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / prefix)
