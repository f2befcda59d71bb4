"""The threads of a worker or a scorer: taking jobs, watching over them, and handing them back."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from redis import RedisError
from rq.executions import Execution

from memorability_core.errors import ErrorCode, FatalProcessError, MemorabilityError
from memorability_core.job_progress import JobCancelled, JobProgress, current_job_progress
from memorability_core.jobs.chores import repeat, survive
from memorability_core.jobs.ledger import Ledger
from memorability_core.jobs.queues import job_id_of
from memorability_core.jobs.records import Job, Outcome, Stage, Tries
from memorability_core.jobs.recovery import recover
from memorability_core.jobs.rq_worker import RqWorker
from memorability_core.jobs.turns import Gate
from memorability_core.logs import current_job_id
from memorability_core.settings import Settings

log = logging.getLogger(__name__)

# One death is mostly not a job's doing, so its second try starts at once, among others.
TRIES_TOGETHER, MOST_TRIES = 2, 5
MOST_SENT_BACK = 5
GRACE_SECONDS = 6  # Docker waits ten before it kills.
_PASSING = (ErrorCode.UNAVAILABLE, ErrorCode.STORAGE_FULL)


class TwinAtWork(Exception):
    """Another job is computing what this one needs. The argument is that job's entry."""


@dataclass
class _Hand:
    execution: Execution
    job: Job | None = None
    tries_before: Tries | None = None  # Set while this try counts against the job.
    activity: JobProgress | None = None  # Set while it runs.
    checked_at: float = field(default_factory=time.monotonic)


class Consumer:
    """`handle` ends the job, or names its next stage. What it raises fails the job, unless it will pass."""

    def __init__(
        self,
        stage: Stage,
        ledger: Ledger,
        handle: Callable[[Job], Stage | None],
        threads: int,
        settings: Settings,
    ) -> None:
        self._stage = stage
        self._ledger = ledger
        self._queues = ledger.broker.queues
        self._handle = handle
        self._settings = settings
        self._worker = RqWorker(stage, ledger.broker, settings.lease_seconds, self._cancel)
        self._gate = Gate()
        self._stopping, self._stopped = threading.Event(), threading.Event()
        self._hands: dict[str, _Hand] = {}
        self._faults: list[tuple[_Hand, str]] = []
        self._threads = [threading.Thread(target=self._take_jobs, daemon=True) for _ in range(threads)]

    def run(self) -> int:
        """Until SIGTERM, SIGINT, a `FatalProcessError` or a stalled job. Running jobs end or are requeued.

        Returns the status with which the process must exit.
        """
        signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, frame: signals.append(received))
        heartbeat = repeat(self._beat, min(1, self._settings.lease_seconds / 4), self._stopped)
        for chore in (self._queues.tidy, self._watch, lambda: recover(self._ledger)):
            repeat(chore, 0.5, self._stopping)
        for thread in self._threads:
            thread.start()
        log.info("Ready, for %d jobs at once.", len(self._threads))
        while not signals and not self._faults:
            time.sleep(0.1)
        self._stopping.set()
        deadline = time.monotonic() + GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self._faults:
            # Only the first may be the cause. Its try counts, so that one job cannot end workers for ever.
            hand, fault = self._faults[0]
            hand.tries_before = None
            log.error("This process must exit. %s", fault, extra={"job": job_id_of(hand.execution.job_id)})
        for hand in list(self._hands.values()):
            log.info("Requeued on stopping.", extra={"job": job_id_of(hand.execution.job_id)})
            self._hand_back(hand, at_front=True)
        self._stopped.set()
        heartbeat.join(2)
        with suppress(RedisError), self._ledger.broker.link.asking():
            self._worker.register_death()
        return 1 if self._faults else 0

    def _beat(self) -> None:
        hands = list(self._hands.items())
        self._worker.beat({name: each.fraction for name, hand in hands if (each := hand.activity)})
        if self._settings.alive_file:
            self._settings.alive_file.touch()

    def _watch(self) -> None:
        """Stops the jobs that the store says are no longer wanted, and gives up on any that has stalled."""
        running = [(hand, activity) for hand in list(self._hands.values()) if (activity := hand.activity)]
        for hand, activity in running:
            if activity.get_idle_seconds() > self._settings.stall_seconds:
                # A thread cannot be ended, and may hold the device.
                self._faults.append((hand, f"A job made no progress for {self._settings.stall_seconds:g} s."))
        for hand, activity in running:
            if hand.job and time.monotonic() - hand.checked_at > 1.5:
                hand.checked_at = time.monotonic()
                activity.is_stop_requested |= not self._ledger.is_wanted(hand.job)

    def _cancel(self, job_id: str) -> None:
        if job := self._ledger.job(job_id):
            self._ledger.cancel(job)

    def _take_jobs(self) -> None:
        while not self._stopping.is_set():
            if not survive(self._take_one):
                self._stopping.wait(1)

    def _take_one(self) -> None:
        self._gate.wait_until_open()
        if (execution := self._worker.take()) is None:
            return
        hand = self._hands[execution.id] = _Hand(execution)
        token = current_job_id.set(job_id_of(execution.job_id))
        try:
            self._see_to(hand)
        except FatalProcessError as fault:
            self._stopping.set()
            self._faults.append((hand, fault.message))
        except Exception:
            self._hand_back(hand, at_front=False)
            raise
        else:
            self._hands.pop(execution.id, None)
        finally:
            current_job_id.reset(token)

    def _hand_back(self, hand: _Hand, at_front: bool) -> None:
        """Whatever fails here, the lease's expiry or recovery makes up for."""
        if not self._hands.pop(hand.execution.id, None):
            return
        if hand.activity:
            hand.activity.is_stop_requested = True
        with suppress(MemorabilityError):
            self._uncount(hand)
        with suppress(RedisError):
            self._worker.drop(hand.execution)
            if hand.job:
                self._queues.add(self._stage, hand.job, at_front)

    def _uncount(self, hand: _Hand) -> None:
        if hand.job and hand.tries_before:
            self._ledger.set_tries(hand.job, hand.tries_before)

    def _see_to(self, hand: _Hand) -> None:
        ledger = self._ledger
        job = ledger.job(job_id_of(hand.execution.job_id))
        if job is None or job.unreadable or ledger.settle(job):  # Recovery sees to the first two.
            return self._worker.drop(hand.execution)
        if ledger.is_stopped(job):
            ledger.cancel(job)
            return self._worker.drop(hand.execution)
        hand.job, tries = job, ledger.tries(job.id)
        if self._stage == "extract" and tries.is_extracted:  # It was waiting for a scorer when Redis lost it.
            return self._pass_on(hand, job, "score")
        with self._gate.together() if tries.count < TRIES_TOGETHER else self._gate.alone():
            if self._stopping.is_set():
                return self._hand_back(hand, at_front=True)
            try:
                return self._attempt(hand, job, tries)
            except TwinAtWork as twin:
                self._uncount(hand)
                self._worker.drop(hand.execution)
                return self._queues.defer(job, twin.args[0])
            except JobCancelled:
                if hand.execution.id not in self._hands:  # Handed back.
                    return None
                log.info("Stopped.")
                ledger.cancel(job)
                ledger.settle(job)
                return self._worker.drop(hand.execution)

    def _attempt(self, hand: _Hand, job: Job, tries: Tries) -> None:
        started = time.perf_counter()
        try:
            _check(tries)
            hand.tries_before = tries
            self._ledger.set_tries(job, tries.model_copy(update={"count": tries.count + 1}))
            stage = self._run(hand, job)
        except (RedisError, TwinAtWork, FatalProcessError):
            raise
        except Exception as error:
            if isinstance(error, MemorabilityError) and error.code in _PASSING:
                raise
            self._ledger.finish(job, outcome := Outcome(status="failed", error=_for_client(error).info))
            hand.tries_before = None
            return self._worker.end(hand.execution, outcome.error)
        self._ledger.broker.counters.record_time(self._stage, time.perf_counter() - started)
        if stage:
            sent_back = tries.sent_back + (stage == "extract")
            self._ledger.set_tries(job, Tries(is_extracted=stage == "score", sent_back=sent_back))
        hand.tries_before = None
        return self._pass_on(hand, job, stage if stage and not self._ledger.settle(job) else None)

    def _run(self, hand: _Hand, job: Job) -> Stage | None:
        hand.activity, hand.checked_at = JobProgress(), time.monotonic()
        token = current_job_progress.set(hand.activity)
        try:
            return self._handle(job)
        finally:
            current_job_progress.reset(token)
            hand.activity = None

    def _pass_on(self, hand: _Hand, job: Job, stage: Stage | None) -> None:
        if stage:
            self._queues.add(stage, job, at_front=stage == "extract")
        self._worker.end(hand.execution)


def _check(tries: Tries) -> None:
    if tries.count >= MOST_TRIES:
        raise MemorabilityError(
            ErrorCode.WORKER_LOST,
            "Workers died or stalled on this job again and again. Try a smaller or shorter file.",
        )
    if tries.sent_back >= MOST_SENT_BACK:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            "Scorers cannot read what workers extract. Run one release in every role.",
        )


def _for_client(error: Exception) -> MemorabilityError:
    if isinstance(error, MemorabilityError) and error.code not in (
        ErrorCode.WEIGHTS_MISSING,
        ErrorCode.WEIGHTS_INVALID,
    ):
        return error
    log.error("The job failed.", exc_info=error)
    code = error.code if isinstance(error, MemorabilityError) else ErrorCode.INTERNAL
    return MemorabilityError(
        code, "The fault is the service's. Give the operator this job's id; the log has the cause."
    )


def exit_now(status: int) -> None:
    """Exit without waiting for threads whose jobs were requeued."""
    logging.shutdown()
    os._exit(status)
