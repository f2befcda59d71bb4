"""Test that deleted and rejected data is removed from the store, and that stored data is private."""

import base64
import hashlib
import shutil

import httpx
import pytest

from memorability import Client
from memorability_core.errors import MemorabilityError
from memorability_core.jobs.broker import Broker
from memorability_core.settings import Settings
from memorability_core.store import FileSystemStore
from tests.conftest import STORED_FORMATS_DIRECTORY
from tests.support.media import write_static_clip
from tests.support.processes import (
    JOB_STORE_PREFIXES,
    parse_error_response,
    run_cli,
    unpack_test_bundle,
    wait_until,
)


def find_files_containing(cluster, *texts):
    """Return the names of the job files of `cluster` whose name or content contains any of `texts`."""
    return [
        name
        for name, data in cluster.read_files(*JOB_STORE_PREFIXES).items()
        if any(text.encode() in name.encode() + data for text in texts)
    ]


@pytest.mark.parametrize("http_version", ["1.0", "1.1"])
def test_anonymous_request_via_proxy_without_forwarding_headers_cannot_enumerate_data(
    start_api_without_worker, start_reverse_proxy, study_id, http_version
):
    api = start_api_without_worker()
    headers = {"Idempotency-Key": "1"}
    job = api.anonymous_http.post(
        "/v1/jobs", files={"caption": (None, "a private caption")}, headers=headers
    ).json()
    with httpx.Client(base_url=start_reverse_proxy(api.url, "/", http_version)) as proxy:
        paths = [
            "jobs",
            "batches",
            "library",
            "library.csv",
            "uploads/1",
            "studies",
            f"studies/{study_id}/report",
        ]
        for path in (*(f"/v1/{path}" for path in paths), "/metrics"):
            response = proxy.get(path)
            assert (
                parse_error_response(response) == (401, "unauthorized")
                and "MEMORABILITY_API_KEY" in response.text
            )
            assert proxy.get(path, headers=api.http.headers).is_success
        for path in ("uploads/1", f"studies/{study_id}"):
            assert parse_error_response(proxy.delete(f"/v1/{path}")) == (401, "unauthorized")
        assert proxy.get(f"/v1/jobs/{job['id']}").status_code == {"1.0": 401, "1.1": 200}[http_version]
    assert api.http.get("/v1/jobs").json()["jobs"][0]["id"] == job["id"]


def test_report_embeds_video_only_with_embed_videos_flag(tmp_path):
    clip, model = write_static_clip(tmp_path / "a.mp4"), unpack_test_bundle(tmp_path)
    for flags in ([], ["--embed-videos"]):
        assert run_cli("score", clip, "--report", tmp_path / "a.html", *flags, model=model).returncode == 0
        assert (base64.b64encode(clip.read_bytes()) in (tmp_path / "a.html").read_bytes()) == bool(flags)


def test_authenticated_client_works_behind_proxy_and_cross_site_request_is_forbidden(
    start_api_without_worker, start_reverse_proxy
):
    proxy_url = start_reverse_proxy(start_api_without_worker(api_key="sesame").url, "/prefix/")
    with Client(proxy_url, "sesame") as client:
        assert client.job(client.submit(caption="a wall").id).status == "queued"
    assert parse_error_response(httpx.get(f"{proxy_url}v1/jobs")) == (401, "unauthorized")
    cross_site_headers = {"Authorization": "Bearer sesame", "Sec-Fetch-Site": "cross-site"}
    assert parse_error_response(httpx.get(f"{proxy_url}v1/jobs", headers=cross_site_headers)) == (
        403,
        "forbidden",
    )


def test_deleting_job_removes_its_data_from_batch(start_api_without_worker):
    api = start_api_without_worker()
    files = [("file", (name, name.encode() * 2)) for name in ("merger.mp4", "other.mp4")]
    batch_url = api.http.post(
        "/v1/batches", files=[*files, ("captions", ("c", "merger.mp4\tthe signing"))]
    ).headers["location"]
    assert "merger" in api.http.get(f"{batch_url}/results.csv").text
    (job,) = (job for job in api.http.get("/v1/jobs").json()["jobs"] if job["caption"])
    assert api.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
    assert not find_files_containing(api, "merger", "signing", hashlib.sha256(b"merger.mp4" * 2).hexdigest())
    rows = [row.split(",") for row in api.http.get(f"{batch_url}/results.csv").text.splitlines()[1:]]
    assert [(row[0], row[-2]) for row in rows] == [("", "cancelled"), ("other.mp4", "not_finished")]
    assert [api.http.get(batch_url).json()[field] for field in ("total", "cancelled", "missing")] == [
        2,
        1,
        [],
    ]


def test_video_name_of_deleted_job_is_erased_at_next_startup(start_api_without_worker, cluster):
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "format-1.zip", cluster.data_directory)
    (marker_path,) = cluster.data_directory.glob("batches/*/*.done")
    marker_path.with_suffix(".deleted").touch()
    assert not find_files_containing(cluster, '"video":""')
    start_api_without_worker()
    assert wait_until(lambda: (marker_path.parent / "items" / "0").read_bytes().count(b'"video":""') == 1, 20)
    assert b'"video"' not in marker_path.parent.with_suffix(".json").read_bytes()


def test_retained_features_contain_no_images_of_deleted_job(service, tmp_path):
    clip = write_static_clip(tmp_path / "a.mp4", 400)
    assert (
        run_cli("extract", clip, "--features", "aesthetic", data_dir=service.data_directory).returncode == 0
    )
    feature_directory = service.data_directory / "features" / hashlib.sha256(clip.read_bytes()).hexdigest()
    job = service.run_job(clip, timeline=True, heatmap=0)
    assert sum(b"data:image" in path.read_bytes() for path in feature_directory.iterdir()) == 2
    service.http.delete(f"/v1/jobs/{job['id']}")
    remaining_names = sorted(path.name.partition("@")[0] for path in feature_directory.iterdir())
    assert remaining_names == ["aesthetic", "keep", "siglip2"]
    assert not any(b"data:image" in path.read_bytes() for path in feature_directory.iterdir())


def test_rejected_upload_is_not_stored(service, tmp_path):
    (tmp_path / "a.mp4").write_text(secret := "a payroll, sent by mistake")
    job = service.run_job(tmp_path / "a.mp4")
    duplicate_batch_url = service.http.post(
        "/v1/batches", files=[("file", (f"{index}.mp4", secret)) for index in range(12)]
    ).headers["location"]
    assert job["error"]["code"] == "not_a_video" and wait_until(
        lambda: service.http.get(duplicate_batch_url).json()["failed"] == 12
    )
    service.wait_for_background_writes()
    assert not find_files_containing(service, secret) and service.get_job(job["id"])["error"] == job["error"]
    assert parse_error_response(service.http.get(f"/v1/jobs/{job['id']}/video")) == (404, "not_found")


def test_batch_deleted_during_upload_leaves_no_files(start_api_without_worker):
    api, content = start_api_without_worker(), bytes(200_000)
    sha256 = hashlib.sha256(content).hexdigest()
    batch_url = api.http.post("/v1/batches", json={"items": [{"video": "a", "sha256": sha256}]}).headers[
        "location"
    ]

    def generate_body():
        yield content[:100_000]
        wait_until(lambda: api.list_files("incoming"))
        assert api.anonymous_http.delete(batch_url).status_code == 204
        yield content[100_000:]

    assert parse_error_response(api.http.put(f"{batch_url}/videos/{sha256}", content=generate_body())) == (
        404,
        "not_found",
    )
    assert not api.list_files(*JOB_STORE_PREFIXES)


def test_job_with_missing_batch_record_expires(start_api_without_worker):
    api = start_api_without_worker(retention_days=1 / 86400)
    batch_url = api.http.post("/v1/batches", files={"file": ("a", b"bytes")}).headers["location"]
    (job,) = api.http.get("/v1/jobs").json()["jobs"]
    (api.data_directory / f"{batch_url.removeprefix('/v1/')}.json").unlink()
    api.http.post(f"/v1/jobs/{job['id']}/cancel")
    assert wait_until(lambda: not api.list_files("videos", "jobs"), 20)


def test_stored_files_are_private_in_world_readable_directory(tmp_path):
    (tmp_path / "jobs").mkdir()
    for directory in (tmp_path, tmp_path / "jobs"):
        directory.chmod(0o755)
    store = FileSystemStore(tmp_path)
    store.put("features/a/b", b"")
    with store.create_temporary_file() as temporary_path:
        store.put_file("videos/v", temporary_path)
        paths = list(tmp_path.rglob("*"))
        assert len(paths) == 8 and not [path for path in paths if path.stat().st_mode & 0o077]
    assert tmp_path.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    "password", ["hunter/two", "hunter#two", "hunter?two", "4711/two", "4711#two", "[hunter]two"]
)
def test_error_and_settings_repr_do_not_leak_redis_password(password):
    url = f"redis://:{password}@127.0.0.1:1/0"
    with pytest.raises(MemorabilityError, match="%2F") as exception_info:
        Broker(Settings(redis_url=url))
    visible_text = (
        exception_info.value.message + repr(exception_info.value.__context__) + repr(Settings(redis_url=url))
    )
    assert not any(part in visible_text for part in ("hunter", "4711", "two"))
    broker = Broker(Settings(redis_url="redis://:hunter%2Ftwo@127.0.0.1:1/0"))
    assert broker.link.redis.connection_pool.connection_kwargs["password"] == "hunter/two"
