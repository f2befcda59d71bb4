"""Backward compatibility of stored formats. Each archive is a data directory that the service wrote."""

import json
import re
import shutil

import pytest

from memorability.local.session import Session
from memorability_core.bundles import BundleFiles
from memorability_core.features import Features
from memorability_core.files.inputs import LocalInput
from memorability_core.hashing import hash_file
from memorability_core.results import Result
from memorability_core.settings import Settings
from memorability_core.store import FileSystemStore
from memorability_scorer.bundle import load_bundle
from memorability_scorer.scoring import build_result
from memorability_worker.local import LocalWorker
from tests.conftest import STORED_FORMATS_DIRECTORY
from tests.support.processes import JOB_STORE_PREFIXES
from tests.support.simulated_participants import SimulatedParticipant


@pytest.mark.parametrize("archive", sorted(STORED_FORMATS_DIRECTORY.glob("*.zip")), ids=lambda p: p.stem)
@pytest.mark.main_path
def test_archived_results_are_served_and_archived_bundle_reproduces_scores(
    archive, cluster, start_api_without_worker, session
):
    shutil.unpack_archive(archive, cluster.data_directory)
    start_api_without_worker()
    *batch_jobs, single_job = (
        cluster.get_job(job["id"]) for job in cluster.http.get("/v1/jobs").json()["jobs"]
    )
    batch = cluster.http.get(f"/v1/batches/{batch_jobs[0]['batch_id']}").json()
    assert (batch["done"], batch["failed"], single_job["status"]) == (1, 1, "done")
    entry = cluster.http.get("/v1/library").json()["entries"][-1]
    assert entry["job"]["result"]["short_term"] == single_job["result"]["short_term"]
    assert cluster.http.get(f"/{entry['thumbnail_url']}").headers["content-type"] == "image/jpeg"

    store, stored_result = (
        FileSystemStore(cluster.data_directory),
        Result.model_validate(single_job["result"]),
    )
    bundle = load_bundle(BundleFiles.from_store(store, stored_result.model_id))
    (cluster.directory / "video").write_bytes(cluster.http.get(f"/v1/jobs/{single_job['id']}/video").content)
    local_input = LocalInput(stored_result.video, cluster.directory / "video", single_job["caption"])
    prefix = f"features/{hash_file(local_input.path)}"
    stored_features = {
        "timeline" if "@timeline" in name else "whole": {
            "aesthetic": Features.from_bytes(store.get(f"{prefix}/{name}"))
        }
        for name in store.list_names(prefix)
    }
    for result in (
        build_result(local_input.name, stored_features, local_input.caption, bundle),
        session.score_input(local_input, bundle, True),
    ):
        assert result.short_term == pytest.approx(stored_result.short_term, abs=1e-3)
        assert result.timeline[0].long_term == pytest.approx(stored_result.timeline[0].long_term, abs=1e-3)

    cluster.http.delete(f"/v1/jobs/{single_job['id']}")
    cluster.http.delete(f"/v1/batches/{batch['id']}")
    assert not cluster.list_files(*JOB_STORE_PREFIXES)


@pytest.mark.parametrize(
    "archive", sorted(STORED_FORMATS_DIRECTORY.glob("studies/*.zip")), ids=lambda p: p.stem
)
def test_archived_study_has_identical_exports_and_accepts_answers(archive, cluster, start_api_without_worker):
    """The participants are simulated. The archive has their latest answers and the exports, but no clips."""
    shutil.unpack_archive(archive, cluster.data_directory)
    (study,) = start_api_without_worker().http.get("/v1/studies").json()
    for name in ("trials.csv", "labels.csv"):
        assert (
            cluster.http.get(f"/v1/studies/{study['id']}/{name}").content
            == (cluster.data_directory / name).read_bytes()
        )
    player = SimulatedParticipant(cluster.http, study["id"], "midway")
    assert (
        player.fetch_view()["next"],
        player.fetch_view()["end"],
        player.submit_answer(20, "void").status_code,
    ) == (
        20,
        45,
        204,
    )


@pytest.mark.parametrize(("marker_suffix", "expected_status"), [("cancelled", "done"), (None, "uploading")])
def test_migration_preserves_status_of_batch_with_pending_upload(
    cluster, start_api_without_worker, marker_suffix, expected_status
):
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "format-1.zip", cluster.data_directory)
    (failure_marker_path,) = cluster.data_directory.glob("batches/*/*.failed")
    for path in list(cluster.data_directory.rglob(f"{failure_marker_path.stem}*")):
        path.unlink()
    if marker_suffix:
        failure_marker_path.with_suffix(f".{marker_suffix}").touch()
    (batch_summary,) = start_api_without_worker().http.get("/v1/batches").json()["batches"]
    batch = cluster.http.get(f"/v1/batches/{batch_summary['id']}").json()
    assert (batch["status"], batch["done"], batch["cancelled"] + len(batch["missing"])) == (
        expected_status,
        1,
        1,
    )


def test_new_job_ignores_features_and_results_of_earlier_decoding_revision(cluster):
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "format-1.zip", cluster.data_directory)
    (bundle_directory,) = (cluster.data_directory / "bundles").iterdir()
    for path in cluster.data_directory.glob(
        "features/*/*"
    ):  # Simulate a decoder that returned different frames.
        stored_features = Features.from_bytes(path.read_bytes())
        path.write_bytes(
            Features(
                {n: 0 * rows for n, rows in stored_features.parts.items()}, stored_features.description
            ).to_bytes()
        )
    for path in cluster.data_directory.glob("outcomes/*"):
        path.write_text(re.sub(r'"short_term":[\d.]+', '"short_term":0.0', path.read_text()))
    cluster.start_role("serve", model=bundle_directory)
    cluster.wait_until_ready()
    old_job = cluster.get_job(cluster.http.get("/v1/jobs").json()["jobs"][-1]["id"])
    (video_path := cluster.directory / "video").write_bytes(
        cluster.http.get(f"/v1/jobs/{old_job['id']}/video").content
    )
    new_result = cluster.run_job(video_path, caption=old_job["caption"] or "", timeline=True)["result"]
    assert old_job["result"]["short_term"] == 0 < new_result["short_term"]
    assert new_result["long_term"] == pytest.approx(old_job["result"]["long_term"], abs=1e-3)


def test_first_release_default_bundle_reproduces_recorded_scores(sample_data_directory):
    """first-default.json records the expected score, interval and margin for each target."""
    bundle = load_bundle(BundleFiles.from_name_or_path(STORED_FORMATS_DIRECTORY / "first-default"))
    assert bundle.manifest.format_version == 1
    with LocalWorker(Settings(precision="fp32", data_dir=Settings().data_dir / "fp32")) as worker:
        session = Session(worker)
        for expected in json.loads((STORED_FORMATS_DIRECTORY / "first-default.json").read_text()):
            result = session.score_input(
                LocalInput(
                    "", expected["video"] and sample_data_directory / expected["video"], expected["caption"]
                ),
                bundle,
            )
            for target, detail in result.detail.items():
                *expected_values, expected_margin = expected[target]
                assert [getattr(result, target), *detail.interval] == pytest.approx(
                    expected_values, abs=1e-4
                ), expected
                assert expected_margin is None or detail.margin == pytest.approx(expected_margin, abs=1e-4)
            assert len(result.detail) == 2 and result.unfamiliar == expected["unfamiliar"]
