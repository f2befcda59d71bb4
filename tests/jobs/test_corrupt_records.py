"""Tests that a corrupt or missing stored object fails at most one job, and that the log names it."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorability_core.feature_store import read_features
from memorability_core.features import FeatureMetadata, Features
from memorability_core.store import FileSystemStore
from tests.conftest import STORED_FORMATS_DIRECTORY
from tests.support.media import write_static_clip
from tests.support.processes import (
    JOB_STORE_PREFIXES,
    find_free_port,
    parse_error_response,
    parse_json_lines,
    run_cli,
    unpack_test_bundle,
    wait_until,
)
from tests.support.synthetic_datasets import create_synthetic_dataset


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def zero_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-300] + bytes(300))


def set_newer_format_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))


@pytest.fixture
def api(start_api_without_worker, cluster):
    cluster.settings["model"] = unpack_test_bundle(cluster.directory)
    return start_api_without_worker()


def start_worker_and_scorer(cluster):
    return cluster.start_role("worker"), cluster.start_role("scorer")


def test_unreadable_outcome_fails_only_its_job_until_restored(api, tmp_path):
    start_worker_and_scorer(api)
    clips = [write_static_clip(tmp_path / f"{n}.mp4", n) for n in range(3)]
    batch_url = api.http.post(
        "/v1/batches", files=[("file", (p.name, p.read_bytes())) for p in clips]
    ).headers["location"]
    api.wait_for_background_writes()
    outcome_paths = sorted((api.data_directory / "outcomes").iterdir())
    original_bytes = outcome_paths[0].read_bytes()
    truncate_file(outcome_paths[0])
    set_newer_format_version(outcome_paths[1])

    def list_job_statuses(**query):
        return [job["status"] for job in api.http.get("/v1/jobs", params=query).json()["jobs"]]

    rows = api.http.get(f"{batch_url}/results.csv").text.splitlines()[1:]
    assert "damaged_record" in rows[0] and "newer_format" in rows[1] and rows[2].endswith(",,")
    assert list_job_statuses() == ["done", "failed", "failed"]
    assert list_job_statuses(status="done") == ["done"]
    assert api.http.get(batch_url).json()["failed"] == 2 and api.http.get("/v1/library").json()["total"] == 3
    assert api.get_job(outcome_paths[0].stem)["error"]["code"] == "damaged_record"
    assert (
        all(api.read_log().count(f"outcomes/{path.name}") == 1 for path in outcome_paths[:2])
        and "Traceback" not in api.read_log()
    )
    resubmitted_job = api.run_job(clips[0])
    assert resubmitted_job["status"] == "done"
    outcome_paths[0].write_bytes(original_bytes)
    assert (
        list_job_statuses() == ["done", "done", "failed", "done"]
        and api.http.get(batch_url).json()["failed"] == 1
    )
    for url in (batch_url, f"/v1/jobs/{resubmitted_job['id']}"):
        api.http.delete(url)
    assert wait_until(lambda: not api.list_files(*JOB_STORE_PREFIXES), 20)


def test_recovery_and_retention_skip_unreadable_records(api, tmp_path):
    job_ids = [api.post_job(write_static_clip(tmp_path / f"{n}.mp4", n)).json()["id"] for n in range(5)]
    video_hashes = [
        json.loads((api.data_directory / f"jobs/{job_id}.json").read_text())["inputs"]["sha256"]
        for job_id in job_ids
    ]
    batch_id = api.http.post("/v1/batches", json={"items": [{"video": "a", "sha256": "0" * 64}]}).json()["id"]
    set_newer_format_version(api.data_directory / "pending" / job_ids[0])
    truncate_file(api.data_directory / "jobs" / f"{job_ids[1]}.json")
    (api.data_directory / "videos" / video_hashes[2]).unlink()
    unreadable_keys = [
        f"pending/{'0' * 46}",
        f"tries/{job_ids[3]}",
        f"studies/{'0' * 46}.json",
        f"orders/{'0' * 46}",
    ]
    for key in (*unreadable_keys, f"batches/{batch_id}.json"):
        (api.data_directory / key).parent.mkdir(exist_ok=True)
        (api.data_directory / key).write_text('{"format_version": 99}')
    api.redis.flushall()
    start_worker_and_scorer(api)
    error_codes = [api.wait_for_job(job_id).get("error", {}).get("code") for job_id in job_ids]
    assert error_codes == [None, "damaged_record", "lost_video", None, None]
    assert api.http.get("/v1/studies").json() == api.http.get("/v1/batches").json()["batches"] == []
    assert api.run_job(tmp_path / "2.mp4")["status"] == "done"

    api.start_role("api", port=find_free_port(), retention_days=1 / 86400)
    assert wait_until(lambda: not api.list_files("jobs"), 30) and all(
        key in api.read_log() for key in unreadable_keys
    )
    assert parse_error_response(api.http.get(f"/v1/batches/{batch_id}")) == (500, "newer_format")
    assert api.http.delete(f"/v1/batches/{batch_id}").is_success and not api.list_files("batches")


@pytest.mark.parametrize("corrupt_file", [truncate_file, zero_last_bytes])
def test_startup_repairs_bundle_and_job_lists_but_rejects_newer_store(cluster, corrupt_file):
    (api := cluster).settings["model"] = unpack_test_bundle(cluster.directory)
    api.start_redis()
    process = api.start_role("api")
    job_id = api.post_job(caption="a dog").json()["id"]
    api.stop_process(process)
    set_newer_format_version(api.data_directory / "layout.json")
    assert "by a newer memorability" in run_cli("api", **api.settings).stderr
    truncate_file(api.data_directory / "layout.json")
    corrupt_file(*api.data_directory.glob("bundles/*/heads.safetensors"))
    shutil.rmtree(api.data_directory / "lists")
    api.start_role("api")
    assert [job["id"] for job in api.http.get("/v1/jobs").json()["jobs"]] == [job_id]
    start_worker_and_scorer(api)
    assert api.wait_for_job(job_id)["status"] == "done"


def test_corrupt_features_are_recomputed_by_cli_and_service(api, tmp_path):
    clip = create_synthetic_dataset(tmp_path / "set", 1) / "clip0.mp4"

    def score_with_cli():
        return parse_json_lines(
            run_cli("score", clip, "--json", data_dir=api.data_directory, model=api.settings["model"]).stdout
        )

    (expected_result,) = score_with_cli()
    (feature_path,) = (api.data_directory / name for name in api.list_files("features"))
    for corrupt_file in (truncate_file, zero_last_bytes):
        corrupt_file(feature_path)
        assert score_with_cli() == [expected_result]
    start_worker_and_scorer(api)
    for corrupt_file in (lambda path: path.write_bytes(b""), zero_last_bytes):
        corrupt_file(feature_path)
        log_count = api.read_log().count(feature_path.name)
        job = api.run_job(clip)
        assert job["result"] == expected_result and api.read_log().count(feature_path.name) == log_count + 1
        # Prevent reuse of this result by the next job.
        (api.data_directory / "outcomes" / f"{job['id']}.json").unlink()


@given(st.data())
def test_single_byte_corruption_is_detected_or_leaves_features_unchanged(tmp_path_factory, data):
    rows = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
    features = Features({"main": rows[0], "late": rows[1]}, FeatureMetadata(duration_seconds=7.25))
    content, store = bytearray(features.to_bytes()), FileSystemStore(tmp_path_factory.getbasetemp() / "bytes")
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    store.put("features/a/b", bytes(content))
    loaded_features = read_features(store, "features/a/b")
    assert loaded_features is None or (
        loaded_features.description == features.description
        and all(np.array_equal(loaded_features.parts[name], part) for name, part in features.parts.items())
    )


def test_trailing_zeros_are_detected_in_feature_file_without_checksum(tmp_path):
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "format-3.zip", tmp_path)
    path = next(tmp_path.glob("features/*/*"))
    store, key = FileSystemStore(tmp_path), str(path.relative_to(tmp_path))
    assert read_features(store, key)
    zero_last_bytes(path)
    assert read_features(store, key) is None and not path.exists()


def test_corrupt_stored_video_produces_no_features_and_upload_replaces_it(api, tmp_path):
    clip = write_static_clip(tmp_path / "a.mp4")
    job_id = api.post_job(clip).json()["id"]
    zero_last_bytes(*(api.data_directory / "videos").iterdir())
    start_worker_and_scorer(api)
    assert api.wait_for_job(job_id)["error"]["code"] == "lost_video" and not api.list_files("features")
    assert api.run_job(clip)["status"] == "done"


def test_corrupt_participant_record_is_omitted_from_export_and_logged(api):
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "studies" / "format-2.zip", api.data_directory)
    (study,) = api.http.get("/v1/studies").json()

    def get_exported_participants():
        rows = api.http.get(f"/v1/studies/{study['id']}/trials.csv").text.splitlines()[1:]
        return {row.partition(",")[0] for row in rows}

    original_participants = get_exported_participants()
    truncate_file(path := next(api.data_directory.glob("studies/*/participants/*")))
    assert (
        len(original_participants - get_exported_participants()) == 1 < len(original_participants)
        and path.name in api.read_log()
    )
