"""Tests of the participant and owner pages in Chromium, against a running API."""

import csv
import os
import time

import pytest
from playwright.sync_api import expect

from tests.support.media import create_random_texture
from tests.support.processes import run_cli, wait_until
from tests.support.simulated_participants import SimulatedParticipant, press_with_clip_hit_rate

# Script that presses Space at repeated clips. If a clip's first sampled pixel has a red value of 128 or more,
# it presses only within six trials, in the first session.
SIMULATED_VIEWER_SCRIPT = """addEventListener("DOMContentLoaded", () => new MutationObserver(async () => {
  const video = document.getElementById("clip");
  if (video.className !== "on") return;
  const context = new OffscreenCanvas(640, 640).getContext("2d");
  // Under CPU load, playback can start before there is a frame to draw, which leaves the canvas transparent.
  context.drawImage(video, 0, 0);
  while (!context.getImageData(0, 0, 1, 1).data[3]) {
    await new Promise((resolve) => setTimeout(resolve));
    context.drawImage(video, 0, 0);
  }
  const pixels = [40, 120, 200, 280].flatMap((x) => [...context.getImageData(x, 40, 1, 1).data]);
  const samples = JSON.parse(localStorage.samples ?? "[]");
  const firstIndex = samples.findIndex(
    (sample) => sample.every((value, index) => Math.abs(value - pixels[index]) < 12));
  localStorage.samples = JSON.stringify([...samples, pixels]);
  if (firstIndex >= 0 && (pixels[0] < 128 || (samples.length - firstIndex <= 6 && !window.isSecondSession))) {
    dispatchEvent(new KeyboardEvent("keydown", { code: "Space" }));
  }
  window.onClipStart?.(samples.length + 1);
}).observe(document.getElementById("clip"), { attributeFilter: ["class"] }));"""
PHONE_CONTEXT_OPTIONS = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}


def expect_heading(page, heading):
    """Wait until `heading` is visible, unless it is empty.

    Save a screenshot if the environment variable `SCREENSHOTS` names a directory.
    """
    if heading:
        expect(page.get_by_role("heading", name=heading).first).to_be_visible()
    if screenshot_directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(
            path=f"{screenshot_directory}/{page.viewport_size['width']} {heading}.png", full_page=True
        )


def click_button(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def complete_practice(
    page, send_press, repeated_shapes=("circle", "square"), preceding_shapes=("square", "diamond")
):
    """Call `send_press` at each of `repeated_shapes`, after its item of `preceding_shapes` has appeared."""
    for preceding_shape, shape in zip(preceding_shapes, repeated_shapes, strict=True):
        page.wait_for_selector(f"#shape.{preceding_shape}")
        page.wait_for_selector(f"#shape.{shape}")
        send_press()


def play_until_heading(page, heading):
    """Wait for `heading`, resuming the game whenever it pauses, because clips can stall under CPU load.

    Raise `TimeoutError` after 400 s.
    """
    final_heading, paused_heading = (page.get_by_role("heading", name=name) for name in (heading, "Paused"))
    deadline = time.monotonic() + 400
    while time.monotonic() < deadline:
        expect(final_heading.or_(paused_heading)).to_be_visible()
        if final_heading.is_visible():
            return expect_heading(page, heading)
        click_button(page, "Continue")
    raise TimeoutError(f"{heading!r} was not shown within 400 s")


def schedule_script_at_clip(page, clip_number, script):
    """Run the JavaScript `script` in `page` when the clip with the 1-based `clip_number` starts."""
    page.evaluate(
        f"() => {{ window.onClipStart = (count) => {{ if (count === {clip_number}) {{ {script} }} }} }}"
    )


def test_two_sessions_with_page_reload_produce_labels_matching_presses(
    page, study_id, start_api_without_worker, tmp_path
):
    api, clip_urls = start_api_without_worker(api_key="sesame"), []
    page.add_init_script(SIMULATED_VIEWER_SCRIPT)
    page.on("request", lambda request: "/clips/" in request.url and clip_urls.append(request.url))
    page.goto(study_url := f"{api.url}/play/{study_id}?PROLIFIC_PID=ann&STUDY_ID=1")
    expect_heading(page, "Memory game")
    assert page.locator(".consent").inner_text() == "I agree to <b>play</b>.\n\nAnd to come back."
    assert not [name for name in api.list_files("studies") if "participants" in name]
    click_button(page, "I agree")
    expect_heading(page, "How to play")
    click_button(page, "Try it with shapes")
    complete_practice(page, lambda: page.keyboard.press("Space"))
    expect_heading(page, "Ready")
    schedule_script_at_clip(page, 20, "location.reload()")
    click_button(page, "Start")
    play_until_heading(page, "Welcome back")
    click_button(page, "Continue")
    play_until_heading(page, "First part done")
    expect(page.locator(".code")).to_have_text("CODE1")

    page.goto(study_url)
    expect_heading(page, "Second part")
    page.evaluate("window.isSecondSession = true")
    click_button(page, "Start")
    play_until_heading(page, "Thank you")
    expect(page.get_by_role("link")).to_have_attribute("href", "https://example.org/done?cc=2")
    assert {url.rpartition("/clips/")[2] for url in clip_urls} == {str(index) for index in range(75)}

    run_cli("study", "export", "--url", api.url, "--out", tmp_path / "trials.csv", api_key="sesame")
    run_cli("study", "labels", tmp_path / "trials.csv", "--out", tmp_path / "labels.csv")
    trials, labels = (list(csv.DictReader((tmp_path / name).open())) for name in ("trials.csv", "labels.csv"))
    assert {row["participant"] for row in trials} == {"ann"} and 60 < len(trials) < 75
    assert not any(row["pressed"] == "1" for row in trials if row["repeat"] == "0")
    for target in ("short_term", "long_term"):
        scores = {int(row["video"][:3]): float(row[target]) for row in labels if row[target]}
        assert scores == {index: create_random_texture(5000 + index)[0, 0, 0] < 128 for index in scores}
        assert len(scores) >= 6 and set(scores.values()) == {0, 1}


@pytest.mark.parametrize("page", [PHONE_CONTEXT_OPTIONS], indirect=True)
def test_mobile_tap_registers_press_and_stall_hidden_tab_or_outage_records_no_miss(page, study_id, cluster):
    cluster.start_redis()
    api_process = cluster.start_role("api")
    page.add_init_script(SIMULATED_VIEWER_SCRIPT)
    page.goto(f"{cluster.url}/play/{study_id}")
    expect_heading(page, "Memory game")
    click_button(page, "I agree")
    expect(page.locator("li strong")).to_contain_text("Tap the screen")
    click_button(page, "Try it with shapes")
    page.wait_for_selector("#shape.circle")
    page.tap("#stage")
    expect_heading(page, "")
    expect_heading(page, "Once more")
    click_button(page, "Try again")
    complete_practice(page, lambda: page.tap("#stage"), ("cross", "hexagon"), ("arrow", "stripe"))
    expect(page.locator("#hint")).to_contain_text("Right")
    expect_heading(page, "Ready")
    hide_tab_script = """Object.defineProperty(document, "hidden", { value: true, configurable: true });
        document.dispatchEvent(new Event("visibilitychange")); delete document.hidden"""
    for clip_number, script, expected_text in (
        (1, "clip.pause()", "did not play smoothly"),
        (2, hide_tab_script, "left this window"),
    ):
        schedule_script_at_clip(page, clip_number, script)
        click_button(page, "Start" if clip_number == 1 else "Continue")
        expect(page.locator("#view:visible")).to_contain_text(expected_text)
    expect_heading(page, "Paused")
    (answers_directory,) = (cluster.data_directory / "studies" / study_id / "answers").iterdir()
    assert '"given":["void","void"]' in (answers_directory / "001").read_text()

    cluster.kill_process_tree(api_process)
    click_button(page, "Continue")
    expect(page.locator("#offline")).to_be_visible()
    cluster.start_role("api")
    expect(page.locator("#offline")).to_be_hidden()
    # A clip load also hides the offline notice, so wait for the stored answer.
    wait_until((answers_directory / "002").exists)
    cluster.http.patch(f"/v1/studies/{study_id}", json={"closed": True})
    page.reload()
    expect_heading(page, "This study is not open")
    page.goto(f"{cluster.url}/play/{study_id}?PROLIFIC_PID={{{{%PROLIFIC_PID%}}}}")
    expect(page.locator("#view")).to_contain_text("id in this link is not valid")


def test_owner_page_shows_report_deletes_participant_and_closes_and_deletes_study(
    page, study_id, start_api_without_worker
):
    api = start_api_without_worker(api_key="sesame")
    for index in range(8):
        SimulatedParticipant(
            api.http, study_id, f"p{index}", press_with_clip_hit_rate
        ).enroll_in_study().play_session().play_session(30 * (index > 1))
    SimulatedParticipant(api.http, study_id, "eager", lambda *trial: True).enroll_in_study().play_session()
    page.goto(f"{api.url}/studies")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="targets").click()
    for title in ("Videos", "Participants"):
        page.get_by_role("heading", name=title).click()
    expect_heading(page, "Versions")
    report = api.http.get(f"/v1/studies/{study_id}/report", headers={"Authorization": "Bearer sesame"}).json()
    for expected_text in (
        f"{api.url}/play/{study_id}",
        "Dropped as careless: 1 of 15 sessions",
        f"ρ = {report['agreement']['long_term']['spearman']:.2f}",
        "<b>Advert</b> · Minutes later",
        "Too close to call",
        "Session 1: too many false alarms",
    ):
        expect(page.locator("#view")).to_contain_text(expected_text)
    assert page.locator(".dot").count() == sum(
        agreement["videos"] for agreement in report["agreement"].values()
    )
    page.set_viewport_size(PHONE_CONTEXT_OPTIONS["viewport"])
    expect_heading(page, "Versions")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    with page.expect_download() as download:
        click_button(page, "Download labels")
    assert download.value.path().read_text().startswith("video,short_term,long_term")

    click_button(page, "Delete eager")
    expect_heading(page, "Participants (8)")
    click_button(page, "Close the study")
    expect_heading(page, "closed")
    click_button(page, "Delete the study")
    expect(page.locator("#view")).to_contain_text("There is none yet")
    assert not api.list_files("studies")
