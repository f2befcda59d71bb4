"""The optional dependencies. Under `./run`, each extra is installed when the program first needs it."""

__lazy_modules__ = ["fcntl", "subprocess"]

import fcntl
import os
import subprocess
import sys
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.job_progress import suspend_stall_detection

Extra = Literal["cpu", "worker", "train", "edit-lists"]
INSTALLER_VARIABLE = "MEMORABILITY_INSTALLER"  # `./run` sets it to its own path.
_REQUIRED_MODULES: dict[Extra, str] = {
    "cpu": "av",
    "worker": "torch",
    "train": "sklearn",
    "edit-lists": "otio_cmx3600_adapter",
}
_attempted_extras: set[Extra] = set()


def create_missing_extra_error(module_name: str | None, extra: str) -> MemorabilityError:
    """Return an `invalid_setting` error that says to install `extra` in order to get `module_name`."""
    advice = {
        "worker": ", or with WORKER_EXTRA=worker in Compose",
        "edit-lists": ". That builds OpenTimelineIO with a C++ compiler, as docs/edit.md describes",
    }
    return MemorabilityError(
        ErrorCode.INVALID_SETTING,
        f"This needs {module_name}. Install memorability with its `{extra}` extra, "
        f"as in `pip install '.[{extra}]'` in a checkout{advice.get(extra, '')}.",
    )


def is_extra_installed(extra: Extra) -> bool:
    return find_spec(_REQUIRED_MODULES[extra]) is not None


def can_install_extras() -> bool:
    """Return whether this process was started by `./run`, which can install extras."""
    return bool(os.environ.get(INSTALLER_VARIABLE))


def install_extra(extra: Extra) -> bool:
    """Install or update `extra` through `./run`, once per process, and return whether it is installed.

    Without `./run`, nothing is installed. The process needs no restart, because the version constraints keep
    every package that it has already imported at the same version.
    """
    if can_install_extras() and extra not in _attempted_extras:
        with Path(sys.prefix, f".lock-{extra}").open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if extra not in _attempted_extras:
                # The installer inherits the lock, because it may outlive this process.
                subprocess.run(
                    [os.environ[INSTALLER_VARIABLE], "install", extra],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[lock_file.fileno()],
                    check=False,
                )
                invalidate_caches()
                _attempted_extras.add(extra)
    return is_extra_installed(extra)


def require_extra(extra: Extra) -> None:
    """Call `install_extra`, and raise `invalid_setting` if `extra` is still missing."""
    with suspend_stall_detection():
        if not install_extra(extra):
            module_name = "OpenTimelineIO" if extra == "edit-lists" else _REQUIRED_MODULES[extra]
            raise create_missing_extra_error(module_name, extra)
