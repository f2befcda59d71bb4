"""Keeping the library's rows in memory. The store is the truth, and only jobs that changed are read again."""

import threading

from redis import RedisError

from memorability_api.job_views import view_of
from memorability_api.listing import Listing, Record
from memorability_core.jobs.changes import Cursor
from memorability_core.jobs.ledger import Ledger


class Library:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._records: dict[str, Record | None] = {}  # None for a job that is no row.
        self._listings: dict[str | None, Listing] = {}  # By owner.
        self._cursor: Cursor | None = None
        self._lock = threading.Lock()

    def listing(self, owner: str | None) -> Listing:
        """One key's rows, or with no owner everybody's."""
        with self._lock:
            try:
                cursor, changes = self._ledger.broker.changes.since(self._cursor)
            except RedisError:
                cursor, changes = None, None
            self._read_again(self._stale() if changes is None else list({each.job_id for each in changes}))
            self._cursor = cursor
            if owner not in self._listings:
                records = filter(None, self._records.values())
                self._listings[owner] = Listing.of(each for each in records if owner in (None, each.owner))
            return self._listings[owner]

    def _stale(self) -> list[str]:
        """By the store's own listings, for when Redis cannot tell what has changed."""
        ids, store = set(self._ledger.job_ids()), self._ledger.store
        waiting = set(store.list_names("pending")).difference(store.list_names("tries"))
        moved = [
            record.id
            for record in filter(None, self._records.values())
            if record.is_open and (record.status == "running" or record.id not in waiting)
        ]
        return [*ids.symmetric_difference(self._records), *moved]

    def _read_again(self, ids: list[str]) -> None:
        for job_id, (is_there, record) in zip(
            ids, self._ledger.store.map_reads(self._read, ids), strict=True
        ):
            if (before := self._records.get(job_id)) != record and (changed := before or record):
                self._listings.pop(changed.owner, None)
                self._listings.pop(None, None)
            if is_there:
                self._records[job_id] = record
            else:
                self._records.pop(job_id, None)

    def _read(self, job_id: str) -> tuple[bool, Record | None]:
        if (job := self._ledger.job(job_id)) is None or job.is_errand or job.unreadable:
            return job is not None, None
        return True, Record.of(job, view_of(self._ledger, job))
