"""Test that uploads from the web page recover from reloads, network failures and proxy errors."""

import pytest
from playwright.sync_api import expect

from tests.support.media import write_static_clip
from tests.support.pages import (
    click_button,
    get_library_links,
    intercept_requests,
    open_library_row,
    submit_files,
    wait_for_condition,
)
from tests.support.processes import JOB_STORE_PREFIXES

UPLOAD_URL_PATTERN = "**/v1/jobs"


def write_dummy_files(directory, file_count, size_bytes=100):
    """Write `file_count` distinct .mp4 files of `size_bytes` each to `directory`, and return their paths."""
    for index in range(file_count):
        (directory / f"{index}.mp4").write_bytes(bytes([index]) * size_bytes)
    return [directory / f"{index}.mp4" for index in range(file_count)]


def list_names_and_captions(service):
    """Return the `(video, caption)` pair of each job of `service`, oldest first."""
    return [(job["video"], job["caption"]) for job in reversed(service.http.get("/v1/jobs").json()["jobs"])]


def test_remove_aborts_upload_and_leaves_no_files_even_if_fully_sent(
    page, start_api_without_worker, tmp_path
):
    service, (path,) = start_api_without_worker(), write_dummy_files(tmp_path, 1, 3_000_000)
    page.goto(service.page_url)
    cdp_session = page.context.new_cdp_session(page)
    throttled_conditions = {
        "offline": False,
        "latency": 0,
        "downloadThroughput": -1,
        "uploadThroughput": 100_000,
    }
    cdp_session.send("Network.enable")
    cdp_session.send("Network.emulateNetworkConditions", throttled_conditions)
    submit_files(page, [path])
    wait_for_condition(page, lambda: service.list_files("incoming"))
    with page.expect_event("requestfailed"):
        click_button(page, "Remove 0.mp4")
    wait_for_condition(page, lambda: not service.list_files(*JOB_STORE_PREFIXES))

    # Simulate a proxy that buffers the whole file, and forwards it before or after the page withdraws it.
    pending_routes = intercept_requests(page, UPLOAD_URL_PATTERN)
    for is_late in (False, True):
        submit_files(page, [path])
        idempotency_key = (
            wait_for_condition(page, lambda: pending_routes).pop().request.headers["idempotency-key"]
        )
        request_options = {"files": {"file": b"1"}, "headers": {"Idempotency-Key": idempotency_key}}
        assert is_late or service.http.post("/v1/jobs", **request_options).is_success
        with page.expect_response("**/v1/uploads/*"):
            click_button(page, "Remove 0.mp4")
        assert not service.http.post("/v1/jobs", **request_options).is_success and not service.list_files(
            *JOB_STORE_PREFIXES
        )
    expect(page.locator("#staged li")).to_have_count(0)
    wait_for_condition(page, lambda: page.evaluate("localStorage.length") == 0)


def test_reload_warns_lists_missing_files_and_reuploads_only_those(page, start_api_without_worker, tmp_path):
    service, paths, dialog_types = start_api_without_worker(), write_dummy_files(tmp_path, 12), []
    page.on("dialog", lambda dialog: dialog_types.append(dialog.type))
    page.goto(service.page_url)
    pending_routes = intercept_requests(page, UPLOAD_URL_PATTERN)
    submit_files(page, paths)
    page.get_by_label("Caption for 11.mp4").fill("the last")
    for _ in range(4):
        wait_for_condition(page, lambda: pending_routes).pop().continue_()
    wait_for_condition(page, lambda: pending_routes)
    other_tab = page.context.new_page()
    other_tab.goto(service.page_url)
    expect(get_library_links(other_tab)).to_have_count(4)
    other_tab.wait_for_timeout(500)
    assert other_tab.locator("#staged li").count() == 0
    other_tab.close()

    page.reload()
    page.unroute(UPLOAD_URL_PATTERN)
    assert dialog_types == ["beforeunload"]
    expect(page.locator("#sending")).to_contain_text("8 of 12 files were not sent")
    expect(page.locator("#staged .name")).to_have_text([path.name for path in paths[4:]])
    page.set_input_files("#files", paths)
    expect(get_library_links(page)).to_have_count(12)
    assert list_names_and_captions(service) == [
        (path.name, "the last" if path is paths[-1] else None) for path in paths
    ]
    expect(page.locator("#staged li")).to_have_count(0)
    page.reload()
    assert dialog_types == ["beforeunload"] and page.evaluate("localStorage.length") == 0

    open_library_row(page, "3.mp4")
    page.go_back()
    expect(page.locator(".result")).to_have_count(0)
    expect(get_library_links(page)).to_have_count(12)
    expect(page.get_by_role("link", name="3.mp4")).to_be_focused()


def test_caption_typed_before_or_during_upload_applies_to_its_file(page, start_api_without_worker, tmp_path):
    service, name = start_api_without_worker(), 'the "best" cut.mp4'
    page.goto(service.page_url)
    pending_routes = intercept_requests(page, UPLOAD_URL_PATTERN)
    page.set_input_files(
        "#files", [{"name": name, "mimeType": "video/mp4", "buffer": data} for data in (b"1", b"2")]
    )
    first_input, second_input = (
        page.get_by_label(f"Caption for {label}", exact=True) for label in (name, f"{name} (2)")
    )
    first_input.fill("a dog")
    page.keyboard.press("Enter")
    expect(second_input).to_be_focused()
    assert not pending_routes
    page.keyboard.press("Enter")
    wait_for_condition(page, lambda: pending_routes).pop().continue_()
    wait_for_condition(page, lambda: pending_routes)
    page.locator("#staged input").press_sequentially("a c")
    pending_routes.pop().continue_()
    expect(page.locator("#staged")).to_contain_text("Sent")
    page.keyboard.type("at\n")
    expect(page.locator("#library .one-line")).to_have_text(["a cat", "a dog"])
    expect(get_library_links(page)).to_have_text([f"{name} (2)", name])


def test_open_result_stays_open_when_another_upload_finishes(page, start_api_without_worker, tmp_path):
    service, (first_path, second_path) = start_api_without_worker(), write_dummy_files(tmp_path, 2)
    page.goto(service.page_url)
    submit_files(page, [first_path])
    expect(page.locator(".result")).to_contain_text("Waiting")
    submit_files(page, [second_path])
    expect(get_library_links(page)).to_have_count(2)
    expect(page.locator("#staged li")).to_have_count(0)
    expect(page.locator(".result h2")).to_have_text(["0.mp4"])


def test_revision_with_lost_response_creates_one_job(page, start_api_without_worker, tmp_path):
    service = start_api_without_worker()
    job_id = service.post_job(write_dummy_files(tmp_path, 1)[0]).json()["id"]
    service.http.post(f"/v1/jobs/{job_id}/cancel")
    page.goto(service.page_url)
    open_library_row(page, "0.mp4")
    pending_routes = intercept_requests(page, "**/revise")
    click_button(page, "Score it")
    for _ in range(2):
        (route := wait_for_condition(page, lambda: pending_routes).pop()).fetch()
        route.abort()
    wait_for_condition(page, lambda: pending_routes).pop().continue_()
    expect(page.locator(".result")).to_contain_text("Waiting")
    assert len(list_names_and_captions(service)) == 2


def test_upload_resumes_after_network_outage_without_duplicate_jobs(page, start_api_without_worker, tmp_path):
    service, paths = start_api_without_worker(), write_dummy_files(tmp_path, 3)
    page.goto(service.page_url)
    pending_routes = intercept_requests(page, UPLOAD_URL_PATTERN)
    submit_files(page, paths)
    route = wait_for_condition(page, lambda: pending_routes).pop()
    headers = {"Idempotency-Key": route.request.headers["idempotency-key"]}
    service.http.post("/v1/jobs", files={"file": ("0.mp4", b"0")}, headers=headers).raise_for_status()
    page.context.set_offline(True)
    route.abort()  # The job was created, and only the response is lost.
    page.unroute(UPLOAD_URL_PATTERN)
    expect(page.locator("#staged")).to_contain_text("Keep this page open: it will carry on by itself")
    page.context.set_offline(False)
    expect(get_library_links(page)).to_have_count(3)
    assert [name for name, _ in list_names_and_captions(service)] == ["0.mp4", "1.mp4", "2.mp4"]


def test_directory_deleted_file_and_oversized_file_get_specific_errors(
    page, start_api_without_worker, tmp_path
):
    service, (deleted_path, oversized_path) = (
        start_api_without_worker(max_upload_bytes=1000),
        write_dummy_files(tmp_path, 2, 20_000_000),
    )
    page.goto(service.page_url)
    drag_parameters = {"x": 300, "data": {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}}
    cdp_session = page.context.new_cdp_session(page)
    # Drop just as the pointer moves from the header to the form.
    for event_type, y in (("dragEnter", 10), ("dragOver", 10), ("drop", 150)):
        cdp_session.send("Input.dispatchDragEvent", {"type": event_type, "y": y, **drag_parameters})
    expect(page.locator("#staged")).to_contain_text("This is a folder")
    page.set_input_files("#files", [deleted_path, oversized_path])
    expect(page.locator("#staged li")).to_have_count(3)
    deleted_path.unlink()
    click_button(page, "Score")
    expect(page.locator("#staged .bad")).to_contain_text(
        ["a folder", "cannot be read", "over the limit of 1,000"]
    )


@pytest.mark.parametrize("prefix", ["/", "/tools/memorability/"])
def test_page_works_behind_nginx_with_api_key(
    page, start_api_without_worker, start_reverse_proxy, tmp_path, prefix
):
    page.goto(start_reverse_proxy(start_api_without_worker(api_key="sesame").url, prefix))
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    submit_files(page, [write_static_clip(tmp_path / "a.mp4"), *write_dummy_files(tmp_path, 1, 1_100_000)])
    expect(page.locator("#staged")).to_contain_text("A proxy in front of the service refuses")
    open_library_row(page, "a.mp4")
    page.route(
        UPLOAD_URL_PATTERN, lambda route: route.abort("connectionreset")
    )  # Simulates a proxy disconnect.
    click_button(page, "Try again")
    expect(page.locator("#staged")).to_contain_text(
        "A proxy in front of the service may refuse a file of 1.1 MB"
    )
    page.reload()
    expect(page.locator(".result")).to_contain_text("Waiting")
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("POST /v1/batches", exact=True)).to_be_visible()
