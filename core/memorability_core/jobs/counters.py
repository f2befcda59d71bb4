"""The numbers behind /metrics. Every role counts in Redis, so that one scrape covers every machine."""

import bisect
from contextlib import suppress

from redis import RedisError

from memorability_core.jobs.link import PREFIX, Link

BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Counters:
    def __init__(self, link: Link) -> None:
        self._link = link

    def add(self, counter: str, label: str, amount: float = 1) -> None:
        with suppress(RedisError), self._link.asking() as redis:
            redis.hincrbyfloat(f"{PREFIX}count:{counter}", label, amount)

    def read(self, counter: str) -> dict[str, float]:
        with self._link.asking() as redis:
            return {
                label.decode(): float(n) for label, n in redis.hgetall(f"{PREFIX}count:{counter}").items()
            }

    def record_time(self, step: str, seconds: float) -> None:
        self.add("seconds", step, seconds)
        self.add(f"buckets:{step}", str(bisect.bisect_left(BUCKET_SECONDS, seconds)))
