"""Tests of fair scheduling, isolation between jobs, and compatibility with RQ's monitoring tools."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rq.command import send_stop_job_command
from rq.job import Job as Entry
from rq.serializers import JSONSerializer

from memorability_core.api_keys import ApiKeyRepository
from memorability_core.jobs.consumer import MOST_TRIES, TRIES_TOGETHER
from memorability_core.jobs.queues import Lane
from memorability_core.jobs.turns import Turns
from memorability_core.store import FileSystemStore
from tests.api.test_api import get_metric_value
from tests.conftest import TIMEOUT_SECONDS
from tests.support.media import create_random_texture, write_static_clip, write_video
from tests.support.processes import start_fault_injection_worker, unpack_test_bundle, wait_until


@pytest.fixture
def api_cluster(cluster):
    """A cluster that runs Redis, a scorer and an in-process API that requires a key."""
    cluster.settings |= {
        "model": unpack_test_bundle(cluster.directory),
        "lease_seconds": 2,
        "api_key": "sesame",
    }
    cluster.http.headers["Authorization"] = "Bearer sesame"
    cluster.start_redis()
    cluster.start_role("scorer")
    return cluster.start_api_in_process()


def list_started_captions(cluster):
    """Return the captions of the jobs that the fault injection worker has started, in order."""
    return re.findall("Began: (.*)", cluster.read_log())


def post_batch(cluster, *captions):
    return cluster.http.post(
        "/v1/batches", json={"items": [{"video": c, "caption": c} for c in captions]}
    ).json()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_api_keys_are_scheduled_equally_regardless_of_batch_count(batch_counts):
    lanes = [
        Lane("extract", f"key{key_index}", str(n))
        for key_index, batch_count in enumerate(batch_counts)
        for n in range(batch_count)
    ]
    scheduler, scheduled_lanes = Turns(), []
    for _ in range(60 * len(batch_counts)):
        scheduler.note(lane := scheduler.order(lanes)[0])
        scheduled_lanes.append(lane)
    assert [scheduled_lanes.count(lane) for lane in lanes] == [
        60 // batch_count for batch_count in batch_counts for _ in range(batch_count)
    ]


def test_keys_and_batches_are_scheduled_round_robin_with_single_jobs_first(api_cluster):
    post_batch(api_cluster, *(f"large {n}" for n in range(8)))
    post_batch(api_cluster, "small 0", "small 1")
    api_cluster.post_job(caption="single")
    api_cluster.http.headers["Authorization"] = (
        f"Bearer {ApiKeyRepository(FileSystemStore(api_cluster.data_directory)).create_key('ann')[0]}"
    )
    post_batch(api_cluster, "ann 0", "ann 1", "ann 2")
    start_fault_injection_worker(api_cluster, concurrency=1)
    wait_until(lambda: len(list_started_captions(api_cluster)) == 14)
    start_order = " ".join(caption.split()[0] for caption in list_started_captions(api_cluster))
    assert start_order.startswith("single ann large ann small ann large small large large")
    assert wait_until(lambda: api_cluster.redis.scard("rq:queues") == 2)  # Empty queues are removed.


def test_jobs_for_one_video_use_one_slot_and_complete_after_one_is_cancelled(api_cluster, tmp_path):
    clip = write_static_clip(tmp_path / "a.mp4")
    job_ids = [api_cluster.post_job(clip, caption=f"wait {n}").json()["id"] for n in range(4)]
    start_fault_injection_worker(api_cluster)
    assert api_cluster.run_job(caption="another")["status"] == "done"

    def list_running_job_ids():
        return [job["id"] for job in api_cluster.http.get("/v1/jobs?status=running").json()["jobs"]]

    (running_job_id,) = wait_until(lambda: len(running_ids := list_running_job_ids()) == 1 and running_ids)
    assert len(list_started_captions(api_cluster)) == 2
    api_cluster.http.post(f"/v1/jobs/{running_job_id}/cancel")
    wait_until(lambda: len(list_started_captions(api_cluster)) == 3)
    (api_cluster.data_directory / "go on").touch()
    assert sorted(api_cluster.wait_for_job(job_id)["status"] for job_id in job_ids) == [
        "cancelled",
        "done",
        "done",
        "done",
    ]
    assert get_metric_value(api_cluster, "stage_seconds_count", stage="decode") == 1


def test_cancel_and_delete_stop_running_jobs_and_rq_info_reports_them(api_cluster, tmp_path):
    worker = start_fault_injection_worker(api_cluster, concurrency=4)
    (tmp_path / "text.mp4").write_text("hello")
    failed_job_id = api_cluster.run_job(tmp_path / "text.mp4")["id"]
    api_cluster.run_job(caption="quick")
    job_ids = [api_cluster.post_job(caption=f"wait {n}").json()["id"] for n in range(3)]
    batch = post_batch(api_cluster, "wait 3", "wait 4")

    def run_rq_info():
        command = [
            Path(sys.executable).with_name("rq"),
            "info",
            "--raw",
            "--url",
            api_cluster.settings["redis_url"],
        ]
        return subprocess.check_output(command, text=True, timeout=60)

    rq_output = wait_until(
        lambda: "queue extract 0, 4 executing, 1 finished, 1 failed" in (text := run_rq_info()) and text
    )
    assert (
        f"queue extract::{batch['id']} 1," in rq_output
        and "queue score 0, 0 executing, 1 finished" in rq_output
    )
    assert (
        f"{worker.pid}) busy extract. jobs: 1 finished, 1 failed" in rq_output and "idle score" in rq_output
    )
    rq_job = Entry.fetch(f"extract-{failed_job_id}", api_cluster.redis, JSONSerializer)
    assert rq_job.latest_result().exc_string.startswith("not_a_video")

    api_cluster.redis.flushall()  # Heartbeats re-register running jobs, so no job starts twice.
    wait_until(lambda: "4 executing" in (text := run_rq_info()) and f"{batch['id']} 1," in text)
    api_cluster.http.delete(f"/v1/batches/{batch['id']}")
    api_cluster.http.post(f"/v1/jobs/{job_ids[0]}/cancel")
    api_cluster.http.delete(f"/v1/jobs/{job_ids[1]}")
    wait_until(lambda: api_cluster.redis.pubsub_numsub(*api_cluster.redis.pubsub_channels()))
    send_stop_job_command(api_cluster.redis, f"extract-{job_ids[2]}", JSONSerializer)
    wait_until(lambda: "idle extract" in run_rq_info(), 20)
    assert (
        api_cluster.get_job(job_ids[2])["status"] == "cancelled"
        and len(list_started_captions(api_cluster)) == 6
    )
    assert api_cluster.stop_process(worker) == 0 and " extract. " not in run_rq_info()


def test_long_job_reports_progress_and_stops_decoding_when_deleted(service, tmp_path):
    video = write_video(tmp_path / "a.mp4", [create_random_texture(n // 3) for n in range(1800)], 1)
    job_id, fractions = service.post_job(video, timeline=True, model="fast").json()["id"], [0]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(set(fractions)) < 3:
        assert time.monotonic() < deadline
        job = service.get_job(job_id, wait_seconds=1)
        assert not job["finished_at"]
        fractions.append(job["progress"]["fraction"] if job["progress"] else 0)
    assert fractions == sorted(fractions) and fractions[-1] < 0.9 and job["progress"]["stage"] == "extract"
    service.http.delete(f"/v1/jobs/{job_id}")
    assert wait_until(lambda: f'"job": "{job_id}", "message": "Stopped."' in service.read_log(), 20)


def test_job_that_repeatedly_kills_its_worker_is_isolated_and_only_it_fails(api_cluster):
    crashing_job_id, *healthy_job_ids = (
        api_cluster.post_job(caption=c).json()["id"] for c in ("kill", "dawdle 1", "dawdle 2")
    )
    workers = [start_fault_injection_worker(api_cluster)]

    def restart_worker_and_check_finished():
        if workers[-1].poll() is not None:
            workers.append(start_fault_injection_worker(api_cluster))
        return all(
            api_cluster.get_job(job_id)["finished_at"] for job_id in (crashing_job_id, *healthy_job_ids)
        )

    wait_until(restart_worker_and_check_finished)
    assert (
        api_cluster.get_job(crashing_job_id)["error"]["code"] == "worker_lost"
        and len(workers) == MOST_TRIES + 1
    )
    assert [api_cluster.get_job(job_id)["status"] for job_id in healthy_job_ids] == ["done", "done"]
    assert max(map(list_started_captions(api_cluster).count, ("dawdle 1", "dawdle 2"))) <= TRIES_TOGETHER + 1


def test_stalled_job_loses_its_lease_and_is_retried(api_cluster):
    job_id = api_cluster.post_job(caption="hang once").json()["id"]
    assert (
        start_fault_injection_worker(api_cluster, stall_seconds=1).wait(TIMEOUT_SECONDS) == 1
        and "no progress for 1 s" in api_cluster.read_log()
    )
    start_fault_injection_worker(api_cluster)
    assert api_cluster.wait_for_job(job_id)["status"] == "done"
