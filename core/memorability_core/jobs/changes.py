"""A stream of which jobs have changed, so that nobody has to poll the store."""

from dataclasses import dataclass

from memorability_core.jobs.link import PREFIX, Link
from memorability_core.jobs.records import Job

_KEY = f"{PREFIX}changes"
KEPT = 10_000


@dataclass(frozen=True)
class Change:
    job_id: str
    batch_id: str
    has_ended: bool  # Or has been deleted.


@dataclass(frozen=True)
class Cursor:
    run_id: str
    last_read: bytes


class Changes:
    def __init__(self, link: Link) -> None:
        self._link = link

    def add(self, job: Job, has_ended: bool) -> None:
        fields = {"job": job.id, "batch": job.batch_id or "", "ended": int(has_ended)}
        with self._link.asking() as redis:
            redis.xadd(_KEY, fields, maxlen=KEPT)

    def since(self, cursor: Cursor | None) -> tuple[Cursor, list[Change] | None]:
        """The next cursor, and the changes. They are None if some may have been missed."""
        with self._link.asking() as redis:
            run_id = self._link.run_id()
            entries = redis.xrange(_KEY, cursor.last_read) if cursor else []
            if not entries or Cursor(run_id, entries[0][0]) != cursor:
                last = redis.xrevrange(_KEY, count=1)
                return Cursor(run_id, last[0][0] if last else redis.xadd(_KEY, {"start": ""})), None
        return Cursor(run_id, entries[-1][0]), [
            Change(fields[b"job"].decode(), fields[b"batch"].decode(), fields[b"ended"] == b"1")
            for _, fields in entries[1:]
            if b"job" in fields
        ]

    def wait(self, cursor: Cursor) -> None:
        """Until there is a change, for half a second at most."""
        with self._link.asking() as redis:
            redis.xread({_KEY: cursor.last_read}, count=1, block=500)
