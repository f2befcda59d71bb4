"""Signed addresses for one job's video and thumbnail, as a browser's player cannot send the key."""

import hmac
import re
import time

VALID_HOURS = 12
MEDIA_PATH = re.compile(r"/v1/jobs/(\w+)/(?:video|thumbnail)")


def _signed(secret: str, job_id: str, last_hour: int) -> str:
    return f"{last_hour}.{hmac.new(secret.encode(), f'{job_id} {last_hour}'.encode(), 'sha256').hexdigest()}"


def _hour() -> int:
    return int(time.time() // 3600)


def issue_ticket(secret: str, job_id: str) -> str:
    """The same for an hour, so that browsers can cache what it opens."""
    return _signed(secret, job_id, _hour() + VALID_HOURS)


def admits(secret: str, job_id: str, ticket: str) -> bool:
    if not (hour := re.match(r"[0-9]{1,9}", ticket)) or int(hour[0]) < _hour():
        return False
    return hmac.compare_digest(ticket.encode(), _signed(secret, job_id, int(hour[0])).encode())
