"""Generation of the service's main API key, and its discovery by local clients of the same user."""

__lazy_modules__ = ["fcntl"]

import fcntl
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_state_path

from memorability_core.settings import WILDCARD_HOSTS, Settings, is_loopback
from memorability_core.store.base import PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE, translate_disk_errors

log = logging.getLogger(__name__)


def get_key_path(settings: Settings) -> Path:
    return settings.data_dir.absolute() / "api-key"


def _get_registration_path(port: int) -> Path:
    """Return the registration file for `port`, outside the data directory, which clients may not know."""
    return user_state_path("memorability") / "services" / str(port)


def _open_private_file(path: Path) -> BinaryIO:
    """Open `path` for reading and writing, and create it with owner-only permissions if it is missing."""
    path.parent.mkdir(mode=PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE), "r+b")


def ensure_main_key(settings: Settings) -> str:
    """Return `settings.api_key`, or else the key in the data directory, which the first call generates."""
    if settings.api_key:
        return settings.api_key
    with translate_disk_errors(), _open_private_file(get_key_path(settings)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Several API processes may start concurrently.
        if not (key := file.read().decode("utf-8-sig").strip()):
            file.write((key := secrets.token_hex(24)).encode())
            file.flush()
            os.fsync(file.fileno())
        return key


@contextmanager
def register_service(settings: Settings) -> Iterator[None]:
    """Make the generated key available to `find_local_key(settings.port)` while the block runs.

    The lock is released when this process exits, so the key is never sent to a program that binds the port
    later.
    """
    with ExitStack() as stack:
        try:
            if not settings.api_key and (is_loopback(settings.host) or settings.host in WILDCARD_HOSTS):
                path = _get_registration_path(settings.port)
                # Create a new file, because a client may hold a lock on the previous one.
                new_path = path.with_suffix(f".{os.getpid()}")
                file = stack.enter_context(_open_private_file(new_path))
                fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(file.write(os.fsencode(get_key_path(settings))))
                new_path.replace(path)
        except OSError as error:
            log.warning("Clients on this machine will not find the API key by themselves: %s", error)
        yield


def find_local_key(port: int) -> str | None:
    """Return the generated key of this user's service on `port`, or None if no such service is running."""
    with suppress(OSError), _get_registration_path(port).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Path(os.fsdecode(file.read())).read_text("utf-8-sig").strip()
    return None
