"""Answering with a job: at once, or after the wait that `Prefer` asks for."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool

from memorability_api.access import Who, find_job
from memorability_api.context import Service
from memorability_api.job_views import view_of
from memorability_core.http_bodies import JobView
from memorability_core.jobs.records import Job

LONGEST_WAIT_SECONDS = 300
ACCEPTED: dict[str, Any] = {
    "status_code": 202,
    "response_model": JobView,
    "responses": {200: {"model": JobView, "description": "The job ended within the wait."}},
}
_PREFER = Header(alias="Prefer", description="`wait=N`: hold the answer up to N seconds, until the job ends.")


def preference(prefer: str, name: str) -> str:
    """Its value, which RFC 7240 lets be quoted. Empty if it is not stated."""
    match = re.search(rf'(?:^|[,;])\s*{name}\s*=\s*"?([\w-]*)', prefer, re.IGNORECASE)
    return match[1].lower() if match else ""


def wait_seconds(prefer: str) -> int:
    digits = re.match("0*([0-9]{0,9})", preference(prefer, "wait"))
    return min(int((digits and digits[1]) or 0), LONGEST_WAIT_SECONDS)


@dataclass
class JobAnswer:
    service: Service
    caller: Who
    request: Request
    prefer: Annotated[str, _PREFER] = ""

    def _read(self, job: Job, again: bool) -> tuple[bool, str]:
        """A timeline runs to megabytes, so it is written out here, off the event loop."""
        view = view_of(self.service.ledger, find_job(self.service, self.caller, job.id) if again else job)
        return bool(view.finished_at), view.model_dump_json()

    async def _until_hung_up(self, woken: asyncio.Event) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        woken.set()

    async def _after_wait(self, job: Job) -> tuple[bool, str]:
        deadline = time.monotonic() + wait_seconds(self.prefer)
        with self.service.waiters.on(job.id) as woken:
            has_ended, body = await run_in_threadpool(self._read, job, again=False)
            hung_up = asyncio.create_task(self._until_hung_up(woken))
            try:
                while not has_ended and (left := deadline - time.monotonic()) > 0 and not hung_up.done():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), left)
                    woken.clear()
                    if not hung_up.done():
                        has_ended, body = await run_in_threadpool(self._read, job, again=True)
            finally:
                hung_up.cancel()
        return has_ended, body

    async def found(self, job: Job) -> Response:
        return Response((await self._after_wait(job))[1], media_type="application/json")

    async def accepted(self, job: Job) -> Response:
        has_ended, body = await self._after_wait(job)
        status = 200 if has_ended and wait_seconds(self.prefer) else 202
        return Response(body, status, {"Location": f"/v1/jobs/{job.id}"}, "application/json")


Answer = Annotated[JobAnswer, Depends()]
