"""Reading a batch: its counts and its results. `batch_orders` creates, starts, cancels and deletes."""

from collections.abc import Iterator
from functools import partial

from memorability_api.batch_records import Batch, BatchJob, batch_key, no_batch, read_items
from memorability_core.errors import ErrorCode
from memorability_core.http_bodies import CANCELLED_ERROR, NOT_FINISHED_ERROR, BatchView
from memorability_core.jobs.ledger import Ledger, stopped_key
from memorability_core.jobs.lists import ALL, Lists, batch_scope, scopes
from memorability_core.jobs.records import STATES, Callback, created_at, now
from memorability_core.jobs.tallies import Census, Tally
from memorability_core.results import Failure, Result

_READ_AT_ONCE = 64


def lacking(batch_jobs: list[BatchJob]) -> dict[str, str]:
    """The videos that have to be uploaded, by job."""
    waiting = (each.job for each in batch_jobs if not each.refusal and not each.is_ready)
    return {job.id: job.task.sha256 for job in waiting if job.task.sha256}


class Batches:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self.lists = Lists(ledger.store, "batches")

    def ids(self) -> list[str]:
        """Every one, oldest first."""
        return [name.removesuffix(".json") for name in self._store.list_names("batches")]

    def get(self, batch_id: str) -> Batch:
        if (batch := self._store.read_record(batch_key(batch_id), Batch)) is None:
            raise no_batch()
        return batch

    def readable(self, batch_id: str) -> Batch | None:
        return self._store.try_read_record(batch_key(batch_id), Batch)

    def is_being_deleted(self, batch_id: str | None) -> bool:
        exists = self._store.exists
        return bool(batch_id and exists(stopped_key(batch_id)) and not exists(batch_key(batch_id)))

    def _census(self, batch: Batch) -> Census:
        states = dict(self._ledger.lists.newest(batch_scope(batch.id), STATES))
        if len(states) + batch.refused >= batch.total:
            return states, {}
        return states, lacking([each for each in read_items(self._store, batch) if each.job.id not in states])

    def _tally(self, batch: Batch) -> Tally:
        return self._ledger.broker.tallies.read(batch.id, partial(self._census, batch))

    def view(self, batch: Batch) -> BatchView:
        return self._view(batch, self._tally(batch))

    def _view(self, batch: Batch, tally: Tally) -> BatchView:
        done, failed = tally.counts["done"], tally.counts["failed"] + batch.refused
        cancelled, missing = tally.counts["cancelled"] + tally.counts["deleted"], tally.missing
        if done + failed + cancelled < batch.total and self._store.exists(stopped_key(batch.id)):
            cancelled, missing = batch.total - done - failed, []
        is_open = done + failed + cancelled < batch.total
        return BatchView(
            id=batch.id,
            status="uploading" if missing else "running" if is_open else "done",
            model=batch.model,
            model_id=batch.model_id,
            owner=batch.owner,
            metadata=batch.metadata,
            created_at=created_at(batch.id),
            total=batch.total,
            done=done,
            failed=failed,
            cancelled=cancelled,
            missing=missing,
        )

    def close_if_done(self, batch_id: str) -> None:
        """Lists it as done, and leaves its callback."""
        if not self._store.exists(self.lists.key(ALL, "open", batch_id)) or not (
            batch := self.readable(batch_id)
        ):
            return
        if (tally := self._tally(batch)).counts["open"] or self._view(batch, tally).status != "done":
            return
        if batch.calls_back:
            callback = Callback(about="batch", id=batch.id, ended_at=now())
            self._store.put(callback.key, callback.to_bytes())
        self.lists.add(batch.id, scopes(batch.owner), "done")
        is_there = self._store.exists(batch_key(batch.id))  # It may have been deleted meanwhile.
        self.lists.remove(batch.id, scopes(batch.owner)[::-1], ["open"] if is_there else ["open", "done"])

    def outcomes(self, batch: Batch) -> Iterator[tuple[BatchJob, Result | Failure]]:
        """In the order given. The batch is read at once, and the results as they are needed."""
        batch_jobs, is_stopped = read_items(self._store, batch), self._store.exists(stopped_key(batch.id))
        deleted = dict(self._ledger.lists.newest(batch_scope(batch.id), ["deleted"]))

        def read(each: BatchJob) -> tuple[BatchJob, Result | Failure]:
            if (outcome := self._ledger.outcome(each.job.id)) and outcome.result:
                return each, outcome.result
            if (
                outcome
                and outcome.error
                and outcome.error.code in (ErrorCode.DAMAGED_RECORD, ErrorCode.NEWER_FORMAT)
            ):
                self._ledger.refile(each.job)
            other = CANCELLED_ERROR if outcome or is_stopped or each.job.id in deleted else NOT_FINISHED_ERROR
            return each, Failure(
                video=each.job.video, error=each.refusal or (outcome and outcome.error) or other
            )

        starts = range(0, len(batch_jobs), _READ_AT_ONCE)
        return (
            pair for at in starts for pair in self._store.map_reads(read, batch_jobs[at : at + _READ_AT_ONCE])
        )
