"""Tests that output files are written atomically and that repeated CLI options are rejected."""

import os
import resource
import shlex
import signal
import sys
from contextlib import contextmanager

import pytest
import typer

from memorability.cli import app
from memorability_core.errors import MemorabilityError
from memorability_core.files import outputs
from memorability_core.files.outputs import write_output
from tests.support.media import write_static_clip, write_video
from tests.support.processes import CLI_COMMAND, check_output, run_cli, run_process, unpack_test_bundle
from tests.support.synthetic_datasets import create_feature_dataset

pytestmark = pytest.mark.main_path


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` bytes fail, to simulate a full disk. Subprocesses inherit the limit."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, reference_images):
    """A directory containing a video, a feature dataset, a recipe and a bundle trained from them."""
    directory = tmp_path_factory.mktemp("outputs")
    write_video(directory / "a.mp4", [reference_images[0]] * 10, 10)
    create_feature_dataset(directory / "data", 20)
    recipe_text = '[[heads]]\nname = "a"\nkind = "ridge"\ninputs = [{ feature = "mine" }]\n'
    (directory / "recipe.toml").write_text(recipe_text)
    assert (
        run_cli("train", "recipe.toml", "--data", "data", "--out", "trained", cwd=directory).returncode == 0
    )
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "score a.mp4 --model fast --out scores.csv",
        "score a.mp4 --model fast --report report.html",
        "score a.mp4 --model fast --timeline-out windows.csv",
        "highlight a.mp4 --model fast --out best.mp4",
        "highlight a.mp4 --model fast --out best.png",
        "extract a.mp4 --features aesthetic --out features.npz",
        "evaluate trained --data data --report evaluation.html",
        "train recipe.toml --data data --out model",
    ],
)
def test_full_disk_preserves_existing_output_and_reports_its_path(working_directory, command):
    def read_files():
        return {path: path.read_bytes() for path in working_directory.rglob("*") if path.is_file()}

    assert run_cli(*command.split(), cwd=working_directory).returncode == 0
    expected_files = read_files()
    with limit_file_size(100):
        completed = run_cli(*command.split(), cwd=working_directory)
    assert (
        completed.returncode == 1
        and f"(storage_full): Cannot write {command.split()[-1]}" in completed.stderr
    )
    assert read_files() == expected_files


def test_sigkill_during_write_preserves_existing_file(tmp_path):
    (path := tmp_path / "scores.csv").write_text("earlier")
    script = f"""
import os, pathlib, {outputs.__name__} as outputs
with outputs.replace_output(pathlib.Path({str(path)!r})) as temporary_path:
    temporary_path.write_text("half")
    os.kill(os.getpid(), {signal.SIGKILL.value})
"""
    assert run_process([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert path.read_text() == "earlier"


def test_write_output_preserves_symlink_and_permissions_and_supports_fifo(tmp_path):
    (target_path := tmp_path / "target.csv").touch(0o600)
    (link_path := tmp_path / "link.csv").symlink_to(target_path)
    write_output(link_path, b"scores")
    assert link_path.is_symlink() and target_path.read_bytes() == b"scores"
    assert target_path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe_path := tmp_path / "pipe")
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(pipe_path, b"scores")
        assert reader.read() == b"scores" and pipe_path.is_fifo()
    with pytest.raises(MemorabilityError, match=r"Cannot write .*absent"):
        write_output(tmp_path / "absent" / "a.csv", b"")


@pytest.mark.parametrize("redirection", ["", "--json", "--json 2>&1"])
def test_output_file_is_written_despite_broken_pipe(tmp_path, redirection):
    names = [write_static_clip(tmp_path / f"{seed}.mp4", seed).name for seed in range(3)]
    command = shlex.join(
        [*CLI_COMMAND, "score", *names, "--model", str(unpack_test_bundle(tmp_path)), "--out", "a.csv"]
    )
    check_output("bash", "-o", "pipefail", "-c", f"{command} {redirection} | true", cwd=tmp_path)
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 4


def list_commands(command, path=()):
    """Return (name path, command) for every leaf command under `command`."""
    if not hasattr(command, "commands"):
        return [(path, command)]
    return [
        leaf_command
        for name, child in command.commands.items()
        for leaf_command in list_commands(child, (*path, name))
    ]


def test_every_single_value_option_rejects_repetition():
    checked_options = set()
    for path, command in list_commands(typer.main.get_command(app)):
        for option in command.params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                with pytest.raises(Exception, match=f"{option.opts[0]} was given 2 times"):
                    command.make_context("name", [option.opts[0], "1", f"{option.opts[0]}=2"])
                checked_options.add((*path, option.opts[0]))
    assert {("submit", "--model"), ("study", "export", "--out"), ("serve", "--port")} <= checked_options
    assert run_cli("submit", "a.mp4", "--out", "a.csv", "--model", "a", "--model", "b").returncode == 2
    completed = run_cli("weights", "list", "--checkpoint", "tsn=a", "--checkpoint", "tsn=b")
    assert completed.returncode == 1 and "tsn has two paths" in completed.stderr
