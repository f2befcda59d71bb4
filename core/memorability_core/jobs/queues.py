"""The RQ queues. An entry is RQ's record of one stage of one job.

Each key's single jobs, and each batch, wait in a queue of their own, called a lane: `STAGE:KEY:BATCH`. Once
begun, an entry belongs to the queue `STAGE`, whose registries hold all that runs, finished or failed.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from redis import RedisError, WatchError
from rq import Queue, Retry, Worker
from rq.exceptions import InvalidJobOperation, NoSuchJobError
from rq.job import Dependency, JobStatus
from rq.job import Job as Entry
from rq.serializers import JSONSerializer

from memorability_core.jobs.link import PREFIX, Link
from memorability_core.jobs.records import STAGES, Job, Stage

FINISHED_KEPT_SECONDS, FAILED_KEPT_SECONDS = 600, 86400
_LIVE = {status.value.encode() for status in (JobStatus.QUEUED, JobStatus.STARTED, JobStatus.DEFERRED)}
_DROP_IF_EMPTY = """
if redis.call('exists', KEYS[2], KEYS[3], KEYS[4]) == 0 then redis.call('srem', KEYS[1], KEYS[2]) end
"""
_CLAIM = """
local holder = redis.call('get', KEYS[1])
if holder and holder ~= ARGV[1] and redis.call('hget', ARGV[2] .. holder, 'status') == 'started' then
  return holder
end
redis.call('set', KEYS[1], ARGV[1], 'ex', 86400)
"""


class Lane(NamedTuple):
    stage: str
    owner: str = ""
    group: str = ""  # A batch's id, or `studies`. Empty for single jobs.

    @classmethod
    def of(cls, stage: Stage, job: Job) -> Self:
        return cls(stage, job.owner or "", job.batch_id or ("studies" if job.task.playable else ""))

    @property
    def name(self) -> str:
        return ":".join(self).rstrip(":")


def entry_id(stage: Stage, job_id: str) -> str:
    return f"{stage}-{job_id}"


def job_id_of(any_entry_id: str) -> str:
    return any_entry_id.partition("-")[2]


def _delete(entry: Entry, transaction: Any = None) -> None:
    with suppress(InvalidJobOperation):  # Gone already.
        entry.delete(transaction)


class Queues:
    def __init__(self, link: Link) -> None:
        self._link = link

    def queue(self, lane: Lane) -> Queue:
        return Queue(lane.name, self._link.redis, serializer=JSONSerializer)

    def lanes(self) -> list[Lane]:
        with self._link.asking() as redis:
            keys = redis.smembers(Queue.redis_queues_keys)
        names = (key.decode().removeprefix(Queue.redis_queue_namespace_prefix) for key in keys)
        return [Lane(*parts) for name in names if (parts := name.split(":", 2))[0] in STAGES]

    def depths(self, lanes: list[Lane]) -> list[int]:
        with self._link.asking() as redis, redis.pipeline(transaction=False) as pipeline:
            for queue in map(self.queue, lanes):
                pipeline.llen(queue.key).zcard(queue.deferred_job_registry.key)
            counts = pipeline.execute()
        return [queued + deferred for queued, deferred in zip(counts[::2], counts[1::2], strict=True)]

    def _entries(self, ids: list[str]) -> list[Entry]:
        return list(filter(None, Entry.fetch_many(ids, self._link.redis, JSONSerializer)))

    def _enqueue(self, stage: Stage, job: Job, **options: Any) -> None:
        self.queue(Lane.of(stage, job)).enqueue_call(
            stage,
            (job.id,),
            job_id=entry_id(stage, job.id),
            timeout=-1,
            result_ttl=FINISHED_KEPT_SECONDS,
            failure_ttl=FAILED_KEPT_SECONDS,
            retry=Retry(1000, enqueue_at_front=True),  # When its holder dies. The store counts the tries.
            **options,
        )

    def add(self, stage: Stage, job: Job, at_front: bool = False) -> None:
        """Unless it waits or runs already."""
        key = Entry.key_for(name := entry_id(stage, job.id))
        with self._link.asking() as redis, suppress(WatchError), redis.pipeline() as transaction:
            transaction.watch(key)  # Of two who add it at once, one does.
            if (status := transaction.hget(key, "status")) in _LIVE:
                return
            transaction.multi()
            for ended in self._entries([name]) if status else []:
                _delete(ended, transaction)
            self._enqueue(stage, job, at_front=at_front, pipeline=transaction)
            transaction.execute()

    def claim(self, work: str, job: Job) -> str | None:
        """Makes this running job the one that does `work`, or else gives the entry that is doing it."""
        arguments = entry_id("extract", job.id), Entry.redis_job_namespace_prefix
        with self._link.asking() as redis:
            holder = redis.eval(_CLAIM, 1, f"{PREFIX}work:{work}", *arguments)
        return holder and holder.decode()

    def defer(self, job: Job, holder: str) -> None:
        """It is queued when that entry ends."""
        try:
            with self._link.asking():
                self._enqueue("extract", job, depends_on=Dependency([holder], allow_failure=True))
        except NoSuchJobError:
            self.add("extract", job)

    def withdraw(self, job: Job) -> None:
        """An entry that is running stays, until its holder sees that the job has ended."""
        with suppress(RedisError), self._link.asking():
            for entry in self._entries([entry_id(stage, job.id) for stage in STAGES]):
                if entry.get_status(refresh=False) != JobStatus.STARTED:
                    _delete(entry)

    def clear(self, owner: str | None, batch_id: str) -> None:
        with suppress(RedisError), self._link.asking():
            for stage in STAGES:
                self.queue(Lane(stage, owner or "", batch_id)).empty()

    def progress(self, job_id: str) -> float:
        """How much of the extraction its worker has reported."""
        with suppress(RedisError), self._link.asking():
            for entry in self._entries([entry_id("extract", job_id)]):
                return entry.meta.get("fraction", 0.0)
        return 0.0

    def workers(self, stage: Stage) -> int:
        """`Worker.count` includes the dead until RQ's next clean-up."""
        with self._link.asking() as redis:
            keys = Worker.all_keys(queue=self.queue(Lane(stage)))
            return redis.exists(*keys) if keys else 0

    def attended(self) -> set[str]:
        """The jobs that wait in a lane, are running, or wait for one that is running."""
        with self._link.asking() as redis:
            found = [name for lane in self.lanes() for name in self.queue(lane).job_ids]
            for stage in STAGES:
                for name in self.queue(Lane(stage)).started_job_registry.get_job_ids(cleanup=False):
                    found += [name, *map(bytes.decode, redis.smembers(Entry.dependents_key_for(name)))]
        return set(map(job_id_of, found))

    def forget(self, job_ids: Iterable[str]) -> None:
        """Removes the entries of jobs that are not `attended`, whatever their status says."""
        with self._link.asking():
            for entry in self._entries([entry_id(stage, each) for each in job_ids for stage in STAGES]):
                _delete(entry)

    def tidy(self) -> None:
        """RQ queues again what dead workers held, and lanes that are empty go."""
        with self._link.asking() as redis, redis.pipeline(transaction=False) as pipeline:
            for stage in STAGES:
                registry = self.queue(Lane(stage)).started_job_registry
                # RQ holds this for milliseconds, but whoever dies with it would keep it for five minutes.
                if redis.ttl(registry.cleanup_lock_key) > 2:
                    redis.expire(registry.cleanup_lock_key, 2)
                registry.cleanup()
                pipeline.sadd(Queue.redis_queues_keys, self.queue(Lane(stage)).key)
            for queue in (self.queue(lane) for lane in self.lanes() if lane.owner or lane.group):
                keys = queue.key, queue.deferred_job_registry.key, queue.ready_job_registry.key
                pipeline.eval(_DROP_IF_EMPTY, 4, Queue.redis_queues_keys, *keys)
            pipeline.execute()
