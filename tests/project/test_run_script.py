"""Tests that `./run` installs only the dependencies that a command requires."""

import os
import re
import shutil
import sys

import pytest

from memorability_core import extras
from memorability_worker.runtimes import devices
from tests.support.media import write_static_clip
from tests.support.processes import (
    check_output,
    run_cli,
    run_process,
    to_environment_variables,
    unpack_test_bundle,
    wait_until,
)


def write_script(path, text):
    """Write `text` to `path` as an executable shell script, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def project_directory(checkout_directory, tmp_path):
    """A per-test copy of the working tree, without `.git`, at a path that contains a space."""
    return shutil.copytree(checkout_directory, tmp_path / "a checkout", ignore=shutil.ignore_patterns(".git"))


@pytest.mark.parametrize(
    ("command", "has_gpu", "expected_extras"),
    [
        ("score a.mp4 --model fast", False, ""),
        ("extract a.mp4 --features SigLIP,siglip2_text", False, ""),
        ("--help", False, ""),
        ("extract a.mp4 --features=siglip,aesthetic", False, "worker"),
        ("extract a.mp4 --features tsn --cache-dir empty", False, "worker"),
        ("extract a.mp4 --features timm/resnet50.a1_in1k", False, "worker"),
        ("score a.mp4 --model bundle", False, "worker"),
        ("doctor --model default,bundle", False, "worker"),
        ("score a.mp4 --device cuda:1", False, "worker"),
        ("score a.mp4 --model fast", True, "worker"),
        ("score a.mp4 --model fast --device cpu", True, ""),
        ("train siglip --data absent --out model", False, "train"),
        ("evaluate fast --data absent", False, "train"),
        ("highlight a.mp4 --model fast --out a.edl", False, "edit-lists"),
    ],
)
def test_command_requests_each_required_extra_once(
    command, has_gpu, expected_extras, checkpoints, monkeypatch, tmp_path
):
    installer = write_script(tmp_path / "run", 'echo "$2" >>requests')
    monkeypatch.setattr(extras, "_attempted_extras", {"cpu"})
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: has_gpu)
    write_static_clip(tmp_path / "a.mp4")
    unpack_test_bundle(tmp_path).rename(tmp_path / "bundle")
    (tmp_path / "requests").touch()
    run_cli(
        *command.split(),
        cwd=tmp_path,
        installer=installer,
        data_dir=tmp_path,
        checkpoint=",".join(checkpoints),
    )
    assert (tmp_path / "requests").read_text().split() == expected_extras.split()


def test_run_installs_each_extra_once_and_omits_torch_by_default(project_directory):
    version_line = f"pip 26 (python {(project_directory / '.python-version').read_text().strip()})"
    write_script(project_directory / ".venv/bin/python", f'echo "$@" >>calls; echo "{version_line}"')
    script = " && ".join(
        f"./run {arguments}" for arguments in ("score a", "install train", "install worker", "worker")
    )
    check_output("bash", "-c", f"{script} && {script}", cwd=project_directory)
    assert re.findall(r"pip install .*\[(.+)\]", (project_directory / "calls").read_text()) == [
        "api,cpu",
        "train",
    ]


@pytest.mark.parametrize(
    ("arguments", "runs_linters", "expected_arguments"),
    [
        ("", True, "-m main_path"),
        ("--all -x", True, "-x"),
        ("tests/api/test_api.py", False, "tests/api/test_api.py"),
    ],
)
def test_run_test_selects_linters_and_pytest_arguments(
    project_directory, arguments, runs_linters, expected_arguments
):
    version_line = f"pip 26 (python {(project_directory / '.python-version').read_text().strip()})"
    program_names = (
        "python ruff mypy lint-imports redis-server weed docker-compose chromium firefox-esr geckodriver"
    )
    for name in [*program_names.split(), "WebKitWebDriver", "nginx"]:
        write_script(
            project_directory / ".venv/bin" / name, f'echo {name} "$@" >>calls; echo "{version_line}"'
        )
    check_output(project_directory / "run", "test", *arguments.split(), cwd=project_directory)
    calls = (project_directory / "calls").read_text().splitlines()
    assert calls[-1].endswith(f" {expected_arguments}") and " -m pytest " in calls[-1]
    assert ("mypy" in calls) == runs_linters and ("main_path" in calls[-1]) == (not arguments)


def test_run_installs_missing_python_or_prints_instructions(project_directory, tmp_path):
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("bash", "cat", "cksum", "dirname", "grep", "ln", "mkdir"):
        (bin_directory / name).symlink_to(shutil.which(name))
    write_script(project_directory / ".venv/bin/python", 'echo "pip 25 (python 3.12)"')
    environment = os.environ | {"PATH": str(bin_directory)}
    failed_process = run_process([project_directory / "run", "--version"], env=environment)
    assert (
        failed_process.returncode == 1
        and "Python 3.15 is needed" in failed_process.stderr
        and "uv, micromamba" in failed_process.stderr
    )

    write_script(bin_directory / "micromamba", f'mkdir -p "$5/bin" && ln -s {sys.executable} "$5/bin/python"')
    offline_process = run_process(
        [project_directory / "run", "--version"], env=environment | {"PIP_NO_INDEX": "1"}
    )
    assert "Installing Python 3.15" in offline_process.stderr
    assert check_output(project_directory / ".venv/bin/python", "--version").startswith("Python 3.15")


def test_first_serve_is_ready_before_edit_list_extra_is_built_and_exports_afterwards(
    project_directory, cluster, sample_data_directory, otio, tmp_path
):
    """Block the extra's build with a stub of `renice`, which it calls first, until `release` is created."""
    write_script(tmp_path / "bin/renice", f"until [ -e {tmp_path}/release ]; do sleep 0.1; done")
    environment = to_environment_variables(cluster.settings | {"model": "fast"}) | {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"
    }
    serve_process = cluster.spawn_process([project_directory / "run", "serve"], environment)
    wait_until(lambda: serve_process.poll() is not None or "Ready. Open" in cluster.read_log(), 600)
    key = re.search(rf"Ready\. Open {cluster.url}/#key=(\w+) ", cluster.read_log())[1]
    job = cluster.run_job(sample_data_directory / "clips" / "sam2_01_dog.mp4", timeline=True)
    highlight_job = cluster.request_edit_list(job["id"], "otio", wait_seconds=1)
    assert 0 < job["result"]["short_term"] < 1 and not highlight_job["finished_at"]
    headers = {"Authorization": f"Bearer {key}"}
    assert cluster.http.get("/v1/capabilities", headers=headers).json() == {"edit_lists": "installing"}

    (tmp_path / "release").touch()
    wait_until(lambda: cluster.get_job(highlight_job["id"], wait_seconds=5)["finished_at"], 600)
    assert (
        otio.adapters.read_from_string(cluster.download_file(highlight_job["id"])).duration().to_seconds()
        > 0.9
    )
    assert not [*project_directory.glob(".venv/lib/*/site-packages/torch")]
    assert cluster.stop_process(serve_process) == 0
    shutil.rmtree(project_directory)
