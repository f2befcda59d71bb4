"""Tests that no accepted job is lost when service processes are killed or crash."""

import os
import signal
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from memorability_core.errors import MemorabilityError
from memorability_core.jobs import recovery
from memorability_core.jobs.queues import Lane
from memorability_core.jobs.records import Job, Tries
from memorability_core.jobs.starting import open_ledger
from memorability_core.settings import Settings
from memorability_core.tasks import Task
from memorability_worker.media.processes.pool import DecoderPool
from tests.conftest import REPOSITORY_ROOT, TIMEOUT_SECONDS
from tests.support.decoder_tasks import raise_type_error, simulate_slow_decode, yield_items_and_crash_once
from tests.support.media import create_random_texture, write_static_clip, write_video
from tests.support.processes import (
    CLI_COMMAND,
    Cluster,
    is_alive,
    parse_json_lines,
    to_environment_variables,
    wait_until,
)


@pytest.fixture
def api_cluster(tmp_path):
    """A cluster that runs only Redis and the API, with short lease and decode timeouts."""
    with Cluster(tmp_path / "roles", lease_seconds=3, decode_timeout_seconds=3, model="fast") as cluster:
        cluster.redis_process = cluster.start_redis()
        cluster.api = cluster.start_role("api")
        yield cluster


def start_slow_job(cluster, tmp_path, seed):
    """Submit a heat map job, wait until it is running, and return its id.

    It needs 26 forward passes, which leaves time to interrupt it.
    """
    job_id = cluster.post_job(write_static_clip(tmp_path / f"{seed}.mp4", seed), heatmap=0).json()["id"]
    wait_until(lambda: cluster.get_job(job_id)["status"] == "running")
    return job_id


def find_decoder_processes(worker):
    """Return the decoder child processes of `worker`.

    A child between fork and exec is excluded, because suspending it would block the worker.
    """
    decoder_processes = []
    for child in psutil.Process(worker.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "memorability_worker.media.processes.main" in child.cmdline():
                decoder_processes.append(child)
    return decoder_processes


def test_job_completes_after_sigterm_then_sigkill_of_its_worker(api_cluster, tmp_path):
    api_cluster.start_role("scorer")
    first_worker = api_cluster.start_role("worker")
    job_id = start_slow_job(api_cluster, tmp_path, 0)
    assert api_cluster.stop_process(first_worker) == 0
    if api_cluster.get_job(job_id, wait_seconds=1)["status"] == "done":
        job_id = api_cluster.post_job(write_static_clip(tmp_path / "b.mp4", 1), heatmap=0).json()["id"]
    assert (
        api_cluster.get_job(job_id)["status"] == "queued" and api_cluster.redis.llen("rq:queue:extract") == 1
    )
    second_worker = api_cluster.start_role("worker")
    orphaned_decoders = wait_until(lambda: find_decoder_processes(second_worker))
    second_worker.kill()
    api_cluster.start_role("worker")
    assert api_cluster.wait_for_job(job_id)["result"]["heatmap"]
    assert not any(map(is_alive, orphaned_decoders))


def test_jobs_complete_after_scorer_kill_and_redis_data_loss(api_cluster, tmp_path):
    api_cluster.start_role("worker")
    job_id = api_cluster.post_job(write_static_clip(tmp_path / "a.mp4")).json()["id"]
    wait_until(lambda: api_cluster.redis.llen("rq:queue:score"))
    # Replacing the feature file with a FIFO blocks the scorer in the middle of the job.
    (feature_path,) = (api_cluster.data_directory / name for name in api_cluster.list_files("features"))
    feature_path.rename(backup_path := tmp_path / "backup")
    os.mkfifo(feature_path)
    scorer = api_cluster.start_role("scorer")
    with feature_path.open("wb"):
        api_cluster.kill_process_tree(scorer)
    backup_path.replace(feature_path)
    scorer = api_cluster.start_role("scorer")
    assert api_cluster.wait_for_job(job_id)["status"] == "done"

    job_ids = [
        api_cluster.post_job(write_static_clip(tmp_path / f"{n}.mp4", n)).json()["id"] for n in range(1, 7)
    ]
    api_cluster.redis.flushall()
    job_ids.append(api_cluster.post_job(write_static_clip(tmp_path / "7.mp4", 7)).json()["id"])
    api_cluster.kill_process_tree(api_cluster.redis_process)
    assert (
        api_cluster.get_job(job_id)["status"] == "done" and api_cluster.http.get("/readyz").status_code == 503
    )
    job_ids.append(api_cluster.post_job(write_static_clip(tmp_path / "8.mp4", 8)).json()["id"])
    api_cluster.start_redis()
    assert [api_cluster.wait_for_job(queued_job_id)["status"] for queued_job_id in job_ids] == ["done"] * 8
    assert wait_until(lambda: not api_cluster.list_files("pending", "tries"))


def test_job_being_dequeued_is_not_requeued_by_recovery(cluster, monkeypatch):
    cluster.start_redis()
    ledger = open_ledger(Settings(data_dir=cluster.data_directory, redis_url=cluster.settings["redis_url"]))
    ledger.submit(Job(video="a", task=Task(caption="a"), model="fast", model_id="an-id"))
    queue = ledger.broker.queues.queue(Lane("extract"))
    dequeued_id = cluster.redis.lpop(queue.key).decode()

    def register_started_job(seconds):
        cluster.redis.zadd(queue.started_job_registry.key, {f"{dequeued_id}:an-execution": time.time() + 60})

    monkeypatch.setattr(
        recovery, "time", SimpleNamespace(monotonic=time.monotonic, sleep=register_started_job)
    )
    wait_until(lambda: recovery.recover(ledger) or queue.count or queue.started_job_registry.count)
    assert (queue.count, queue.started_job_registry.count) == (0, 1)


def test_decoder_crash_or_timeout_fails_only_its_job(api_cluster, tmp_path):
    api_cluster.start_role("scorer")
    worker = api_cluster.start_role("worker")
    api_cluster.wait_until_ready()
    for seed, (signal_number, expected_code) in enumerate(
        [(signal.SIGSEGV, "decoder_crashed"), (signal.SIGSTOP, "decoder_timeout")]
    ):
        job_id = api_cluster.post_job(
            write_video(tmp_path / "a.mp4", [create_random_texture(seed)] * 500)
        ).json()["id"]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (job := api_cluster.get_job(job_id))["status"] in ("queued", "running"):
            assert time.monotonic() < deadline, api_cluster.read_log()
            for decoder in find_decoder_processes(worker):
                with suppress(psutil.NoSuchProcess):
                    decoder.send_signal(signal_number)
        assert job["error"]["code"] == expected_code
    assert api_cluster.run_job(tmp_path / "a.mp4")["status"] == "done"


def test_progress_reports_reset_the_decoder_timeout():
    pool = DecoderPool(2)
    assert pool.call_function(simulate_slow_decode, 3) == "finished"
    pool.close()
    with pytest.raises(MemorabilityError, match="stopping"):
        pool.call_function(simulate_slow_decode, 0)


def test_stream_resumes_after_decoder_crash_and_early_close_does_not_affect_next_call(tmp_path):
    pool = DecoderPool(30)
    assert list(pool.stream_results(yield_items_and_crash_once, tmp_path / "crashed")) == [0, 1, 2, 3]
    unfinished_stream = pool.stream_results(yield_items_and_crash_once, tmp_path / "crashed")
    assert next(unfinished_stream) == 0
    unfinished_stream.close()
    assert pool.call_function(simulate_slow_decode, 0) == "finished"
    pool.close()


def test_worker_requeues_its_jobs_and_exits_on_gpu_failure(api_cluster, tmp_path):
    api_cluster.start_role("scorer")
    job_ids = [
        api_cluster.post_job(write_static_clip(tmp_path / f"{n}.mp4", n)).json()["id"] for n in range(8)
    ]
    faulty_worker = api_cluster.spawn_process(
        [sys.executable, "-m", "tests.support.faulty_gpu_worker"],
        to_environment_variables(api_cluster.settings),
        cwd=REPOSITORY_ROOT,
    )
    assert faulty_worker.wait(TIMEOUT_SECONDS) == 1 and "device-side assert" in api_cluster.read_log()
    # The job that raised the GPU error stays "running", as it does when its worker is killed.
    assert sorted(api_cluster.get_job(job_id)["status"] for job_id in job_ids) == ["queued"] * 7 + ["running"]
    assert api_cluster.redis.llen("rq:queue:extract") == 8
    attempt_counts = [
        Tries.model_validate_json(data).count for data in api_cluster.read_files("tries").values()
    ]
    assert sum(attempt_counts) == 1
    api_cluster.start_role("worker")
    assert [api_cluster.wait_for_job(job_id)["status"] for job_id in job_ids] == ["done"] * 8


def test_submit_resumes_after_client_or_api_restart(api_cluster, tmp_path):
    (input_directory := tmp_path / "set").mkdir()
    for seed in range(4):
        write_static_clip(input_directory / f"{seed}.mp4", seed)
    command = [
        *CLI_COMMAND,
        "submit",
        str(input_directory),
        "--url",
        api_cluster.url,
        "--out",
        str(tmp_path / "out.jsonl"),
    ]
    client = api_cluster.spawn_process(command)
    wait_until(lambda: len(api_cluster.list_files("jobs")) == 4)
    api_cluster.kill_process_tree(client)
    client = api_cluster.spawn_process(command)
    wait_until(lambda: "0 to upload" in api_cluster.read_log())
    api_cluster.kill_process_tree(api_cluster.api)
    for role in ("api", "worker", "scorer"):
        api_cluster.start_role(role)
    assert client.wait(TIMEOUT_SECONDS) == 0 and len(api_cluster.list_files("jobs")) == 4
    assert [line["video"] for line in parse_json_lines((tmp_path / "out.jsonl").read_text())] == [
        f"{n}.mp4" for n in range(4)
    ]


def test_two_workers_with_no_shared_disk_drain_one_queue(s3_store_url, cluster, tmp_path, score_paths):
    cluster.settings |= {"store_url": f"{s3_store_url}/two-workers", "model": "fast", "concurrency": 1}
    cluster.start_redis()
    for index, role in enumerate(("api", "scorer", "worker", "worker")):
        cluster.start_role(role, data_dir=tmp_path / f"disk{index}")
    wait_until(lambda: 'role="worker"} 2' in cluster.http.get("/metrics").text)
    paths = [write_static_clip(tmp_path / f"{n}.mp4", n) for n in range(8)]
    jobs = [
        cluster.wait_for_job(job_id) for job_id in [cluster.post_job(path).json()["id"] for path in paths]
    ]
    assert [job["result"]["short_term"] for job in jobs] == pytest.approx(
        [r.short_term for r in score_paths(paths, model="fast")], abs=1e-4
    )
    assert all(find_decoder_processes(worker) for worker in cluster.processes[-2:])
    assert wait_until(
        lambda: [path.name for path in tmp_path.glob("disk*/**/*") if path.is_file()] == ["api-key"]
    )


def test_serve_restarts_killed_roles_and_sigint_terminates_all_processes(cluster, tmp_path):
    serve_process = cluster.start_role("serve", model="fast")
    wait_until(lambda: "Ready. Open" in cluster.read_log())
    for child in psutil.Process(serve_process.pid).children():
        if "scorer" in child.cmdline() or "redis" in child.name():
            child.kill()
    assert cluster.run_job(write_static_clip(tmp_path / "a.mp4"))["status"] == "done"
    descendants = psutil.Process(serve_process.pid).children(recursive=True)
    os.killpg(serve_process.pid, signal.SIGINT)
    assert serve_process.wait(30) == 0 and len(descendants) >= 5 and not any(map(is_alive, descendants))
    assert "Traceback" not in cluster.read_log()


def test_decoder_bug_is_logged_and_reported_as_internal_error(caplog, monkeypatch, tmp_path):
    pool = DecoderPool(30)
    with pytest.raises(MemorabilityError) as task_error:
        pool.call_function(raise_type_error)
    pool.close()
    assert "TypeError" in caplog.text and "raise_type_error" in caplog.text
    (tmp_path / "av.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MemorabilityError) as import_error:
        DecoderPool(30).call_function(simulate_slow_decode, 0)
    assert (
        task_error.value.code == import_error.value.code == "internal_error"
        and "could not start" in caplog.text
    )
