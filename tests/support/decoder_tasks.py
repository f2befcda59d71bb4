"""Functions that tests run in a decoder process. This separate module keeps that process's imports fast."""

import os
import time

from memorability_core.job_progress import report_progress


def simulate_slow_decode(seconds):
    """Report progress every 0.1 s for `seconds`, then return "finished"."""
    for _ in range(10 * seconds):
        time.sleep(0.1)
        report_progress()
    return "finished"


def raise_type_error():
    return len(None)


def yield_items_and_crash_once(marker_path):
    """Yield 0 to 3. If `marker_path` does not exist, create it and exit the process after yielding 1."""
    yield from (0, 1)
    if not marker_path.exists():
        marker_path.touch()
        os._exit(1)
    yield from (2, 3)
