"""Process supervisor of the `serve` command.

It runs Redis, the API, a scorer and one worker per GPU, restarts any that exits, and stops them together.
"""

__lazy_modules__ = ["fcntl"]

import ctypes
import fcntl
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from redis import RedisError

from memorability_core.api_keys import ApiKeyRepository, is_anonymous_access_allowed
from memorability_core.bundles import BundleFiles
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.extras import install_extra
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.records import STAGES
from memorability_core.main_key import ensure_main_key
from memorability_core.progress_bar import stderr
from memorability_core.settings import WILDCARD_HOSTS, Settings, check_platform
from memorability_core.store import open_store
from memorability_core.store.base import PRIVATE_DIRECTORY_MODE, translate_disk_errors
from memorability_worker.runtimes.devices import has_nvidia_gpu

log = logging.getLogger(__name__)
SHUTDOWN_TIMEOUT_SECONDS = 15
_PR_SET_PDEATHSIG = 1


def find_redis_executable() -> str:
    """Return the path of `redis-server` or `valkey-server`, or raise if neither is on PATH."""
    if path := shutil.which("redis-server") or shutil.which("valkey-server"):
        return path
    raise MemorabilityError(
        ErrorCode.INVALID_SETTING,
        "No redis-server or valkey-server is on PATH. Install one, use ./run, or set MEMORABILITY_REDIS_URL.",
    )


def _set_parent_death_signal() -> None:
    """On Linux, request SIGTERM for the calling process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@dataclass
class _ChildProcess:
    """A supervised, restartable subprocess. `process` is set by `start_process`."""

    name: str
    command: list[str]
    environment: dict[str, str]

    def start_process(self) -> None:
        # In a new session, Ctrl-C reaches only the supervisor, which stops Redis last.
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if self.name == "redis" else sys.stderr,
            start_new_session=True,
            preexec_fn=_set_parent_death_signal,
        )

    def reap_process_group(self) -> None:
        """Wait up to `SHUTDOWN_TIMEOUT_SECONDS` for the process to exit, then kill its process group."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _stop_children(children: list[_ChildProcess]) -> None:
    for child in children:
        child.process.terminate()
    for child in children:
        child.reap_process_group()


def _list_worker_devices(settings: Settings) -> list[str]:
    """Return one device name per worker. GPUs are queried in a subprocess to avoid importing torch here."""
    if settings.device not in ("auto", "cuda") or not has_nvidia_gpu():
        return [settings.device]
    # Install here, because the subprocess's output is captured and would hide the progress.
    install_extra("worker")
    query_command = [sys.executable, "-P", "-m", "memorability_worker.runtimes.devices", "cuda"]
    query_output = subprocess.run(query_command, capture_output=True, text=True, check=False).stdout
    return query_output.split() or [settings.device]


def _create_role_process(role: str, settings: Settings, **overrides: str) -> _ChildProcess:
    """Return an unstarted process for `role`, with `settings` and `overrides` in its environment."""
    environment_variables = {
        f"MEMORABILITY_{name.upper()}": ",".join(value) if isinstance(value, list) else str(value)
        for name, value in (dict(settings) | overrides).items()
        if value is not None
    }
    return _ChildProcess(
        role, [sys.executable, "-P", "-m", "memorability", role], os.environ | environment_variables
    )


def _create_redis_process(socket_directory: Path) -> _ChildProcess:
    """Return an unstarted Redis process that listens only on a Unix socket in `socket_directory`."""
    socket_path = socket_directory / "redis.sock"
    options = ["--port", "0", "--unixsocket", str(socket_path), "--save", "", "--dir", str(socket_directory)]
    return _ChildProcess("redis", [find_redis_executable(), *options], dict(os.environ))


def _lock_data_directory(data_directory: Path) -> BinaryIO:
    """Lock `data_directory` exclusively and return the lock file, or raise if it is already locked.

    Two services on one store would each run every job. The OS releases the lock when this process exits.
    """
    with translate_disk_errors():
        data_directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        lock_file = (data_directory / "serve.lock").open("ab")
        with suppress(BlockingIOError):
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock_file
    lock_file.close()
    raise MemorabilityError(
        ErrorCode.INVALID_SETTING,
        f"Another `serve` is using {data_directory}. Stop it, or choose another --data-dir.",
    )


def run_service(settings: Settings) -> None:
    """Start and supervise all processes of the service until SIGINT, SIGTERM or SIGHUP is received."""
    check_platform()
    for model_name in settings.model:
        BundleFiles.from_name_or_path(model_name)
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda received_signal, frame: received_signals.append(received_signal))
    with ExitStack() as stack:
        stack.enter_context(_lock_data_directory(settings.data_dir))
        redis_processes: list[_ChildProcess] = []
        role_processes: list[_ChildProcess] = []
        if settings.redis_url is None:
            socket_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="memorability")))
            settings = settings.model_copy(update={"redis_url": f"unix://{socket_directory}/redis.sock"})
            (child := _create_redis_process(socket_directory)).start_process()
            redis_processes.append(child)
        stack.callback(_stop_children, redis_processes)
        stack.callback(_stop_children, role_processes)
        worker_processes = [
            _create_role_process("worker", settings, device=device)
            for device in _list_worker_devices(settings)
        ]
        for child in (
            _create_role_process("api", settings),
            _create_role_process("scorer", settings),
            *worker_processes,
        ):
            child.start_process()
            role_processes.append(child)
        _supervise_children([*redis_processes, *role_processes], settings, received_signals)


def _has_consumers_for_all_stages(broker: Broker) -> bool:
    with suppress(RedisError):
        return all(broker.queues.workers(stage) for stage in STAGES)
    return False


def _supervise_children(
    children: list[_ChildProcess], settings: Settings, received_signals: list[int]
) -> None:
    """Restart any of `children` that exits, until `received_signals` is non-empty.

    Raise `MemorabilityError` if a child exits, other than by a signal, before the service is ready.
    """
    broker, is_ready = Broker(settings), False
    while not received_signals:
        time.sleep(0.2)
        for child in children:
            if (exit_status := child.process.poll()) is not None:
                if not is_ready and exit_status >= 0:
                    raise MemorabilityError(
                        ErrorCode.UNAVAILABLE,
                        f"The {child.name} process could not start (exit status {exit_status}). "
                        "See the log above.",
                    )
                log.warning("The %s ended with status %d; starting it again.", child.name, exit_status)
                child.reap_process_group()
                time.sleep(1)
                child.start_process()
        if not is_ready and _has_consumers_for_all_stages(broker):
            is_ready = True
            _print_ready_message(settings)


def _print_ready_message(settings: Settings) -> None:
    host = "127.0.0.1" if settings.host in WILDCARD_HOSTS else settings.host
    url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
    # An operator-supplied key may be in use elsewhere, so it must not be written to log files.
    should_print_key = not settings.api_key or stderr.is_terminal
    page_url = f"{url}/#key={quote(ensure_main_key(settings), safe='')}" if should_print_key else url
    authorization_option = (
        ""
        if is_anonymous_access_allowed(settings, ApiKeyRepository(open_store(settings)))
        else ' -H "Authorization: Bearer KEY"'
    )
    example_command = f'curl{authorization_option} -H "Prefer: wait=60" -F file=@clip.mp4 {url}/v1/jobs'
    stderr.print(f"Ready. Open {page_url} or run:\n  {example_command}")
