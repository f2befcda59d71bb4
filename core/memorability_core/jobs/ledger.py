"""A job's life in the store. A crash between any two steps leaves something that recovery completes.

pending/ID              the job has steps left
jobs/ID.json            the job was accepted
tries/ID                how far workers and scorers have come with it
outcomes/ID.json        how it ended; the first writer wins
users/NAME/ID           the job uses this video, caption, result or parent job
batches/BATCH/stopped   the job's batch was cancelled, or is being deleted
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from redis import RedisError

from memorability_core.errors import INVALID_MEDIA_CODES, MemorabilityError, UnreadableRecordError
from memorability_core.feature_store import delete_features
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.lists import Ended, Lists, batch_scope, scopes
from memorability_core.jobs.records import (
    ENDINGS,
    Callback,
    Job,
    Outcome,
    Pending,
    State,
    Tries,
    created_at,
    now,
)
from memorability_core.results import Result
from memorability_core.store import Store
from memorability_core.store.base import create_lost_video_error
from memorability_core.tasks import Task

log = logging.getLogger(__name__)
LONGEST_SUBMISSION = timedelta(hours=1)
TWINS_TRIED = 5
LISTED: tuple[State, ...] = ("open", *ENDINGS)


def job_key(job_id: str) -> str:
    return f"jobs/{job_id}.json"


def outcome_key(job_id: str) -> str:
    return f"outcomes/{job_id}.json"


def pending_key(job_id: str) -> str:
    return f"pending/{job_id}"


def tries_key(job_id: str) -> str:
    return f"tries/{job_id}"


def stopped_key(batch_id: str) -> str:
    return f"batches/{batch_id}/stopped"


def video_key(video_hash: str | None) -> str:
    return f"videos/{video_hash}"


def thumbnail_key(video_hash: str | None) -> str:
    return f"previews/{video_hash}.jpg"


def aligned_key(video_hash: str | None) -> str:
    """A copy for players, of a video whose first picture is not at time 0."""
    return f"previews/{video_hash}.aligned"


def highlight_key(job: Job) -> str:
    return f"highlights/{job.id}"


class Ledger:
    def __init__(self, store: Store, broker: Broker) -> None:
        self.store = store
        self.broker = broker
        self.lists = Lists(store, "jobs")

    def job(self, job_id: str) -> Job | None:
        """A record that cannot be read gives a stand-in, which says why."""
        try:
            return self.store.read_record(job_key(job_id), Job)
        except UnreadableRecordError as error:
            return Job(id=job_id, video="", task=Task(), model="", model_id="", unreadable=error.info)

    def outcome(self, job_id: str) -> Outcome | None:
        """A record that cannot be read gives a failure. It is left for a backup or an upgrade to mend."""
        try:
            return self.store.read_record(outcome_key(job_id), Outcome)
        except UnreadableRecordError as error:
            return Outcome(status="failed", finished_at=created_at(job_id), error=error.info)

    def job_ids(self) -> list[str]:
        """Every one, oldest first."""
        return [name.removesuffix(".json") for name in self.store.list_names("jobs")]

    def tries(self, job_id: str) -> Tries:
        return self.store.try_read_record(tries_key(job_id), Tries) or Tries()

    def set_tries(self, job: Job, tries: Tries) -> None:
        self.store.put(tries_key(job.id), tries.to_bytes())
        with suppress(RedisError):
            self.broker.changes.add(job, has_ended=False)

    def is_wanted(self, job: Job) -> bool:
        """Whether it is still open, with its batch."""
        exists = self.store.exists
        return exists(job_key(job.id)) and not exists(outcome_key(job.id)) and not self.is_stopped(job)

    def is_stopped(self, job: Job) -> bool:
        return bool(job.batch_id and self.store.exists(stopped_key(job.batch_id)))

    def submit(self, job: Job, upload: Path | None = None) -> None:
        """Once this returns, the job will end. Without `upload`, its video must be stored. Safe to repeat."""
        if not self.store.exists(job_key(job.id)):
            self._accept(job, upload)
        elif self.store.exists(outcome_key(job.id)):
            return None
        if result := self.shared_result(job):
            return self.finish(job, Outcome(status="done", result=result))
        self.lists.add(job.id, scopes(job.owner, job.batch_id), "open")
        with suppress(RedisError):  # Recovery queues it later.
            self.enqueue(job)
        return None

    def _accept(self, job: Job, upload: Path | None) -> None:
        self.store.put(pending_key(job.id), Pending(job=job).to_bytes())
        try:
            for name in filter(None, [job.task.caption_hash, job.work, job.parent_id]):
                self.store.put(f"users/{name}/{job.id}", b"")
            self.hold_video(job, upload)
            self.store.put(job_key(job.id), job.to_bytes())
        except MemorabilityError:
            with suppress(MemorabilityError, RedisError):
                if not self.store.exists(job_key(job.id)):  # A retry may have succeeded meanwhile.
                    self.purge([job])
            raise
        log.info("Accepted.", extra={"job": job.id})

    def hold_video(self, job: Job, upload: Path | None) -> None:
        """From now on the store keeps the job's video, if it has one."""
        if (video_hash := job.task.video_hash) is None:
            return
        self.store.put(f"users/{video_hash}/{job.id}", b"")
        # Wait out a deletion that began before this job was listed as a user.
        with suppress(RedisError), self.broker.lock(video_hash):
            pass
        size = self.store.get_size(video_key(video_hash))
        if upload and size != upload.stat().st_size:
            self.store.put_file(video_key(video_hash), upload)
        elif size is None:
            raise create_lost_video_error()

    def enqueue(self, job: Job) -> None:
        self._announce(job, "open")
        self.broker.queues.add("extract", job)

    def _announce(self, job: Job, state: State) -> None:
        if job.batch_id:
            self.broker.tallies.note(job.batch_id, job.id, state)
        self.broker.changes.add(job, has_ended=state != "open")

    def shared_result(self, job: Job) -> Result | None:
        """The result of a twin that succeeded. Failures are never shared, nor is a highlight's file."""
        if job.task.highlight:
            return None
        for twin in self.store.list_first_names(f"users/{job.work}", TWINS_TRIED):
            if twin != job.id and (outcome := self.outcome(twin)) and outcome.result:
                return outcome.result.model_copy(update={"video": job.video})
        return None

    def finish(self, job: Job, outcome: Outcome) -> None:
        if self.store.put_if_absent(outcome_key(job.id), data := outcome.to_bytes()):
            self.broker.counters.add("jobs", outcome.status)
            if outcome.error:
                self.broker.counters.add("failures", outcome.error.code)
            log.info(
                "Ended: %s.", outcome.error.code if outcome.error else outcome.status, extra={"job": job.id}
            )
            self._conclude(job, outcome, len(data))
        else:
            self.settle(job)

    def settle(self, job: Job) -> bool:
        """Take the last steps of a job that has ended or been deleted, and say whether it has."""
        if not self.store.exists(job_key(job.id)):
            self.purge([job])
            return True
        if (size := self.store.get_size(outcome_key(job.id))) is None:
            return False
        if self.store.exists(pending_key(job.id)) and (outcome := self.outcome(job.id)):
            self._conclude(job, outcome, size)
        else:
            self.store.delete(tries_key(job.id))  # A worker may have written it since.
        return True

    def _conclude(self, job: Job, outcome: Outcome, outcome_bytes: int) -> None:
        self._file(job, outcome, outcome_bytes, ["open"])
        if job.calls_back:
            callback = Callback(about="job", id=job.id, ended_at=outcome.finished_at)
            self.store.put(callback.key, callback.to_bytes())
        with suppress(RedisError):  # Then the job stays pending, and these steps are taken again.
            if not self.store.exists(job_key(job.id)):  # Deleted meanwhile.
                return self.purge([job])
            self._announce(job, outcome.status)
            if outcome.error and outcome.error.code in INVALID_MEDIA_CODES and job.task.video_hash:
                self.store.delete(f"users/{job.task.video_hash}/{job.id}")
                self._release(job.task.video_hash)
            self.store.delete(tries_key(job.id))
            self.store.delete(pending_key(job.id))
        return None

    def _file(self, job: Job, outcome: Outcome, outcome_bytes: int, before: Sequence[State]) -> None:
        ended = Ended(finished_at=outcome.finished_at, outcome_bytes=outcome_bytes)
        self.lists.add(job.id, own := scopes(job.owner, job.batch_id), outcome.status, ended)
        self.lists.remove(job.id, own, before)

    def refile(self, job: Job) -> None:
        """Put a job in the right lists, whichever it is in. Its outcome may be damaged, or restored."""
        size, outcome = self.store.get_size(outcome_key(job.id)), self.outcome(job.id)
        if outcome:
            self._file(job, outcome, size or 0, [state for state in LISTED if state != outcome.status])
        else:
            self.lists.add(job.id, scopes(job.owner, job.batch_id), "open")
        if job.batch_id:
            with suppress(RedisError):
                self.broker.tallies.forget(job.batch_id)

    def cancel(self, job: Job) -> None:
        if not job.unreadable and not self.store.exists(outcome_key(job.id)):
            self.finish(job, Outcome(status="cancelled"))
            self.broker.queues.withdraw(job)

    def delete(self, *jobs: Job) -> None:
        self.broker.link.ping()  # `purge` needs its locks.
        unmarked = []
        for job in jobs:
            if children := list(filter(None, map(self.job, self.store.list_names(f"users/{job.id}")))):
                self.delete(*children)
            try:
                self._mark_deleted(job)
                self.store.put(
                    pending_key(job.id), Pending(job=job, since=now() - LONGEST_SUBMISSION).to_bytes()
                )
            except MemorabilityError:  # Deleting is how a full store is mended, so it goes on.
                unmarked.append(job)
            self.store.delete(job_key(job.id))
            self.broker.queues.withdraw(job)
            log.info("Deleted.", extra={"job": job.id})
        self.purge(jobs)
        with suppress(MemorabilityError):
            for job in unmarked:
                self._mark_deleted(job)

    def _mark_deleted(self, job: Job) -> None:
        if job.batch_id:
            self.lists.add(job.id, [batch_scope(job.batch_id)], "deleted")
            self.broker.tallies.note(job.batch_id, job.id, "deleted")

    def purge(self, jobs: Sequence[Job]) -> None:
        """Remove what is left of jobs that have no record, with whatever only they used."""
        for job in jobs:
            used = filter(None, [*job.task.input_hashes, job.work, job.parent_id])
            made = [highlight_key(job)] if job.task.highlight else []
            for key in (*(f"users/{name}/{job.id}" for name in used), *made, outcome_key(job.id)):
                self.store.delete(key)
            self.lists.remove(job.id, scopes(job.owner, job.batch_id), LISTED)
        for input_hash in {name for job in jobs for name in job.task.input_hashes}:
            self._release(input_hash)
        for job in jobs:
            self.broker.changes.add(job, has_ended=True)
            self.store.delete(tries_key(job.id))
            self.store.delete(pending_key(job.id))

    def is_deleted(self, job: Job) -> bool:
        """Only a batch remembers."""
        return self.store.exists(self.lists.key(batch_scope(job.batch_id or ""), "deleted", job.id))

    def _release(self, input_hash: str) -> None:
        """The last job to let go of a video or caption removes it, with what was made from it."""
        with self.broker.lock(input_hash):
            if not self.store.list_first_names(f"users/{input_hash}", 1):
                for key in (video_key, thumbnail_key, aligned_key):
                    self.store.delete(key(input_hash))
                delete_features(self.store, input_hash)
