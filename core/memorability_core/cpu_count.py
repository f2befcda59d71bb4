"""The CPU count available to this process. Libraries use the host's count and ignore container quotas."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _read_cgroup_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quotas, in cores, of this process's cgroup (v1 or v2) and of its ancestors."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount_path = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            process_cgroup = Path(cgroup_name.lstrip("/"))
            for cgroup_directory in (process_cgroup, *process_cgroup.parents):
                with suppress(OSError, ValueError):
                    quota, period = " ".join(
                        (mount_path / cgroup_directory / name).read_text() for name in filenames
                    ).split()
                    if int(quota) > 0:
                        yield int(quota) / int(period)


def _count_visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Return the minimum of the visible CPU count and the cgroup quotas under `root`, rounded up."""
    return min([_count_visible_cpus(), *map(math.ceil, _read_cgroup_quotas(root))])


CPU_COUNT = count_usable_cpus()


def limit_library_threads() -> None:
    """Set the thread limits of OpenBLAS and OpenMP. Call this before they load and read the environment."""
    # Idle OpenBLAS threads busy-wait for 2**value cycles. The default value, 28, is about 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    if _count_visible_cpus() > CPU_COUNT:
        os.environ.setdefault("OMP_NUM_THREADS", str(CPU_COUNT))
