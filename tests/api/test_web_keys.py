"""Test that the web page shows an API key's jobs and uploads only to that key."""

import pytest
from playwright.sync_api import expect

from memorability_core.api_keys import ApiKeyRepository
from memorability_core.store import FileSystemStore
from tests.support.pages import (
    click_button,
    get_library_links,
    intercept_requests,
    submit_files,
    wait_for_condition,
)


def submit_api_key(page, key):
    """Submit `key` in the sign-in form, and wait for the sign-out button."""
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_link_signs_in_and_key_is_removed_from_url(page, start_api_without_worker, start_reverse_proxy):
    api = start_api_without_worker()
    api.post_job(caption="a private caption")
    page.goto(api.url)
    expect(page.get_by_role("heading", name="needs its API key")).to_be_visible()
    page.goto(api.page_url)  # Only the fragment changes.
    expect(get_library_links(page)).to_have_count(1)
    assert page.url == f"{api.url}/"
    page.goto(f"{start_reverse_proxy(api.url, '/tools/')}#key={api.key}")
    click_button(page, "Cancel caption")
    expect(page.get_by_role("button", name="Delete caption")).to_be_visible()


def test_unfinished_uploads_are_scoped_to_api_key_and_cleared_on_sign_out(
    page, start_api_without_worker, tmp_path
):
    api, path = start_api_without_worker(), tmp_path / "merger.mp4"
    path.write_bytes(b"bytes")
    ann_key, bob_key = (
        ApiKeyRepository(FileSystemStore(api.data_directory)).create_key(name)[0] for name in ("ann", "bob")
    )
    page.goto(f"{api.url}/#key={ann_key}")
    pending_routes = intercept_requests(page, "**/v1/jobs")
    submit_files(page, [path], "the signing")
    wait_for_condition(page, lambda: pending_routes and page.evaluate("localStorage.length"))
    page.goto("about:blank")

    for key in (None, bob_key, ann_key):
        tab = page.context.new_page()
        tab.goto(api.url)
        if key:
            with tab.expect_response("**/v1/key"):
                submit_api_key(tab, key)
        if key != ann_key:
            tab.wait_for_timeout(600)
            assert "merger" not in tab.content()
    expect(tab.get_by_label("Caption for merger.mp4")).to_have_value("the signing")

    tab.on("dialog", lambda dialog: dialog.accept())
    click_button(tab, "Sign out")
    expect(tab.get_by_role("heading", name="needs its API key")).to_be_visible()
    assert "merger" not in tab.content() and tab.evaluate("localStorage.length + sessionStorage.length") == 0


@pytest.mark.parametrize("action", ["revoke", "sign out"])
def test_revocation_or_sign_out_clears_page_and_stored_key(page, start_api_without_worker, action):
    api = start_api_without_worker()
    key, _ = (keys := ApiKeyRepository(FileSystemStore(api.data_directory))).create_key("ann")
    api.http.headers["Authorization"] = f"Bearer {key}"
    job_id = api.post_job(caption="a private caption").json()["id"]
    page.goto(f"{api.url}/#key={key}&show={job_id}")
    expect(page.locator("#library")).to_contain_text("a private caption")
    keys.revoke_key("ann") if action == "revoke" else click_button(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_visible()
    assert "private" not in page.content() and page.evaluate("sessionStorage.apiKey") is None
