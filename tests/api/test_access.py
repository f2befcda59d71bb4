"""Test that anonymous requests can access resources only by id, with or without proxy headers."""

import hashlib
import re

import pytest

from memorability import Client, MemorabilityError
from memorability_core.main_key import find_local_key
from tests.support.processes import Cluster, parse_error_response, run_cli
from tests.support.servers import FaultInjectionProxy

pytestmark = pytest.mark.main_path
UNAUTHORIZED = (401, "unauthorized")
CAPTION_FORM = {"caption": (None, "a private caption")}


def test_anonymous_request_can_only_submit_and_access_resources_by_id(start_api_without_worker):
    api = start_api_without_worker()
    job = api.anonymous_http.post(
        "/v1/jobs", files={"file": b"bytes"}, headers={"Idempotency-Key": "1"}
    ).json()
    batch = api.anonymous_http.post("/v1/batches", files={"file": b"other bytes"}).json()
    for path in (
        f"jobs/{job['id']}",
        f"jobs/{job['id']}/video",
        f"batches/{batch['id']}/results.csv",
        "models",
    ):
        assert api.anonymous_http.get(f"/v1/{path}").is_success
    path_parameters = {"row_id": job["id"], "study_id": "0" * 46, "key": "1", "participant_id": "p"}
    protected_routes = {
        (method, path.format(**path_parameters))
        for path, methods in api.anonymous_http.get("/openapi.json").json()["paths"].items()
        if not re.match(r"/v1/(jobs|batches)/\{|/v1/models|/play/|/healthz|/readyz", path)
        for method in methods
    } - {("post", f"/v1/{name}") for name in ("jobs", "batches", "compare")}
    assert len(protected_routes) >= 19
    for method, path in protected_routes:
        assert parse_error_response(api.anonymous_http.request(method, path)) == UNAUTHORIZED, path
    assert api.http.get("/v1/uploads/1").json()["id"] == job["id"]
    assert (
        parse_error_response(
            api.anonymous_http.get(f"/v1/jobs/{job['id']}", headers={"Authorization": "Bearer x"})
        )
        == UNAUTHORIZED
    )
    assert api.anonymous_http.delete(f"/v1/jobs/{job['id']}").status_code == 204


def test_hash_and_idempotency_key_do_not_expose_jobs_of_another_owner(start_api_without_worker):
    api, headers = start_api_without_worker(), {"Idempotency-Key": "order-1"}
    api.http.post("/v1/jobs", files={"file": b"private"})
    batch_request = {"items": [{"video": "a", "sha256": (sha256 := hashlib.sha256(b"private").hexdigest())}]}
    assert api.anonymous_http.post("/v1/batches", json=batch_request).json()["missing"] == [sha256]
    assert len(api.list_files("jobs")) == 1
    assert api.http.post("/v1/batches", json=batch_request).json()["missing"] == []
    authenticated_job_id, anonymous_job_id, retried_job_id = (
        http.post("/v1/jobs", files=CAPTION_FORM, headers=headers).json()["id"]
        for http in (api.http, api.anonymous_http, api.anonymous_http)
    )
    assert authenticated_job_id != anonymous_job_id == retried_job_id


def test_request_with_proxy_header_always_requires_api_key(start_api_without_worker):
    api = start_api_without_worker()
    job_url = api.anonymous_http.post("/v1/jobs", files=CAPTION_FORM).headers["location"]
    for header_name in (
        "X-Forwarded-For",
        "X-Forwarded-Proto",
        "Forwarded",
        "X-Real-IP",
        "Via",
        "CF-Connecting-IP",
    ):
        assert (
            parse_error_response(api.anonymous_http.get(job_url, headers={header_name: "x"})) == UNAUTHORIZED
        )
        assert api.http.get(job_url, headers={header_name: "x"}).is_success


def test_client_and_cli_discover_local_key_only_while_service_runs(tmp_path):
    with Cluster(tmp_path) as cluster:
        client = Client(cluster.url)  # Before the service starts.
        cluster.start_redis()
        cluster.start_api_in_process()
        with client, FaultInjectionProxy(cluster.url) as proxy, Client(proxy.url) as proxied_client:
            job = client.submit(caption="a dog")
            assert [listed_job.id for listed_job in client.jobs()] == [job.id]
            with pytest.raises(MemorabilityError, match="Send a valid API key"):
                next(proxied_client.jobs())
        assert "no study yet" in run_cli("study", "status", "--url", cluster.url).stderr
        assert find_local_key(cluster.port) == cluster.key
    assert find_local_key(cluster.port) is None


def test_repeated_query_parameter_is_rejected(start_api_without_worker):
    response = start_api_without_worker().http.get("/v1/jobs?status=done&status=failed")
    assert (
        parse_error_response(response) == (400, "invalid_request")
        and "'status' was given 2 times" in response.text
    )
