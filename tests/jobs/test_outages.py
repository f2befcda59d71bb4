"""Tests with a Redis server or store that is unresponsive, overloaded, full or misconfigured."""

import os
import secrets
import signal
import threading

import psutil
import pytest

from memorability_core.errors import MemorabilityError
from memorability_core.settings import Settings
from memorability_core.store import open_store
from memorability_core.store import s3 as s3_module
from tests.support.processes import (
    HTTP_TIMEOUT_SECONDS,
    find_free_port,
    parse_error_response,
    parse_json_lines,
    run_cli,
    run_cli_process,
    unpack_test_bundle,
    wait_until,
)
from tests.support.servers import FaultInjectionProxy


def test_unresponsive_redis_times_out_once_and_loses_no_job(cluster, tmp_path):
    cluster.settings["model"] = unpack_test_bundle(tmp_path)
    redis_process = cluster.start_redis()
    for role in ("worker", "scorer", "api"):
        cluster.start_role(role)
    finished_job = cluster.run_job(caption="before")
    redis_process.send_signal(signal.SIGSTOP)
    cluster.http.timeout = 10  # Twenty consecutive Redis timeouts would take far longer.
    batch_response = cluster.http.post(
        "/v1/batches", json={"items": [{"video": "a", "caption": str(n)} for n in range(40)]}
    )
    job_ids = [cluster.post_job(caption=f"during {n}").json()["id"] for n in range(3)]
    assert (
        cluster.get_job(finished_job["id"]) == finished_job
        and len(cluster.http.get("/v1/jobs").json()["jobs"]) == 44
    )
    assert (
        cluster.http.get("/v1/library").json()["open"] == 43 and batch_response.json()["status"] == "running"
    )
    assert parse_error_response(cluster.http.get("/readyz")) == (503, "unavailable")
    redis_process.send_signal(signal.SIGCONT)
    cluster.http.timeout = HTTP_TIMEOUT_SECONDS
    assert [cluster.wait_for_job(queued_job_id)["status"] for queued_job_id in job_ids] == ["done"] * 3
    assert wait_until(lambda: cluster.http.get(batch_response.headers["location"]).json()["done"] == 40)

    cluster.wait_until_ready()
    cluster.redis.config_set("maxmemory", 1)
    assert "Redis is full" in cluster.http.get("/readyz").text
    job_id = cluster.post_job(caption="while it is full").json()["id"]
    cluster.redis.config_set("maxmemory", 0)
    assert cluster.wait_for_job(job_id)["status"] == "done" and "Traceback" not in cluster.read_log()


def test_redis_restored_from_stale_snapshot_does_not_report_stale_counts(cluster):
    redis_process, http = cluster.start_redis(), cluster.http
    cluster.start_role("api")
    batch_url = http.post("/v1/batches", json={"items": [{"video": "a", "caption": "a"}]}).headers["location"]
    (entry,) = http.get("/v1/library").json()["entries"]
    cluster.redis.save()
    http.post(f"/v1/jobs/{entry['id']}/cancel")
    cluster.kill_process_tree(redis_process)
    cluster.start_redis()
    assert cluster.redis.keys("memorability:tally:*")
    assert http.get(batch_url).json()["status"] == "done" and http.get("/v1/library").json()["open"] == 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--cluster-enabled", "yes"], "a Redis cluster"),
        (["--maxmemory", "1"], "Redis is full"),
        (["--requirepass", "hunter2"], "refuses the password"),
    ],
)
def test_doctor_and_startup_report_why_redis_is_unusable(cluster, options, expected_message):
    cluster.start_redis(
        *options,
        *(["--bind", "127.0.0.1", "--cluster-port", str(find_free_port())] * ("cluster" in expected_message)),
    )
    settings = cluster.settings | {"model": unpack_test_bundle(cluster.directory)}
    (failed_check,) = (
        check for check in parse_json_lines(run_cli("doctor", "--json", **settings).stdout) if not check["ok"]
    )
    assert failed_check["check"] == "redis" and expected_message in failed_check["detail"]
    process = run_cli_process("serve", **settings)
    assert (
        process.returncode == 1 and expected_message in process.stderr and "Traceback" not in process.stderr
    )


def test_unwritable_data_directory_fails_readiness_check(service):
    """Root ignores file permissions, so `RLIMIT_FSIZE` makes the writes fail instead."""
    (api_process,) = (
        child for child in psutil.Process(service.processes[0].pid).children() if "api" in child.cmdline()
    )
    original_limits = api_process.rlimit(psutil.RLIMIT_FSIZE)
    api_process.rlimit(psutil.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        assert parse_error_response(service.http.get("/readyz")) == (503, "unavailable")
    finally:
        api_process.rlimit(psutil.RLIMIT_FSIZE, original_limits)
    assert service.http.get("/readyz").is_success


@pytest.fixture
def proxy_and_store(s3_store_url, monkeypatch, tmp_path):
    """A fault injection proxy for the mock S3 server, and a store that connects through it."""
    with FaultInjectionProxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setattr(s3_module, "READ_TIMEOUT_SECONDS", 1)
        yield (
            proxy,
            open_store(Settings(data_dir=tmp_path, store_url=f"{s3_store_url}/{secrets.token_hex(4)}")),
        )


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (409, "ConditionalRequestConflict"), "stall"], ids=str)
def test_s3_request_is_retried_after_throttling_conflict_or_timeout(proxy_and_store, fault):
    (proxy, store), finished_event, pending_faults = proxy_and_store, threading.Event(), []

    def inject_fault(method, path):
        if pending_faults and (method == "PUT" or fault[0] != 409) and pending_faults.pop():
            return finished_event.wait(60) and (500, "Late") if fault == "stall" else fault
        return None

    proxy.get_fault = inject_fault
    for operation, expected in (
        (lambda: store.put_if_absent("a/new", b"1"), True),
        (lambda: store.put_if_absent("a/new", b"2"), False),
        (lambda: store.put("a/other", b"3"), None),
        (lambda: (store.get("a/new"), store.get("a/other")), (b"1", b"3")),
    ):
        pending_faults[:] = [True] * (1 if fault == "stall" else 2)
        assert operation() == expected
    finished_event.set()
    responses_to_drop = [True]
    proxy.should_drop_response = lambda method, path: responses_to_drop and responses_to_drop.pop()
    assert store.put_if_absent("a/third", b"4") and not responses_to_drop


def test_s3_store_avoids_bulk_delete_and_reports_missing_video_as_lost(proxy_and_store):
    proxy, store = proxy_and_store
    store.put("videos/a", b"1")
    store.delete_tree("videos")
    with pytest.raises(MemorabilityError, match="no longer has this video"), store.open_as_file("videos/a"):
        pass
    assert {method for method, _ in proxy.received_requests} == {"PUT", "GET", "DELETE", "HEAD"}


def test_doctor_and_startup_report_denied_bucket_access(proxy_and_store, s3_store_url, cluster, monkeypatch):
    cluster.start_redis()
    proxy_and_store[0].get_fault = lambda method, path: "list-type" in path and (403, "AccessDenied")
    settings = cluster.settings | {"store_url": s3_store_url, "model": unpack_test_bundle(cluster.directory)}
    (failed_check,) = (
        check for check in parse_json_lines(run_cli("doctor", "--json", **settings).stdout) if not check["ok"]
    )
    assert failed_check["check"] == "store" and "denies access" in failed_check["detail"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    process = run_cli("scorer", **settings)
    assert process.returncode == 1 and "denies access" in process.stderr
