"""Test that webhooks are signed, sent only to the configured URL, and persisted until delivered."""

import base64

import pytest

from tests.support.media import write_static_clip
from tests.support.processes import parse_error_response, run_cli, unpack_test_bundle, wait_until
from tests.support.servers import WEBHOOK_SECRET, WebhookReceiver


def encode_secret(byte_count):
    """Return a well-formed webhook secret that encodes `byte_count` bytes."""
    return "whsec_" + base64.b64encode(bytes(range(byte_count))).decode()


@pytest.fixture
def receiver():
    with WebhookReceiver() as receiver:
        yield receiver


def test_each_job_and_batch_sends_webhook_and_only_api_needs_secret(cluster, receiver, tmp_path):
    cluster.settings["model"] = unpack_test_bundle(tmp_path)
    cluster.start_redis()
    for role, settings in (("worker", {}), ("scorer", {}), ("api", receiver.settings)):
        cluster.start_role(role, **settings)
    job = cluster.post_job(
        write_static_clip(tmp_path / "a.mp4"), 60, timeline=True, metadata='{"cut": 7}'
    ).json()
    files = [("file", ("a.mp4", (tmp_path / "a.mp4").read_bytes())), ("file", ("b.mp4", b"text"))]
    batch = cluster.http.post("/v1/batches", files=files, data={"metadata": '{"set": "test"}'}).json()
    invalid_batch = cluster.http.post("/v1/batches", json={"items": [{"video": "nothing"}]}).json()
    bodies_by_id = wait_until(
        lambda: len(delivered_bodies := receiver.get_delivered_payloads()) == 5 and delivered_bodies
    )
    assert sorted(body["type"] for body in bodies_by_id.values()) == [
        *["batch.done"] * 2,
        *["job.done"] * 2,
        "job.failed",
    ]
    del job["result"]["timeline"]
    assert bodies_by_id[job["id"]]["data"] == job and job["metadata"] == {"cut": 7}
    assert bodies_by_id[batch["id"]]["data"] == batch | {"status": "done", "done": 1, "failed": 1}
    assert bodies_by_id[invalid_batch["id"]]["data"]["failed"] == 1 and wait_until(
        lambda: not cluster.list_files("callbacks")
    )
    assert parse_error_response(cluster.post_job(caption="a", webhook_url=receiver.url)) == (
        400,
        "invalid_request",
    )


def test_webhook_is_delivered_despite_errors_retention_and_api_and_redis_crashes(cluster, receiver):
    receiver.status, redis = 500, cluster.start_redis()
    api = cluster.start_role("api", retention_days=1 / 86400, **receiver.settings)
    job_url = cluster.post_job(caption="a dog").headers["location"]
    cluster.http.post(f"{job_url}/cancel")
    wait_until(lambda: len(receiver.calls) == 3)
    assert cluster.http.get(job_url).is_success and "again in 2 s" in cluster.read_log()
    cluster.kill_process_tree(api)
    cluster.kill_process_tree(redis)
    receiver.status = 200
    cluster.start_role("api", **receiver.settings)
    (body,) = wait_until(receiver.get_delivered_payloads).values()
    assert body["type"] == "job.cancelled" and len({webhook_id for webhook_id, _, _ in receiver.calls}) == 1
    assert WEBHOOK_SECRET not in cluster.read_log() and "/hook" not in cluster.read_log()


@pytest.mark.parametrize(
    ("url", "secret", "setting_suffix"),
    [
        ("127.0.0.1:1", WEBHOOK_SECRET, "URL"),
        *(
            ("http://127.0.0.1:1", secret, "SECRET")
            for secret in (
                "",
                "whsec_$(openssl rand -base64 32)",
                "whsec_" + "!" * 44,
                f"{WEBHOOK_SECRET} ",
                f"{WEBHOOK_SECRET}é",
                WEBHOOK_SECRET.removeprefix("whsec_"),
                encode_secret(23),
                encode_secret(65),
                encode_secret(32).rstrip("="),
            )
        ),
    ],
)
def test_startup_error_names_invalid_webhook_setting(cluster, url, secret, setting_suffix):
    cluster.start_redis()
    process = run_cli("api", **cluster.settings, webhook_url=url, webhook_secret=secret)
    assert process.returncode == 1 and f"MEMORABILITY_WEBHOOK_{setting_suffix}" in process.stderr


@pytest.mark.parametrize("byte_count", [24, 32, 64])
def test_secret_of_24_to_64_bytes_is_accepted(start_api_without_worker, receiver, byte_count):
    api = start_api_without_worker(webhook_url=receiver.url, webhook_secret=encode_secret(byte_count))
    assert api.http.get("/healthz").is_success


def test_api_key_with_unexpanded_shell_command_is_rejected():
    process = run_cli("api", api_key="$(openssl rand -hex 24)")
    assert process.returncode == 1 and "MEMORABILITY_API_KEY: it contains a shell command" in process.stderr
