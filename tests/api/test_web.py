"""Test the result view, library and report in Chromium, against a running service."""

import codecs
import csv
import re
import sys

import pytest
from PIL import Image
from playwright.sync_api import expect

from memorability_api import report
from tests.support.media import create_random_texture, decode_all_frames, write_static_clip, write_video
from tests.support.overlays import create_logo_card
from tests.support.pages import (
    DOMINANT_CHANNEL_SCRIPT,
    click_button,
    download_file,
    expect_scored_row_count,
    get_library_links,
    get_open_job_id,
    intercept_requests,
    open_library_row,
    submit_files,
    wait_for_condition,
    write_rgb_shots_video,
)
from tests.support.processes import run_cli, to_environment_variables, unpack_test_bundle

MARKUP_FILE_NAME = "<img src=x onerror=alert(1)>.webm"
MARKUP_CAPTION = "<b>a wall</b><script>alert(2)</script>"
PHONE_CONTEXT_OPTIONS = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}


def write_two_shot_video(path, seed):
    """Write a VP8 video of two two-second shots, with textures from `seed`, to `path` and return `path`."""
    return write_video(
        path, [create_random_texture(seed)] * 20 + [create_random_texture(seed + 1)] * 20, 10, codec="libvpx"
    )


def assert_markup_is_escaped(page):
    """Assert that `page` renders `MARKUP_FILE_NAME` and `MARKUP_CAPTION` as text, not as HTML."""
    expect(page.locator(".result h2").first).to_contain_text(MARKUP_FILE_NAME)
    expect(page.locator("#library .one-line").first).to_have_text(MARKUP_CAPTION)
    assert page.locator("img[src=x], main b").count() == 0


def test_result_shows_scores_and_heatmap_and_persists_after_reload(page, empty_service, tmp_path):
    page.goto(empty_service.page_url)
    expect(page).to_have_title("Library · memorability")
    submit_files(page, [write_two_shot_video(tmp_path / MARKUP_FILE_NAME, 200)], MARKUP_CAPTION)
    expect(page.locator(".figure")).to_have_count(2)
    expect(page.locator(".result h2")).to_be_focused()
    page.reload()
    result = empty_service.get_job(get_open_job_id(page))["result"]
    expect(page.locator(".figure").first).to_have_text(f"{result['short_term']:.0%}")
    low, high = result["detail"]["short_term"]["interval"]
    expect(page.locator(".score").first).to_contain_text(f"Likely {low:.0%} to {high:.0%}")
    assert result["unfamiliar"] and "Higher than" not in page.locator(".score").first.inner_text()
    expect(page.locator(".trust")).to_contain_text(re.compile("Not far.*“default”.*not been validated", re.S))
    expect(page).to_have_title(f"{MARKUP_FILE_NAME} · memorability")
    expect(page.get_by_label("Caption", exact=True)).to_have_value(MARKUP_CAPTION)
    assert_markup_is_escaped(page)

    expect(page.locator("video")).to_be_visible()
    page.locator(".window").first.focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("video")).to_have_js_property("currentTime", 3)
    click_button(page, "Heat map of this frame")
    expect(page.get_by_role("img", name="Heat map at 0:03.0")).to_be_visible()
    expect(get_library_links(page)).to_have_count(1)
    page.locator(".window").first.click()
    expect(page.locator("canvas.heat")).to_have_count(0)

    # A heat map that arrives after the playback position has changed is not shown.
    pending_routes = intercept_requests(page, "**/heatmap?*")
    for change_position in (
        page.locator(".window").first.click,
        lambda: page.evaluate("document.querySelector('video').play()"),
    ):
        page.locator(".window").last.click()
        click_button(page, "Heat map of this frame")
        wait_for_condition(page, lambda: pending_routes)
        change_position()
        with page.expect_response(
            lambda response: "/video" not in response.url and b'"heatmap"' in response.body()
        ):
            pending_routes.pop().continue_()
        page.wait_for_timeout(200)
        assert page.locator("canvas.heat").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_comparison_names_winner_only_when_difference_exceeds_margin(
    page, empty_service, sample_data_directory
):
    page.goto(empty_service.page_url)
    names = ("perception_v2.m4v", "intel_car-detection.mp4", "intel_bird.mkv")
    submit_files(page, [sample_data_directory / "clips" / name for name in names], timeline=False)
    expect_scored_row_count(page, 3)
    page.get_by_label(f"Compare {names[0]}").check()
    for other_name, expected_headline in (
        (names[1], "Too close to call"),
        (names[2], f"{names[2]} is likely remembered better"),
    ):
        page.get_by_label(f"Compare {other_name}").check()
        click_button(page, "Compare")
        expect(page.locator(".comparison h2")).to_have_text(f"{names[0]} or {other_name}")
        expect(page.locator(".call")).to_have_text([expected_headline, "Too close to call"])
        page.get_by_label(f"Compare {other_name}").uncheck()
    for other_name in names[1:]:
        page.get_by_label(f"Compare {other_name}").check()
    click_button(page, "Compare")
    expect(page.locator(".ranking").first.locator("a").first).to_have_text(names[2])

    open_library_row(page, names[2])
    expect(page.locator(".score").first).to_contain_text(re.compile(r"Higher than \d+% of 1,000 everyday"))
    expect(page.locator(".rank").first).to_have_text("1st of your 3 videos")
    expect(page.locator(".trust")).to_contain_text("a lead of 9 points (minutes later)")
    page.get_by_label("Caption", exact=True).fill("A man talks with his hands")
    page.keyboard.press("Enter")
    expect(page.locator("#library .one-line")).to_have_text("A man talks with his hands")
    expect(page.get_by_label("Caption", exact=True)).to_be_focused()
    for _ in range(4):
        page.go_back()
    expect(page.locator(".result, .comparison")).to_have_count(0)
    expect(get_library_links(page)).to_have_count(3)


def test_unrankable_target_is_not_reported_as_too_close(page, service):
    job_ids = [service.run_job(caption=caption)["id"] for caption in ("A dog runs", "A baby laughs")]
    page.goto(f"{service.page_url}&show={','.join(job_ids)}")
    expect(page.locator(".call").last).to_have_text("This model cannot rank this")


@pytest.mark.parametrize("page", [PHONE_CONTEXT_OPTIONS], indirect=True)
def test_scores_video_and_weakest_window_fit_phone_viewport(page, service, reference_images, tmp_path):
    high_score_frame, low_score_frame = (photo[:, 56:200] for photo in reference_images)
    path = write_video(
        tmp_path / "a.mp4", [high_score_frame] * 84 + [low_score_frame] * 6 + [high_score_frame] * 6, 2
    )
    job = service.run_job(path, timeline=True, model="fast")
    page.goto(f"{service.page_url}&show={job['id']}")
    expect(page.locator("video")).to_be_visible()
    for score_element in page.locator(".figure").all():
        expect(score_element).to_be_in_viewport(ratio=1)
    assert page.locator("video").bounding_box()["width"] > 220
    weakest_window_box = page.locator(".weakest").bounding_box()
    assert (
        weakest_window_box["x"] + weakest_window_box["width"]
        <= page.evaluate("document.documentElement.scrollWidth")
        <= 375
    )
    page.get_by_role("link", name="Weakest: 0:42.0 to 0:45.0").click()
    expect(page.locator("video")).to_have_js_property("currentTime", 43.5)


def test_highlights_download_and_no_window_is_weakest_within_margin(
    page, empty_service, reference_images, otio, tmp_path
):
    page.goto(empty_service.page_url)
    path = write_video(
        tmp_path / "a.mp4", [reference_images[0]] * 10 + [reference_images[0][:, ::-1]] * 10, 10
    )
    submit_files(page, [path], timeline=False)
    click_button(page, "Add a timeline")
    expect(page.locator(".window")).to_have_count(2)
    assert page.locator(".weakest").count() == page.get_by_text("Weakest").count() == 0
    expect(page.locator(".downloads")).to_contain_text("does not judge order or story")
    assert Image.open(download_file(page, "PNG").path()).size == (256, 256)
    clip_download = download_file(page, "MP4")
    assert (clip_download.suggested_filename, len(decode_all_frames(clip_download.path())[0])) == (
        "a highlight.mp4",
        10,
    )
    for button_name, expected_text in (
        ("OpenTimelineIO", "Timeline.1"),
        ("EDL", "* LOC:"),
        ("CSV", "start_seconds"),
    ):
        assert expected_text in download_file(page, button_name).path().read_text()
    pending_routes = intercept_requests(page, "**/highlight")
    click_button(page, "JPEG")
    page.go_back()
    expect(page.locator(".result")).to_have_count(0)
    with page.expect_download() as late_download:
        wait_for_condition(page, lambda: pending_routes).pop().continue_()
    assert late_download.value.suggested_filename == "a best frame.jpg"
    wait_for_condition(page, lambda: not empty_service.list_files("highlights"))


@pytest.mark.parametrize(
    ("name", "video_start_seconds", "audio_start_seconds"), [("a.mp4", 5, 5), ("a.webm", 2, 0)]
)
def test_window_seeks_to_its_shot_for_any_stream_start_time(
    page, service, tmp_path, name, video_start_seconds, audio_start_seconds
):
    path = write_rgb_shots_video(tmp_path / name, video_start_seconds, audio_start_seconds)
    assert (
        run_cli(
            "score", path, "--model", "fast", "--report", tmp_path / "report.html", "--embed-videos"
        ).returncode
        == 0
    )
    job = service.run_job(path, timeline=True, model="fast")
    for url in (f"{service.page_url}&show={job['id']}", (tmp_path / "report.html").as_uri()):
        page.goto(url)
        for shot_index in (2, 0, 1):
            page.locator(".window").nth(shot_index).click()
            wait_for_condition(
                page, lambda shot_index=shot_index: page.evaluate(DOMINANT_CHANNEL_SCRIPT) == shot_index
            )
            expect(page.locator("video")).to_have_js_property("currentTime", shot_index + 0.5)


def test_blank_and_out_of_distribution_windows_are_marked_and_blank_video_is_explained(
    page, service, tmp_path
):
    logo_frame = create_logo_card(0)
    page.goto(service.page_url)
    submit_files(
        page, [write_video(tmp_path / "a.webm", [logo_frame * 0] * 8 + [logo_frame] * 8, 4, codec="libvpx")]
    )
    expect(page.locator(".window .bar")).to_have_text(["blank", re.compile(r"\d+%\?")])
    expect(page.locator(".weakest")).to_have_count(0)
    click_button(page, "JPEG")
    expect(page.locator(".downloads")).to_contain_text("no moment can be called the best")
    page.goto(service.url)
    submit_files(page, [write_video(tmp_path / "b.webm", [logo_frame * 0] * 4, 4, codec="libvpx")])
    expect(page.locator(".score")).to_contain_text(["No score."] * 2)
    click_button(page, "Heat map of this frame")
    expect(page.locator(".player")).to_contain_text("This frame is blank")


def test_library_lists_failures_and_supports_sort_search_export_and_delete(page, empty_service, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.mp4").write_text("not a video")
    unplayable_path = write_video(tmp_path / "élan.avi", [create_random_texture(210)] * 10, codec="mpeg4")
    other_job_id = empty_service.post_job(
        write_static_clip(tmp_path / "other.mp4", 212), 60, model="fast"
    ).json()["id"]
    page.goto(empty_service.page_url)
    paths = [
        tmp_path / "empty.mp4",
        tmp_path / "notes.mp4",
        unplayable_path,
        write_static_clip(tmp_path / "=1.mp4", 211),
    ]
    submit_files(page, paths, timeline=False)
    expect_scored_row_count(page, 5)
    expect(page.locator("#library h2")).to_be_focused()
    expect(page.locator("tbody .bad")).to_contain_text(["This is not a video", "The file is empty"])
    expect(page.get_by_label("Compare notes.mp4")).to_be_disabled()

    page.get_by_role("button", name="Minutes later").press("Enter")
    expect(page.locator(".group")).to_have_text(["Scored by default", "Scored by fast", "No score"])
    csv_path = download_file(page, "Download CSV").path()
    top_row, second_row, fast_model_row, *failed_rows = csv.DictReader(
        csv_path.read_text("utf-8-sig").splitlines()
    )
    assert csv_path.read_bytes().startswith(codecs.BOM_UTF8)
    assert (
        float(top_row["short_term"]) > float(second_row["short_term"])
        and float(top_row["short_term_margin"]) > 0
    )
    assert {top_row["video"], second_row["video"]} == {"élan.avi", "'=1.mp4"} and fast_model_row[
        "model"
    ] == "fast"
    assert [row["error_code"] for row in failed_rows] == ["empty_file", "not_a_video"]

    for name in ("other.mp4", "=1.mp4", "élan.avi"):
        page.get_by_label(f"Compare {name}").check()
    click_button(page, "Compare")
    expect(page.locator(".call").first).to_have_text("Not comparable")
    page.go_back()
    page.get_by_label("Search").fill("ELAN")
    expect(get_library_links(page)).to_have_text(["élan.avi"])
    open_library_row(page, "élan.avi")
    expect(page.locator(".player")).to_contain_text("This browser cannot play this kind of video")
    expect(page.locator("img.still")).to_have_js_property("naturalWidth", 480)
    empty_service.http.delete(f"/v1/jobs/{other_job_id}")
    click_button(page, "Delete élan.avi")
    expect(page.locator(".ticks")).to_contain_text("1 ticked")
    expect(page.get_by_text("Nothing matches")).to_be_visible()


def test_library_paginates_and_cancels_jobs(page, start_api_without_worker):
    service = start_api_without_worker()
    service.http.post(
        "/v1/batches", json={"items": [{"video": f"v{index}", "caption": "a dog"} for index in range(51)]}
    )
    page.goto(service.page_url)
    expect(get_library_links(page)).to_have_count(50)
    click_button(page, "Next")
    click_button(page, "Cancel v0")
    expect(page.get_by_text("50 still to score")).to_be_visible()
    click_button(page, "Delete v0")
    expect(get_library_links(page)).to_have_count(50)


def test_player_streams_with_api_key_and_reports_failed_download(page, service, cluster, tmp_path):
    job = service.post_job(write_two_shot_video(tmp_path / "a.webm", 200), 60).json()
    cluster.start_redis()
    cluster.start_api_in_process(api_key="sesame", data_dir=service.data_directory)
    page.route("**/video?*", lambda route: route.abort())
    page.goto(f"{cluster.url}/#show={job['id']}")
    for heading, key in (("needs its API key", "wrong"), ("key was refused", "sesame")):
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator(".player")).to_contain_text("The video could not be downloaded")
    expect(page.locator("img.still")).to_have_js_property("naturalWidth", 480)
    page.unroute("**/video?*")
    with page.expect_response("**/video?*") as response_info:
        click_button(page, "Try again")
    assert (response_info.value.status, response_info.value.headers["content-type"]) == (206, "video/webm")
    assert "sesame" not in response_info.value.url
    expect(page.locator("video")).to_be_visible()


def test_http_reference_lists_routes(page, service):
    page.goto(f"{service.url}/docs")
    expect(page.get_by_text("POST /v1/batches", exact=True)).to_be_visible()


def test_report_works_without_server_and_notes_omitted_video(page, tmp_path, monkeypatch):
    paths = [
        write_two_shot_video(tmp_path / MARKUP_FILE_NAME, 200),
        write_two_shot_video(tmp_path / "b.webm", 202),
    ]
    process = run_cli(
        "score", *paths, "--caption", MARKUP_CAPTION, "--report", tmp_path / "report.html", "--embed-videos"
    )
    assert process.returncode == 0, process.stderr
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".call")).to_have_count(2)
    expect(page.locator(".window")).to_have_count(4)
    expect(page.locator("video").first).to_be_visible()
    expect(page.locator(".caption").first).to_have_text(MARKUP_CAPTION)
    assert_markup_is_escaped(page)
    assert "short_term_margin" in download_file(page, "Download CSV").path().read_text()

    monkeypatch.setattr(report, "EMBEDDED_VIDEO_BYTES", 0)
    process = run_cli("score", paths[1], "--report", tmp_path / "b.html", "--embed-videos")
    assert process.returncode == 0, process.stderr
    page.goto((tmp_path / "b.html").as_uri())
    expect(page.locator(".player")).to_contain_text("This report does not hold the video")


def test_edit_list_buttons_are_disabled_when_opentimelineio_is_unavailable(
    page, cluster, start_api_without_worker, tmp_path
):
    cluster.settings["model"] = unpack_test_bundle(tmp_path)
    api = start_api_without_worker()
    script = "import sys; sys.modules['otio_cmx3600_adapter'] = None\n"
    script += "from memorability.__main__ import main; main()"
    cluster.spawn_process(
        [sys.executable, "-c", script, "worker"], to_environment_variables(cluster.settings)
    )
    cluster.start_role("scorer")
    job_id = api.post_job(write_static_clip(tmp_path / "a.mp4"), 120, timeline=True).json()["id"]
    page.goto(f"{api.page_url}&show={job_id}")
    expect(page.locator(".downloads")).to_contain_text("Edit lists are unavailable")
    for name, is_enabled in (("OpenTimelineIO", False), ("EDL", False), ("MP4", True)):
        expect(page.get_by_role("button", name=name, exact=True)).to_be_enabled(enabled=is_enabled)
