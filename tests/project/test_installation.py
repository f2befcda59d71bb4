"""Tests of installation from the wheel and a Git URL, and of each container image's packages and command."""

import json
import os
import re
import shutil
import sys
import tomllib
from itertools import chain

import pytest
from packaging.requirements import Requirement

from memorability_core.errors import MemorabilityError
from memorability_core.settings import Settings
from memorability_worker.local import LocalWorker
from tests.conftest import REPOSITORY_ROOT, require_program
from tests.support.container_images import DIRECTORY_BY_ROLE, check_scores_and_edit_lists
from tests.support.media import write_static_clip
from tests.support.processes import check_output, run_process, to_environment_variables, wait_until


def run_pip(bin_directory, *arguments):
    """Run pip for the interpreter in `bin_directory`, with the project's constraints replacing the host's."""
    check_output(
        *(sys.executable, "-m", "pip", "--python", bin_directory / "python"),
        *arguments,
        env=os.environ
        | {
            "PIP_CONSTRAINT": (REPOSITORY_ROOT / "constraints.txt").as_uri(),
            "CMAKE_ARGS": f"-DPYTHON_EXECUTABLE={bin_directory}/python",
        },
    )


def create_virtual_environment(environment_directory, requirement):
    """Install `requirement` into a new virtual environment, and return its `bin` directory."""
    check_output(sys.executable, "-m", "venv", "--without-pip", environment_directory)
    run_pip(environment_directory / "bin", "install", "--no-compile", requirement)
    return environment_directory / "bin"


@pytest.fixture(scope="module")
def bin_directories_by_role(checkout_directory, otio, tmp_path_factory):
    """The `bin` directory of one virtual environment per role, with that role's extras installed.

    The wheel is built from only the files in the Docker build context.
    """
    build_directory = tmp_path_factory.mktemp("images")
    context_names = re.findall("^!(.+)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE)
    shutil.copytree(
        checkout_directory,
        build_directory / "src",
        ignore=lambda directory, names: (
            {*names} - {*context_names} if directory == str(checkout_directory) else []
        ),
    )
    check_output(
        sys.executable, "-m", "build", "--wheel", "--outdir", build_directory, build_directory / "src"
    )
    (wheel,) = build_directory.glob("*.whl")
    yield {
        role: create_virtual_environment(build_directory / role, f"{wheel}[{read_extras(role)}]")
        for role in DIRECTORY_BY_ROLE
    }
    shutil.rmtree(build_directory)


def read_extras(role):
    """Return the comma-separated extras that the Dockerfile of `role` installs by default."""
    default_extra = re.search(r"^ARG EXTRA=(\w+)|\Z", read_dockerfile(role), re.MULTILINE)[1]
    return re.search(r'"/src\[(.+)\]"', read_dockerfile(role))[1].replace("$EXTRA", default_extra or "")


def read_dockerfile(role):
    return (REPOSITORY_ROOT / DIRECTORY_BY_ROLE[role] / "Dockerfile").read_text()


def load_compose_services(project_directory, *override_files):
    """Return the services that `docker-compose config` resolves with `override_files` applied."""
    arguments = [part for name in ("docker-compose.yml", *override_files) for part in ("-f", name)]
    return json.loads(
        check_output(
            require_program("docker-compose"), *arguments, "config", "--format=json", cwd=project_directory
        )
    )["services"]


def test_compose_publishes_only_api_on_loopback_and_defines_health_checks(checkout_directory):
    services = load_compose_services(checkout_directory)
    published_ports = [
        (name, port["host_ip"])
        for name, service_config in services.items()
        for port in service_config.get("ports", [])
    ]
    assert published_ports == [("api", "127.0.0.1")]
    assert all(
        service_config["healthcheck"]["test"] and "container_name" not in service_config
        for service_config in services.values()
    )
    assert all("\nUSER app\n" in read_dockerfile(role) for role in DIRECTORY_BY_ROLE)
    gpu_worker = load_compose_services(checkout_directory, "docker-compose.gpu.yml")["worker"]
    assert gpu_worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [
        service_config["build"]["args"]["EXTRA"] for service_config in (services["worker"], gpu_worker)
    ] == ["cpu", "worker"]


def test_worker_image_name_is_unique_per_configuration(checkout_directory, monkeypatch):
    workers = [
        load_compose_services(checkout_directory)["worker"],
        load_compose_services(checkout_directory, "docker-compose.gpu.yml")["worker"],
    ]
    monkeypatch.setenv("WORKER_EXTRA", "worker")
    workers.append(load_compose_services(checkout_directory)["worker"])
    assert len({worker["image"] for worker in workers}) == 3
    assert {worker["pull_policy"] for worker in workers} == {"never"}


def test_python_version_is_consistent_across_project_files():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert (
        project["requires-python"] == f">={version}"
        and f"Python {version}" in (REPOSITORY_ROOT / "README.md").read_text()
    )
    assert {
        image_version
        for role in DIRECTORY_BY_ROLE
        for image_version in re.findall(r"FROM python:([\d.]+)", read_dockerfile(role))
    } == {version}


def test_compose_uses_redis_url_and_port_from_env_file(checkout_directory):
    (checkout_directory / ".env").write_text(
        "MEMORABILITY_REDIS_URL=redis://other/1\nMEMORABILITY_PORT=9000\n"
    )
    services = load_compose_services(checkout_directory)
    (checkout_directory / ".env").unlink()
    assert {services[role]["environment"]["MEMORABILITY_REDIS_URL"] for role in DIRECTORY_BY_ROLE} == {
        "redis://other/1"
    }
    (port,) = services["api"]["ports"]
    assert (port["published"], port["target"]) == (services["api"]["environment"]["MEMORABILITY_PORT"], 9000)


def test_cpu_images_exclude_torch_and_are_under_one_gigabyte(bin_directories_by_role):
    for bin_directory in bin_directories_by_role.values():
        assert not [*bin_directory.parent.glob("lib/*/site-packages/torch")]
        assert sum(file.lstat().st_size for file in bin_directory.parent.rglob("*")) < 10**9


def test_missing_torch_error_names_required_extra(bin_directories_by_role, checkpoints, tmp_path):
    command = [
        bin_directories_by_role["worker"] / "memorability",
        "extract",
        write_static_clip(tmp_path / "a.mp4"),
        "--features",
    ]
    options = ["--checkpoint", checkpoints[0], "--cache-dir", tmp_path, "--data-dir", tmp_path]
    for name in ("i3d", "aesthetic"):
        completed = run_process([*command, name, *options])
        assert (
            completed.returncode == 1
            and "`worker`" in completed.stderr
            and "Traceback" not in completed.stderr
        )


def test_image_commands_pass_health_checks_and_produce_scores_and_edit_lists(
    bin_directories_by_role, checkout_directory, cluster, sample_data_directory, tmp_path
):
    cluster.start_redis()
    health_checks = []
    for role, service_config in (
        (role, load_compose_services(checkout_directory)[role]) for role in DIRECTORY_BY_ROLE
    ):
        lines = re.findall("^ENV (.+)", read_dockerfile(role), re.MULTILINE)
        image_environment = (
            dict(assignment.split("=") for assignment in " ".join(lines).split())
            | service_config["environment"]
        )
        # Replace the containers' paths and addresses with local ones. Setting `allowed_hosts` makes the API
        # generate a key, as binding to all interfaces would, while it stays on loopback.
        test_environment = to_environment_variables(
            cluster.settings | {"cache_dir": tmp_path / "cache", "alive_file": tmp_path / f"{role}-alive"}
        )
        test_environment |= {"MEMORABILITY_HOST": "127.0.0.1"}
        assert image_environment.keys() - test_environment.keys() == {"HF_HOME"}
        environment = {
            name: test_environment[name] for name in image_environment.keys() & test_environment.keys()
        }
        environment |= to_environment_variables({"port": cluster.port, "allowed_hosts": "proxy.example"})
        environment["PATH"] = f"{bin_directories_by_role[role]}:{os.defpath}"
        cluster.spawn_process(
            json.loads(re.search("^CMD (.+)", read_dockerfile(role), re.MULTILINE)[1]),
            environment,
            cwd=tmp_path,
        )
        check_type, *check_command = service_config["healthcheck"]["test"]
        health_checks.append(
            (
                ["sh", "-c", check_command[0].replace("$$", "$")]
                if check_type == "CMD-SHELL"
                else check_command,
                environment,
            )
        )
    cluster.wait_until_ready()
    for check_command, environment in health_checks:
        wait_until(
            lambda command=check_command, command_environment=environment: (
                run_process(command, env=command_environment).returncode == 0
            ),
            10,
        )

    clip_path = write_static_clip(tmp_path / "clip.mp4")
    assert cluster.post_job(clip_path).status_code == 401
    curl_command = re.search("curl .+", cluster.read_log())[0]
    assert 0 < json.loads(check_output("sh", "-c", curl_command, cwd=tmp_path))["result"]["short_term"] < 1
    check_scores_and_edit_lists(cluster, sample_data_directory / "clips" / "sam2_01_dog.mp4")


def test_wheel_and_git_installations_return_expected_score(
    bin_directories_by_role, checkout_directory, score_paths, sample_data_directory, tmp_path
):
    clip_path, bin_directory = (
        sample_data_directory / "clips" / "sam2_01_dog.mp4",
        bin_directories_by_role["worker"],
    )
    expected_score = pytest.approx(score_paths([clip_path], ["a dog"])[0].short_term, abs=1e-4)
    command = [
        bin_directory / "memorability",
        "score",
        clip_path,
        "--caption",
        "a dog",
        "--json",
        "--data-dir",
    ]
    assert json.loads(check_output(*command, "from-wheel", cwd=tmp_path))["short_term"] == expected_score

    run_pip(bin_directory, "uninstall", "--yes", "memorability")
    run_pip(bin_directory, "install", f"memorability[cpu] @ git+file://localhost{checkout_directory}")
    assert json.loads(check_output(*command, "from-git", cwd=tmp_path))["short_term"] == expected_score


def test_constraints_pin_every_dependency_within_range_and_contain_no_url():
    text = (REPOSITORY_ROOT / "constraints.txt").read_text()
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(
        Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())
    ):
        versions = [str(pin.specifier)[2:] for pin in pins if pin.name == requirement.name]
        assert requirement.name == "memorability" or (
            versions and all(version in requirement.specifier for version in versions)
        ), requirement
    assert "://" not in text and all(
        "--constraint /src/constraints.txt" in read_dockerfile(role) for role in DIRECTORY_BY_ROLE
    )


def test_windows_error_recommends_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(MemorabilityError, match=r"WSL.*docker compose"):
        LocalWorker(Settings(data_dir="unused", cache_dir="unused"))
    completed = run_process(["bash", "-c", 'OSTYPE=msys; source "$0" score', REPOSITORY_ROOT / "run"])
    assert completed.returncode == 1 and "WSL" in completed.stderr
