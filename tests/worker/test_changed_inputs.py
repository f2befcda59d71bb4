"""Tests that a file modified or deleted between hashing and decoding produces no features or output."""

import base64
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorability_core.files.input_file import InputFile
from memorability_core.files.inputs import LocalInput
from memorability_core.settings import Settings
from memorability_worker.local import LocalWorker
from memorability_worker.media.processes.pool import DecoderPool
from tests.support.media import create_random_texture, write_static_clip, write_video
from tests.support.processes import run_cli, unpack_test_bundle

pytestmark = pytest.mark.main_path


@pytest.fixture
def video_paths(tmp_path):
    """Return the paths of two uncompressed videos with equal file sizes and different content."""
    options = {"codec": "rawvideo"}
    return [
        write_video(tmp_path / f"{seed}.y4m", [create_random_texture(seed)] * 3, **options)
        for seed in range(2)
    ]


@pytest.fixture
def extract_file(tmp_path):
    """Yield a function that returns the `aesthetic` extraction of the file at `path`."""
    with LocalWorker(Settings(data_dir=tmp_path / "data")) as worker:
        specs = [worker.pipeline.extractors.get_by_name("aesthetic").spec]
        yield lambda path: next(worker.extract_inputs([LocalInput("video", path)], specs))


def intercept_decode(monkeypatch, before_decode, after_decode=lambda: None):
    """Patch `DecoderPool.run` to call `before_decode` first, and `after_decode` when it returns or raises."""

    def run_with_hooks(*arguments):
        before_decode()
        try:
            return original_run(*arguments)
        finally:
            after_decode()

    original_run = DecoderPool.call_function
    monkeypatch.setattr(DecoderPool, "call_function", run_with_hooks)


def overwrite_and_restore_times(path, other_path):
    """Copy `other_path` over `path`, and restore the access and modification times of `path`."""
    original_stat = path.stat()
    shutil.copyfile(other_path, path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


FILE_MUTATIONS = {
    "renamed over": lambda path, other_path: other_path.replace(path),
    "overwritten": lambda path, other_path: shutil.copyfile(other_path, path),
    "overwritten with its times": overwrite_and_restore_times,
    "truncated": lambda path, other_path: os.truncate(path, 10),
    "removed": lambda path, other_path: path.unlink(),
}


@pytest.mark.parametrize("mutation_name", FILE_MUTATIONS)
def test_modified_file_fails_as_unreadable_and_stores_no_features(
    video_paths, extract_file, monkeypatch, tmp_path, mutation_name
):
    intercept_decode(monkeypatch, lambda: FILE_MUTATIONS[mutation_name](*video_paths))
    assert extract_file(video_paths[0]).error.code == "unreadable_file"
    assert not [*tmp_path.glob("data/features/*/*")]


def test_file_swapped_during_decode_and_restored_yields_original_features(
    video_paths, extract_file, monkeypatch, tmp_path
):
    def swap_files():
        video_paths[0].rename(temporary_path := tmp_path / "spare")
        video_paths[1].rename(video_paths[0])
        temporary_path.rename(video_paths[1])

    def extract_row(path):
        return extract_file(path).features["aesthetic"].parts["mean"].tolist()

    expected_row, second_video_row = map(extract_row, video_paths)
    shutil.rmtree(tmp_path / "data" / "features")
    intercept_decode(monkeypatch, swap_files, swap_files)
    assert extract_row(video_paths[0]) == expected_row != second_video_row


def test_highlight_fails_if_scored_file_is_replaced(reference_images, monkeypatch, tmp_path):
    paths = [
        write_video(tmp_path / f"{index}.mp4", [photo] * 10, 10)
        for index, photo in enumerate(reference_images)
    ]
    intercept_decode(monkeypatch, lambda: paths[1].replace(paths[0]))
    command_result = run_cli("highlight", paths[0], "--model", "fast", "--out", tmp_path / "best.png")
    assert "unreadable_file" in command_result.stderr and not (tmp_path / "best.png").exists()


@pytest.mark.parametrize("mutation_name", ["renamed over", "overwritten with its times", "removed"])
def test_report_does_not_embed_file_modified_after_scoring(monkeypatch, tmp_path, mutation_name):
    paths = [write_static_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(3)]
    encoded_videos = [base64.b64encode(path.read_bytes()) for path in paths]
    monkeypatch.setattr(
        "memorability.cli.scoring.print_results", lambda _: FILE_MUTATIONS[mutation_name](*paths[1:])
    )
    options = ["--report", report_path := tmp_path / "report.html", "--embed-videos"]
    command_result = run_cli("score", *paths[:2], *options, model=unpack_test_bundle(tmp_path))
    assert command_result.returncode == 0, command_result.stderr
    assert [video in report_path.read_bytes() for video in encoded_videos] == [True, False, False]


def test_named_pipe_is_rejected_without_blocking(extract_file, tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    assert extract_file(tmp_path / "pipe.mp4").error.code == "unreadable_file"


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 300_000), st.integers(0, 100_000)), max_size=8))
def test_readers_of_one_descriptor_have_independent_offsets(tmp_path_factory, reads):
    (path := tmp_path_factory.getbasetemp() / "offsets").write_bytes(content := bytes(range(251)) * 1000)
    with InputFile(path) as file:
        readers = [file.open(), file.open()]
        for index, offset, byte_count in reads:
            readers[index].seek(offset)
            readers[1 - index].read(70_000)
            assert readers[index].read(byte_count) == content[offset : offset + byte_count]
