"""The requests that wait for a job to end. They sleep until they are told."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial


class Waiters:
    def __init__(self) -> None:
        self._alarms: dict[str, set[Callable[[], object]]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def on(self, job_id: str) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        alarm = partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)
        with self._lock:
            self._alarms.setdefault(job_id, set()).add(alarm)
        try:
            yield event
        finally:
            with self._lock:
                self._alarms[job_id].remove(alarm)
                if not self._alarms[job_id]:
                    del self._alarms[job_id]

    def wake(self, job_ids: Iterable[str] | None = None) -> None:
        """Those who wait for these jobs, or for any. From any thread."""
        with self._lock:
            for job_id in self._alarms if job_ids is None else job_ids:
                for alarm in self._alarms.get(job_id, ()):
                    alarm()
