"""Background sampling of the resident memory of service processes, including their decoder subprocesses."""

import threading
import time
from contextlib import suppress
from subprocess import Popen

import psutil


def measure_rss_megabytes(process: Popen) -> float:
    """Return the total resident memory of `process` and its descendants in MB, or 0 if it no longer exists.

    Shared pages are counted once per process, so the result is an overestimate.
    """
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for tree_process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total_bytes += tree_process.memory_info().rss
    return total_bytes / 1e6


class MemoryMonitor:
    """Samples the memory of each process in `role_processes` every `interval_seconds`, in a daemon thread.

    The caller may modify `role_processes` while the monitor runs.
    """

    def __init__(self, role_processes: dict[str, Popen], interval_seconds: float) -> None:
        self._samples: dict[str, list[float]] = {}
        threading.Thread(
            target=self._collect_samples, args=(role_processes, interval_seconds), daemon=True
        ).start()

    def _collect_samples(self, role_processes: dict[str, Popen], interval_seconds: float) -> None:
        while True:
            for name, process in list(role_processes.items()):
                self._samples.setdefault(name, []).append(measure_rss_megabytes(process))
            time.sleep(interval_seconds)

    def pop_peak_summary(self) -> str:
        """Return each role's peak memory since the previous call as text, and clear the samples."""
        samples, self._samples = self._samples, {}
        return ", ".join(f"{name} {max(values):.0f} MB" for name, values in samples.items())
