"""Functions that open inputs and compute their SHA-256 digests."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.files.input_file import InputFile, translate_read_errors


@contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    """Open the regular file `path` for binary reading. Raise `unreadable_file` on any `OSError`."""
    if not path.is_file():
        raise MemorabilityError(ErrorCode.UNREADABLE_FILE, "There is no such file. Check the path.")
    with translate_read_errors(), path.open("rb") as file:
        yield file


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file `path`. Raise `unreadable_file` if it cannot be read."""
    with InputFile(path) as file:
        return file.sha256


def hash_text(namespace: str, text: str) -> str:
    """Return a hexadecimal digest of `text` within `namespace`, such as "caption".

    The namespace and the double SHA-256 prevent a collision with the digest of a file.
    """
    return hashlib.sha256(hashlib.sha256(f"{namespace}\0{text}".encode()).digest()).hexdigest()


def hash_caption(caption: str) -> str:
    return hash_text("caption", caption)
