"""The inference runtime, which batches the inputs of concurrent callers on one device."""

__lazy_modules__ = ["memorability_worker.runtimes.torch_runner"]

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, FatalProcessError
from memorability_core.extras import require_extra
from memorability_core.job_progress import report_progress, suspend_stall_detection
from memorability_core.settings import Settings
from memorability_worker.runtimes.devices import CPU, select_device
from memorability_worker.runtimes.network import DeviceOutOfMemoryError, NetworkDefinition, NetworkRunner
from memorability_worker.runtimes.torch_runner import TorchRunner

log = logging.getLogger(__name__)

GPU_BATCH_FACTOR = 8
_CUDA_FAULT_PATTERN = re.compile(r"CUDA (driver )?error|cuDNN error")


@dataclass
class LoadedNetwork:
    """A network's runner and batch size, and the queue of inference requests that wait for it."""

    runner: NetworkRunner
    batch_size: int
    pending_requests: deque[tuple[Array, Future[list[Array]]]] = field(default_factory=deque)


class InferenceRuntime:
    """A thread-safe scheduler that loads and runs networks on the device that `settings` selects.

    One thread does all device work, including loading, because Apple GPUs abort when two threads use them.
    `record_time` receives a stage name and its duration in seconds.
    """

    def __init__(self, settings: Settings, record_time: Callable[[str, float], None]) -> None:
        self.device = select_device(settings.device)
        self._settings = settings
        self._record_time = record_time
        self._executor = ThreadPoolExecutor(1, "inference")
        self._fault_message: str | None = None
        self._load_futures: dict[str, Future[LoadedNetwork]] = {}
        self._load_lock = threading.Lock()

    def load_shared_network(self, network: NetworkDefinition) -> Future[LoadedNetwork]:
        """Return the future of the loaded `network`, which all callers share.

        Start loading on the first call, and again if the previous load failed.
        """
        with self._load_lock:
            load_future = self._load_futures.get(network.name)
            if load_future is None or (load_future.done() and load_future.exception()):
                use_torch = network.requires_torch or self.device != CPU
                self._load_futures[network.name] = self._executor.submit(
                    self._load_network, network, use_torch
                )
            return self._load_futures[network.name]

    def load_torch_network(self, network: NetworkDefinition) -> LoadedNetwork:
        """Load `network` in torch for short-term use, without converting or caching it."""
        return self._executor.submit(self._load_network, network, True).result()

    def _load_network(self, network: NetworkDefinition, use_torch: bool) -> LoadedNetwork:
        allow_reduced_precision = self._settings.precision == "auto"
        with suspend_stall_detection(), self._detect_cuda_faults():
            if not use_torch:
                from memorability_worker.runtimes.openvino_runner import OpenvinoRunner

                cache_directory = self._settings.cache_dir / "compiled"
                return LoadedNetwork(
                    OpenvinoRunner(network, cache_directory, allow_reduced_precision), network.batch_size
                )

            require_extra("worker")
            batch_factor = GPU_BATCH_FACTOR if self.device.startswith("cuda") else 1
            return LoadedNetwork(
                TorchRunner(network.load_module(), self.device, allow_reduced_precision),
                network.batch_size * batch_factor,
            )

    def run_inference(self, network: LoadedNetwork, inputs: Array) -> list[Array]:
        """Run `network` on `inputs`, and return one array per output, with one row per input.

        Only one batch per caller is queued at a time, so that a long video does not delay short ones.
        """
        batch_outputs, batch_size = [], network.batch_size
        for start_index in range(0, len(inputs), batch_size):
            future: Future[list[Array]] = Future()
            network.pending_requests.append((inputs[start_index : start_index + batch_size], future))
            self._executor.submit(self._run_pending_requests, network)
            batch_outputs.append(future.result())
            report_progress("inference", min(1, (start_index + batch_size) / len(inputs)))
        return [np.concatenate(outputs) for outputs in zip(*batch_outputs, strict=True)]

    def _run_pending_requests(self, network: LoadedNetwork) -> None:
        """Run as many pending requests of `network` as fit in one batch, and resolve their futures."""
        requests: list[tuple[Array, Future[list[Array]]]] = []
        row_count = 0
        while network.pending_requests and (
            not requests or row_count + len(network.pending_requests[0][0]) <= network.batch_size
        ):
            requests.append(network.pending_requests.popleft())
            row_count += len(requests[-1][0])
        if not requests:
            return
        start_time = time.perf_counter()
        try:
            with self._detect_cuda_faults():
                batch = np.concatenate([inputs for inputs, _ in requests])
                outputs = _run_batch_within_memory(network, batch)
        except Exception as error:
            for _, future in requests:
                future.set_exception(error)
            return
        self._record_time("inference", time.perf_counter() - start_time)
        start_index = 0
        for inputs, future in requests:
            future.set_result([output[start_index : start_index + len(inputs)] for output in outputs])
            start_index += len(inputs)

    @contextmanager
    def _detect_cuda_faults(self) -> Iterator[None]:
        """Raise `FatalProcessError` if the block, or an earlier one, raised a CUDA error.

        After a CUDA error, every later CUDA call in this process would fail too.
        """
        if self._fault_message is None:
            try:
                yield
                return
            except RuntimeError as error:
                if not _CUDA_FAULT_PATTERN.search(str(error)):
                    raise
                self._fault_message = str(error).splitlines()[0]
        raise FatalProcessError(
            ErrorCode.UNAVAILABLE, f"The GPU failed ({self._fault_message}). Restart this process."
        )


def _run_batch_within_memory(network: LoadedNetwork, batch: Array) -> list[Array]:
    """Run `network` on `batch`. If device memory runs out, reduce its batch size and retry in two halves."""
    try:
        return network.runner(batch)
    except DeviceOutOfMemoryError:
        if len(batch) == 1:
            raise
    half_size = (len(batch) + 1) // 2
    network.batch_size = min(network.batch_size, half_size)
    log.warning("Out of device memory; the batch size is now %d.", network.batch_size)
    batch_outputs = [
        _run_batch_within_memory(network, half_batch) for half_batch in (batch[:half_size], batch[half_size:])
    ]
    return [np.concatenate(outputs) for outputs in zip(*batch_outputs, strict=True)]
