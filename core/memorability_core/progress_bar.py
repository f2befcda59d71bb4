"""Progress bars on stderr, or periodic progress lines if stderr is not a terminal."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LINE_INTERVAL_SECONDS = 15


def replace_control_characters(text: str) -> str:
    """Replace control characters in `text` with "?", so that a filename cannot inject terminal escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


@contextmanager
def show_progress_bar(
    label: str, total: int | None, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar named `label`, and yield a function that adds an increment to it.

    `total` is None if unknown. If `in_bytes` is true, counts are displayed as byte sizes.
    """
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn() if in_bytes else MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=stderr.is_terminal and Console().is_terminal,
        disable=not stderr.is_terminal,
    )
    task_id = bar.add_task(label, total=total)
    last_line_time = time.monotonic()

    def update_progress(increment: int) -> None:
        nonlocal last_line_time
        bar.advance(task_id, increment)
        if not stderr.is_terminal and time.monotonic() - last_line_time > _LINE_INTERVAL_SECONDS:
            last_line_time = time.monotonic()
            stderr.print(f"{label}: {bar.tasks[0].completed:,.0f} of {f'{total:,}' if total else '?'}")

    with bar:
        yield update_progress
