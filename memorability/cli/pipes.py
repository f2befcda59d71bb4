"""Broken pipe handling, so that a command still writes its files when piped to a program such as `head`."""

import io
import sys
from collections.abc import Buffer
from typing import TextIO


class _PipeWriter(io.FileIO):
    """Raw stream that discards data and sets `is_broken` instead of raising `BrokenPipeError`."""

    is_broken = False

    def write(self, data: Buffer) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.is_broken = True
            return memoryview(data).nbytes


def _reopen_stream(stream: TextIO) -> TextIO:
    buffer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def ignore_broken_pipes() -> None:
    """Replace `sys.stdout` and `sys.stderr` with streams that discard output once their pipe is closed."""
    sys.stdout, sys.stderr = _reopen_stream(sys.stdout), _reopen_stream(sys.stderr)


def is_stdout_broken() -> bool:
    """Return whether a write to stdout has failed with `BrokenPipeError` since `ignore_broken_pipes`."""
    writer = getattr(sys.stdout.buffer, "raw", None)
    return isinstance(writer, _PipeWriter) and writer.is_broken
