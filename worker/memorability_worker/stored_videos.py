"""Opens a job's video from the store and verifies its hash."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from memorability_core.files.input_file import InputFile
from memorability_core.job_progress import suspend_stall_detection
from memorability_core.jobs.ledger import video_key
from memorability_core.store import Store
from memorability_core.store.base import create_lost_video_error
from memorability_core.tasks import Task

log = logging.getLogger(__name__)


class _StoredVideo(InputFile):
    """A video file from the store, whose content cannot change."""

    def check_unchanged(self) -> None:
        """Do nothing: the store never writes in place, and replaces a video only with identical bytes."""


@contextmanager
def open_stored_video(store: Store, task: Task) -> Iterator[InputFile]:
    """Yield the video of `task` from `store`.

    Raise `MemorabilityError` if the video is missing or its SHA-256 does not match. A corrupt video is
    deleted, so that a new upload can replace it.
    """
    key = video_key(task.video_hash)
    with store.open_as_file(key) as path, _StoredVideo(path) as video:
        with suspend_stall_detection():
            is_intact = video.sha256 == task.sha256
        if not is_intact:
            log.error("The store's %s does not match its SHA-256, and is deleted.", key)
            store.delete(key)
            raise create_lost_video_error()
        yield video
