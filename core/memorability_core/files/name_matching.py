"""Media file discovery, and matching of the names in a table to file paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath

VIDEO_SUFFIXES = (
    "3g2 3gp 3gpp apng asf avi divx dv f4v flv gif h264 h265 hevc ivf lrv m1v m2t m2ts m2v m4v mkv mod mov "
    "mp mp4 mpe mpeg mpg mts mxf nut ogv qt rm rmvb tod ts vob webm wmv y4m"
)
IMAGE_SUFFIXES = "avif bmp heic heif hif jfif jpe jpeg jpg mpo png tif tiff webp"
MEDIA_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{VIDEO_SUFFIXES} {IMAGE_SUFFIXES}".split())
# Directories in which operating systems and network drives store thumbnails, snapshots and deleted files.
_SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"@eaDir|@__thumb|@Recycle|@Recently-Snapshot|#recycle|#snapshot"
    r"|\$RECYCLE\.BIN|__MACOSX|System Volume Information",
    re.IGNORECASE,
)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or bool(_SYSTEM_DIRECTORY_PATTERN.fullmatch(name))


def scan_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files under `directory`, and the paths skipped as hidden or unreadable, both sorted.

    The scan is recursive. It follows symbolic links, and visits each directory once.
    """
    files, hidden_paths, visited_paths = [], [], set()
    read_errors: list[OSError] = []
    for parent, subdirectories, filenames in os.walk(directory, onerror=read_errors.append, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        hidden_paths += [Path(parent, name) for name in [*subdirectories, *filenames] if _is_hidden(name)]
        subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden(name))
        files += [Path(parent, name) for name in filenames if not _is_hidden(name)]
    return sorted(files), sorted([*hidden_paths, *(Path(error.filename) for error in read_errors)])


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the sorted paths of the files under `directory`, except hidden ones."""
    return scan_directory(directory)[0]


def is_media_path(path: PurePath) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without its directory, its media suffix or a number's `video` prefix.

    For example, `Clips/Video10.webm`, `video010` and `10` all give `10`.
    """
    path = PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/"))
    stem = path.stem if path.suffix in MEDIA_SUFFIXES else path.name
    numeric_match = re.fullmatch(r"(?:video)?0*(\d+)(?:\.0)?", stem)
    return numeric_match[1] if numeric_match else stem


class NameIndex:
    """An index of file paths, for looking up the video names in a table."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_normalized_name: dict[str, list[str]] = defaultdict(list)
        self._paths_by_suffix: dict[str, list[str]] = defaultdict(list)
        self._exact_paths = set(paths)
        for path in sorted(self._exact_paths):
            self._paths_by_normalized_name[normalize_name(path)].append(path)
            parts = self._split_path(path)
            for start_index in range(len(parts)):
                self._paths_by_suffix["/".join(parts[start_index:])].append(path)

    @staticmethod
    def _split_path(name: str) -> tuple[str, ...]:
        return PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts

    def find_matches(self, name: str) -> list[str]:
        """Return the paths that match `name` exactly, else by path suffix, else by `normalize_name`."""
        if name in self._exact_paths:
            return [name]
        parts = self._split_path(name)
        if matches := self._paths_by_suffix.get("/".join(parts)):
            return matches
        # If `name` includes a directory, it must not match the same filename in another directory.
        return [
            path
            for path in self._paths_by_normalized_name.get(normalize_name(name), [])
            if all(
                name_part == path_part
                for name_part, path_part in zip(parts[-2::-1], self._split_path(path)[-2::-1], strict=False)
            )
        ]
