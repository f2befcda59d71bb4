"""Whose job is next, and which jobs may run together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from memorability_core.jobs.queues import Lane


class Turns:
    """Keys take turns. Within a key, single jobs go first, and then its batches take turns."""

    def __init__(self) -> None:
        self._served: dict[str | Lane, int] = {}  # When each key and lane last had a turn.
        self._clock = count(1)

    def order(self, lanes: list[Lane]) -> list[Lane]:
        if len(self._served) > 4 * len(lanes) + 1000:
            self._served = {name: self._served.get(name, 0) for lane in lanes for name in (lane, lane.owner)}
        served = self._served.get
        return sorted(
            lanes, key=lambda lane: (served(lane.owner, 0), bool(lane.group), served(lane, 0), lane)
        )

    def note(self, lane: Lane) -> None:
        self._served[lane.owner] = self._served[lane] = next(self._clock)


class Gate:
    """Any number of jobs run together, or one runs alone. One that waits to be alone lets no other in."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._inside = 0
        self._left = threading.Condition()

    def wait_until_open(self) -> None:
        with self._door:
            pass

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._door, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield
