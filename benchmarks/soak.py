"""Soak test: submit distinct images and captions with two API keys to a service on S3, under faults.

The faults kill a role, kill Redis or flush Redis. The test fails unless each job has exactly one result,
equal to that of `score`, and at least one callback. It measures the cost of each request type after a tenth
of the jobs and at the end.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.memory import MemoryMonitor
from benchmarks.request_costs import print_request_costs
from memorability import Client
from memorability.client.batches import run_batch
from memorability.local.session import Session
from memorability_core.api_keys import ApiKeyRepository
from memorability_core.files.inputs import LocalInput
from memorability_core.results import TARGETS, Failure, Result
from memorability_core.settings import Settings
from memorability_core.store import open_store
from memorability_worker.local import LocalWorker
from tests.support.processes import Cluster, start_s3_server, unpack_test_bundle, wait_until
from tests.support.servers import WebhookReceiver
from tests.support.synthetic_datasets import FILLER_WORDS

BATCH_ITEM_COUNT, SINGLE_JOB_COUNT = 950, 50  # Per 1,000 inputs.
CAPTION_WORDS = [*FILLER_WORDS, "striking"]  # Words in the bundle's vocabulary.
FAULT_TARGETS = ("worker", "second worker", "scorer", "api", "redis", "redis's keys")


def create_input(image_directory: Path, seed: int) -> LocalInput:
    """Return a caption input or, if `seed` is a multiple of 11, an image written to `image_directory`.

    An image costs the worker several times as much as a caption.
    """
    rng, name = np.random.default_rng(seed), f"{seed:05}.png"
    if seed % 11:
        return LocalInput(name, None, f"{' '.join(rng.choice(CAPTION_WORDS, 5))} take {seed}")
    Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)).save(image_directory / name)
    return LocalInput(name, image_directory / name, None)


def score_inputs(
    url: str, api_key: str, inputs: list[LocalInput]
) -> list[tuple[LocalInput, Result | Failure]]:
    """Score `inputs` through the service at `url`, and return (input, outcome) pairs.

    Of each 1,000 inputs, `SINGLE_JOB_COUNT` are submitted as individual jobs and the rest as one batch.
    """
    outcomes = []
    with Client(url, api_key) as client:
        for start in range(0, len(inputs), chunk_size := BATCH_ITEM_COUNT + SINGLE_JOB_COUNT):
            single_inputs = inputs[start : start + SINGLE_JOB_COUNT]
            batch_inputs = inputs[start + SINGLE_JOB_COUNT : start + chunk_size]
            jobs = [client.submit(local_input.path, local_input.caption) for local_input in single_inputs]
            outcomes += zip(batch_inputs, run_batch(client, batch_inputs)[1], strict=True)
            outcomes += zip(single_inputs, (client.wait(job.id) for job in jobs), strict=True)
    return outcomes


class FaultInjector:
    """Starts Redis and the service's roles, and injects faults at exponentially distributed intervals."""

    def __init__(self, cluster: Cluster, mean_interval_seconds: float) -> None:
        self._cluster = cluster
        self._mean_interval_seconds = mean_interval_seconds
        self._rng = random.Random(0)
        self._redis_process = cluster.start_redis()
        self._remaining_targets = []
        self.role_processes = {name: self._start_role(name) for name in FAULT_TARGETS[:4]}
        self.fault_counts: Counter[str] = Counter()

    def _start_role(self, name: str):
        return self._cluster.start_role(name.split()[-1], data_dir=self._cluster.directory / name)

    def inject_fault(self) -> None:
        """Kill and restart one process, or flush Redis. Each cycle covers `FAULT_TARGETS` in random order."""
        self._remaining_targets = self._remaining_targets or self._rng.sample(
            FAULT_TARGETS, len(FAULT_TARGETS)
        )
        self.fault_counts[target := self._remaining_targets.pop()] += 1
        if target == "redis's keys":
            self._cluster.redis.flushall()
        elif target == "redis":
            self._cluster.kill_process_tree(self._redis_process)
            time.sleep(3)
            self._redis_process = self._cluster.start_redis()
        else:
            self._cluster.kill_process_tree(self.role_processes[target])
            self.role_processes[target] = self._start_role(target)

    def score_with_faults(self, api_keys: list[str], inputs: list[LocalInput]) -> list:
        """Score `inputs`, split across `api_keys`, while injecting faults. Return (input, outcome) pairs."""
        with ThreadPoolExecutor(len(api_keys)) as executor:
            url = self._cluster.url
            futures = [
                executor.submit(score_inputs, url, api_key, inputs[index :: len(api_keys)])
                for index, api_key in enumerate(api_keys)
            ]
            while wait(futures, self._rng.expovariate(1 / self._mean_interval_seconds)).not_done:
                self.inject_fault()
        return [outcome for future in futures for outcome in future.result()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--every", type=float, default=30, help="Mean seconds between faults.")
    parser.add_argument("--folder", type=Path, help="Directory in which to keep the logs and the store.")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Cluster(arguments.folder or temporary_directory) as cluster,
        WebhookReceiver() as receiver,
    ):
        os.environ |= start_s3_server(cluster)
        model = unpack_test_bundle(cluster.directory)
        cluster.settings |= {"store_url": "s3://test", "model": model, "api_key": "main", **receiver.settings}
        store = open_store(Settings(data_dir=cluster.data_directory, store_url="s3://test"))
        api_keys = [ApiKeyRepository(store).create_key(owner)[0] for owner in ("first", "second")]
        (image_directory := cluster.directory / "stills").mkdir()
        inputs = [create_input(image_directory, seed) for seed in range(arguments.jobs)]
        fault_injector, outcomes, elapsed_seconds = FaultInjector(cluster, arguments.every), [], 0.0
        memory_monitor = MemoryMonitor(fault_injector.role_processes, 2)
        for phase_inputs in (inputs[: len(inputs) // 10], inputs[len(inputs) // 10 :]):
            start_time = time.monotonic()
            outcomes += fault_injector.score_with_faults(api_keys, phase_inputs)
            wait_until(
                lambda: (
                    time.sleep(1)
                    or not any(store.list_first_names(prefix, 1) for prefix in ("pending", "callbacks"))
                ),
                600,
            )
            elapsed_seconds += time.monotonic() - start_time
            print(
                f"After {len(outcomes)} jobs and {elapsed_seconds:.0f} s. "
                f"Peak memory: {memory_monitor.pop_peak_summary()}",
                flush=True,
            )
            print_request_costs(cluster, api_keys[0])
        print(f"Killed or emptied: {dict(fault_injector.fault_counts)}")
        job_ids, batch_ids = (
            {file_name.removesuffix(".json") for file_name in store.list_names(prefix)}
            for prefix in ("jobs", "batches")
        )
        wait_until(lambda: batch_ids <= receiver.get_delivered_payloads().keys())
        counts = {"jobs": len(job_ids), "outcomes": len(store.list_names("outcomes"))}
        counts["called back"] = len(job_ids & receiver.get_delivered_payloads().keys())
        with Client(cluster.url, "main") as client:
            counts["listed as done"] = len({job.id for job in client.jobs(status="done", limit="200")})
        print(
            f"{len(receiver.calls)} callbacks for {len(job_ids)} jobs and {len(batch_ids)} batches",
            flush=True,
        )
        # Use a separate store, so that the service's cached features are not reused.
        with LocalWorker(Settings(data_dir=cluster.directory / "in-process")) as worker:
            session = Session(worker)
            expected_results = list(
                session.score_inputs([local_input for local_input, _ in outcomes], session.load_bundle(model))
            )
    pairs = zip(outcomes, expected_results, strict=True)
    counts["equal to `score`"] = sum(
        all(getattr(actual, target, 9) == getattr(expected_result, target) for target in TARGETS)
        for (_, actual), expected_result in pairs
    )
    print(f"{len({result.short_term for result in expected_results})} different scores")
    print(counts)
    sys.exit(set(counts.values()) != {arguments.jobs})


if __name__ == "__main__":
    main()
