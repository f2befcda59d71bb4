"""A pool of decoder processes, which isolates the worker from files that hang or crash FFmpeg."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.job_progress import report_progress
from memorability_worker.media.media_file import MediaFile

log = logging.getLogger(__name__)
MAX_ATTEMPTS = 2
STARTUP_TIMEOUT_SECONDS = 20  # Separate from the decode timeout, because imports are slow under load.


@dataclass(frozen=True)
class Heartbeat:
    """A liveness message from a decoder process, with the `fraction` of the video that it has read."""

    fraction: float = 0.0


@dataclass(frozen=True)
class CallFinished:
    """The last message of a call, sent after its results.

    `error` is set if the input was rejected, and `cause` describes the underlying exception. A `cause`
    without an `error` is an internal error.
    """

    error: MemorabilityError | None = None
    cause: str = ""


def find_descriptors(arguments: Sequence[object]) -> dict[int, int]:
    """Return the file descriptor of each `MediaFile` in `arguments` that has one, by argument index.

    The descriptors are sent over the socket after the pickled call.
    """
    return {
        index: argument.source
        for index, argument in enumerate(arguments)
        if isinstance(argument, MediaFile) and isinstance(argument.source, int)
    }


def duplicate_socket(connection: Connection) -> socket.socket:
    """Return a blocking socket on a duplicate of the descriptor of `connection`, for passing descriptors."""
    duplicate = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    duplicate.setblocking(True)  # A default timeout would make `connection` non-blocking too.
    return duplicate


def _create_internal_error(cause: str) -> MemorabilityError:
    """Log `cause`, and return an internal error whose message does not include it."""
    log.error("The decoder failed: %s", cause)
    return MemorabilityError(
        ErrorCode.INTERNAL,
        "The decoder failed with an internal error, unrelated to the file. The log has the cause.",
    )


class _DecoderProcess:
    """One decoder subprocess and the connection to it."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        parent_socket, child_socket = socket.socketpair()
        # `multiprocessing` is unsuitable: fork breaks CUDA, and spawn re-executes the user's script.
        with child_socket:
            arguments = [str(child_socket.fileno()), str(min(1, timeout_seconds / 4))]
            overrides = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "memorability_worker.media.processes.main", *arguments],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | overrides,
            )
        self._connection = Connection(parent_socket.detach())
        try:
            if self._connection.poll(STARTUP_TIMEOUT_SECONDS):
                self._connection.recv()
        except (EOFError, OSError):
            exit_status = self._process.wait()
            if exit_status >= 0:  # Termination by a signal is retried like any crash.
                raise _create_internal_error(
                    f"It could not start, and ended with status {exit_status}."
                ) from None

    def send_call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
        """Send `function`, `arguments` and their file descriptors to the process."""
        self._connection.send((function, arguments))
        # `multiprocessing.reduction.send_handle` would wait for an acknowledgement with no timeout.
        with duplicate_socket(self._connection) as channel:
            for descriptor in find_descriptors(arguments).values():
                socket.send_fds(channel, [b"."], [descriptor])

    def receive_message(self) -> Any:
        """Return the next message other than a `Heartbeat`.

        Raise `TimeoutError` if no message arrives within the timeout. Each heartbeat resets the deadline.
        """
        deadline = time.monotonic() + self._timeout_seconds
        while time.monotonic() < deadline or self._connection.poll():
            report_progress()  # Prevents the job's stall timeout, because `deadline` detects a hung decoder.
            if self._connection.poll(0.25):
                if not isinstance(message := self._connection.recv(), Heartbeat):
                    return message
                report_progress("decoding", message.fraction)
                deadline = time.monotonic() + self._timeout_seconds
        raise TimeoutError

    def kill(self) -> None:
        """Kill the process and wait for it to exit."""
        self._process.kill()
        self._process.wait()


class DecoderPool:
    """A pool of reusable decoder processes, which grows to the number of concurrent callers.

    A process that sends no message for `timeout_seconds` is killed.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._idle_decoders: list[_DecoderProcess] = []
        self._all_decoders: WeakSet[_DecoderProcess] = WeakSet()
        self._is_closed = False

    def call_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`, called in a decoder process."""
        (result,) = self._iter_results(function, arguments)
        return result

    def stream_results[T](self, function: Callable[..., Iterator[T]], *arguments: object) -> Generator[T]:
        """Yield the items of the generator `function(*arguments)`, which runs in a decoder process.

        The process runs about one item ahead of the consumer.
        """
        return self._iter_results(function, arguments)

    def _iter_results(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Generator[Any]:
        """Yield the results of `function(*arguments)`, retrying in a new process after a crash or a timeout.

        A retry skips the results that were already yielded. Raise `MemorabilityError` if the call raises an
        exception or fails `MAX_ATTEMPTS` times.
        """
        yielded_count = 0
        for attempt in range(MAX_ATTEMPTS):
            decoder, received_count = self._acquire_decoder(force_new=attempt > 0), 0
            try:
                decoder.send_call(function, arguments)
                while not isinstance(message := decoder.receive_message(), CallFinished):
                    if (received_count := received_count + 1) > yielded_count:
                        yielded_count = received_count
                        yield message
            except BaseException as error:
                decoder.kill()
                if not isinstance(error, EOFError | OSError):
                    raise
                has_timed_out = isinstance(error, TimeoutError)
                continue
            self._idle_decoders.append(decoder)
            if message == CallFinished():
                return
            if message.error and message.cause:
                log.info("The file was refused as %s: %s", message.error.code, message.cause)
            raise message.error or _create_internal_error(message.cause)
        self._raise_if_closed()
        code, failure = (
            (ErrorCode.DECODER_TIMEOUT, "timed out")
            if has_timed_out
            else (ErrorCode.DECODER_CRASHED, "crashed")
        )
        raise MemorabilityError(
            code, f"The decoder {failure} on this file {MAX_ATTEMPTS} times. Export it as H.264 in MP4."
        )

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise MemorabilityError(ErrorCode.UNAVAILABLE, "The worker is stopping.")

    def _acquire_decoder(self, force_new: bool) -> _DecoderProcess:
        """Return an idle decoder process, or start one if none is idle or `force_new` is true."""
        self._raise_if_closed()
        if not force_new:
            with suppress(IndexError):
                return self._idle_decoders.pop()
        self._all_decoders.add(decoder := _DecoderProcess(self._timeout_seconds))
        return decoder

    def close(self) -> None:
        """Kill all decoder processes, which fails the calls in progress, and reject further calls."""
        self._is_closed = True
        for decoder in list(self._all_decoders):
            decoder.kill()
