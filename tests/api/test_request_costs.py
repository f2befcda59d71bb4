"""Test that request cost does not grow with store or batch size. Cost is counted, never timed."""

import hashlib
import json
import os
import secrets
import socket
import time

import psutil
from hypothesis import given
from hypothesis import strategies as st

from memorability_api.json_bodies import count_values
from tests.support.processes import JOB_STORE_PREFIXES, parse_error_response, unpack_test_bundle, wait_until
from tests.support.servers import FaultInjectionProxy

JSON_VALUE_STRATEGY = st.recursive(
    st.none() | st.text('\\",[{a'),
    lambda children: (
        st.lists(children, min_size=1) | st.dictionaries(st.text('\\",[{a'), children, min_size=1)
    ),
    max_leaves=10,
)


@given(JSON_VALUE_STRATEGY)
def test_json_value_count_is_correct_for_strings_containing_delimiters(value):
    def count_nodes(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
        return 1 + sum(map(count_nodes, children))

    assert count_values(json.dumps(value).encode()) == count_nodes(value)


def test_oversized_body_is_rejected_in_bounded_memory_and_error_names_limit(cluster):
    (api := cluster).start_redis()
    process = psutil.Process(api.start_role("api").pid)
    initial_rss_bytes = process.memory_info().rss
    for path in ("/v1/batches", "/v1/studies"):
        for item, item_count in ((b"{}", 5_000_000), (b'{"video": 1, "size": ""}', 200_000)):
            body = b'{"items":[' + b",".join([item] * item_count) + b"]}"
            response = api.http.post(path, content=body, headers={"Content-Type": "application/json"})
            assert (
                parse_error_response(response) == (413, "too_large")
                and "10,000 items (MEMORABILITY_MAX_BATCH_FILES)" in response.text
            )
    assert parse_error_response(api.http.post("/v1/batches", json={"items": [{}] * 50_000})) == (
        400,
        "invalid_request",
    )
    for path, parts, expected_message in (
        ("jobs", {"caption": (None, "a" * 300_000)}, "`caption` takes at most 262,144 bytes"),
        ("batches", {"file": b"a", "captions": "a\tb\n" * 200_001}, "at most 200,000 lines"),
        ("batches", {"file": b"a", "captions": "a\t" * 7_000_000}, "500,000 of each separator"),
        ("jobs", [("file", b"a"), ("file", b"b")], "A job takes one file"),
    ):
        response = api.http.post(f"/v1/{path}", files=parts)
        assert parse_error_response(response) == (413, "too_large") and expected_message in response.text
    with open(f"/proc/{process.pid}/status") as status_file:  # noqa: PTH123
        peak_rss_bytes = next(1024 * int(line.split()[1]) for line in status_file if line.startswith("VmHWM"))
    assert peak_rss_bytes - initial_rss_bytes < 150e6


def compute_sha256(value):
    """Return the hexadecimal SHA-256 of the decimal text of `value`."""
    return hashlib.sha256(str(value).encode()).hexdigest()


def test_upload_poll_and_long_poll_make_bounded_s3_requests(s3_store_url, cluster, monkeypatch):
    with FaultInjectionProxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        cluster.start_redis()
        cluster.start_role(
            "api",
            store_url=f"{s3_store_url}/{secrets.token_hex(4)}",
            api_key="k",
            model=unpack_test_bundle(cluster.directory),
        )
        http = cluster.http
        http.headers["Authorization"] = "Bearer k"

        def record_s3_requests(action, *substrings):
            """Run `action`, and return the S3 requests whose path contains any of `substrings`."""
            proxy.received_requests.clear()
            action()
            return [
                (method, path)
                for method, path in list(proxy.received_requests)
                if any(substring in path for substring in substrings)
            ]

        batch_urls = [
            http.post(
                "/v1/batches",
                json={
                    "items": [{"video": "a", "sha256": compute_sha256(index)} for index in range(item_count)]
                },
            ).headers["location"]
            for item_count in (1, 600)
        ]
        for batch_url in batch_urls:
            upload_requests = record_s3_requests(
                lambda url=batch_url: http.put(
                    f"{url}/videos/{compute_sha256(0)}", content=b"0"
                ).raise_for_status(),
                "/items/",
            )
            assert len(upload_requests) == 1 and not record_s3_requests(
                lambda url=batch_url: http.get(url), "/items/", "batch-"
            )
        batch_view = http.get(batch_urls[1]).json()
        cluster.redis.flushall()
        assert http.get(batch_urls[1]).json() == batch_view and batch_view["missing"] == [
            *map(compute_sha256, range(1, 600))
        ]

        http.post(f"{batch_urls[0]}/cancel")
        list_requests = record_s3_requests(
            lambda: http.get("/v1/jobs?status=cancelled").json()["jobs"][0], "outcomes", "jobs%2F&", "jobs/&"
        )
        assert [method for method, _ in list_requests] == ["HEAD"]

        (job,) = http.get("/v1/jobs?status=queued").json()["jobs"]
        wait_until(lambda: cluster.redis.llen(f"rq:queue:extract::{batch_view['id']}"))
        request_head = f"GET /v1/jobs/{job['id']} HTTP/1.1\r\nHost: localhost\r\n"
        request_head += "Authorization: Bearer k\r\nPrefer: wait=300\r\n\r\n"
        long_poll_connections = [socket.create_connection(("127.0.0.1", cluster.port), 60) for _ in range(20)]
        for connection in long_poll_connections:
            connection.sendall(request_head.encode())
        wait_until(lambda: not record_s3_requests(lambda: time.sleep(1.5), job["id"]), 20)
        for connection in long_poll_connections[1:]:
            connection.close()
        time.sleep(0.5)
        outcome_requests = record_s3_requests(
            lambda: (
                http.post(f"/v1/jobs/{job['id']}/cancel"),
                long_poll_connections[0].recv(1),
                time.sleep(0.5),
            ),
            f"outcomes/{job['id']}",
        )
        assert len(outcome_requests) <= 5
        long_poll_connections[0].close()


def test_background_batch_creation_and_deletion_resume_after_api_restart(cluster):
    (api := cluster).start_redis()
    api.start_role("api")
    items = [{"video": f"{index}.mp4", "caption": "one for all"} for index in range(800)]

    def restart_api():
        api.kill_process_tree(api.processes[-1])
        api.redis.flushall()
        api.start_role("api")

    batch_url = api.http.post("/v1/batches", json={"items": items}).headers["location"]
    restart_api()
    wait_until(lambda: not api.list_files("orders"))
    assert len(api.list_files("jobs")) == 800 and api.http.get(batch_url).json()["status"] == "running"
    rows = api.http.get(f"{batch_url}/results.csv").text.splitlines()[1:]
    assert [row.partition(",")[0] for row in rows] == [item["video"] for item in items]
    job_ids = [job["id"] for job in api.http.get("/v1/jobs").json()["jobs"]]
    assert api.http.delete(batch_url).status_code == 204
    assert (
        {parse_error_response(api.http.get(f"/v1/jobs/{job_id}")) for job_id in job_ids}
        == {parse_error_response(api.http.get(batch_url))}
        == {(404, "not_found")}
    )
    assert api.http.get("/v1/jobs").json()["jobs"] == []
    restart_api()
    # A killed process leaves temporary files in "incoming".
    assert wait_until(lambda: not api.list_files(*{*JOB_STORE_PREFIXES} - {"incoming"}))


def test_video_deleted_before_job_starts_is_reported_missing(start_api_without_worker):
    api = start_api_without_worker()
    earlier_job_id = api.http.post("/v1/jobs", files={"file": b"0"}).json()["id"]
    (pending_path := api.data_directory / "pending").rename(backup_path := api.data_directory / "kept")
    pending_path.touch()  # Replacing the directory with a file prevents jobs from starting.
    batch = api.http.post("/v1/batches", json={"items": [{"video": "a", "sha256": compute_sha256(0)}]}).json()
    assert (batch["status"], batch["missing"]) == ("running", [])
    (api.data_directory / "videos" / compute_sha256(0)).unlink()
    pending_path.unlink()
    backup_path.rename(pending_path)
    batch_url = f"/v1/batches/{batch['id']}"
    assert wait_until(lambda: api.http.get(batch_url).json()["missing"]) == [compute_sha256(0)]
    api.http.put(f"{batch_url}/videos/{compute_sha256(0)}", content=b"0").raise_for_status()
    assert api.http.get(batch_url).json()["status"] == "running" and len(api.list_files("jobs")) == 2
    assert api.http.get(f"/v1/jobs/{earlier_job_id}/video").content == b"0"
