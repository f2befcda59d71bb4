"""The connection to Redis, which fails fast and can say why."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from memorability_core.errors import ErrorCode, MemorabilityError

PREFIX = "memorability:"
TIMEOUT_SECONDS = 1.5
_REFUSALS: dict[type[Exception], str] = {
    exceptions.AuthenticationError: "Redis refuses the password. Correct it in MEMORABILITY_REDIS_URL.",
    exceptions.NoPermissionError: "This Redis user may not run every command. Give it +@all, ~* and &*.",
    exceptions.OutOfMemoryError: "Redis is full. Raise its maxmemory, or empty it: no job is lost.",
    exceptions.ReadOnlyError: "This Redis is a read-only replica. Use its primary.",
}


def _connect(url: str) -> Redis:
    """Its error quotes nothing: where a password holds a separator, a part of it is read as the address."""
    with suppress(ValueError):
        parts = urlsplit(url)
        stray = (
            parts.fragment + parts.query.partition("=")[0] + ("" if parts.scheme == "unix" else parts.path)
        )
        if "@" not in stray:
            return Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),  # Once, for a stale connection.
                max_connections=1000,
            )
    raise MemorabilityError(
        ErrorCode.INVALID_SETTING,
        "MEMORABILITY_REDIS_URL must be like redis://:PASSWORD@HOST:6379/0. "
        "In the password, write / as %2F, # as %23, ? as %3F, [ as %5B and ] as %5D.",
    )


class Link:
    def __init__(self, url: str | None) -> None:
        if not url:
            raise MemorabilityError(ErrorCode.INVALID_SETTING, "Set MEMORABILITY_REDIS_URL, or use `serve`.")
        self.redis: Any = _connect(url)
        self._silence = threading.Lock()

    @contextmanager
    def asking(self) -> Iterator[Any]:
        """After one timeout, every use fails at once, until Redis answers again."""
        if self._silence.locked():
            raise exceptions.TimeoutError("Redis does not answer.")
        try:
            yield self.redis
        except exceptions.TimeoutError:
            if self._silence.acquire(blocking=False):
                threading.Thread(target=self._await_answer, daemon=True).start()
            raise

    def _await_answer(self) -> None:
        while True:
            try:
                self.redis.ping()
            except exceptions.TimeoutError:
                time.sleep(0.05)
                continue
            except exceptions.RedisError:
                pass  # A refusal costs nobody a wait.
            return self._silence.release()

    def ping(self) -> None:
        with self.asking() as redis:
            redis.ping()

    def run_id(self) -> str:
        """It changes with a restart or a failover, after which Redis may hold an older state than it had."""
        with self.asking() as redis:
            return str(redis.info("server").get("run_id"))

    def is_up(self) -> bool:
        with suppress(exceptions.RedisError):
            self.ping()
            return True
        return False

    def check(self) -> None:
        """Raises why no job could be queued: `unavailable` for no answer, or else `invalid_setting`."""
        try:
            with self.asking() as redis:
                if not redis.info("cluster").get("cluster_enabled"):
                    redis.set(f"{PREFIX}probe", "", ex=1)
                    return
            cause = "This is a Redis cluster, which RQ cannot use. Use a single Redis or Valkey server."
        except (exceptions.AuthenticationError, exceptions.ResponseError) as error:
            cause = _REFUSALS.get(type(error), f"Redis refuses to work: {error}")
        except exceptions.RedisError as error:
            raise MemorabilityError(
                ErrorCode.UNAVAILABLE, "Redis does not answer. Start it, or correct MEMORABILITY_REDIS_URL."
            ) from error
        raise MemorabilityError(ErrorCode.INVALID_SETTING, cause)
