"""Telling the operator's address that a job or a batch has ended, as Standard Webhooks specifies."""

import base64
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import islice, takewhile
from typing import Any

import httpx
from redis import RedisError
from standardwebhooks import Webhook

from memorability_api.batches import Batches
from memorability_api.job_views import view_of
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.jobs.chores import survive
from memorability_core.jobs.ledger import Ledger
from memorability_core.jobs.records import Callback, now
from memorability_core.settings import Settings

log = logging.getLogger(__name__)
AT_ONCE = 8
MIN_SECRET_BYTES, MAX_SECRET_BYTES = 24, 64
ANSWER_SECONDS = 10
LONGEST_PAUSE_SECONDS = 3600
LOOK_SECONDS = 5  # Between looks at the store, when nothing is known to be due.


def _signer(settings: Settings) -> Webhook:
    """Its errors quote neither setting, as an address may hold a secret too."""
    problem = "MEMORABILITY_WEBHOOK_URL must be an http:// or https:// address."
    with suppress(httpx.InvalidURL, ValueError):
        if (url := httpx.URL(settings.webhook_url or "")).scheme in ("http", "https") and url.host:
            problem = (
                f"MEMORABILITY_WEBHOOK_SECRET must be whsec_ and the base64 of {MIN_SECRET_BYTES} to "
                f"{MAX_SECRET_BYTES} bytes. Run `echo whsec_$(openssl rand -base64 32)`, and set it to the "
                "output. A .env file does not run commands."
            )
            # The library skips characters that are not base64, so it would sign with any text.
            prefix, _, encoded = (settings.webhook_secret or "").partition("_")
            secret = base64.b64decode(encoded, validate=True)
            if prefix == "whsec" and MIN_SECRET_BYTES <= len(secret) <= MAX_SECRET_BYTES:
                return Webhook(secret)
    raise MemorabilityError(ErrorCode.INVALID_SETTING, problem)


class Courier:
    def __init__(self, ledger: Ledger, batches: Batches, settings: Settings) -> None:
        self._ledger, self._store, self._batches = ledger, ledger.store, batches
        self._signer, self._url = _signer(settings), str(settings.webhook_url)
        self._http = httpx.Client(timeout=ANSWER_SECONDS)
        self.woken = threading.Event()

    def deliver_due(self) -> None:
        """Then waits until another is due, or may be."""
        self.woken.clear()
        moment, wait = f"{int(now().timestamp() * 1000):013}", float(LOOK_SECONDS)
        names = self._store.walk_keys("callbacks")

        def is_due(name: str) -> bool:
            nonlocal wait
            if name[:13] > moment:
                wait = min(wait, (int(name[:13]) - int(moment)) / 1000)
            return name[:13] <= moment

        due = takewhile(is_due, names)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            while (some := list(islice(due, 4 * AT_ONCE))) and self._has_turn():
                list(threads.map(lambda name: survive(lambda: self._deliver(f"callbacks/{name}")), some))
        self.woken.wait(wait)

    def _has_turn(self) -> bool:
        """Without Redis every API sends, as twice is better than late."""
        with suppress(RedisError):
            return self._ledger.broker.leads("callbacks", ANSWER_SECONDS)
        return True

    def _data(self, callback: Callback) -> dict[str, Any] | None:
        if callback.about == "batch":
            batch = self._batches.readable(callback.id)
            return self._batches.view(batch).model_dump(mode="json") if batch else None
        job, pictures = self._ledger.job(callback.id), {"result": {"timeline", "heatmap"}}
        return view_of(self._ledger, job).model_dump(mode="json", exclude=pictures) if job else None

    def _deliver(self, key: str) -> None:
        if (callback := self._store.try_read_record(key, Callback)) is None:
            return
        # What has been deleted is not sent.
        if (data := self._data(callback)) and (problem := self._send(callback, data)):
            pause = min(2 ** min(callback.failures, 20), LONGEST_PAUSE_SECONDS)
            log.warning(
                "A callback %s. It will be sent again in %d s.", problem, pause, extra={"job": callback.id}
            )
            changes = {"failures": callback.failures + 1, "due": now() + timedelta(seconds=pause)}
            self._store.put((again := callback.model_copy(update=changes)).key, again.to_bytes())
            self.woken.set()
        self._store.delete(key)

    def _send(self, callback: Callback, data: dict[str, Any]) -> str | None:
        """Gives what went wrong."""
        kind, name, sent = f"{callback.about}.{data['status']}", f"msg_{callback.about}_{callback.id}", now()
        body = json.dumps({"type": kind, "timestamp": callback.ended_at.isoformat(), "data": data})
        headers = {
            "Content-Type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": str(int(sent.timestamp())),
            "webhook-signature": self._signer.sign(name, sent, body),
        }
        try:
            # The answer's body is not read, as it might never end.
            with self._http.stream("POST", self._url, content=body, headers=headers) as answer:
                return None if answer.is_success else f"was answered with {answer.status_code}"
        except httpx.HTTPError as error:
            return f"met {type(error).__name__}"
