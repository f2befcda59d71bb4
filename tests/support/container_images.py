"""Build the three container images with Buildah, run them against a loopback Redis, and score a video.

Run it with `./run images [VIDEO]`, as root on Debian. It needs no container engine and pulls no image,
because it builds a substitute base image from debootstrap and conda-forge's Python.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from memorability.operations.supervisor import find_redis_executable
from tests.conftest import REPOSITORY_ROOT, SAMPLE_DATA_DIRECTORY
from tests.support.processes import Cluster, find_free_port, to_environment_variables, wait_until

DIRECTORY_BY_ROLE = {"api": "services", "worker": "worker", "scorer": "scorer"}
CA_CERTIFICATES_PATH = "/etc/ssl/certs/ca-certificates.crt"


def find_conda():
    """Return the path of micromamba, mamba or conda, or None if none is on PATH."""
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def run_checked_command(*command):
    """Run `command` with its stdout redirected to stderr, and raise if its exit status is not 0."""
    subprocess.run([*map(str, command)], check=True, stdout=sys.stderr, timeout=1800)


def install_python(environment_directory, version):
    """Create a conda environment with Python `version`, and return the interpreter's path."""
    channel_options = ["--override-channels", "-c", "conda-forge"]
    packages = [f"python={version}", "pip"]
    run_checked_command(
        find_conda(), "create", "-y", "-q", "-p", environment_directory, *channel_options, *packages
    )
    return environment_directory / "bin" / "python"


def build_base_image(buildah, build_directory):
    """Build a base image, tagged as in the Dockerfiles' `FROM` lines, with the host's CA certificates."""
    (image_name,) = {
        re.search(r"^FROM (\S+)", (REPOSITORY_ROOT / role_directory / "Dockerfile").read_text(), re.M)[1]
        for role_directory in DIRECTORY_BY_ROLE.values()
    }
    root_directory = build_directory / "root"
    run_checked_command(
        "debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", root_directory
    )
    python_path = install_python(build_directory / "python", re.search(r"\d+\.\d+", image_name)[0])
    shutil.copytree(python_path.parents[1], root_directory / "opt/python", symlinks=True)
    (root_directory / "opt/python/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    shutil.copy(CA_CERTIFICATES_PATH, root_directory / CA_CERTIFICATES_PATH[1:])
    run_checked_command(*buildah, "from", "--name", "base", "scratch")
    run_checked_command(*buildah, "add", "--quiet", "base", root_directory, "/")
    environment_entries = ["PATH=/opt/python/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
    environment_entries += [
        f"{variable}={CA_CERTIFICATES_PATH}" for variable in ("PIP_CERT", "SSL_CERT_FILE")
    ]
    run_checked_command(*buildah, "config", *(f"--env={entry}" for entry in environment_entries), "base")
    run_checked_command(*buildah, "commit", "--quiet", "--rm", "base", f"docker.io/library/{image_name}")


def start_role_container(buildah, cluster, role):
    """Run the image of `role` with its configured user, environment and command, but bound to loopback."""
    run_checked_command(*buildah, "from", "--pull-never", "--name", role, f"memorability-{role}")
    container_info = json.loads(subprocess.check_output([*buildah, "inspect", role], timeout=60))
    # Setting `allowed_hosts` makes the API generate a key, as binding to all interfaces would.
    environment = to_environment_variables(
        {"host": "127.0.0.1", "allowed_hosts": "proxy.example", **cluster.settings}
    )
    environment |= {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    options = ["--isolation=chroot", f"--volume={cluster.data_directory}:/data"]
    options += [f"--env={name}={value}" for name, value in environment.items()]
    return cluster.spawn_process(
        [*buildah, "run", *options, role, "--", *container_info["OCIv1"]["config"]["Cmd"]]
    )


def score_in_containers(buildah, cluster, video_path):
    """Start Redis and one container per role, and return the result for `video_path`."""
    cluster.data_directory.mkdir(mode=0o700)
    os.chown(cluster.data_directory, 1000, 1000)
    redis_port = str(find_free_port())
    redis_command = [find_redis_executable(), "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]
    cluster.spawn_process(redis_command, cwd=cluster.directory)
    cluster.settings = {"port": cluster.port, "redis_url": f"redis://127.0.0.1:{redis_port}/0"}
    role_processes = [start_role_container(buildah, cluster, role) for role in DIRECTORY_BY_ROLE]
    wait_until(
        lambda: (
            any(process.poll() is not None for process in role_processes)
            or cluster.http.get("/readyz").is_success
        ),
        900,
    )
    assert cluster.post_job(video_path).status_code == 401
    return check_scores_and_edit_lists(cluster, video_path)


def check_scores_and_edit_lists(cluster, video_path):
    """Score `video_path` using the generated key, check its edit lists, and return the result.

    The returned result omits the timeline.
    """
    cluster.http.headers["Authorization"] = f"Bearer {(cluster.data_directory / 'api-key').read_text()}"
    job = cluster.run_job(video_path, timeline=True)
    assert job["status"] == "done" and 0 < job["result"]["short_term"] < 1, job
    assert cluster.http.get("/v1/capabilities").json() == {"edit_lists": "available"}
    for format, expected_text in (("otio", "Timeline.1"), ("edl", "* LOC:")):
        assert expected_text in cluster.download_file(cluster.request_edit_list(job["id"], format)["id"])
    return {name: value for name, value in job["result"].items() if name != "timeline"}


def main(video_path):
    assert video_path.is_file(), f"The video path {video_path} is not a file. Specify a video to score."
    assert os.geteuid() == 0 and find_conda(), (
        "This script requires root, and micromamba, mamba or conda on PATH."
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        build_directory = Path(temporary_directory)
        buildah = ["buildah", f"--root={build_directory}/storage", f"--runroot={build_directory}/run"]
        try:
            build_base_image(buildah, build_directory)
            for role, role_directory in DIRECTORY_BY_ROLE.items():
                options = ["--isolation=chroot", "--pull-never", f"--tag=memorability-{role}"]
                dockerfile_path = REPOSITORY_ROOT / role_directory / "Dockerfile"
                run_checked_command(*buildah, "bud", *options, "--file", dockerfile_path, REPOSITORY_ROOT)
            run_checked_command(*buildah, "images")
            with Cluster(build_directory / "cluster") as cluster:
                try:
                    result = score_in_containers(buildah, cluster, video_path)
                finally:
                    print(cluster.read_log(), file=sys.stderr)
        finally:
            run_checked_command(*buildah, "rm", "--all")
            subprocess.run(["umount", "--quiet", build_directory / "storage" / "overlay"], timeout=60)
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SAMPLE_DATA_DIRECTORY / "clips" / "sam2_01_dog.mp4")
