"""The entry point of a decoder process, which executes the calls that `DecoderPool` sends."""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

# Imported before `gc.freeze`, so that garbage collection skips these modules' objects.
import memorability_worker.media.shots.timeline  # noqa: F401
from memorability_core.errors import MemorabilityError
from memorability_core.job_progress import JobProgress, current_job_progress
from memorability_worker.media.processes.pool import (
    CallFinished,
    Heartbeat,
    duplicate_socket,
    find_descriptors,
)


def _exit_when_orphaned(parent_pid: int) -> None:
    """Poll the parent process ID, and exit this process when it is no longer `parent_pid`."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def serve_calls(connection: Connection, heartbeat_interval_seconds: float) -> None:
    """Execute each (function, arguments) call received on `connection`, until it is closed.

    Send each result and then `CallFinished`. While a call reports progress, send a `Heartbeat` at most once
    per `heartbeat_interval_seconds`.
    """
    last_heartbeat_at = 0.0

    def send_heartbeat(fraction: float) -> None:
        nonlocal last_heartbeat_at
        if time.monotonic() - last_heartbeat_at > heartbeat_interval_seconds:
            last_heartbeat_at = time.monotonic()
            connection.send(Heartbeat(fraction))

    connection.send(Heartbeat())  # Signals that startup is complete.
    while True:
        pickled_call = connection.recv_bytes()
        current_job_progress.set(JobProgress(stage_source="decoding", listener=send_heartbeat))
        descriptors = []
        try:
            function, arguments = pickle.loads(pickled_call)
            arguments = list(arguments)
            for index in find_descriptors(arguments):
                with duplicate_socket(connection) as channel:
                    descriptors += socket.recv_fds(channel, 1, 1)[1]
                arguments[index] = replace(arguments[index], source=descriptors[-1])
            results = function(*arguments)
            for result in results if isinstance(results, Generator) else [results]:
                connection.send(result)
            results = result = None
            connection.send(CallFinished())
        except MemorabilityError as error:
            connection.send(CallFinished(error, repr(error.__cause__) if error.__cause__ else ""))
        except Exception:
            connection.send(CallFinished(None, traceback.format_exc()))
        gc.collect()  # PyAV frames are in reference cycles, and 4K frames use a lot of memory.
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    # The parent process controls shutdown, so that calls in progress can finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()
    gc.freeze()
    with suppress(EOFError, OSError):
        serve_calls(Connection(int(sys.argv[1])), float(sys.argv[2]))
