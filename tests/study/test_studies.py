"""Tests of studies on a running service: the owner's commands and the participants' access control."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from memorability_core.hashing import hash_file
from memorability_core.results import Detail, Result
from memorability_study.http_bodies import StudyRequest
from memorability_study.planning import plan_study
from tests.support.processes import parse_error_response, run_cli, unpack_test_bundle, wait_until
from tests.support.simulated_participants import (
    SimulatedParticipant,
    compute_fingerprint,
    map_fingerprints_to_names,
)

PROLIFIC_ID = "5f3c1a9e7b2d4c6a8e0f1b3d"


def run_study_command(api, *arguments, **options):
    return run_cli("study", *arguments, "--url", api.url, **options)


def fetch_trial_rows(api, study_id, **headers):
    text = api.http.get(f"/v1/studies/{study_id}/trials.csv", headers=headers).raise_for_status().text
    return list(csv.DictReader(text.splitlines()))


def test_create_prepares_usable_clips_and_reports_excluded_files(created_study, service):
    study_directory, study, output_text = created_study
    assert (study["status"], study["targets"], study["fillers"], study["prepared"]) == ("open", 20, 31, 51)
    assert (study["trials"], study["lags"], study["participants_needed"]) == ([45, 30], [12, 25], 12)
    assert study["link"] == f"{service.url}/play/{study['id']}"
    assert "broken.mp4 (not_a_video)" in output_text and "empty.mp4 (empty_file)" in output_text
    assert {
        "Left out as blank (1): fillers/black.png",
        "Left out as a copy of another (1): fillers/copy.png",
    } < {*study["notes"]}
    assert not (
        service.data_directory / "videos" / hash_file(study_directory / "targets" / "003.png")
    ).exists()
    assert not [name for name in service.list_files("studies") if study["id"] in name]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Add 28 more clips"),
        (["--completion", "javascript:alert(1)"], "--completion: must be a code"),
        (["--earliest-hours", 80], "must open before it closes"),
    ],
)
def test_create_rejects_invalid_arguments_before_sending_requests(
    created_study, cluster, arguments, expected_message
):
    process = run_study_command(cluster, "create", created_study[0] / "targets", *arguments)
    assert process.returncode == 1 and expected_message in process.stderr


@pytest.mark.parametrize(
    ("durations", "groups", "expected_seconds"),
    [
        ([0, 0, 0], {}, 1),
        ([3, 4, 90], {}, 4),
        ([20, 30, 90], {}, 7),
        ([15, 20, 90], {"0": "ad", "1": "ad"}, 20),
    ],
)
def test_clip_duration_is_target_median_up_to_7_seconds_or_longest_version(
    durations, groups, expected_seconds
):
    detail = {"short_term": Detail(interval=None, percentile=None, reference=None, margin=None, heads=[])}
    scored_videos = [
        (
            str(index),
            Result.model_construct(
                video=str(index), short_term=0.5, detail=detail, duration_seconds=duration
            ),
        )
        for index, duration in enumerate([*durations, *[7] * 50])
    ]
    request = StudyRequest(batch_id="0" * 46, fillers=[name for name, _ in scored_videos[3:]], groups=groups)
    study = plan_study("", request, scored_videos, "default")
    assert study.game.clip_seconds == expected_seconds
    assert any("cut to their first" in note for note in study.notes) == (max(durations) > expected_seconds)


def test_study_creation_is_idempotent_and_unaffected_by_redis_flush_and_retention(
    created_study, cluster, start_api_without_worker
):
    """Stop the worker before creating the study, so that the study stays in the `preparing` status."""
    cluster.settings["model"] = unpack_test_bundle(cluster.directory)
    api = start_api_without_worker(retention_days=3 / 86400)
    files = [
        ("file", (file_path.name, file_path.read_bytes()))
        for file_path in created_study[0].glob("fillers/0*.png")
    ]
    batch = api.http.post("/v1/batches", files=files).json()
    request = {"batch_id": batch["id"], "options": {"sessions": 1, "seconds": 0.2}}
    assert "has not finished" in api.http.post("/v1/studies", json=request).json()["error"]["message"]
    worker, _ = api.start_role("worker"), api.start_role("scorer")
    wait_until(lambda: api.http.get(f"/v1/batches/{batch['id']}").json()["status"] == "done", 600)
    api.kill_process_tree(worker)
    study, repeated_study = (api.http.post("/v1/studies", json=request).json() for _ in range(2))
    assert (
        study == repeated_study
        and study["status"] == "preparing"
        and len(api.http.get("/v1/studies").json()) == 1
    )
    participant, study_path = (
        SimulatedParticipant(api.http, study["id"], "early"),
        f"/v1/studies/{study['id']}",
    )
    assert parse_error_response(participant.send_request("PUT", "participant")) == (409, "study_not_open")

    second_study = api.http.post("/v1/studies", json=request | {"fillers": ["000.png"]}).json()
    jobs = api.http.get("/v1/jobs?limit=200").json()["jobs"]
    queued_job_ids = [job["id"] for job in jobs if job["video"] == "001.png" and job["status"] == "queued"]
    (cancelled_job_id,) = [
        job_id
        for job_id in queued_job_ids
        if second_study["id"] in (api.data_directory / f"jobs/{job_id}.json").read_text()
    ]
    api.http.post(f"/v1/jobs/{cancelled_job_id}/cancel")
    assert (
        "001.png could not be prepared" in api.http.get(f"/v1/studies/{second_study['id']}").json()["problem"]
    )
    api.http.delete(f"/v1/studies/{second_study['id']}").raise_for_status()

    api.redis.flushall()
    api.start_role("worker")
    wait_until(lambda: api.http.get(study_path).json()["status"] == "open")
    wait_until(lambda: not [*api.data_directory.glob("jobs/*"), *api.data_directory.glob("videos/*")])
    assert (
        participant.enroll_in_study().play_session().fetch_view()["stage"] == "done"
        and len(api.list_files("studies")) == 1 + 30 + 1 + 45
    )
    api.http.patch(study_path, json={"closed": True})
    wait_until(lambda: not api.http.get(study_path).json()["prepared"])
    assert len(fetch_trial_rows(api, study["id"])) == 45
    assert parse_error_response(api.http.patch(study_path, json={"closed": False})) == (409, "study_not_open")


def test_answers_are_idempotent_and_persist_after_api_and_redis_are_killed(study_id, cluster):
    redis_process, api_process = cluster.start_redis(), cluster.start_role("api")
    participant = SimulatedParticipant(cluster.http, study_id, "ann").enroll_in_study().play_session(20)
    with ThreadPoolExecutor(8) as executor:
        assert {
            response.status_code
            for response in executor.map(participant.submit_answer, [20] * 8, ["passed"] * 8)
        } == {204}
    cluster.kill_process_tree(api_process)
    cluster.kill_process_tree(redis_process)
    cluster.start_role("api")
    assert (
        participant.submit_answer(3, "void").status_code
        == participant.submit_answer(20, "pressed").status_code
        == 204
    )
    assert parse_error_response(participant.submit_answer(22, "pressed")) == (409, "out_of_turn")
    assert participant.enroll_in_study().fetch_view()["next"] == 21
    presses = [row["pressed"] == "1" for row in fetch_trial_rows(cluster, study_id)]
    assert presses == [*participant.acknowledged_presses.values(), False]
    assert (
        SimulatedParticipant(cluster.http, study_id, "bob")
        .enroll_in_study()
        .play_session()
        .fetch_view()["completion"]
        == "CODE1"
    )


def test_participant_can_access_only_their_upcoming_clips(
    study_id, start_api_without_worker, start_reverse_proxy
):
    record_path = (
        (api := start_api_without_worker(api_key="sesame")).data_directory / "studies" / f"{study_id}.json"
    )
    record_path.write_text(record_path.read_text().replace('"earliest_hours":0.0', '"earliest_hours":24'))
    headers = {"X-Forwarded-For": "203.0.113.7", "Sec-Fetch-Site": "cross-site"}
    with httpx.Client(base_url=start_reverse_proxy(api.url, "/m/"), headers=headers) as http:
        assert "Memory game" in http.get(f"/play/{study_id}?PROLIFIC_PID=ann").text
        participant = SimulatedParticipant(http, study_id, "ann")
        assert parse_error_response(participant.send_request("GET", "clips/0")) == (404, "not_found")
        play_view = participant.enroll_in_study().play_session(2).fetch_view()
        assert play_view["completion"] is None and ".png" not in json.dumps(play_view)
        assert [
            participant.send_request("GET", f"clips/{trial_index}").status_code for trial_index in range(1, 6)
        ] == [409, 200, 200, 200, 409]
        clip_responses = [participant.send_request("GET", "clips/2") for _ in range(4)]
        assert (
            len({compute_fingerprint(response.content) for response in clip_responses})
            == 1
            < len({len(response.content) for response in clip_responses})
        )
        assert (
            "etag" not in clip_responses[0].headers
            and clip_responses[0].headers["cache-control"] == "no-store"
        )
        assert participant.play_session().fetch_view()["stage"] == "waiting"
        assert (
            parse_error_response(participant.send_request("GET", "clips/45"))
            == parse_error_response(participant.submit_answer(45, "passed"))
            == (409, "out_of_turn")
        )

        wrong_secret_participant = SimulatedParticipant(
            http, study_id, "ann", secret="another browser's secret"
        )
        for method, path in (("GET", "participant"), ("PUT", "participant"), ("GET", "clips/45")):
            assert parse_error_response(wrong_secret_participant.send_request(method, path)) == (
                403,
                "forbidden",
            )
        SimulatedParticipant(http, study_id, PROLIFIC_ID).enroll_in_study().play_session(1)
        assert (
            SimulatedParticipant(
                http, study_id, PROLIFIC_ID, secret=wrong_secret_participant.secret
            ).fetch_view()["next"]
            == 1
        )
        assert (
            SimulatedParticipant(http, study_id, "ann@example.org")
            .send_request("PUT", "participant")
            .status_code
            == 400
        )
        for path in ("participant", "answers/45"):
            assert parse_error_response(participant.send_request("PUT", path, content=b" " * 2000)) == (
                413,
                "too_large",
            )
    for path in ("jobs", "studies", *(f"studies/{study_id}/{name}" for name in ("report", "trials.csv"))):
        assert parse_error_response(api.http.get(f"/v1/{path}", headers={"X-Participant": "ann"})) == (
            401,
            "unauthorized",
        )
    stored_and_logged_bytes = b"".join(api.read_files("studies").values()) + api.read_log().encode()
    assert (
        b"203.0.113.7" not in stored_and_logged_bytes
        and b"127.0.0.1" not in stored_and_logged_bytes.split(b"Listening")[0]
    )
    assert participant.secret.encode() not in stored_and_logged_bytes


def test_owner_can_limit_enrollment_close_study_and_delete_data(study_id, start_api_without_worker):
    api = start_api_without_worker()
    assert run_study_command(api, "open", study_id, "--max-participants", 4).returncode == 0
    participants = [SimulatedParticipant(api.http, study_id, f"p{index}") for index in range(12)]
    with ThreadPoolExecutor(12) as executor:
        responses = list(
            executor.map(lambda participant: participant.send_request("PUT", "participant"), participants)
        )
    deleted_participant, active_participant, *remaining_participants = (
        candidate for candidate, response in zip(participants, responses, strict=True) if response.is_success
    )
    late_participant = SimulatedParticipant(api.http, study_id, "late")
    assert len(remaining_participants) == 2 and late_participant.fetch_view()["stage"] == "full"
    assert parse_error_response(late_participant.send_request("PUT", "participant")) == (409, "study_full")

    deleted_participant.play_session(3), active_participant.play_session(3)
    assert run_study_command(api, "delete", study_id, "--participant", deleted_participant.id).returncode == 0
    assert {row["participant"] for row in fetch_trial_rows(api, study_id)} == {active_participant.id}
    assert len([name for name in api.list_files("studies") if "/answers/" in name]) == 3
    assert parse_error_response(deleted_participant.submit_answer(3, "passed")) == (404, "not_found")
    assert run_study_command(api, "close", f"{api.url}/play/{study_id}").returncode == 0
    assert (
        parse_error_response(active_participant.submit_answer(3, "passed"))
        == parse_error_response(late_participant.send_request("PUT", "participant"))
        == (409, "study_not_open")
    )
    assert (
        active_participant.submit_answer(2, "passed").status_code == 204
        and len(fetch_trial_rows(api, study_id)) == 3
    )
    assert run_study_command(api, "delete", study_id, "--yes").returncode == 0
    assert not api.list_files("studies") and parse_error_response(
        active_participant.send_request("GET", "participant")
    ) == (
        404,
        "not_found",
    )


def test_study_runs_on_s3_store(created_study, s3_store_url, start_api_without_worker):
    from memorability_core.settings import Settings
    from memorability_core.store import open_store

    study_directory, study, _ = created_study
    store = open_store(Settings(store_url=f"{s3_store_url}/study"))
    for path in filter(lambda path: path.is_file(), (study_directory / "studies").rglob("*")):
        store.put(path.relative_to(study_directory).as_posix(), path.read_bytes())
    api = start_api_without_worker(store_url=f"{s3_store_url}/study")
    participant = SimulatedParticipant(api.http, study["id"], "ann").enroll_in_study().play_session(5)
    assert (
        participant.submit_answer(4, "void").status_code == 204
        and len(fetch_trial_rows(api, study["id"])) == 5
    )
    api.http.delete(f"/v1/studies/{study['id']}").raise_for_status()
    assert not store.list_names("studies") and not store.list_names(f"studies/{study['id']}/clips")


def test_simulated_study_produces_report_and_labels_usable_by_evaluate_and_train(
    study_id, created_study, start_api_without_worker, tmp_path
):
    api, target_directory = (
        start_api_without_worker(),
        shutil.copytree(created_study[0] / "targets", tmp_path / "targets"),
    )
    for name in ("broken.mp4", "empty.mp4"):
        (target_directory / name).unlink()
    names_by_fingerprint = map_fingerprints_to_names(
        lambda sha256: (api.data_directory / "studies" / study_id / "clips" / sha256).read_bytes(),
        target_directory,
    )

    def should_press(participant, session, clip_fingerprint, lag):
        """Return True for vigilance repeats, repeats of even-indexed targets, and target 1 in session 2."""
        target_index = int(names_by_fingerprint.get(clip_fingerprint, "0")[:3])
        return lag is not None and (
            (lag <= 6 and session == 1) or not target_index % 2 or (target_index, session) == (1, 2)
        )

    participants = [
        SimulatedParticipant(api.http, study_id, f"p{index}", should_press) for index in range(20)
    ]
    participants.append(SimulatedParticipant(api.http, study_id, "asleep", lambda *trial: False))
    for participant in participants:
        participant.enroll_in_study()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda participant: participant.play_session().play_session(), participants))
    assert len(participants[-1].acknowledged_presses) == 45

    status_text = run_study_command(api, "status").stdout
    assert "Session 2: 20 finished, of 12 needed" in status_text and "Dropped 1 of 41 sessions" in status_text
    assert "short-term: 000.png won" in status_text and "long-term: too close to call" in status_text
    assert (
        "Split-half reliability 1.00" in status_text
        and status_text.count("95% interval -") + status_text.count("interval 0") == 2
    )
    run_study_command(api, "export", "--out", trials_path := tmp_path / "trials.csv")
    run_cli("study", "labels", trials_path, "--out", labels_path := target_directory / "labels.csv")
    assert labels_path.read_bytes() == api.http.get(f"/v1/studies/{study_id}/labels.csv").content
    rows = list(csv.DictReader(labels_path.read_text().splitlines()))
    assert [float(row["short_term"]) for row in rows] == [1, 0] * 10

    report = api.http.get(f"/v1/studies/{study_id}/report").json()
    evaluation = json.loads(run_cli("evaluate", "fast", "--data", target_directory, "--json").stdout)
    assert evaluation["short_term"]["spearman"] == pytest.approx(
        report["agreement"]["short_term"]["spearman"], abs=0.03
    )
    training_process = run_cli(
        "train", "adapt", "--start", "fast", "--data", target_directory, "--out", tmp_path / "own"
    )
    assert training_process.returncode == 0, training_process.stderr
    folds_by_video = {
        row["video"]: row["fold"] for row in csv.DictReader((tmp_path / "own/predictions.csv").open())
    }
    assert len(folds_by_video) == 20 and folds_by_video["000.png"] == folds_by_video["001.png"]
