"""Measure the service's latency with oversized requests, large batches, a suspended Redis and killed workers.

Usage: `./run benchmark stress [--s3]`
"""

import argparse
import hashlib
import os
import re
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from memorability_core.settings import Settings
from memorability_core.store import open_store
from tests.support.processes import (
    Cluster,
    start_fault_injection_worker,
    start_s3_server,
    unpack_test_bundle,
    wait_until,
)

LARGE_BATCH_SIZE = 10_000


def time_call(action: Callable[[], object]) -> float:
    """Call `action`, and return the elapsed seconds."""
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def measure_invalid_requests(cluster: Cluster, api_process: psutil.Process) -> None:
    """Print the time to reject each large invalid body, with the maximum /healthz latency and API memory."""
    unknown_fields = b",".join(b'"%d":0' % index for index in range(200_000))
    bodies = {
        "200,000 wrong items": b'{"items":[' + b",".join([b'{"video": 1, "size": ""}'] * 200_000) + b"]}",
        "five million {}": b'{"items":[' + b",".join([b"{}"] * 5_000_000) + b"]}",
        "an item with 200,000 wrong fields": b'{"items":[{' + unknown_fields + b"}]}",
    }
    headers = {"Content-Type": "application/json"}
    for name, body in bodies.items():
        with ThreadPoolExecutor(1) as executor, httpx.Client(base_url=cluster.url) as health_client:
            post_future = executor.submit(
                time_call,
                lambda content=body: cluster.http.post("/v1/batches", content=content, headers=headers),
            )
            health_latencies, peak_rss = [0.0], 0
            while not post_future.done():
                health_latencies.append(time_call(lambda: health_client.get("/healthz")))
                peak_rss = max(peak_rss, api_process.memory_info().rss)
        print(
            f"Refusing {name}: {post_future.result():.2f} s; "
            f"/healthz {max(health_latencies):.2f} s; {peak_rss / 1e6:.0f} MB"
        )


def measure_large_batches(cluster: Cluster, is_idle: Callable[[], bool]) -> None:
    """Print the times to create, upload to, poll and delete batches of up to `LARGE_BATCH_SIZE` items.

    `is_idle` returns whether the API has finished its background work on batches.
    """

    def create_batch(items: list[dict]) -> tuple[str, float]:
        start_time = time.perf_counter()
        response = cluster.http.post("/v1/batches", json={"items": items}).raise_for_status()
        return response.headers["location"], time.perf_counter() - start_time

    def compute_sha256(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()

    for batch_size in (100, LARGE_BATCH_SIZE):
        batches = [
            create_batch(
                [
                    {"video": "a", "sha256": compute_sha256(f"{batch_size} {batch_index} {item_index}")}
                    for item_index in range(batch_size)
                ]
            )
            for batch_index in range(3)
        ]
        uploads = [
            (batch_url, f"{batch_size} {batch_index} {item_index}")
            for item_index in range(20)
            for batch_index, (batch_url, _) in enumerate(batches)
        ]
        upload_latencies = [
            time_call(
                lambda url=url, content=content: cluster.http.put(
                    f"{url}/videos/{compute_sha256(content)}", content=content
                ).raise_for_status()
            )
            for url, content in uploads
        ]
        print(
            f"Listing {batch_size:,} videos: {batches[0][1]:.1f} s; "
            f"an upload to three such in turn: {1000 * statistics.median(upload_latencies):.0f} ms"
        )
        for batch_url, _ in batches:
            cluster.http.delete(batch_url)
        wait_until(is_idle, 900)
    for batch_size in (LARGE_BATCH_SIZE // 10, LARGE_BATCH_SIZE):
        batch_url, create_seconds = create_batch([{"video": "a", "caption": "one for all"}] * batch_size)
        queued_seconds = create_seconds + time_call(lambda: wait_until(is_idle, 900))
        poll_seconds = statistics.median(
            time_call(lambda url=batch_url: cluster.http.get(url)) for _ in range(9)
        )
        page_seconds = statistics.median(time_call(lambda: cluster.http.get("/v1/jobs")) for _ in range(9))
        delete_seconds = time_call(lambda url=batch_url: cluster.http.delete(url).raise_for_status())
        cleanup_seconds = delete_seconds + time_call(lambda: wait_until(is_idle, 900))
        print(
            f"{batch_size:,} items with one caption: created in {create_seconds:.1f} s, "
            f"all queued in {queued_seconds:.0f} s, "
            f"polled in {1000 * poll_seconds:.0f} ms, a page in {1000 * page_seconds:.0f} ms, "
            f"deleted in {delete_seconds:.1f} s, gone in {cleanup_seconds:.0f} s",
            flush=True,
        )


def measure_outages(cluster: Cluster, redis_process: object) -> None:
    """Time job recovery after a worker is killed, job cancellation, and requests with Redis suspended."""

    def time_until_logged(pattern: str, action: Callable[[], object]) -> float:
        """Call `action`, and return the seconds until the log contains a new match of `pattern`."""
        initial_count = len(re.findall(pattern, cluster.read_log()))
        return time_call(
            lambda: (
                action(),
                wait_until(lambda: len(re.findall(pattern, cluster.read_log())) > initial_count),
            )
        )

    cluster.start_role("scorer")
    active_worker = start_fault_injection_worker(cluster)
    standby_workers, recovery_seconds = [], []
    finished_job_id = cluster.post_job(caption="done", wait_seconds=60).json()["id"]
    job_id = cluster.post_job(caption="wait").json()["id"]
    for _ in range(3):
        wait_until(lambda: cluster.get_job(job_id)["status"] == "running")
        time_until_logged("Ready, for", lambda: standby_workers.append(start_fault_injection_worker(cluster)))
        recovery_seconds.append(
            time_until_logged("Began: wait", lambda worker=active_worker: cluster.kill_process_tree(worker))
        )
        active_worker = standby_workers.pop()
    formatted_seconds = ", ".join(f"{seconds:.1f}" for seconds in recovery_seconds)
    print(f"A killed worker's job runs again after {formatted_seconds} s")
    cancel_seconds = time_until_logged("Stopped", lambda: cluster.http.post(f"/v1/jobs/{job_id}/cancel"))
    print(f"Cancelled work stops after {cancel_seconds:.1f} s")
    redis_process.send_signal(signal.SIGSTOP)
    result_seconds = time_call(lambda: cluster.get_job(finished_job_id)["result"])
    first_post_seconds, second_post_seconds = (
        time_call(lambda index=index: cluster.post_job(caption=f"frozen {index}").raise_for_status())
        for index in range(2)
    )
    print(
        f"With Redis frozen: a result {result_seconds:.2f} s, "
        f"the first POST {first_post_seconds:.2f} s, the next {second_post_seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true", help="Use SeaweedFS instead of a file system store.")
    with tempfile.TemporaryDirectory() as temporary_directory, Cluster(temporary_directory) as cluster:
        cluster.settings["model"] = unpack_test_bundle(cluster.directory)
        if parser.parse_args().s3:
            os.environ |= start_s3_server(cluster)
            cluster.settings["store_url"] = "s3://test"
        store = open_store(
            Settings(data_dir=cluster.data_directory, store_url=cluster.settings.get("store_url"))
        )
        redis_process = cluster.start_redis()
        measure_invalid_requests(cluster, psutil.Process(cluster.start_role("api", log_level="warning").pid))
        measure_large_batches(cluster, lambda: not store.list_names("orders"))
        measure_outages(cluster, redis_process)


if __name__ == "__main__":
    main()
