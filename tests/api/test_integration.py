"""Test idempotent retries, metadata, list filters, model versions and the generated OpenAPI client."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorability import Client
from memorability_api import pages
from memorability_api.job_answers import wait_seconds
from memorability_core.http_bodies import BatchItem, BatchRequest
from memorability_core.store import FileSystemStore
from tests.support.media import write_static_clip
from tests.support.processes import (
    find_free_port,
    parse_error_response,
    parse_json_lines,
    run_cli,
    run_cli_process,
    run_process,
    unpack_test_bundle,
)
from tests.support.servers import FaultInjectionProxy

CLIENT_GENERATOR_REQUIREMENT = "openapi-python-client==0.29.1"


def test_every_post_accepts_idempotency_key_and_retry_creates_no_duplicate(
    start_api_without_worker, tmp_path
):
    api, clip = start_api_without_worker(max_queue_depth=5), write_static_clip(tmp_path / "a.mp4")
    for path, methods in api.http.get("/openapi.json").json()["paths"].items():
        assert "Idempotency-Key" in json.dumps(methods.get("post", "Idempotency-Key")), path
    job_url = api.post_job(clip).headers["location"]
    post_requests = [
        ("/v1/batches", {"json": {"items": [{"video": "a", "caption": "a dog"}]}}),
        ("/v1/batches", {"files": {"file": ("a", b"bytes")}}),
        (f"{job_url}/revise", {"json": {"caption": "a wall"}}),
        (f"{job_url}/heatmap?seconds=0", {}),
        *[("/v1/jobs", {"files": {"caption": (None, "a cat")}})] * 2,
    ]

    def send_post(request_index, idempotency_key):
        return api.http.post(
            post_requests[request_index][0],
            **post_requests[request_index][1],
            headers={"Idempotency-Key": str(idempotency_key)},
        )

    with ThreadPoolExecutor(3) as executor:
        ids_per_request = [
            {response.json()["id"] for response in executor.map(send_post, [index] * 3, [index] * 3)}
            for index in range(6)
        ]
    assert [len(ids) for ids in ids_per_request] == [1] * 6 and len(api.list_files("jobs")) == 7
    assert (
        parse_error_response(send_post(4, "new")) == (429, "queue_full")
        and {send_post(4, 4).json()["id"]} == ids_per_request[4]
    )
    assert (
        parse_error_response(send_post(0, 1))
        == parse_error_response(send_post(2, 3))
        == (422, "idempotency_key_reused")
    )


def test_client_creates_no_duplicates_when_responses_are_lost(start_api_without_worker):
    api, dropped_paths = start_api_without_worker(), []
    with FaultInjectionProxy(api.url) as proxy, Client(proxy.url, api.key) as client:
        proxy.should_drop_response = lambda method, path: (
            path not in dropped_paths and not dropped_paths.append(path)
        )
        job = client.submit(caption="a dog", metadata={"cut": [1, "é"]})
        batch = client.create_batch(BatchRequest(items=[BatchItem(video="a", caption="a cat")]))
        assert (
            proxy.received_requests.count(("POST", "/v1/jobs"))
            == proxy.received_requests.count(("POST", "/v1/batches"))
            == 2
        )
        assert (
            [summary.metadata for summary in client.jobs()] == [{}, {"cut": [1, "é"]}] == [{}, job.metadata]
        )
        assert [summary.id for summary in client.batches()] == [batch.id]


def test_list_routes_apply_filters_and_reject_invalid_ones(start_api_without_worker):
    api = start_api_without_worker()
    job_ids = [
        api.post_job(
            caption=f"take {index}",
            model=["default", "fast"][index % 2],
            metadata=json.dumps({"n": index // 2, "at": "a:b"}),
        ).json()["id"]
        for index in range(6)
    ]
    items = [{"video": "a", "caption": "a", "metadata": {"n": 9}}]
    running_batch_id, cancelled_batch_id = (
        api.http.post("/v1/batches", json={"items": items, "metadata": {"n": index}}).json()["id"]
        for index in range(2)
    )
    uploading_batch_id = api.http.post(
        "/v1/batches", json={"items": [{"video": "a", "sha256": "0" * 64}]}
    ).json()["id"]
    for resource_path in (f"jobs/{job_ids[1]}", f"jobs/{job_ids[4]}", f"batches/{cancelled_batch_id}"):
        api.http.post(f"/v1/{resource_path}/cancel")
    with Client(api.url) as client:

        def list_job_labels(**filters):
            """Return, for each job that matches `filters`, its index in `job_ids` or else its batch id."""
            return [
                job_ids.index(job.id) if job.id in job_ids else job.batch_id
                for job in client.jobs(limit=2, **filters)
            ]

        assert list_job_labels() == [
            cancelled_batch_id,
            running_batch_id,
            5,
            4,
            3,
            2,
            1,
            0,
        ] and list_job_labels(status="cancelled") == [
            cancelled_batch_id,
            4,
            1,
        ]
        assert list_job_labels(status="failed") == list_job_labels(
            status="running"
        ) == [] and list_job_labels(status="queued", model="fast") == [5, 3]
        assert list_job_labels(metadata="n:1") == [3, 2] and len(list_job_labels(metadata="at:a:b")) == 6
        assert list_job_labels(batch_id=running_batch_id, metadata="n:9") == [running_batch_id]
        assert list_job_labels(model_id=api.get_job(job_ids[1])["model_id"]) == [5, 3, 1]
        for status, batch_id in {
            "uploading": uploading_batch_id,
            "running": running_batch_id,
            "done": cancelled_batch_id,
        }.items():
            assert [batch.id for batch in client.batches(status=status)] == [batch_id]
        assert [batch.id for batch in client.batches(metadata="n:1", limit=1)] == [cancelled_batch_id]
    for query in ("jobs?state=failed", "jobs?status=broken", "batches?status=failed", "jobs?metadata=n"):
        assert parse_error_response(api.http.get(f"/v1/{query}")) == (400, "invalid_request")
    for metadata in ("[]", "{", '{"a": 1e999}', json.dumps({"a": "x" * 4096}), '{"a":' * 11 + "1" + "}" * 11):
        assert parse_error_response(api.post_job(caption="a", metadata=metadata)) == (400, "invalid_request")


@given(st.lists(st.booleans(), max_size=40), st.integers(1, 8))
def test_pagination_returns_each_match_once_for_any_filter(tmp_path_factory, matches, limit):
    store, collected_ids, start_index = FileSystemStore(tmp_path_factory.getbasetemp() / "pages"), [], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "MOST_EXAMINED", 5)
        while True:
            list_entries = ((str(index), "open") for index in range(start_index, len(matches)))
            page, cursor = pages._fill(
                store, list_entries, lambda entry: matches[int(entry[0])] and entry[0], limit
            )
            collected_ids += page
            assert len(page) <= limit
            if cursor is None:
                break
            start_index = int(cursor) + 1
    assert collected_ids == [str(index) for index, is_match in enumerate(matches) if is_match]


def test_two_model_versions_are_served_together_and_batch_supports_timelines(cluster, tmp_path):
    shutil.copytree(old_bundle_path := unpack_test_bundle(tmp_path), new_bundle_path := tmp_path / "new")
    manifest = json.loads((new_bundle_path / "manifest.json").read_text())
    (new_bundle_path / "manifest.json").write_text(json.dumps(manifest | {"description": "A later one."}))
    cluster.start_role("serve", model=f"{new_bundle_path},{old_bundle_path}")
    new_model, old_model = cluster.http.get("/v1/models").json()
    assert new_model["name"] == old_model["name"] and new_model["id"] != old_model["id"]
    for model_fields, model in (
        ({"model": new_model["name"]}, new_model),
        ({"model_id": old_model["id"]}, old_model),
    ):
        assert cluster.run_job(caption="a dog", **model_fields)["result"]["model_id"] == model["id"]
    assert parse_error_response(cluster.post_job(caption="a", model="fast", model_id=new_model["id"])) == (
        400,
        "unknown_model",
    )
    output_arguments = ["--out", tmp_path / "out.jsonl", "--timeline-out", tmp_path / "windows.csv"]
    process = run_cli(
        "submit",
        write_static_clip(tmp_path / "a.mp4"),
        "--url",
        cluster.url,
        "--model",
        old_model["id"],
        *output_arguments,
    )
    (line,) = parse_json_lines((tmp_path / "out.jsonl").read_text())
    assert process.returncode == 0 and line["model_id"] == old_model["id"] and len(line["timeline"]) == 1
    assert len((tmp_path / "windows.csv").read_text().splitlines()) == 2

    second_serve = run_cli_process("serve", **cluster.settings | {"port": find_free_port()})
    assert second_serve.returncode == 1 and "Another `serve`" in second_serve.stderr


@pytest.mark.parametrize(
    ("prefer", "seconds"),
    {
        'wait="60"': 60,
        "respond-async, WAIT = 7": 7,
        "wait=99999999999999": 300,
        "wait=x": 0,
        "no-wait=5": 0,
        "": 0,
    }.items(),
)
def test_prefer_wait_header_is_parsed_per_rfc_7240(prefer, seconds):
    assert wait_seconds(prefer) == seconds


GENERATED_CLIENT_SCRIPT = """
import hashlib, importlib, io, pkgutil, sys
import generated
from generated import AuthenticatedClient, models
from generated.api.batches import create_batch, get_batch, get_csv, put_video
from generated.api.jobs import get_job, get_video, list_jobs, submit_job
from generated.types import File

for module in pkgutil.walk_packages(generated.__path__, "generated."):
    importlib.import_module(module.name)
client = AuthenticatedClient(sys.argv[1], sys.argv[3], raise_on_unexpected_status=True)
clip = open(sys.argv[2], "rb").read()
form = models.JobForm(file=File(io.BytesIO(clip), "a.mp4"), metadata='{"a": 1}', timeline=True)
job = submit_job.sync(client=client, body=form, idempotency_key="generated")
job = get_job.sync(job.id, client=client, prefer="wait=300")
assert 0 < job.result.short_term < 1 and job.result.timeline and job.metadata["a"] == 1
assert list_jobs.sync(client=client, limit=1).jobs[0].id == job.id
assert get_video.sync_detailed(job.id, client=client).content == clip
assert get_job.sync("0" * 46, client=client).error.code == "not_found"
sha256 = hashlib.sha256(b"text").hexdigest()
batch = create_batch.sync(client=client, body=models.BatchRequest([models.BatchItem("a", sha256)]))
put_video.sync_detailed(batch.id, sha256, client=client, body=File(io.BytesIO(b"text")))
assert not get_batch.sync(batch.id, client=client).missing
assert get_csv.sync(batch.id, client=client).startswith("video,")
"""


def test_generated_openapi_client_has_every_route_and_works(service, tmp_path):
    """Use a separate virtual environment, because the generator requires an older httpx than the project."""
    bin_directory, environment = tmp_path / "venv" / "bin", os.environ | {"PIP_CONSTRAINT": ""}
    (tmp_path / "openapi.json").write_bytes(service.http.get("/openapi.json").content)
    options = ["--path=openapi.json", "--meta=none", "--output-path=generated", "--fail-on-warning"]
    for command in (
        [sys.executable, "-m", "venv", "--without-pip", bin_directory.parent],
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            bin_directory / "python",
            "install",
            "--no-compile",
            CLIENT_GENERATOR_REQUIREMENT,
        ],
        [bin_directory / "openapi-python-client", "generate", *options],
        [
            bin_directory / "python",
            "-c",
            GENERATED_CLIENT_SCRIPT,
            service.url,
            write_static_clip(tmp_path / "a.mp4", 500),
            service.key,
        ],
    ):
        process = run_process(
            command, cwd=tmp_path, env=environment | {"PATH": f"{bin_directory}:{os.defpath}"}
        )
        assert process.returncode == 0, process.stdout + process.stderr
