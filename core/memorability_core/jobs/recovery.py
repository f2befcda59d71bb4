"""Bringing Redis back in line with the store. Every role offers to, and one at a time does."""

import logging
import time

from memorability_core.jobs.ledger import LONGEST_SUBMISSION, Ledger, job_key, pending_key
from memorability_core.jobs.link import PREFIX
from memorability_core.jobs.records import Job, Outcome, Pending, now

log = logging.getLogger(__name__)
LEAD_SECONDS = 6
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 3, 60
REST_FACTOR = 30  # A look at a long backlog is dear, so it is taken less often.
SECOND_LOOK_SECONDS = 0.5  # A job is in neither place for a moment while a worker takes it.
_RESTING, _KNOWN = f"{PREFIX}recovery:resting", f"{PREFIX}recovery:known"
_AT_ONCE = 100


def recover(ledger: Ledger) -> None:
    """Queue every open job that is in no queue and in nobody's hands, if it is time to look."""
    broker, queues = ledger.broker, ledger.broker.queues
    with broker.link.asking() as redis:
        if redis.set(_KNOWN, "", nx=True):  # Redis is new, and heartbeats have yet to say what is running.
            redis.set(_RESTING, "", px=1500)
        if redis.exists(_RESTING) or not broker.leads("recovery", LEAD_SECONDS):
            return
    started = time.monotonic()
    attended = queues.attended()
    lost = [job_id for job_id in ledger.store.list_names("pending") if job_id not in attended]
    rest = min(max(REST_FACTOR * (time.monotonic() - started), SHORTEST_REST_SECONDS), LONGEST_REST_SECONDS)
    if lost:
        time.sleep(SECOND_LOOK_SECONDS)
        attended = queues.attended()
        lost = [job_id for job_id in lost if job_id not in attended]
    queues.forget(lost)
    for start in range(0, len(lost), _AT_ONCE):
        some = lost[start : start + _AT_ONCE]
        for job_id, job in zip(some, ledger.store.map_reads(ledger.job, some), strict=True):
            _requeue(ledger, job_id, job)
        with broker.link.asking() as redis:
            if redis.exists(_RESTING) or not redis.exists(_KNOWN):  # Emptied again.
                return
        broker.leads("recovery", LEAD_SECONDS)
    with broker.link.asking() as redis:
        redis.set(_RESTING, "", px=int(1000 * rest))


def _requeue(ledger: Ledger, job_id: str, job: Job | None) -> None:
    """Either record of the job will do. If neither can be read, both are left as they are."""
    if job and not job.unreadable:
        log.info("Requeued.", extra={"job": job_id})
        ledger.enqueue(job)  # Whoever takes it finds out whether it has ended.
    elif pending := ledger.store.try_read_record(pending_key(job_id), Pending):
        if job:
            ledger.finish(pending.job, Outcome(status="failed", error=job.unreadable))
        elif now() - pending.since >= LONGEST_SUBMISSION and not ledger.store.exists(job_key(job_id)):
            ledger.purge([pending.job])
