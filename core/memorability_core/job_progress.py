"""Progress reporting, stall detection and cancellation for the job on the current thread.

Long operations call `report_progress` periodically. It has no effect outside a service job or a decoder
process.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

ProgressSource = Literal["decoding", "inference"]
_stall_suspension_tokens: set[object] = set()


class JobCancelled(BaseException):
    """Raised in a job that must stop. As a `BaseException`, it is not handled as a job failure."""


@dataclass
class JobProgress:
    """The mutable progress state of one job. `fraction` is the completed fraction, from 0 to 1."""

    fraction: float = 0.0
    is_stop_requested: bool = False
    stage_range: tuple[float, float] = (0.0, 1.0)  # The values of `fraction` that the current stage covers.
    stage_source: ProgressSource | None = None  # The source whose reports measure the current stage.
    last_progress_at: float = field(default_factory=time.monotonic)
    listener: Callable[[float], None] | None = None  # Receives `fraction` at each progress report.

    def get_idle_seconds(self) -> float:
        """Return the seconds since the last progress report. Suspended stall detection resets the timer."""
        if _stall_suspension_tokens:
            self.last_progress_at = time.monotonic()
        return time.monotonic() - self.last_progress_at


current_job_progress: ContextVar[JobProgress | None] = ContextVar("current_job_progress", default=None)


def report_progress(source: ProgressSource | None = None, fraction: float = 0.0) -> None:
    """Record that the current job made progress, and that `source` has completed `fraction` of its work.

    Raise `JobCancelled` if the job must stop.
    """
    if job_progress := current_job_progress.get():
        if job_progress.is_stop_requested:
            raise JobCancelled
        job_progress.last_progress_at = time.monotonic()
        if source and source == job_progress.stage_source:
            start, end = job_progress.stage_range
            job_progress.fraction = max(job_progress.fraction, start + fraction * (end - start))
        if job_progress.listener:
            job_progress.listener(job_progress.fraction)


@contextmanager
def track_stage(
    start_fraction: float, end_fraction: float, source: ProgressSource | None = None
) -> Iterator[None]:
    """Assign the range `start_fraction` to `end_fraction` of the enclosing stage to the block.

    Within the block, only reports from `source` increase the job's completed fraction.
    """
    job_progress = current_job_progress.get() or JobProgress()
    outer_stage = job_progress.stage_range, job_progress.stage_source
    outer_start, outer_end = job_progress.stage_range
    outer_width = outer_end - outer_start
    job_progress.stage_range = (
        outer_start + start_fraction * outer_width,
        outer_start + end_fraction * outer_width,
    )
    job_progress.stage_source = source
    try:
        yield
        job_progress.fraction = max(job_progress.fraction, job_progress.stage_range[1])
    finally:
        job_progress.stage_range, job_progress.stage_source = outer_stage


def track_stages[T](items: Sequence[T], source: ProgressSource) -> Iterator[T]:
    """Yield each of `items` within its own stage, which covers an equal fraction of the enclosing stage."""
    for index, item in enumerate(items):
        with track_stage(index / len(items), (index + 1) / len(items), source):
            yield item


@contextmanager
def suspend_stall_detection() -> Iterator[None]:
    """Disable the stall timeout for every job in this process while the block runs.

    Use it around long transfers and model loads, which can block other jobs.
    """
    _stall_suspension_tokens.add(token := object())
    try:
        yield
    finally:
        _stall_suspension_tokens.discard(token)
