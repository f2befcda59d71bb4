"""A worker or scorer as RQ knows it. It has an execution for each job in hand, whose expiry is the lease.

Only RQ's `work` loop is not used. It either forks for each job, which reloads the models, or sends no
heartbeat during one. And it never holds several jobs at once, which batching needs.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rq import Queue, Worker
from rq.command import parse_payload
from rq.exceptions import DequeueTimeout
from rq.executions import Execution
from rq.job import Job as Entry
from rq.job import JobStatus
from rq.serializers import JSONSerializer
from rq.suspension import is_suspended
from rq.utils import now
from rq.worker import WorkerStatus

from memorability_core.errors import ErrorInfo
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.queues import Lane, job_id_of
from memorability_core.jobs.records import Stage
from memorability_core.jobs.turns import Turns

TAKE_SECONDS: Any = 0.1  # A new lane is seen this late. RQ's annotation says int, but Redis takes fractions.


class RqWorker(Worker):
    def __init__(
        self, stage: Stage, broker: Broker, lease_seconds: float, cancel: Callable[[str], None]
    ) -> None:
        self._link, self._lanes, self._own_lane = broker.link, broker.queues, Lane(stage)
        self._queue = broker.queues.queue(self._own_lane)
        super().__init__([self._queue], serializer=JSONSerializer, prepare_for_work=False)
        self.hostname, self.pid = socket.gethostname(), os.getpid()
        self._lease_seconds = math.ceil(lease_seconds)
        self._cancel = cancel
        self._turns = Turns()
        self._is_suspended = False
        self._taking = threading.Lock()
        self._changing = threading.RLock()  # A heartbeat must not bring back an execution that just ended.

    @property
    def connection_timeout(self) -> int:
        """RQ would raise the link's timeout to this."""
        return 0

    def take(self) -> Execution | None:
        """Begins the next entry, if one comes within a moment."""
        with self._taking, self._link.asking() as redis:
            self._is_suspended = bool(is_suspended(redis))
            if self._is_suspended:
                time.sleep(0.5)
                return None
            waiting = [lane for lane in self._lanes.lanes() if lane.stage == self._own_lane.stage]
            # Two at least: from a single queue, RQ moves entries to a list that only its own loop clears.
            lanes = [*self._turns.order(waiting), self._own_lane, self._own_lane]
            taken = None
            with suppress(DequeueTimeout):
                queues = list(map(self._lanes.queue, lanes))
                taken = Queue.dequeue_any(queues, TAKE_SECONDS, redis, serializer=JSONSerializer)
            if not taken or taken[0].get_status(refresh=False) != JobStatus.QUEUED:
                return None
            self._turns.note(lanes[queues.index(taken[1])])
            return self._begin(taken[0])

    def _begin(self, entry: Entry) -> Execution:
        with self._changing, self.connection.pipeline() as transaction:
            entry.origin = self._queue.name
            entry.save(transaction)
            entry.prepare_for_execution(self.name, transaction)
            execution = Execution.create(entry, self._lease_seconds, transaction, self.name)
            self.set_state(WorkerStatus.BUSY, transaction)
            transaction.execute()
            self.executions[execution.id] = execution
        return execution

    def end(self, execution: Execution, error: ErrorInfo | None = None) -> None:
        entry, queue = execution.job, self._queue
        entry.ended_at, entry.retries_left = now(), 0
        with self._changing:
            self.executions.pop(execution.id, None)
        with self._link.asking():
            if error:
                self.handle_job_failure(entry, queue, None, f"{error.code}: {error.message}", execution)
            else:
                self.handle_job_success(entry, queue, queue.started_job_registry, execution)

    def drop(self, execution: Execution) -> None:
        """Its entry neither finished nor failed: the job is to be queued anew, or is no longer wanted."""
        with self._changing:
            if not self.executions.pop(execution.id, None):
                return
        with self._link.asking() as redis, redis.pipeline() as transaction:
            execution.delete(execution.job, transaction)
            # Not `delete`, which fails if Redis has lost the entry.
            transaction.delete(
                execution.job.key, execution.job.dependents_key, execution.job.dependencies_key
            )
            transaction.execute()

    def beat(self, fractions: dict[str, float]) -> None:
        """Renews the leases, reports each execution's progress, and restores whatever Redis has lost."""
        with self._changing, self._link.asking() as redis, redis.pipeline() as transaction:
            if not redis.hexists(self.key, "birth"):
                redis.delete(self.key)
                self.register_birth()
            if not self.pubsub_thread:
                self.subscribe()
            registry = self._queue.started_job_registry
            for execution in self.executions.values():
                entry = execution.job
                entry.meta["fraction"] = round(fractions.get(execution.id, 0.0), 3)
                if redis.zscore(registry.key, execution.composite_key) is None:
                    entry.save(transaction)  # As started, so that nobody else begins it.
                    registry.add_execution(execution, transaction, self._lease_seconds)
                    transaction.sadd(self.executions_key, execution.composite_key)
                transaction.hset(entry.key, "meta", JSONSerializer.dumps(entry.meta))
                entry.heartbeat(now(), self._lease_seconds, transaction)
                execution.heartbeat(registry, self._lease_seconds, transaction)
            idle = WorkerStatus.SUSPENDED if self._is_suspended else WorkerStatus.IDLE
            self.set_state(WorkerStatus.BUSY if self.executions else idle, transaction)
            self.heartbeat(self._lease_seconds, transaction)
            transaction.execute()

    def handle_payload(self, message: dict[str, Any]) -> None:
        """RQ's commands to stop an entry cancel its job."""
        if (payload := parse_payload(message))["command"] in ("stop-job", "stop-execution"):
            self._cancel(job_id_of(payload["job_id"]))
        else:
            super().handle_payload(message)

    def _pubsub_exception_handler(self, *failure: Any) -> None:
        """It listens again after any failure. The heartbeat logs that Redis is down."""
        time.sleep(2)
