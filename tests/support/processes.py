"""Helpers that run the CLI and the service's processes for tests, and terminate only those they started."""

import io
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, chdir, closing, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
import redis

from memorability.cli import run_command
from memorability.operations.supervisor import find_redis_executable
from memorability_api.app import create_app, create_server, listen
from memorability_api.background import start_background
from memorability_core.jobs.lists import ALL, Lists
from memorability_core.main_key import ensure_main_key, register_service
from memorability_core.settings import Settings
from memorability_core.store import FileSystemStore
from tests.conftest import STORED_FORMATS_DIRECTORY, TIMEOUT_SECONDS

CLI_COMMAND = [sys.executable, "-m", "memorability"]
PROCESS_TIMEOUT_SECONDS = 3 * TIMEOUT_SECONDS
HTTP_TIMEOUT_SECONDS = TIMEOUT_SECONDS + 30
WAIT_HEADERS = {"Prefer": f"wait={TIMEOUT_SECONDS}"}
JOB_STORE_PREFIXES = (
    "videos",
    "features",
    "jobs",
    "outcomes",
    "pending",
    "tries",
    "users",
    "incoming",
    "batches",
    "previews",
    "highlights",
    "lists",
    "orders",
    "callbacks",
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition` and return its first truthy value, or raise `TimeoutError` after `timeout_seconds`.

    HTTP transport errors and Redis errors are treated as a false value.
    """
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, redis.RedisError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"The condition is still false after the timeout of {timeout_seconds} seconds.")


def to_environment_variables(settings):
    """Return the mapping `settings` as `MEMORABILITY_*` environment variables."""
    return {f"MEMORABILITY_{name.upper()}": str(value) for name, value in settings.items()}


def run_cli(*arguments, cwd=None, **settings):
    """Run the CLI in this process with `settings` in the environment, and return a `CompletedProcess`.

    Use `run_cli_process` to test behavior that requires a separate process.
    """
    arguments = [*map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch("memorability.cli.service.configure_logs"),
        patch.dict(os.environ, to_environment_variables(settings)),
        chdir(cwd or "."),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        run_command(arguments)
    output = [stream.buffer.getvalue().decode().replace("\r\n", "\n") for stream in (stdout, stderr)]
    return subprocess.CompletedProcess(arguments, exit_info.value.code, *output)


def run_process(command, timeout=PROCESS_TIMEOUT_SECONDS, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=timeout, **options)


def check_output(*command, **options):
    """Run `command`, assert that its exit status is 0, and return its stdout."""
    completed = run_process(command, **options)
    assert completed.returncode == 0, completed.stderr[-3000:]
    return completed.stdout


def run_cli_process(*arguments, cwd=None, **settings):
    return run_process(
        [*CLI_COMMAND, *arguments], env=os.environ | to_environment_variables(settings), cwd=cwd
    )


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def parse_error_response(response):
    """Return the HTTP status code and the error code of `response`."""
    return response.status_code, response.json()["error"]["code"]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def unpack_test_bundle(output_directory):
    """Unpack a small bundle into `output_directory`, and return its path.

    It was trained on synthetic labels, and uses only aesthetic and word features, so it needs no weights.
    """
    shutil.unpack_archive(STORED_FORMATS_DIRECTORY / "format-2.zip", output_directory / "test-bundle")
    return next((output_directory / "test-bundle" / "bundles").iterdir())


class Cluster:
    """Context manager for a Redis server and service roles that share one data directory and one log file.

    `http` sends the generated API key, and `anonymous_http` sends no key.
    """

    def __init__(self, directory, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._socket_directory = tempfile.TemporaryDirectory()  # The length of a Unix socket path is limited.
        self.data_directory = self.directory / "data"
        self.settings = {"data_dir": self.data_directory, "port": self.port, **settings}
        self.http = httpx.Client(base_url=self.url, timeout=HTTP_TIMEOUT_SECONDS)
        self.anonymous_http = httpx.Client(base_url=self.url, timeout=HTTP_TIMEOUT_SECONDS)
        self.processes = []
        self._exit_stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.close()
        for process in self.processes:
            if process.poll() is None:
                self.kill_process_tree(process)
        self.http.close()
        self.anonymous_http.close()
        self._socket_directory.cleanup()

    def spawn_process(self, command, environment=None, **options):
        """Start `command` in a new session, with its output appended to the log, and return the process."""
        with (self.directory / "log").open("ab") as log_file:
            process = subprocess.Popen(
                command,
                env=os.environ | (environment or {}),
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                **options,
            )
        self.processes.append(process)
        return process

    def kill_process_tree(self, process):
        """Send SIGKILL to `process` and all of its descendants, and wait for `process` to exit."""
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in descendants:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait(60)

    def stop_process(self, process, signal_number=signal.SIGTERM):
        """Send `signal_number` to `process`, and return its exit status."""
        process.send_signal(signal_number)
        return process.wait(60)

    def start_redis(self, *options):
        """Start Redis on a Unix socket with the extra command line `options`, and return its process."""
        socket_path = f"{self._socket_directory.name}/redis.sock"
        self.settings["redis_url"] = f"unix://{socket_path}"
        process = self.spawn_process(
            [find_redis_executable(), "--port", "0", "--unixsocket", socket_path, "--save", "", *options],
            cwd=self._socket_directory.name,
        )
        self.redis = redis.Redis(unix_socket_path=socket_path)
        wait_until(Path(socket_path).exists if options else self.redis.ping)
        return process

    def start_role(self, role, command_prefix=(), **settings):
        """Start the CLI command `role` and return its process. For "api" and "serve", wait for `/healthz`."""
        process = self.spawn_process(
            [*command_prefix, *CLI_COMMAND, role], to_environment_variables(self.settings | settings)
        )
        if role in ("api", "serve"):
            wait_until(lambda: process.poll() is not None or self.http.get("/healthz").is_success)
            assert process.poll() is None, self.read_log()
            if "port" not in settings:
                self._use_generated_key(self._read_settings(settings))
        return process

    def start_api_in_process(self, **settings):
        """Run the API server on `self.port` in a thread of this process, and return `self`."""
        settings, stack = self._read_settings(settings), self._exit_stack
        handler = stack.enter_context(closing(logging.FileHandler(self.directory / "log")))
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        listener = stack.enter_context(listen(settings))
        stack.enter_context(register_service(settings))
        server, stop_event = create_server(app := create_app(settings)), threading.Event()
        start_background(app.state.context, stop_event)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()

        def stop_server():
            stop_event.set()
            server.should_exit = True
            thread.join(30)

        stack.callback(stop_server)
        self._use_generated_key(settings)
        return self

    def _read_settings(self, overrides):
        """Parse `self.settings` and `overrides` from strings, as a subprocess parses its environment."""
        return Settings(**{name: str(value) for name, value in (self.settings | overrides).items()})

    def _use_generated_key(self, settings):
        """Set `key`, `page_url` and the `http` client's bearer token, unless `settings.api_key` is set."""
        if not settings.api_key:
            self.key = ensure_main_key(settings)
            self.http.headers["Authorization"] = f"Bearer {self.key}"
            self.page_url = f"{self.url}/#key={self.key}"

    def wait_until_ready(self, timeout_seconds=TIMEOUT_SECONDS):
        """Poll `/readyz` until it succeeds. Fail immediately if a process has exited with status 1."""

        def is_ready():
            assert not any(process.poll() == 1 for process in self.processes), self.read_log()
            return self.http.get("/readyz").is_success

        wait_until(is_ready, timeout_seconds)

    def read_log(self):
        return (self.directory / "log").read_text()

    def post_job(self, path=None, wait_seconds=0, name=None, **fields):
        """POST a job with the form `fields` and the file at `path`, named `name`, and return the response."""
        form_parts = {field: (None, str(value)) for field, value in fields.items()}
        if path:
            form_parts["file"] = (name or path.name, path.read_bytes())
        return self.http.post("/v1/jobs", files=form_parts, headers={"Prefer": f"wait={wait_seconds}"})

    def get_job(self, job_id, wait_seconds=0):
        return self.http.get(f"/v1/jobs/{job_id}", headers={"Prefer": f"wait={wait_seconds}"}).json()

    def run_job(self, path=None, name=None, **fields):
        """POST a job as `post_job` does, and return its JSON when it finishes or after `TIMEOUT_SECONDS`."""
        return self.post_job(path, TIMEOUT_SECONDS, name, **fields).json()

    def wait_for_job(self, job_id):
        """Return the JSON of the job `job_id` when it finishes or after `TIMEOUT_SECONDS`."""
        return self.get_job(job_id, TIMEOUT_SECONDS)

    def request_edit_list(self, job_id, format, wait_seconds=TIMEOUT_SECONDS):
        body, headers = {"format": format, "seconds": 1}, {"Prefer": f"wait={wait_seconds}"}
        return self.http.post(f"/v1/jobs/{job_id}/highlight", json=body, headers=headers).json()

    def download_file(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}/file").raise_for_status().text

    def list_files(self, *directories):
        """Return the sorted paths of all files under `directories`. Both are relative to the data directory.

        `os.walk` is used because `rglob` fails if a directory is deleted concurrently.
        """
        paths = (
            Path(parent, name)
            for directory in directories
            for parent, _, names in os.walk(self.data_directory / directory)
            for name in names
        )
        return sorted(str(path.relative_to(self.data_directory)) for path in paths)

    def read_files(self, *directories):
        """Return the bytes of each file in `directories` by path, omitting files deleted concurrently."""
        store = FileSystemStore(self.data_directory)
        return {name: data for name in self.list_files(*directories) if (data := store.get(name)) is not None}

    def wait_for_background_writes(self):
        """Wait for the store writes that follow a response: finalizing jobs and closing finished batches."""
        batch_lists = Lists(FileSystemStore(self.data_directory), "batches")

        def are_writes_finished():
            return not self.list_files("pending", "orders") and not any(
                self.http.get(f"/v1/batches/{batch_id}").json().get("status") == "done"
                for batch_id, _ in batch_lists.newest(ALL, ["open"])
            )

        wait_until(are_writes_finished)


def start_fault_injection_worker(cluster, **settings):
    """Start `fault_injection_worker` in `cluster` with the extra `settings`, and return its process."""
    command = [sys.executable, "-m", "tests.support.fault_injection_worker"]
    return cluster.spawn_process(
        command, to_environment_variables(cluster.settings | settings), cwd=Path(__file__).parents[2]
    )


def start_s3_server(cluster):
    """Start SeaweedFS on loopback with the bucket "test", and return the `AWS_*` variables to access it."""
    (server_directory := cluster.directory / "weed").mkdir()
    component_names = ("master", "volume", "filer", "s3")
    ports = {
        f"{name}.{port_option}": find_free_port()
        for name in component_names
        for port_option in ("port", "port.grpc")
    }
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (server_directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={server_directory}",
        "-s3",
        f"-s3.config={server_directory}/s3.json",
    ]
    options += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-s3.port.iceberg=0"]
    cluster.spawn_process(
        ["weed", "server", *options, *(f"-{name}={port}" for name, port in ports.items())],
        cwd=server_directory,
    )
    wait_until(lambda: httpx.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/test/").is_success)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    wait_until(lambda: httpx.get(endpoint).status_code)
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_REGION": "us-east-1",
    }


def start_nginx(cluster, executable_path, upstream_url, prefix, http_version):
    """Start nginx in `cluster` as a reverse proxy from `prefix` to `upstream_url`, and return its URL."""
    temp_path_directives = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    proxy_location = f"location {prefix} {{ proxy_pass {upstream_url}/; }}"
    server_directives = (
        f"listen 127.0.0.1:{cluster.port}; {proxy_location} proxy_http_version {http_version};"
    )
    http_directives = f"access_log off; {temp_path_directives} server {{ {server_directives} }}"
    (cluster.directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ {http_directives} }}"
    )
    cluster.spawn_process([executable_path, "-p", cluster.directory, "-c", "nginx.conf", "-e", "stderr"])
    wait_until(lambda: cluster.http.get(f"{prefix}healthz").is_success)
    return cluster.url + prefix
