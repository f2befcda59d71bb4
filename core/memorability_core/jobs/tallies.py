"""Each batch's counts, in Redis so that a poll need not list its jobs. The store's lists rebuild them."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from redis import RedisError

from memorability_core.jobs.link import PREFIX, Link
from memorability_core.jobs.records import STATES, State

KEPT_SECONDS = 86400
_AT_ONCE = 1000
# Each job id comes with a state's number from 1, or else with the hash of the video that it lacks.
# A state only ever rises, so notes may come twice and in any order.
_NOTE = f"""
for i = 1, #ARGV, 2 do
  local id, value = ARGV[i], ARGV[i + 1]
  local old = tonumber(redis.call('hget', KEYS[1], id) or 0)
  if #value > 1 then
    if old == 0 then redis.call('hset', KEYS[2], id, value) end
  elseif tonumber(value) > old then
    redis.call('hset', KEYS[1], id, value)
    redis.call('hincrby', KEYS[1], 'count' .. value, 1)
    redis.call('hincrby', KEYS[1], 'count' .. old, -1)
    redis.call('hdel', KEYS[2], id)
  end
end
redis.call('expire', KEYS[1], {KEPT_SECONDS})
redis.call('expire', KEYS[2], {KEPT_SECONDS})
"""
_SEAL = "if redis.call('hdel', KEYS[1], ARGV[1]) == 1 then redis.call('hset', KEYS[1], 'run', ARGV[2]) end"
Census = tuple[Mapping[str, State], Mapping[str, str]]  # By job id: its state; the video that it lacks.


@dataclass(frozen=True)
class Tally:
    counts: Counter[State]
    missing: list[str]  # SHA-256s, in the batch's order.


def _in_order(lacking: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(lacking[job_id] for job_id in sorted(lacking)))


def _keys(batch_id: str) -> tuple[str, str]:
    return f"{PREFIX}tally:{batch_id}", f"{PREFIX}missing:{batch_id}"


class Tallies:
    def __init__(self, link: Link) -> None:
        self._link = link

    def note(self, batch_id: str, job_id: str, state: State) -> None:
        with self._link.asking() as redis:
            redis.eval(_NOTE, 2, *_keys(batch_id), job_id, 1 + STATES.index(state))

    def forget(self, batch_id: str) -> None:
        with self._link.asking() as redis:
            redis.unlink(*_keys(batch_id))

    def read(self, batch_id: str, take_census: Callable[[], Census]) -> Tally:
        """The census is taken only if Redis is down, or has not had the whole tally since it started."""
        (counted, missing), token, run_id = _keys(batch_id), secrets.token_hex(8), b""
        with suppress(RedisError), self._link.asking() as redis:
            fields = ["run", *(f"count{1 + place}" for place in range(len(STATES)))]
            (sealed_in, *counts), lacking = redis.pipeline().hmget(counted, fields).hgetall(missing).execute()
            if sealed_in == (run_id := self._link.run_id().encode()):
                return Tally(
                    Counter({state: int(n or 0) for state, n in zip(STATES, counts, strict=True)}),
                    _in_order({job_id.decode(): sha256.decode() for job_id, sha256 in lacking.items()}),
                )
            redis.hset(counted, token, "")  # It is gone by the end if Redis loses any note meanwhile.
        states, lacking = take_census()
        pairs = [*((job_id, 1 + STATES.index(state)) for job_id, state in states.items()), *lacking.items()]
        with suppress(RedisError), self._link.asking() as redis:
            for start in range(0, len(pairs) or 1, _AT_ONCE):
                redis.eval(_NOTE, 2, counted, missing, *chain(*pairs[start : start + _AT_ONCE]))
            redis.eval(_SEAL, 1, counted, token, run_id)
        return Tally(Counter(states.values()), _in_order(lacking))
