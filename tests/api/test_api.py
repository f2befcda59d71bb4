"""Test the HTTP API of a running `serve` process."""

import csv
import hashlib
import os
import socket
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from memorability import Client, MemorabilityError
from memorability_api.app import announce_generated_key
from memorability_core.http_bodies import BatchItem, BatchRequest
from memorability_core.main_key import ensure_main_key
from memorability_core.settings import Settings
from tests.conftest import TIMEOUT_SECONDS, require_program
from tests.support.media import write_audio, write_static_clip
from tests.support.processes import (
    JOB_STORE_PREFIXES,
    WAIT_HEADERS,
    parse_error_response,
    parse_json_lines,
    run_cli,
    run_process,
    wait_until,
)


def get_metric_value(cluster, name, **labels):
    """Return the value of the metric `memorability_{name}` with exactly `labels`, or 0 if absent."""
    samples = (
        sample
        for family in text_string_to_metric_families(cluster.http.get("/metrics").text)
        for sample in family.samples
    )
    return next(
        (
            sample.value
            for sample in samples
            if sample.name == f"memorability_{name}" and sample.labels == labels
        ),
        0,
    )


def test_posted_clips_get_the_same_scores_as_the_cli(service, results_by_clip_path):
    def get_finished_job(job_url):
        job = service.http.get(job_url, headers=WAIT_HEADERS).json()
        return job if job["finished_at"] else None

    responses = [service.post_job(path) for path in results_by_clip_path]
    for response, expected in zip(responses, results_by_clip_path.values(), strict=True):
        assert response.status_code == 202 and response.json()["status"] in ("queued", "running", "done")
        # A long clip shares inference batches with the jobs behind it, so it may finish last of all.
        job = wait_until(partial(get_finished_job, response.headers["location"]), 3 * TIMEOUT_SECONDS)
        assert job["status"] == "done", job
        assert job["result"]["video"] == expected.video
        assert job["result"]["short_term"] == pytest.approx(expected.short_term, abs=0.002)
        assert job["result"]["long_term"] == pytest.approx(expected.long_term, abs=0.002)


@pytest.mark.main_path
def test_invalid_files_fail_with_error_code_without_path_and_increment_metric(service, tmp_path):
    (tmp_path / "list.mp4").write_text("#EXTM3U\nother.ts\n")
    (tmp_path / "text.mp4").write_text("hello")
    write_audio(tmp_path / "song.m4a")
    for name, expected in {
        "list.mp4": "playlist",
        "text.mp4": "not_a_video",
        "song.m4a": "no_video_stream",
    }.items():
        job = service.run_job(tmp_path / name)
        assert (job["status"], job["error"]["code"]) == ("failed", expected) and "/" not in job["error"][
            "message"
        ]
        assert wait_until(
            lambda expected=expected: get_metric_value(service, "failures_total", code=expected)
        )
    assert any(
        line.get("job") == job["id"]
        for line in parse_json_lines(
            "\n".join(log_line for log_line in service.read_log().splitlines() if log_line[:1] == "{")
        )
    )
    assert service.run_job(write_static_clip(tmp_path / "a.mp4"))["status"] == "done"


@pytest.mark.main_path
def test_invalid_requests_are_rejected_synchronously(service, tmp_path):
    clip = write_static_clip(tmp_path / "a.mp4")
    (tmp_path / "empty.mp4").touch()
    assert parse_error_response(service.post_job(tmp_path / "empty.mp4")) == (400, "empty_file")
    assert parse_error_response(service.post_job(clip, model="../default")) == (400, "unknown_model")
    assert parse_error_response(service.post_job(clip, caption="x " * 2000)) == (400, "invalid_request")
    assert parse_error_response(service.post_job(clip, captoin="typo")) == (400, "invalid_request")
    assert parse_error_response(service.post_job(caption="no video", timeline="true")) == (
        400,
        "invalid_request",
    )
    assert parse_error_response(service.http.post("/v1/jobs", content=clip.read_bytes())) == (
        400,
        "invalid_request",
    )
    assert (
        parse_error_response(service.http.get("/v1/jobs/..%2Fapi-key"))
        == parse_error_response(service.http.get(f"/v1/jobs/{'0' * 46}"))
        == (404, "not_found")
    )
    assert not service.list_files("incoming")


@pytest.mark.main_path
def test_duplicate_jobs_decode_once_and_file_names_are_preserved(service, tmp_path):
    clip, name = write_static_clip(tmp_path / "a.mp4", 1), "../<b>é x;y.mp4"
    initial_decode_count = get_metric_value(service, "stage_seconds_count", stage="decode")
    duplicate_job_ids = [service.post_job(clip, caption="a dog").json()["id"] for _ in range(3)]
    results = [service.wait_for_job(job_id)["result"] for job_id in duplicate_job_ids]
    renamed_job = service.post_job(clip, name=name, caption="a dog").json()
    assert (renamed_job["status"], renamed_job["result"]) == (
        "done",
        results[0] | {"video": name},
    ) and results == results[:1] * 3
    assert get_metric_value(service, "stage_seconds_count", stage="decode") == initial_decode_count + 1
    assert service.run_job(clip, model="fast")["result"]["model"] == "fast"


def test_deleting_job_removes_only_unreferenced_files(service, tmp_path):
    clip = write_static_clip(tmp_path / "a.mp4", 2)
    service.wait_for_background_writes()
    initial_files = service.list_files(*JOB_STORE_PREFIXES)
    first_job_id, second_job_id = (
        service.run_job(clip, caption=caption)["id"] for caption in ("one pig", "two pigs")
    )
    assert service.http.delete(f"/v1/jobs/{first_job_id}").status_code == 204
    assert parse_error_response(service.http.get(f"/v1/jobs/{first_job_id}")) == (404, "not_found")
    assert service.http.get(f"/v1/jobs/{second_job_id}/video").content == clip.read_bytes()
    service.http.post(f"/v1/jobs/{second_job_id}/heatmap", params={"seconds": 99}, headers=WAIT_HEADERS)
    service.http.delete(f"/v1/jobs/{second_job_id}")
    assert wait_until(lambda: service.list_files(*JOB_STORE_PREFIXES) == initial_files, 20)


@pytest.mark.main_path
def test_submit_writes_all_formats_reports_failures_and_skips_uploaded_videos(service, score_paths, tmp_path):
    (input_directory := tmp_path / "set").mkdir()
    paths = [
        write_static_clip(input_directory / name, 10 + index)
        for index, name in enumerate(["=a.mp4", "b.mp4"])
    ]
    (input_directory / "c.mp4").write_text("broken")
    (input_directory / "d.mp4").touch()
    (tmp_path / "captions.tsv").write_text("B.MP4\ta red wall\n")
    output_paths = [tmp_path / name for name in ("s.csv", "s.jsonl", "me19mem_us_shortterm_run1.csv")]
    arguments = [
        "submit",
        input_directory,
        "--url",
        service.url,
        "--captions",
        tmp_path / "captions.tsv",
        *(f"--out={output_path}" for output_path in output_paths),
    ]
    first_run, second_run = run_cli(*arguments), run_cli(*arguments)
    assert first_run.returncode == 1 and "c.mp4: failed (not_a_video)" in first_run.stderr
    assert "3 to upload" in first_run.stderr and "1 to upload" in second_run.stderr  # Only the rejected file.
    rows = list(csv.DictReader(output_paths[0].read_text().splitlines()))
    assert [(row["video"], row["error_code"]) for row in rows] == [
        ("'=a.mp4", ""),
        ("b.mp4", ""),
        ("c.mp4", "not_a_video"),
        ("d.mp4", "empty_file"),
    ]
    expected = [result.short_term for result in score_paths(paths, [None, "a red wall"])]
    assert [
        line["short_term"] for line in parse_json_lines(output_paths[1].read_text())[:2]
    ] == pytest.approx(expected, abs=1e-4)
    assert [float(line.split(",")[1]) for line in output_paths[2].read_text().splitlines()] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.main_path
def test_multipart_batch_is_scored_and_deleted_with_all_its_files(service, tmp_path):
    service.wait_for_background_writes()
    initial_files = service.list_files(*JOB_STORE_PREFIXES)
    files = [
        ("file", (f"{index}.mp4", write_static_clip(tmp_path / f"{index}.mp4", 20 + index).read_bytes()))
        for index in range(2)
    ]
    response = service.http.post(
        "/v1/batches", files=[*files, ("captions", ("c.tsv", "1.mp4\ta green wall"))]
    )
    batch_url = response.headers["location"]
    assert wait_until(lambda: service.http.get(batch_url).json()["done"] == 2)
    assert [row[:5] for row in service.http.get(f"{batch_url}/results.csv").text.splitlines()] == [
        "video",
        "0.mp4",
        "1.mp4",
    ]
    service.http.delete(batch_url)
    assert wait_until(lambda: service.list_files(*JOB_STORE_PREFIXES) == initial_files, 20)


def test_single_job_has_priority_over_queued_batch(service, tmp_path):
    clips = [write_static_clip(tmp_path / f"{index}.mp4", 100 + index) for index in range(41)]
    batch_url = service.http.post(
        "/v1/batches", files=[("file", (path.name, path.read_bytes())) for path in clips[1:]]
    ).headers["location"]
    assert service.run_job(clips[0])["status"] == "done"
    batch = service.http.post(f"{batch_url}/cancel").json()
    assert batch["status"] == "done" and batch["cancelled"] > 20


@pytest.mark.main_path
def test_client_scores_lists_jobs_and_raises_on_failure(service, tmp_path):
    with Client(service.url) as client:
        result = client.score(write_static_clip(tmp_path / "a.mp4", 3), "a wall", timeline=True)
        assert len(result.timeline) == 1 and next(client.jobs()).caption == "a wall"
        with pytest.raises(MemorabilityError, match="no video stream"):
            client.score(write_audio(tmp_path / "a.m4a"))
        assert [
            type(outcome).__name__ for outcome in client.score_many([tmp_path / "a.mp4", "absent.mp4"])
        ] == ["Result", "Failure"]


@pytest.mark.main_path
def test_cross_origin_and_unknown_host_requests_are_forbidden(service):
    for headers in (
        {"Host": "evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert parse_error_response(service.anonymous_http.get("/v1/jobs", headers=headers)) == (
            403,
            "forbidden",
        )
        assert parse_error_response(
            service.anonymous_http.post("/v1/jobs", headers=headers, files={"caption": (None, "a")})
        ) == (
            403,
            "forbidden",
        )
    assert service.http.get("/v1/jobs", headers={"Origin": service.url}).is_success


def test_generated_key_is_private_persistent_and_printed_for_non_loopback_host(tmp_path, capsys):
    key = ensure_main_key(Settings(data_dir=tmp_path))
    assert len(key) >= 32 and key == ensure_main_key(Settings(data_dir=tmp_path, host="0.0.0.0"))
    announce_generated_key(Settings(data_dir=tmp_path, host="0.0.0.0"))
    assert f'curl -H "Authorization: Bearer {key}"' in capsys.readouterr().err
    assert (tmp_path / "api-key").stat().st_mode & 0o077 == 0


def test_api_key_is_required_except_for_pages_and_health_probes(start_api_without_worker):
    http = start_api_without_worker(api_key="sesame").http
    for path in ("/v1/jobs", "/v1/models", "/metrics"):
        assert (
            parse_error_response(http.get(path))
            == parse_error_response(http.get(path, headers={"Authorization": "Bearer x"}))
            == (401, "unauthorized")
        )
        assert http.get(path, headers={"Authorization": "Bearer sesame"}).is_success
    assert [http.get(path).status_code for path in ("/", "/docs", "/healthz", "/readyz")] == [
        200,
        200,
        200,
        503,
    ]


def test_requests_over_limits_are_rejected_and_leave_no_files(start_api_without_worker):
    api = start_api_without_worker(max_upload_bytes=1000, max_queue_depth=2, max_batch_files=2)
    for size_bytes in (1001, 500_000):
        assert parse_error_response(api.http.post("/v1/jobs", files={"file": ("a", bytes(size_bytes))})) == (
            413,
            "too_large",
        )
    chunked_body = iter([b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', *[bytes(999)] * 99])
    assert parse_error_response(
        api.http.post(
            "/v1/jobs", content=chunked_body, headers={"Content-Type": "multipart/form-data; boundary=b"}
        )
    ) == (413, "too_large")
    assert parse_error_response(
        api.http.post("/v1/batches", json={"items": [{"video": "a", "caption": "a"}] * 3})
    ) == (
        413,
        "too_large",
    )
    assert not api.list_files(*JOB_STORE_PREFIXES)
    first_response, _, rejected_response = (api.post_job(caption=f"caption {index}") for index in range(3))
    assert (
        parse_error_response(rejected_response) == (429, "queue_full")
        and int(rejected_response.headers["retry-after"]) > 0
    )
    assert get_metric_value(api, "queue_depth", queue="extract") == 2
    assert api.http.post(f"{first_response.headers['location']}/cancel").json()["status"] == "cancelled"
    assert api.post_job(caption="room again").status_code == 202


@pytest.mark.main_path
def test_job_list_is_paginated_newest_first(start_api_without_worker):
    api = start_api_without_worker()
    job_ids = [api.post_job(caption=f"caption {index}").json()["id"] for index in range(5)][::-1]
    first_page = api.http.get("/v1/jobs", params={"limit": 3}).json()
    second_page = api.http.get("/v1/jobs", params={"limit": 3, "before": first_page["next"]}).json()
    assert [job["id"] for job in first_page["jobs"] + second_page["jobs"]] == job_ids and second_page[
        "next"
    ] is None


def test_batch_upload_with_wrong_hash_is_rejected(start_api_without_worker, tmp_path):
    (tmp_path / "a").write_bytes(b"changed")
    with Client(start_api_without_worker().url) as client:
        sha256 = hashlib.sha256(b"listed").hexdigest()
        batch = client.create_batch(BatchRequest(items=[BatchItem(video="a", sha256=sha256)]))
        with pytest.raises(MemorabilityError, match="SHA-256"):
            client.upload_video(batch.id, sha256, tmp_path / "a")
        assert client.get_batch(batch.id).missing == [sha256]


def test_aborted_upload_leaves_no_files(start_api_without_worker):
    api = start_api_without_worker()
    with socket.create_connection(("127.0.0.1", api.port)) as connection:
        request_head = "POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n"
        request_head += "Content-Type: multipart/form-data; boundary=b"
        connection.sendall(
            f'{request_head}\r\n\r\n--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'.encode()
            + bytes(5000)
        )
        wait_until(lambda: api.list_files("incoming"))
    assert wait_until(lambda: not api.list_files(*JOB_STORE_PREFIXES)) and "Traceback" not in api.read_log()


def test_failed_disk_write_returns_507_and_leaves_no_partial_file(cluster):
    cluster.start_redis()
    # RLIMIT_FSIZE makes writes beyond 12 MB fail in this process, and needs no privileges.
    cluster.start_role("api", command_prefix=[require_program("prlimit"), "--fsize=12000000"])
    assert parse_error_response(cluster.http.post("/v1/jobs", files={"file": ("a", bytes(13_000_000))})) == (
        507,
        "storage_full",
    )
    items = [{"video": "a", "sha256": "0" * 64, "metadata": {"a": "a" * 1200}}] * 10_000
    assert parse_error_response(cluster.http.post("/v1/batches", json={"items": items})) == (
        507,
        "storage_full",
    )
    assert not cluster.list_files(*JOB_STORE_PREFIXES)
    assert cluster.http.post("/v1/jobs", files={"file": ("a", bytes(9))}).status_code == 202


def test_only_finished_jobs_expire(start_api_without_worker):
    api = start_api_without_worker(retention_days=1 / 86400)
    queued_job_url, cancelled_job_url = (
        api.post_job(caption=caption).headers["location"] for caption in "ab"
    )
    api.http.post(f"{cancelled_job_url}/cancel")
    assert (
        wait_until(lambda: api.http.get(cancelled_job_url).status_code == 404)
        and api.http.get(queued_job_url).is_success
    )


def test_api_passes_schemathesis_checks(start_api_without_worker, tmp_path):
    api = start_api_without_worker()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = [
        "--seed=1",
        "--max-examples=20",
        f"--checks={checks}",
        "--exclude-path=/readyz",
        "--phases=coverage,fuzzing",
    ]
    # No worker runs, so without `wait=0` each generated `Prefer: wait` would block until its timeout.
    command = ["schemathesis", "run", f"{api.url}/openapi.json", *options, "-H", "Prefer: wait=0"]
    command += ["-H", f"Authorization: {api.http.headers['Authorization']}"]
    process = run_process(command, cwd=tmp_path, env=os.environ | {"NO_COLOR": "1"})
    assert process.returncode == 0, process.stdout[-6000:]
