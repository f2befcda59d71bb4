"""Measure the latency of the library endpoints with many results, each with a timeline.

Usage: `./run benchmark library [--videos N]`
"""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.synthetic_clips import create_clip
from memorability_core.jobs.records import Job, Outcome, new_id
from tests.support.processes import Cluster


def _duplicate_job(data_directory: Path, job_id: str, duplicate_count: int) -> None:
    """Write `duplicate_count` duplicates of job `job_id`, with distinct IDs, hashes, captions and scores."""
    job = Job.model_validate_json((data_directory / "jobs" / f"{job_id}.json").read_bytes())
    outcome = Outcome.model_validate_json((data_directory / "outcomes" / f"{job_id}.json").read_bytes())
    for index in range(duplicate_count):
        task = job.task.model_copy(update={"sha256": f"{index:064x}", "caption": f"A dog, take {index}"})
        duplicate = job.model_copy(update={"id": new_id(), "video": f"cut {index}.mp4", "task": task})
        result = outcome.result.model_copy(
            update={"short_term": index * 7919 % duplicate_count / duplicate_count}
        )
        (data_directory / "jobs" / f"{duplicate.id}.json").write_bytes(duplicate.to_bytes())
        (data_directory / "outcomes" / f"{duplicate.id}.json").write_bytes(
            Outcome(status="done", result=result).to_bytes()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=10_000)
    video_count = parser.parse_args().videos
    with TemporaryDirectory() as temporary_directory, Cluster(temporary_directory) as cluster:
        serve_process = cluster.start_role("serve")
        cluster.wait_until_ready()
        clip_path = create_clip(Path(temporary_directory), "h264", 0, 15, (640, 360))
        job_id = cluster.post_job(clip_path, 120, timeline=True).json()["id"]
        cluster.stop_process(serve_process)
        _duplicate_job(cluster.data_directory, job_id, video_count - 1)
        cluster.start_redis()
        api_process = psutil.Process(cluster.start_role("api").pid)
        initial_rss = api_process.memory_info().rss

        def time_request(path: str) -> float:
            start_time = time.perf_counter()
            cluster.http.get(f"/v1/library{path}").raise_for_status()
            return time.perf_counter() - start_time

        print(f"The first page after a start: {time_request(''):.2f} s")
        print(f"Memory added: {(api_process.memory_info().rss - initial_rss) / 1e6:.0f} MB")
        for path in ("", "?search=dog+77", "?sort=short_term", "?sort=video", f"/{job_id}", ".csv"):
            print(f"/v1/library{path}: {statistics.median(time_request(path) for _ in range(9)):.3f} s")
        latencies_after_change = [
            cluster.post_job(caption=f"A cat {index}") and time_request("") for index in range(9)
        ]
        print(f"A page after a change: {statistics.median(latencies_after_change):.3f} s")


if __name__ == "__main__":
    main()
