"""Tests of weight downloads, against an HTTP server on the loopback interface."""

import hashlib
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from memorability_core.errors import MemorabilityError
from memorability_core.settings import Settings
from memorability_worker.weights.downloads import WEIGHTS_SOURCES, PretrainedWeights, WeightsSource
from tests.support.processes import run_cli

WEIGHTS_BYTES = b"weights" * 1000


@pytest.fixture
def serve_weights(tmp_path, monkeypatch):
    """Serve net.pth, and yield a function that registers `name` and `sha256` as I3D's source and returns its
    `PretrainedWeights`.
    """
    (tmp_path / "net.pth").write_bytes(WEIGHTS_BYTES)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def register_weights(sha256, name="net.pth"):
        monkeypatch.setitem(
            WEIGHTS_SOURCES, "i3d", WeightsSource(f"http://127.0.0.1:{server.server_port}/{name}", sha256)
        )
        return PretrainedWeights("i3d", Settings(cache_dir=tmp_path / "cache"))

    yield register_weights
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("digit_count", [64, 8])
def test_download_is_verified_and_cached(serve_weights, tmp_path, digit_count):
    weights = serve_weights(hashlib.sha256(WEIGHTS_BYTES).hexdigest()[:digit_count])
    assert weights.find_local_path() is None and weights.fetch_files().read_bytes() == WEIGHTS_BYTES
    (tmp_path / "net.pth").unlink()
    assert weights.fetch_files().read_bytes() == WEIGHTS_BYTES


def test_download_with_wrong_hash_leaves_no_file(serve_weights, tmp_path):
    with pytest.raises(MemorabilityError, match="SHA-256"):
        serve_weights("0" * 8).fetch_files()
    assert not list((tmp_path / "cache" / "weights").iterdir())


def test_unpublished_hash_is_recorded_on_first_download_and_enforced(serve_weights):
    weights = serve_weights("")
    assert weights.version_tag == hashlib.sha256(WEIGHTS_BYTES).hexdigest()[:8]
    weights.fetch_files().write_bytes(b"altered")
    with pytest.raises(MemorabilityError, match="SHA-256"):
        weights.fetch_files()


def test_download_error_includes_url_and_cache_directory(serve_weights, tmp_path):
    weights = serve_weights("0" * 8, "absent.pth")
    with pytest.raises(MemorabilityError) as exc_info:
        weights.fetch_files()
    assert (
        weights.source.url in exc_info.value.message
        and str(tmp_path / "cache" / "weights") in exc_info.value.message
    )


def test_custom_checkpoint_changes_feature_version(tmp_path):
    (tmp_path / "own.pth").write_bytes(WEIGHTS_BYTES)
    assert (
        PretrainedWeights("tsn", Settings(checkpoint=[f"tsn={tmp_path}/own.pth"])).version_tag
        != PretrainedWeights("tsn", Settings()).version_tag
    )


def test_weights_list_command_reports_pulled_weights(tmp_path):
    assert run_cli("weights", "pull", "siglip").returncode == 0
    status_by_name = {
        line.split()[0]: line.split()[1] for line in run_cli("weights", "list").stdout.splitlines()[1:]
    }
    assert status_by_name.keys() == WEIGHTS_SOURCES.keys() and (
        status_by_name["siglip"],
        status_by_name["tsn"],
    ) == ("yes", "no")


def test_hub_weights_with_wrong_hash_are_rejected_on_every_fetch(tmp_path, monkeypatch):
    """Reproduce the layout of the Hugging Face cache after a download, then corrupt the weights blob."""
    repository_directory, revision = tmp_path / "hub" / "models--test--net", "a" * 40
    (snapshot_directory := repository_directory / "snapshots" / revision).mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (snapshot_directory / name).write_text("{}")
    (blob_path := repository_directory / "blob").write_bytes(WEIGHTS_BYTES)
    (snapshot_directory / "model.safetensors").symlink_to(blob_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    # Advance the clock, because the hash of a recently modified file is not cached.
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 60)
    weights_source = WeightsSource(
        f"http://127.0.0.1/{revision}", hashlib.sha256(WEIGHTS_BYTES).hexdigest(), "test/net"
    )
    monkeypatch.setitem(WEIGHTS_SOURCES, "siglip", weights_source)
    settings = Settings(cache_dir=tmp_path / "cache")
    assert PretrainedWeights("siglip", settings).fetch_files() == snapshot_directory and any(
        (tmp_path / "cache" / "hashes").iterdir()
    )
    time.sleep(0.05)
    blob_path.write_bytes(WEIGHTS_BYTES.upper())
    for _ in range(2):
        with pytest.raises(MemorabilityError, match=f"{blob_path} has SHA-256"):
            PretrainedWeights("siglip", settings).fetch_files()
