"""Measure the service's throughput relative to in-process scoring, and its peak memory."""

import argparse
import tempfile
import time

from benchmarks.extraction import create_input_clips
from benchmarks.memory import MemoryMonitor
from benchmarks.synthetic_clips import concatenate_clips, create_clip
from memorability import Client, Result
from memorability.local.session import Session
from memorability_core.bundles import BundleFiles
from memorability_core.files.inputs import collect_inputs
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_worker.local import LocalWorker
from tests.support.processes import Cluster

CLIP_DIRECTORY = Settings().cache_dir / "benchmark"
WARM_UP_CLIP_COUNT = 3


def measure_throughput(cluster: Cluster, client: Client, clip_count: int) -> None:
    """Print the time to score `clip_count` clips in process and through `client`, each after a warm-up."""
    paths = create_input_clips(CLIP_DIRECTORY, "vp8", WARM_UP_CLIP_COUNT + clip_count)
    bundle = load_bundle(BundleFiles.from_name_or_path("default"))
    with LocalWorker(Settings(data_dir=cluster.directory / "in-process", store_url=None)) as worker:
        session = Session(worker)
        scoring_functions = {
            "in process": lambda clip_paths: list(session.score_inputs(collect_inputs(clip_paths), bundle)),
            "service": client.score_many,
        }
        elapsed_seconds = []
        for name, score_clips in scoring_functions.items():
            score_clips(paths[:WARM_UP_CLIP_COUNT])
            start_time = time.perf_counter()
            assert all(isinstance(outcome, Result) for outcome in score_clips(paths[WARM_UP_CLIP_COUNT:]))
            elapsed_seconds.append(time.perf_counter() - start_time)
            print(f"{name}: {clip_count} clips in {elapsed_seconds[-1]:.1f} s", flush=True)
    print(f"The service runs at {elapsed_seconds[0] / elapsed_seconds[1]:.0%} of the in-process rate.")


def measure_peak_memory(client: Client, memory_monitor: MemoryMonitor) -> None:
    """Print each role's peak memory with three concurrent 4K videos, of 7 s and then of 70 s."""
    clip_path = create_clip(CLIP_DIRECTORY, "h264", 0, size=(3840, 2160))
    for repeat_count in (1, 10):
        paths = [
            concatenate_clips([clip_path], repeat_count, CLIP_DIRECTORY / f"4k-{repeat_count}-{index}.mp4")
            for index in range(3)
        ]
        for job in [client.submit(path, "a moving pattern") for path in paths]:
            client.wait(job.id)
        print(
            f"Peak with three 4K videos of {7 * repeat_count} s at once: {memory_monitor.pop_peak_summary()}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--parts", nargs="+", default=["rate", "memory"])
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Cluster(temporary_directory) as cluster,
        Client(cluster.url) as client,
    ):
        cluster.start_redis()
        role_processes = {role: cluster.start_role(role) for role in ("api", "worker", "scorer")}
        cluster.wait_until_ready()
        if "rate" in arguments.parts:
            measure_throughput(cluster, client, arguments.clips)
        if "memory" in arguments.parts:
            measure_peak_memory(client, MemoryMonitor(role_processes, 0.05))


if __name__ == "__main__":
    main()
