"""Measure the store operations and CPU time of each API request type on S3, for the soak test."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import httpx
import psutil

from tests.support.processes import CLI_COMMAND, Cluster, find_free_port, to_environment_variables, wait_until
from tests.support.servers import FaultInjectionProxy

REPEAT_COUNT = 30
_caption_counter = count()


@contextmanager
def _start_proxied_api(
    cluster: Cluster, api_key: str, proxy: FaultInjectionProxy
) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Start an additional API that reaches S3 through `proxy`, and yield its HTTP client and its process.

    Its webhook is disabled, because the store operations of callbacks would be counted too.
    """
    settings = cluster.settings | {"port": (port := find_free_port()), "webhook_url": ""}
    process = cluster.spawn_process(
        [*CLI_COMMAND, "api"], to_environment_variables(settings) | {"AWS_ENDPOINT_URL": proxy.url}
    )
    headers = {"Authorization": f"Bearer {api_key}"}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=600) as http:
        wait_until(lambda: http.get("/healthz").is_success)
        yield http, psutil.Process(process.pid)
    cluster.stop_process(process)


def print_request_costs(cluster: Cluster, api_key: str) -> None:
    """Print the median store operation count, mean CPU time and median latency of each request type.

    The store of `cluster` must already contain a batch and more than one page of jobs visible to `api_key`.
    """
    with (
        FaultInjectionProxy(os.environ["AWS_ENDPOINT_URL"]) as proxy,
        _start_proxied_api(cluster, api_key, proxy) as (http, api_process),
    ):
        job_page = http.get("/v1/jobs").json()
        job_id = job_page["jobs"][0]["id"]
        batch_id = http.get("/v1/batches").json()["batches"][0]["id"]
        post_responses = []

        def post_job() -> httpx.Response:
            caption = f"take {next(_caption_counter)}"
            post_responses.append(response := http.post("/v1/jobs", files={"caption": (None, caption)}))
            return response

        get_paths = {
            "poll a job": f"jobs/{job_id}",
            "poll a batch": f"batches/{batch_id}",
            "a page of 50 jobs": "jobs",
            "the next page": f"jobs?before={job_page['next']}",
            "the failed jobs": "jobs?status=failed",
            "a page of the library": "library",
        }
        requests: dict[str, Callable[[], httpx.Response]] = {
            name: lambda path=path: http.get(f"/v1/{path}") for name, path in get_paths.items()
        }
        requests |= {
            "post a job": post_job,
            "delete a job": lambda: http.delete(post_responses.pop().headers["location"]),
        }
        for name, send_request in requests.items():
            start_time = time.perf_counter()
            send_request().raise_for_status()
            first_latency = time.perf_counter() - start_time
            operation_counts, latencies = [], []
            initial_cpu_seconds = sum(api_process.cpu_times()[:2])
            for _ in range(REPEAT_COUNT):
                proxy.received_requests.clear()
                start_time = time.perf_counter()
                send_request().raise_for_status()
                latencies.append(time.perf_counter() - start_time)
                operation_counts.append(len(proxy.received_requests))
            cpu_seconds = (sum(api_process.cpu_times()[:2]) - initial_cpu_seconds) / REPEAT_COUNT
            print(
                f"  {name}: {statistics.median(operation_counts):.0f} operations, "
                f"{1000 * cpu_seconds:.1f} ms of CPU, "
                f"{1000 * statistics.median(latencies):.0f} ms (the first took {first_latency:.2f} s)",
                flush=True,
            )
