"""Playwright helpers and test media for the browser tests."""

import re

from playwright.sync_api import expect

from tests.support.media import BLUE, GREEN, RED, create_random_texture, write_video, write_video_with_audio

# JavaScript that returns the index of the strongest RGB channel in the player's current frame, or null
# if no frame is ready or the frame is dark.
DOMINANT_CHANNEL_SCRIPT = """() => {
  const video = document.querySelector("video"), context = document.createElement("canvas").getContext("2d");
  if (video.seeking || video.readyState < 2) return null;
  context.drawImage(video, 0, 0, 8, 8);
  const color = [...context.getImageData(4, 4, 1, 1).data].slice(0, 3);
  return Math.max(...color) > 100 ? color.indexOf(Math.max(...color)) : null;
}"""


def write_rgb_shots_video(path, video_start_seconds, audio_start_seconds):
    """Write a video of red, green and blue one-second shots to `path`, and return `path`.

    Its video stream starts at `video_start_seconds`, and its audio stream at `audio_start_seconds`.
    """
    shot_frames = [
        (0.25 * create_random_texture(seed) + [0.75 * channel for channel in rgb]).astype("uint8")
        for seed, rgb in enumerate((RED, GREEN, BLUE))
    ]
    codec = "libvpx" if path.suffix == ".webm" else "libx264"
    video_frames = [frame for frame in shot_frames for _ in range(10)]
    silent_path = write_video(path.with_stem("silent"), video_frames, 10, codec=codec, options={"g": "5"})
    return write_video_with_audio(path, silent_path, video_start_seconds, audio_start_seconds)


def click_button(page, name):
    """Click the first button on `page` whose accessible name is exactly `name`."""
    page.get_by_role("button", name=name, exact=True).first.click()


def submit_files(page, paths, caption="", timeline=True, model="default"):
    """Select `paths` in the upload form, set the first file's `caption` and the job options, and submit."""
    page.set_input_files("#files", paths)
    page.locator("#staged input").first.fill(caption)
    page.get_by_label("Timeline").set_checked(timeline)
    page.locator("#model").select_option(model)
    click_button(page, "Score")


def get_library_links(page):
    """Return a locator for the link in each row of the library table."""
    return page.locator("#library td.video a")


def expect_scored_row_count(page, row_count):
    """Wait until the library has `row_count` rows and no pending jobs."""
    expect(get_library_links(page)).to_have_count(row_count)
    expect(page.get_by_text("still to score")).to_have_count(0)


def open_library_row(page, name):
    """Open the library entry `name`, and wait for its result card."""
    page.locator("#library").get_by_role("link", name=name, exact=True).click()
    expect(page.locator(".result h2")).to_have_text([name])


def download_file(page, button_name):
    """Click the button `button_name`, and return the Playwright `Download` that it starts."""
    with page.expect_download() as download:
        click_button(page, button_name)
    return download.value


def get_open_job_id(page):
    """Return the first job ID in the URL of `page`."""
    return re.search("[0-9a-f]{46}", page.url)[0]


def intercept_requests(page, pattern, method="POST"):
    """Pause `method` requests whose URL matches `pattern`, and return the list that collects their routes.

    Each request stays pending until the test continues or aborts its route.
    """
    pending_routes = []
    page.route(
        pattern,
        lambda route: pending_routes.append(route) if route.request.method == method else route.fallback(),
    )
    return pending_routes


def wait_for_condition(page, condition):
    """Poll `condition` and return its first truthy result. Raise `TimeoutError` after about 100 seconds.

    Sleep through `page`, because Playwright dispatches request events only during its own calls.
    """
    for _ in range(2000):
        if result := condition():
            return result
        page.wait_for_timeout(50)
    raise TimeoutError("The condition is still false after 2000 polls at intervals of 50 ms.")
