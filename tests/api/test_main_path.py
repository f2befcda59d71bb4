"""Test the README workflow: score a real video through a running service, without an API key."""

import re

import pytest

from memorability import Client
from tests.support.processes import WAIT_HEADERS, wait_until

pytestmark = pytest.mark.main_path


def test_posted_video_matches_cli_scores_and_exports_edit_lists(
    service, sample_data_directory, score_paths, otio
):
    clip = sample_data_directory / "clips" / "sam2_01_dog.mp4"
    form = {"file": (clip.name, clip.read_bytes()), "timeline": (None, "true")}
    job_url = service.anonymous_http.post("/v1/jobs", files=form).headers["location"]
    job = service.anonymous_http.get(job_url, headers=WAIT_HEADERS).json()
    (expected,) = score_paths([clip])
    assert job["result"]["short_term"] == pytest.approx(expected.short_term, abs=0.002)
    assert job["result"]["long_term"] == pytest.approx(expected.long_term, abs=0.002)
    for format, adapter in (("otio", "otio_json"), ("edl", "cmx_3600")):
        text = service.download_file(service.request_edit_list(job["id"], format)["id"])
        assert otio.adapters.read_from_string(text, adapter).find_clips()
    with Client(service.url) as client:
        assert job["id"] in [listed_job.id for listed_job in client.jobs()]


def test_serve_prints_link_with_api_key(service):
    assert wait_until(lambda: re.search(r"Ready\. Open (\S+)", service.read_log()))[1] == service.page_url
