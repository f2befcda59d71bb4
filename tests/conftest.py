"""Pytest configuration and the fixtures shared by all test packages."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
SAMPLE_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
STORED_FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
# How long a test waits for a job or a process. It detects hangs, not slowness, so it is several times the
# expected duration on a loaded machine. It is also the API's limit for `Prefer: wait`.
TIMEOUT_SECONDS = 300
# Two test processes share two cores, where OpenMP's busy-waiting would halve torch's throughput.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The subdirectories of `faults` in which each file must decode to the frames of its clean reference file.
_DECODING_FAULT_NAMES = (
    "alpha clap exif field_coded float_tiff hdr_still icc large_xmp new_parameters new_pid no_end_marker "
    "palette ts_clock turns two_tracks xvid_packed"
)
DECODING_FAULT_PATHS = sorted(
    path for name in _DECODING_FAULT_NAMES.split() for path in SAMPLE_DATA_DIRECTORY.glob(f"faults/{name}/*")
)
FAULT_PATHS = sorted(path for path in SAMPLE_DATA_DIRECTORY.glob("faults/*/*") if path.suffix != ".csv")

try:
    from hypothesis import settings
except ImportError:  # GPU hosts run the tests without the development dependencies.
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def require_dependency(is_available, description):
    """Skip the test, or fail it in CI, unless the dependency named by `description` is available."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")


def require_program(name):
    """Return the path of the executable `name`. Skip the test, or fail it in CI, if it is not on PATH."""
    require_dependency(shutil.which(name), f"{name} on PATH")
    return shutil.which(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Assign one xdist group per module, and one to the users of `created_study`, to share their fixtures."""
    for item in items if config.pluginmanager.hasplugin("xdist") else []:
        uses_study = "created_study" in item.fixturenames or "[study.md]" in item.name
        item.add_marker(pytest.mark.xdist_group("study" if uses_study else item.path.stem))


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """The temporary directory that all xdist workers of one run share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session", autouse=True)
def isolated_settings(run_directory):
    """Isolate the tests from the developer's environment variables, data directory and cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MEMORABILITY_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("MEMORABILITY_DATA_DIR", str(run_directory / "data"))
        patch.setenv("MEMORABILITY_CACHE_DIR", str(run_directory / "cache"))
        # Turn PyAV's deprecation warnings into errors in the decoder subprocesses too.
        warning_filters = [
            f"error:{stream_type}Stream.:DeprecationWarning" for stream_type in ("", "Audio", "Video")
        ]
        patch.setenv("PYTHONWARNINGS", ",".join(warning_filters))
        patch.setenv("XDG_STATE_HOME", str(run_directory / "state"))
        yield


@pytest.fixture(scope="session")
def sample_data_directory():
    require_dependency(SAMPLE_DATA_DIRECTORY.is_dir(), "the data in ../shared")
    return SAMPLE_DATA_DIRECTORY


@pytest.fixture(scope="session")
def otio():
    from memorability_core.extras import is_extra_installed

    require_dependency(is_extra_installed("edit-lists"), "OpenTimelineIO")
    import opentimelineio

    return opentimelineio


@pytest.fixture(scope="session")
def session(isolated_settings):
    from memorability.local.session import Session
    from memorability_core.settings import Settings
    from memorability_worker.local import LocalWorker

    with LocalWorker(Settings()) as worker:
        yield Session(worker)


@pytest.fixture(scope="session")
def score_paths(session):
    """Return a function that scores `paths` in this process, reusing the models loaded by `session`."""
    from memorability_core.bundles import BundleFiles
    from memorability_core.files.inputs import LocalInput
    from memorability_scorer.bundle import load_bundle

    def score_in_process(paths, captions=None, model="default", **options):
        local_inputs = [
            LocalInput(path.name if path else "caption", path, caption)
            for path, caption in zip(paths, captions or [None] * len(paths), strict=True)
        ]
        bundle = load_bundle(BundleFiles.from_name_or_path(model))
        return list(session.score_inputs(local_inputs, bundle, **options))

    return score_in_process


@pytest.fixture(scope="session")
def results_by_clip_path(sample_data_directory, score_paths):
    """The default model's result for each sample clip, by path."""
    paths = sorted((sample_data_directory / "clips").iterdir())
    return dict(zip(paths, score_paths(paths), strict=True))


@pytest.fixture(scope="session")
def checkout_directory(tmp_path_factory):
    """A temporary Git repository with a copy of the working tree in a single commit."""
    from tests.support.processes import check_output

    directory = tmp_path_factory.mktemp("checkout")
    list_command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in check_output(*list_command, cwd=REPOSITORY_ROOT).splitlines():
        if (REPOSITORY_ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / name, directory / name)
    git_options = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*git_options, "commit", "-m", "A copy"]):
        check_output("git", *arguments, cwd=directory)
    return directory


@pytest.fixture
def cluster(tmp_path):
    from tests.support.processes import Cluster

    with Cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture
def start_api_without_worker(cluster):
    """Start Redis, and return a function that starts an in-process API without a worker or scorer."""
    cluster.start_redis()
    return cluster.start_api_in_process


@pytest.fixture(scope="session")
def service(tmp_path_factory, isolated_settings):
    """A `Cluster` running `memorability serve` in a subprocess with default settings."""
    from tests.support.processes import Cluster

    with Cluster(tmp_path_factory.mktemp("service")) as cluster:
        process = cluster.start_role("serve")
        cluster.wait_until_ready(900)
        yield cluster
        cluster.stop_process(process)


@pytest.fixture
def empty_service(service):
    """The `service` fixture after all of its library entries have been deleted."""
    from tests.support.processes import wait_until

    def delete_library_page():
        for entry in (entries := service.http.get("/v1/library").json()["entries"]):
            service.http.delete(f"/v1/jobs/{entry['id']}").raise_for_status()
        return not entries

    wait_until(delete_library_page)
    return service


@pytest.fixture(scope="session")
def reference_images(sample_data_directory):
    """Two RGB frames of real clips, which the default model scores high and low respectively."""
    from memorability_worker.media.sampling import View
    from tests.support.media import sample_file

    names = ("pexels_6963393_impact-hero.mp4", "tvl_diving-h264.mkv")
    return [
        sample_file(sample_data_directory / "clips" / name, [0.5], View("squash", 256)).frames[0][0]
        for name in names
    ]


@pytest.fixture
def start_reverse_proxy(tmp_path):
    """Yield a function that starts nginx as a minimal proxy to `url`, and returns the proxy's URL."""
    from tests.support.processes import Cluster, start_nginx

    with Cluster(tmp_path / "nginx") as cluster:
        yield lambda url, prefix="/", http_version="1.1": start_nginx(
            cluster, require_program("nginx"), url, prefix, http_version
        )


@pytest.fixture(scope="session")
def s3_store_url(tmp_path_factory, isolated_settings):
    """The URL of a bucket on a local SeaweedFS server. The `AWS_*` variables are set for the session."""
    from tests.support.processes import Cluster, start_s3_server

    require_program("weed")
    with Cluster(tmp_path_factory.mktemp("s3")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in start_s3_server(cluster).items():
            patch.setenv(name, value)
        yield "s3://test"


@pytest.fixture(scope="session")
def checkpoints(run_directory, isolated_settings):
    """`NAME=PATH` checkpoint settings: seeded random weights for four networks, and a pretrained ResNet."""
    from filelock import FileLock

    from benchmarks.seeded_weights import create_seeded_checkpoint
    from memorability_worker.weights.hub_snapshots import fetch_snapshot

    resnet_directory = fetch_snapshot("timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef")
    resnet_path = resnet_directory / "model.safetensors"
    with FileLock(run_directory / "checkpoints.lock", timeout=TIMEOUT_SECONDS):
        seeded_checkpoints = [
            create_seeded_checkpoint(name, run_directory) for name in ("i3d", "i3d_r50", "tsn", "c3d")
        ]
    return [*seeded_checkpoints, f"resnet101={resnet_path}"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    path = require_program("chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, request):
    """A browser page. The test fails on a script error, an unexpected dialog or a non-local request."""
    page_errors = []
    page = browser.new_context(**getattr(request, "param", {})).new_page()
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.on("pageerror", page_errors.append)
    page.on(
        "dialog",
        lambda dialog: (
            dialog.accept()
            if dialog.type in ("confirm", "beforeunload")
            else page_errors.append(dialog.message) or dialog.dismiss()
        ),
    )
    page.on(
        "request",
        lambda page_request: (
            re.match(r"http://127\.0\.0\.1:|blob:|data:|file:", page_request.url)
            or page_errors.append(page_request.url)
        ),
    )
    yield page
    page.context.close()
    assert not page_errors


@pytest.fixture(scope="session")
def created_study(service, tmp_path_factory):
    """A minimal study from `study create`, as (directory, study JSON, stderr text).

    The directory contains the input files and a copy of the store's `studies` prefix.
    """
    from tests.support.processes import run_cli
    from tests.support.simulated_participants import write_collection

    study_directory = write_collection(tmp_path_factory.mktemp("study"))
    arguments = "targets --fillers fillers --groups groups.csv --consent consent.txt --viewers 3 --seed 0"
    arguments += " --seconds 0.3 --gap-seconds 0.2 --earliest-hours 0 --model fast --json"
    arguments += " --completion CODE1 --completion https://example.org/done?cc=2"
    completed = run_cli("study", "create", *arguments.split(), "--url", service.url, cwd=study_directory)
    assert completed.returncode == 0, completed.stderr
    study = json.loads(completed.stdout)
    shutil.copytree(service.data_directory / "studies", study_directory / "studies")
    service.http.delete(f"/v1/studies/{study['id']}").raise_for_status()
    return study_directory, study, completed.stderr


@pytest.fixture
def study_id(created_study, cluster):
    """The ID of `created_study`, after its files have been copied into the store of `cluster`."""
    shutil.copytree(created_study[0] / "studies", cluster.data_directory / "studies")
    return created_study[1]["id"]
