"""A worker that logs each job's caption and injects the fault that the caption names."""

import os
import signal
import time
from pathlib import Path

from memorability_core.job_progress import report_progress
from memorability_core.logs import configure_logs
from memorability_core.settings import Settings
from memorability_worker import service


class FaultInjectionCache(service.FeatureCache):
    """Feature cache that injects a fault before extraction, selected by the task's caption.

    - "kill": send SIGKILL to the worker.
    - "hang once": block the first attempt without reporting progress.
    - "wait ..." or "dawdle ...": report progress until the file "go on" exists in the data directory, for at
      most 500 seconds or 1 second respectively.
    """

    def extract_missing_features(self, task, *arguments):
        os.write(2, f"Began: {task.caption}\n".encode())
        caption, release_path = task.caption or "", Path(Settings().data_dir, "go on")
        if caption == "kill":
            time.sleep(0.5)  # Let the concurrent jobs start first.
            os.kill(os.getpid(), signal.SIGKILL)
        if caption == "hang once" and not release_path.exists():
            release_path.touch()
            time.sleep(1000)
        for _ in range({"wait": 10_000, "dawdle": 20}.get(caption.partition(" ")[0], 0)):
            if not release_path.exists():
                report_progress()
                time.sleep(0.05)
        super().extract_missing_features(task, *arguments)


if __name__ == "__main__":
    service.FeatureCache = FaultInjectionCache
    configure_logs("worker", "info")
    service.run_worker(Settings())
