"""Creating, starting, cancelling and deleting a batch. An item becomes a job once the store has its video."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from redis import RedisError

from memorability_api.batch_records import (
    Batch,
    BatchJob,
    Shard,
    batch_key,
    change_shard,
    describe,
    items_folder,
    no_batch,
    read_shard,
    write_shards,
)
from memorability_api.batches import Batches, lacking
from memorability_api.orders import Order, Orders
from memorability_core.bundles import BundleFiles
from memorability_core.errors import (
    ErrorCode,
    MemorabilityError,
    create_empty_file_error,
    create_too_large_error,
)
from memorability_core.files.captions import normalize_caption
from memorability_core.http_bodies import BatchRequest
from memorability_core.jobs.ledger import LONGEST_SUBMISSION, Ledger, job_key, stopped_key, video_key
from memorability_core.jobs.lists import batch_scope, scopes
from memorability_core.jobs.records import Job, created_at, derived_id, now
from memorability_core.settings import Settings
from memorability_core.store.base import WRITE_THREAD_COUNT
from memorability_core.tasks import Task

# A request waits this long for its order. That of a small batch is as good as always done by then.
WAIT_SECONDS, SMALL_WAIT_SECONDS = 1, 10


class BatchOrders:
    def __init__(self, ledger: Ledger, batches: Batches, settings: Settings) -> None:
        self._ledger, self._store = ledger, ledger.store
        self._batches = batches
        self._settings = settings
        self.orders = Orders(ledger, self._carry_out)

    def create(
        self,
        batch_id: str,
        asked: BatchRequest,
        bundle: BundleFiles,
        owner: str | None,
        uploads: dict[str, Path],
        reuses_videos: bool,
    ) -> Batch:
        """An existing `batch_id` gives that batch. Without `reuses_videos`, each video needs an upload."""
        if batch := self._store.read_record(batch_key(batch_id), Batch):
            return batch
        if self._store.exists(stopped_key(batch_id)):
            raise no_batch()
        batch_jobs = self._readied(
            self._batch_jobs(batch_id, asked, bundle, owner), owner, uploads, reuses_videos
        )
        calls_back = bool(self._settings.webhook_url)
        batch = describe(batch_id, batch_jobs, owner=owner, metadata=asked.metadata, calls_back=calls_back)
        # First, so that whatever a crash leaves is found.
        ready = sum(each.is_ready for each in batch_jobs)
        self.orders.write(order := Order(action="start", batch_id=batch_id, owner=owner, jobs=ready))
        held = [each.job for each in batch_jobs if each.is_held]
        try:
            write_shards(self._store, batch, batch_jobs)
            self._store.map_writes(
                lambda job: self._ledger.hold_video(job, uploads[job.task.sha256 or ""]), held
            )
            self._batches.lists.add(batch_id, scopes(owner), "open")
            self._store.put(batch_key(batch_id), batch.to_bytes())
        except MemorabilityError:
            with suppress(MemorabilityError, RedisError):
                if not self._store.exists(batch_key(batch_id)):  # A retry may have succeeded meanwhile.
                    self._delete(order)
            raise
        self._ledger.broker.tallies.read(batch_id, lambda: ({}, lacking(batch_jobs)))
        self._begin(order, batch.shards)
        return batch

    def _batch_jobs(
        self, batch_id: str, asked: BatchRequest, bundle: BundleFiles, owner: str | None
    ) -> list[BatchJob]:
        batch_jobs, limit = [], self._settings.max_upload_bytes
        for place, item in enumerate(asked.items):
            task, refusal = Task(owner=owner), None
            try:
                if item.size is not None and not 0 < item.size <= limit:
                    raise create_too_large_error(limit) if item.size else create_empty_file_error()
                timeline = asked.timeline and bool(item.sha256)
                task = Task(
                    sha256=item.sha256,
                    caption=normalize_caption(item.caption),
                    timeline=timeline,
                    owner=owner,
                )
                bundle.validate_task(task)
            except MemorabilityError as error:
                refusal = error.info
            job = Job(
                id=derived_id(batch_id, str(place), place),
                video=item.video,
                task=task,
                model=bundle.manifest.name,
                model_id=bundle.id,
                batch_id=batch_id,
                precision=self._settings.precision,
                metadata=item.metadata,
                calls_back=bool(self._settings.webhook_url),
            )
            batch_jobs.append(BatchJob(job=job, place=place, refusal=refusal))
        return batch_jobs

    def _readied(
        self, batch_jobs: list[BatchJob], owner: str | None, uploads: dict[str, Path], reuses_videos: bool
    ) -> list[BatchJob]:
        """Marks those that need no upload. During a deletion, no stored video can be counted on."""
        tasks = (each.job.task for each in batch_jobs if not each.refusal)
        wanted = list({task.video_hash for task in tasks if task.sha256 and task.sha256 not in uploads})
        if wanted and (
            not reuses_videos
            or any(order.action == "delete" and order.owner == owner for order in self.orders.open())
        ):
            wanted = []
        found = self._store.map_reads(lambda name: self._store.exists(video_key(name)), wanted)
        stored = {None, *(name for name, is_there in zip(wanted, found, strict=True) if is_there)}

        def readied(each: BatchJob) -> BatchJob:
            is_held = each.job.task.sha256 in uploads
            return each.model_copy(
                update={"is_held": is_held, "is_ready": is_held or each.job.task.video_hash in stored}
            )

        return [each if each.refusal else readied(each) for each in batch_jobs]

    def jobs_for(self, batch: Batch, sha256: str) -> list[Job]:
        batch_jobs = read_shard(self._store, batch.shard_key(sha256))
        return [each.job for each in batch_jobs if each.job.task.sha256 == sha256 and not each.refusal]

    def start(self, batch: Batch, jobs: list[Job], upload: Path | None = None) -> list[str]:
        """Gives the ids of those whose video is no longer stored."""

        def is_lost(job: Job) -> bool:
            try:
                if not self._ledger.is_deleted(job):
                    self._ledger.submit(job, upload)
            except MemorabilityError as error:
                if error.code != ErrorCode.LOST_VIDEO:
                    raise
                return True
            return False

        if self._store.exists(stopped_key(batch.id)):
            jobs = []
        lost = [
            *map(is_lost, jobs[:1]),
            *self._store.map_writes(is_lost, jobs[1:]),
        ]  # The first stores a shared video.
        if not self._store.exists(batch_key(batch.id)):  # Deleted meanwhile.
            self._ledger.delete(*jobs)
            self._ledger.lists.delete_scope(batch_scope(batch.id))
            raise no_batch()
        if self._store.exists(stopped_key(batch.id)):
            self._store.map_writes(self._cancel_job, jobs)
        return [job.id for job, was_lost in zip(jobs, lost, strict=True) if was_lost]

    def cancel(self, batch: Batch) -> None:
        if not self._store.exists(stopped_key(batch.id)):
            self.orders.write(order := Order(action="cancel", batch_id=batch.id, owner=batch.owner))
            self._store.put(stopped_key(batch.id), b"")
            self._begin(order, batch.shards)

    def delete(self, batch_id: str, owner: str | None) -> None:
        """When this returns, the batch and its jobs are not found. The files of a large one go afterwards."""
        self._ledger.broker.link.ping()  # Deleting needs its locks.
        order = Order(action="delete", batch_id=batch_id, owner=owner)
        with suppress(MemorabilityError):  # Deleting is how a full store is mended.
            self.orders.write(order)
            self._store.put(stopped_key(batch_id), b"")
        self._store.delete(batch_key(batch_id))
        self._begin(order, len(self._store.list_first_names(items_folder(batch_id), 2)))

    def _begin(self, order: Order, shards: int) -> None:
        self.orders.begin(order).join(WAIT_SECONDS if shards > 1 else SMALL_WAIT_SECONDS)

    def _carry_out(self, order: Order) -> bool:
        if order.action == "delete":
            return self._delete(order)
        if not self._store.exists(batch_key(order.batch_id)):
            if order.action == "cancel" or self._store.exists(stopped_key(order.batch_id)):
                return True
            # Still being created, or cut short while it was.
            return now() - created_at(order.id) > LONGEST_SUBMISSION and self._delete(order)
        if batch := self._batches.readable(order.batch_id):
            (self._start if order.action == "start" else self._cancel)(order, batch)
            self._batches.close_if_done(batch.id)
        return True

    def _shards(self, order: Order) -> Iterable[tuple[str, list[BatchJob]]]:
        folder = items_folder(order.batch_id)
        for key in (f"{folder}/{name}" for name in self._store.list_names(folder)):
            self.orders.keep(order)
            if shard := self._store.try_read_record(key, Shard):
                yield key, [each for each in shard.batch_jobs if not each.refusal]

    def _start(self, order: Order, batch: Batch) -> None:
        for key, batch_jobs in self._shards(order) if order.jobs else ():
            try:
                if self._store.exists(stopped_key(batch.id)):
                    return
                if lost := self.start(batch, [each.job for each in batch_jobs if each.is_ready]):
                    self._await_upload(batch, key, lost)
            except MemorabilityError as error:
                if error.code != ErrorCode.NOT_FOUND:
                    raise

    def _await_upload(self, batch: Batch, key: str, job_ids: list[str]) -> None:
        with self._ledger.broker.lock(batch.id):
            change_shard(
                self._store,
                key,
                lambda each: each.model_copy(update={"is_ready": False}) if each.job.id in job_ids else each,
            )
        self._ledger.broker.tallies.forget(batch.id)

    def _cancel_job(self, job: Job) -> None:
        if self._store.exists(job_key(job.id)):
            self._ledger.cancel(job)

    def _cancel(self, order: Order, batch: Batch) -> None:
        self._store.put(stopped_key(batch.id), b"")
        self._ledger.broker.queues.clear(order.owner, batch.id)
        for _, batch_jobs in self._shards(order):
            if not self._store.exists(batch_key(batch.id)):
                return
            self._store.map_writes(self._cancel_job, [each.job for each in batch_jobs])

    def _delete(self, order: Order) -> bool:
        ledger, batch_id = self._ledger, order.batch_id
        self._store.delete(batch_key(batch_id))
        self._batches.lists.remove(batch_id, scopes(order.owner), ["open", "done"])
        ledger.broker.queues.clear(order.owner, batch_id)
        earlier = (
            other for other in self.orders.open() if other.id < order.id and other.batch_id != batch_id
        )
        if any(
            o.jobs and o.owner == order.owner and self._store.exists(batch_key(o.batch_id)) for o in earlier
        ):
            return False  # A batch that is still starting may count on these videos.

        def delete(some: list[BatchJob]) -> None:
            made = {each.job.id for each in some if self._store.exists(job_key(each.job.id))}
            ledger.delete(*(each.job for each in some if each.job.id in made))
            ledger.purge([each.job for each in some if each.is_held and each.job.id not in made])

        for key, batch_jobs in self._shards(order):
            self._store.map_writes(
                delete, [batch_jobs[first::WRITE_THREAD_COUNT] for first in range(WRITE_THREAD_COUNT)]
            )
            with ledger.broker.lock(batch_id):
                self._store.delete(key)
        ledger.lists.delete_scope(batch_scope(batch_id))
        self._store.delete_tree(f"batches/{batch_id}")
        with suppress(RedisError):
            ledger.broker.tallies.forget(batch_id)
        for other in self.orders.open():
            if other.batch_id == batch_id:
                self._store.delete(other.key)
        return True

    def erase_deleted(self, batch_id: str, job: Job | None = None) -> None:
        """Take all that its sender said out of the item of a deleted job, or of each one. The rows stay."""
        ids = {job.id} if job else dict(self._ledger.lists.newest(batch_scope(batch_id), ["deleted"]))

        def erased(each: BatchJob) -> BatchJob:
            blank = each.job.model_copy(update={"video": "", "task": Task(), "metadata": {}})
            return BatchJob(job=blank, place=each.place) if each.job.id in ids else each

        if ids and (batch := self._batches.readable(batch_id)):
            for key in [batch.shard_of(job)] if job else batch.shard_keys:
                with self._ledger.broker.lock(batch_id):
                    change_shard(self._store, key, erased)
