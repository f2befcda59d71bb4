"""Test upload, playback and comparison in Firefox and WebKitGTK."""

import os
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.conftest import TIMEOUT_SECONDS, require_dependency, require_program
from tests.support.pages import DOMINANT_CHANNEL_SCRIPT, write_rgb_shots_video
from tests.support.processes import wait_until


def start_firefox(cluster):
    """Return a WebDriver for headless Firefox. `cluster` is unused, and matches `start_webkit`."""
    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(require_program("firefox-esr")).resolve())
    options.add_argument("-headless")
    return webdriver.Firefox(options, webdriver.FirefoxService(require_program("geckodriver")))


def start_webkit(cluster):
    """Return a WebDriver for WebKitGTK on an Xvfb display, whose process `cluster` manages."""
    driver_path, options = require_program("WebKitWebDriver"), webdriver.WebKitGTKOptions()
    browser_paths = sorted(Path("/usr/lib").glob("*/webkit2gtk-4.*/MiniBrowser"))
    require_dependency(browser_paths, "WebKitGTK's MiniBrowser")
    options.binary_location = str(browser_paths[0])
    options.add_argument("--automation")
    with (display_number_path := cluster.directory / "display").open("w") as file:
        cluster.spawn_process(
            [require_program("Xvfb"), "-displayfd", str(file.fileno())], pass_fds=[file.fileno()]
        )
    environment = {
        "DISPLAY": f":{wait_until(display_number_path.read_text).strip()}",
        # Under CPU load, the compositor of WebKitGTK 2.50 can deadlock with its video sink.
        "WEBKIT_DISABLE_COMPOSITING_MODE": "1",
    }
    return webdriver.WebKitGTK(options, webdriver.WebKitGTKService(driver_path, env=os.environ | environment))


@pytest.mark.parametrize("start_browser", [start_firefox, start_webkit])
def test_browser_uploads_plays_and_compares_videos(
    start_browser, empty_service, cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("SE_OFFLINE", "true")
    paths = [
        write_rgb_shots_video(tmp_path / 'the "best".mp4', 7, 5),
        write_rgb_shots_video(tmp_path / "b.webm", 5, 5),
    ]
    with start_browser(cluster) as browser:
        browser.command_executor.client_config.timeout = TIMEOUT_SECONDS

        def wait_for_elements(selector, expected_count=1):
            wait_until(lambda: len(browser.find_elements(By.CSS_SELECTOR, selector)) == expected_count)
            return browser.find_elements(By.CSS_SELECTOR, selector)

        def evaluate_script(script):
            return browser.execute_script(f"return ({script})()")

        browser.set_window_size(1200, 1000)
        browser.get(empty_service.page_url)
        wait_for_elements("#model option", 2)
        wait_for_elements("#files")[0].send_keys("\n".join(map(str, paths)))
        wait_for_elements("#staged li", 2)
        wait_for_elements("#send")[0].click()
        assert [element.text for element in wait_for_elements(".call", 2)] == ["No reliable call"] * 2
        assert browser.title == 'the "best".mp4 or b.webm · memorability'

        for row_index, path in enumerate(reversed(paths)):
            wait_for_elements("#library td.video a", 2)[row_index].click()
            wait_until(lambda path=path: browser.title.startswith(f"{path.name} ·"))
            wait_for_elements("video:not([hidden])")
            for shot_index in (2, 0, 1):
                wait_for_elements(".window", 3)[shot_index].click()
                wait_until(
                    lambda shot_index=shot_index: evaluate_script(DOMINANT_CHANNEL_SCRIPT) == shot_index, 30
                )
            evaluate_script("() => { document.querySelector('video').play() }")
            wait_until(lambda: evaluate_script("() => document.querySelector('video').ended"), 30)
            assert wait_for_elements(".window", 3)[2].get_attribute("aria-current") == "true"
