"""Test the HTTP routes that the web page uses: library, revisions, upload idempotency keys and downloads."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from memorability_api import tickets
from memorability_api.routes.downloads import _part
from memorability_core.hashing import hash_file
from tests.support.media import (
    create_indexed_frames,
    decode_all_frames,
    get_tone_frequency,
    measure_tone_frequencies,
    read_frame_indices,
    sample_file,
    write_static_clip,
    write_video,
    write_video_with_audio,
)
from tests.support.processes import JOB_STORE_PREFIXES, WAIT_HEADERS, parse_error_response


def list_entry_names(service, **query):
    """Return the names of the library entries for the query parameters `query`."""
    return [entry["name"] for entry in service.http.get("/v1/library", params=query).json()["entries"]]


def post_idempotent_job(service, path, idempotency_key, **fields):
    """Submit the file at `path` with `idempotency_key` and the form `fields`, and return the response."""
    return service.http.post(
        "/v1/jobs",
        files={"file": path.read_bytes()},
        data=fields,
        headers={"Idempotency-Key": idempotency_key},
    )


def test_library_entries_are_searched_sorted_and_ranked_per_model(empty_service, reference_images, tmp_path):
    service, (high_score_path, low_score_path) = empty_service, (tmp_path / "high.png", tmp_path / "low.png")
    for path, photo in zip((high_score_path, low_score_path), reference_images, strict=True):
        Image.fromarray(photo).save(path)
    uploads = [
        (low_score_path, "cut 10", "default"),
        (high_score_path, 'Élan "2"', "fast"),
        (high_score_path, "cut 9", "default"),
        (high_score_path, "cut 9", "default"),
    ]
    job_ids = [service.run_job(path, name, model=model)["id"] for path, name, model in uploads]
    service.http.post(f"/v1/jobs/{job_ids[0]}/heatmap?seconds=9", headers=WAIT_HEADERS)

    assert list_entry_names(service) == ["cut 9 (2)", "cut 9", 'Élan "2"', "cut 10"]
    assert list_entry_names(service, sort="video", order="ascending", offset=1, limit=2) == [
        "cut 9 (2)",
        "cut 10",
    ]
    assert list_entry_names(service, sort="short_term") == ["cut 9", "cut 9 (2)", "cut 10", 'Élan "2"']
    assert list_entry_names(service, search="FAST elan") == ['Élan "2"']
    ranks = [service.http.get(f"/v1/library/{job_id}").json()["ranks"]["short_term"] for job_id in job_ids]
    assert [(rank["place"], rank["of"]) for rank in ranks] == [(2, 2), (1, 1), (1, 2), (1, 2)]

    captioned_job = service.http.post(
        f"/v1/jobs/{job_ids[0]}/revise", json={"caption": "=a diving pool"}, headers=WAIT_HEADERS
    ).json()
    timeline_job = service.http.post(
        f"/v1/jobs/{captioned_job['id']}/revise", json={"timeline": True}, headers=WAIT_HEADERS
    ).json()
    assert (
        service.http.get(f"/v1/library/{job_ids[0]}").json()["job"]["id"] == timeline_job["id"]
        and timeline_job["result"]["timeline"]
    )
    (row,) = csv.DictReader(service.http.get("/v1/library.csv?search=diving").text.splitlines())
    assert (row["video"], row["caption"], row["model"]) == ("cut 10", "'=a diving pool", "default")
    assert float(row["short_term_margin"]) == timeline_job["result"]["detail"]["short_term"]["margin"]
    assert service.get_job(job_ids[0])["caption"] is None

    service.http.delete(f"/v1/jobs/{job_ids[0]}")
    assert len(list_entry_names(service)) == 3 and "error" in service.get_job(timeline_job["id"])


def test_corrupt_job_record_omits_only_its_library_entry(start_api_without_worker):
    service = start_api_without_worker()
    job_ids = [service.post_job(caption=caption).json()["id"] for caption in ("a dog", "a cat")]
    (service.data_directory / "jobs" / f"{job_ids[0]}.json").write_text("{")
    page = service.http.get("/v1/library").json()
    assert [entry["open_jobs"] for entry in page["entries"]] == [job_ids[1:]] and page["open"] == 1


def test_highlight_job_produces_file_that_is_deleted_with_its_video(
    empty_service, reference_images, tmp_path
):
    service = empty_service
    silent_path = write_video(tmp_path / "a.mp4", [reference_images[1]] * 10 + [reference_images[0]] * 10, 10)
    job_id = service.post_job(write_video_with_audio(tmp_path / "b.mp4", silent_path, 2), 60).json()["id"]
    highlight_request = {"format": "mp4", "seconds": 1}
    assert (
        "needs a timeline" in service.http.post(f"/v1/jobs/{job_id}/highlight", json=highlight_request).text
    )
    revised_job_id = service.http.post(
        f"/v1/jobs/{job_id}/revise", json={"timeline": True}, headers=WAIT_HEADERS
    ).json()["id"]
    for _ in range(2):
        job = service.http.post(
            f"/v1/jobs/{revised_job_id}/highlight", json=highlight_request, headers=WAIT_HEADERS
        ).json()
        assert [moment["start_seconds"] for moment in job["result"]["highlight"]["moments"]] == [1]
        (tmp_path / "out.mp4").write_bytes(service.http.get(f"/v1/jobs/{job['id']}/file").content)
        assert measure_tone_frequencies(tmp_path / "out.mp4", [0.5]) == [get_tone_frequency(1)]
    assert len(service.http.get(f"/v1/jobs/{revised_job_id}/timeline.csv").text.splitlines()) == 3
    assert len(list_entry_names(service)) == 1 and len(service.list_files("previews", "highlights")) == 4
    service.http.delete(f"/v1/jobs/{job_id}")
    assert service.list_files("previews", "highlights") == []


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx"), ("a.ts", "libx264")])
def test_aligned_video_has_first_frame_at_time_zero(service, tmp_path, name, codec):
    silent_path = write_video(
        tmp_path / f"silent.{'webm' if codec == 'libvpx' else 'mp4'}",
        create_indexed_frames(30),
        10,
        codec=codec,
    )
    path = write_video_with_audio(tmp_path / name, silent_path, 7, 5)
    job_url = f"/v1/jobs/{service.run_job(path, model='fast')['id']}"
    assert service.http.get(f"{job_url}/video").content == path.read_bytes()
    response = service.http.get(f"{job_url}/video?aligned=true")
    assert response.headers["content-type"] == ("video/webm" if codec == "libvpx" else "video/mp4")
    (aligned_path := tmp_path / "copy").write_bytes(response.content)
    with av.open(str(aligned_path)) as container:
        assert next(container.decode(video=0)).time == pytest.approx(0, abs=0.01)
    assert read_frame_indices(decode_all_frames(aligned_path)[0]) == list(
        range(30)
    ) and measure_tone_frequencies(aligned_path, [0.1, 2.5]) == [
        get_tone_frequency(0),
        get_tone_frequency(2),
    ]
    assert Image.open(io.BytesIO(service.http.get(f"{job_url}/thumbnail").content)).size == (480, 320)


def test_aligned_video_preserves_rotation(session, sample_data_directory, tmp_path):
    rotated_path = sample_data_directory / "formats" / "mediabunny_rotate-buck-bunny.mp4"
    path = write_video_with_audio(tmp_path / "a.mp4", rotated_path, 3)
    (aligned_path := tmp_path / "copy").write_bytes(
        session.worker.read_video_for_player(path, hash_file(path), 10**8)
    )
    (frames,) = sample_file(aligned_path).frames
    assert frames.shape[1] > frames.shape[2] and (frames == sample_file(rotated_path).frames[0]).all()


@given(st.integers(1, 20), st.integers(0, 30), st.integers(0, 30))
def test_range_header_follows_http_semantics(size, first, last):
    assert list(_part(f"bytes={first}-", size)) == list(range(first, size))
    assert list(_part(f"bytes=-{last}", size)) == list(range(max(0, size - last), size))
    byte_range = _part(f"bytes={first}-{last}", size)
    assert byte_range is None if last < first else list(byte_range) == list(range(first, min(last + 1, size)))


def test_video_supports_range_requests_and_media_token_is_scoped_to_its_job(
    start_api_without_worker, tmp_path, monkeypatch
):
    service, path = start_api_without_worker(api_key="sesame"), write_static_clip(tmp_path / "a.mp4")
    service.http.headers["Authorization"] = "Bearer sesame"
    (tmp_path / "page.mp4").write_text("<!doctype html><script>alert(1)</script>")
    job_id, other_job_id = (
        service.post_job(upload_path).json()["id"] for upload_path in (path, tmp_path / "page.mp4")
    )
    assert (
        service.http.get(f"/v1/jobs/{other_job_id}/video").headers["content-type"]
        == "application/octet-stream"
    )

    def get_with_token(resource_path, media_token, **headers):
        return httpx.get(
            f"{service.url}/v1/jobs/{resource_path}", params={"ticket": media_token}, headers=headers
        )

    media_token, size_bytes = tickets.issue_ticket("sesame", job_id), path.stat().st_size
    partial_response = get_with_token(f"{job_id}/video", media_token, range="bytes=10-19")
    assert (partial_response.status_code, partial_response.content) == (206, path.read_bytes()[10:20])
    assert (partial_response.headers["content-range"], partial_response.headers["content-type"]) == (
        f"bytes 10-19/{size_bytes}",
        "video/mp4",
    )
    assert parse_error_response(
        get_with_token(f"{job_id}/video", media_token, range=f"bytes={size_bytes}-")
    ) == (
        416,
        "out_of_range",
    )
    monkeypatch.setattr(tickets, "VALID_HOURS", -1)
    invalid_requests = [
        (f"{other_job_id}/video", media_token),
        (job_id, media_token),
        (f"{job_id}/video", f"9{media_token}"),
        (f"{job_id}/video", "1.é"),
    ]
    for resource_path, invalid_token in [
        *invalid_requests,
        (f"{job_id}/video", tickets.issue_ticket("sesame", job_id)),
    ]:
        assert parse_error_response(get_with_token(resource_path, invalid_token)) == (401, "unauthorized")


def test_idempotency_key_creates_one_job_and_withdrawn_upload_leaves_no_files(
    start_api_without_worker, tmp_path
):
    service, path = start_api_without_worker(), write_static_clip(tmp_path / "a.mp4")
    with ThreadPoolExecutor(4) as executor:
        (job_id,) = set(
            executor.map(lambda _: post_idempotent_job(service, path, "k").json()["id"], range(4))
        )
    assert service.http.get("/v1/uploads/k").json()["id"] == job_id and len(list_entry_names(service)) == 1
    assert parse_error_response(post_idempotent_job(service, path, "k", caption="another")) == (
        422,
        "idempotency_key_reused",
    )
    for key in ("k", "not yet used"):
        assert service.http.delete(f"/v1/uploads/{key}").status_code == 204
        assert parse_error_response(post_idempotent_job(service, path, key)) == (409, "cancelled")
    for key in map(str, range(8)):
        with ThreadPoolExecutor(2) as executor:
            executor.submit(post_idempotent_job, service, path, key)
            service.http.delete(f"/v1/uploads/{key}")
    assert service.list_files(*JOB_STORE_PREFIXES) == []
