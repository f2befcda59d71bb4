"""Test that a named API key can neither access nor detect another key's resources."""

import hashlib
import re

import httpx
import pytest

from tests.support.media import write_static_clip
from tests.support.processes import (
    HTTP_TIMEOUT_SECONDS,
    WAIT_HEADERS,
    Cluster,
    parse_error_response,
    parse_json_lines,
    run_cli,
    unpack_test_bundle,
    wait_until,
)


def create_authenticated_client(cluster, key):
    """Return an HTTP client for `cluster` with the bearer token `key` that waits for each job to finish."""
    return httpx.Client(
        base_url=cluster.url,
        headers={"Authorization": f"Bearer {key}", **WAIT_HEADERS},
        timeout=HTTP_TIMEOUT_SECONDS,
    )


@pytest.fixture(scope="module")
def service_with_clients(tmp_path_factory, isolated_settings):
    """Yield a running service, then HTTP clients for its main key and for the named keys "ann" and "Bob"."""
    directory = tmp_path_factory.mktemp("keys")
    with Cluster(
        directory, model=unpack_test_bundle(directory), api_key="sesame", max_queue_depth=500
    ) as cluster:
        cluster.start_role("serve")
        keys = [
            run_cli("keys", "create", name, data_dir=cluster.data_directory).stdout.strip()
            for name in ("ann", "Bob")
        ]
        cluster.wait_until_ready()
        yield cluster, *(create_authenticated_client(cluster, key) for key in ("sesame", *keys))


def test_no_route_exposes_resources_of_another_key(service_with_clients, created_study, tmp_path):
    _, main_client, ann_client, bob_client = service_with_clients
    files = [("file", (path.name, path.read_bytes())) for path in created_study[0].glob("fillers/0*.png")]
    batch = ann_client.post("/v1/batches", files=files).json()
    wait_until(lambda: ann_client.get(f"/v1/batches/{batch['id']}").json()["status"] == "done")
    study_request = {"batch_id": batch["id"], "options": {"sessions": 1, "seconds": 0.2}}
    study = ann_client.post("/v1/studies", json=study_request).json()
    clip = write_static_clip(tmp_path / "a.mp4").read_bytes()
    job = ann_client.post("/v1/jobs", files={"file": clip}, headers={"Idempotency-Key": "k"}).json()
    path_parameters = {
        "job_id": job["id"],
        "row_id": job["id"],
        "batch_id": batch["id"],
        "study_id": study["id"],
    }
    path_parameters |= {"sha256": hashlib.sha256(files[0][1][1]).hexdigest(), "participant_id": "p"}
    routes = [
        (method, path.format(**path_parameters))
        for path, methods in main_client.get("/openapi.json").json()["paths"].items()
        if re.match(r"/v1/.*_id\}", path)
        for method in methods
    ]
    assert len(routes) >= 24
    for method, path in routes:
        assert parse_error_response(bob_client.request(method, path, params={"seconds": 0}, json={})) == (
            404,
            "not_found",
        ), path
    for response in (
        bob_client.post("/v1/studies", json=study_request),
        bob_client.post("/v1/compare", json={"jobs": [job["id"]] * 2}),
        bob_client.get("/v1/jobs", params={"batch_id": batch["id"]}),
        bob_client.get("/v1/uploads/k"),
    ):
        assert parse_error_response(response) == (404, "not_found")
    assert bob_client.delete("/v1/uploads/k").is_success and parse_error_response(
        bob_client.get("/metrics")
    ) == (
        403,
        "forbidden",
    )
    for path, resource in {"jobs": job, "library": job, "batches": batch, "studies": study}.items():
        assert [
            resource["id"] in client.get(f"/v1/{path}").text
            for client in (ann_client, main_client, bob_client)
        ] == [
            True,
            True,
            False,
        ]
    assert "upload" not in bob_client.get("/v1/library.csv").text and job["owner"] == batch["owner"] == "ann"
    revised_job = main_client.post(f"/v1/jobs/{job['id']}/revise", json={"caption": "a wall"}).json()
    assert ann_client.get(f"/v1/jobs/{revised_job['id']}").json()["status"] == "done"
    assert wait_until(lambda: ann_client.get(f"/v1/studies/{study['id']}").json()["status"] == "open")


def test_key_cannot_detect_or_use_video_of_another_key(service_with_clients, tmp_path):
    cluster, _, ann_client, bob_client = service_with_clients
    clip = write_static_clip(tmp_path / "a.mp4", 1).read_bytes()
    batch_request = {"items": [{"video": "a", "sha256": (sha256 := hashlib.sha256(clip).hexdigest())}]}
    ann_job = ann_client.post("/v1/jobs", files={"file": clip}).json()
    assert ann_client.post("/v1/batches", json=batch_request).json()["missing"] == []
    assert bob_client.post("/v1/batches", json=batch_request).json()["missing"] == [sha256]
    feature_files = cluster.list_files("features")
    bob_job = bob_client.post("/v1/jobs", files={"file": clip}).json()
    assert (
        bob_job["result"] == ann_job["result"]
        and len(cluster.list_files("features")) == len(feature_files) + 1
    )
    ann_client.delete(f"/v1/jobs/{ann_job['id']}")
    entry = bob_client.get(f"/v1/library/{bob_job['id']}").json()
    assert (
        entry["ranks"]["short_term"]["of"] == 1 and cluster.http.get(f"/{entry['video_url']}").content == clip
    )
    assert parse_error_response(cluster.http.get(f"/{entry['video_url']}".replace("=bob", "=ann"))) == (
        401,
        "unauthorized",
    )


def test_named_keys_disable_anonymous_access_are_hashed_and_can_be_replaced(start_api_without_worker):
    api = start_api_without_worker(max_queue_depth=1)

    def run_keys_command(*arguments):
        return run_cli("keys", *arguments, data_dir=api.data_directory)

    assert api.post_job(caption="before any key").status_code == 202
    key = run_keys_command("create", "ann").stdout.strip()
    ann_client, request_options = (
        create_authenticated_client(api, key),
        {"files": {"caption": (None, "a")}, "headers": {"Prefer": "wait=0"}},
    )
    assert (
        parse_error_response(api.anonymous_http.get("/v1/jobs"))
        == parse_error_response(create_authenticated_client(api, key[:-1]).get("/v1/jobs"))
        == (401, "unauthorized")
    )
    assert parse_error_response(api.anonymous_http.post("/v1/jobs", **request_options)) == (
        401,
        "unauthorized",
    )
    job = ann_client.post(
        "/v1/jobs", **request_options
    ).json()  # The queue limit applies to each key separately.
    assert parse_error_response(ann_client.post("/v1/jobs", **request_options)) == (429, "queue_full")
    assert not any(key[4:].encode() in data for data in api.read_files(".").values())
    assert (
        "There is a key named ann" in run_keys_command("create", "ANN").stderr
        and run_keys_command("create", "../x").returncode == 1
    )

    assert (
        run_keys_command("revoke", "ann").returncode == 0
        and run_keys_command("revoke", "nobody").returncode == 1
    )
    assert (
        parse_error_response(ann_client.get("/v1/jobs"))
        == parse_error_response(api.anonymous_http.get("/v1/jobs"))
        == (401, "unauthorized")
    )
    assert [
        (key_record["name"], bool(key_record["revoked_at"]))
        for key_record in parse_json_lines(run_keys_command("list", "--json").stdout)
    ] == [("ann", True)]
    replacement_client = create_authenticated_client(api, run_keys_command("create", "ann").stdout.strip())
    assert [key_record["id"] for key_record in replacement_client.get("/v1/jobs").json()["jobs"]] == [
        job["id"]
    ]
