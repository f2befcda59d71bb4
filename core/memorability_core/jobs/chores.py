"""Work that a role does in the background, and that no failure may end."""

import logging
import threading
from collections.abc import Callable

from redis import RedisError

from memorability_core.errors import MemorabilityError

log = logging.getLogger(__name__)


def survive(step: Callable[[], object]) -> bool:
    """Whether it went well."""
    try:
        step()
    except (RedisError, MemorabilityError) as error:
        log.warning("Will try again: %s", error)
    except Exception:
        log.exception("Will try again.")
    else:
        return True
    return False


def repeat(
    chore: Callable[[], object], every_seconds: float, until: threading.Event | None = None
) -> threading.Thread:
    stop = until or threading.Event()

    def loop() -> None:
        while not stop.is_set():
            stop.wait(every_seconds if survive(chore) else max(every_seconds, 1))

    (thread := threading.Thread(target=loop, daemon=True)).start()
    return thread
