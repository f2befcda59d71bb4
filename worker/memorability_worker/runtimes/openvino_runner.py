"""CPU inference with OpenVINO, which is faster than torch and does not depend on it."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import openvino

from memorability_core.array_type import Array
from memorability_core.cpu_count import CPU_COUNT
from memorability_core.errors import MemorabilityError
from memorability_core.extras import require_extra
from memorability_core.hashing import hash_text
from memorability_core.store import FileSystemStore
from memorability_worker.runtimes.conversion import convert_network, is_model_intact
from memorability_worker.runtimes.network import NetworkDefinition, OpenvinoGraph
from memorability_worker.runtimes.precision import (
    FULL_PRECISION,
    PrecisionChoice,
    are_outputs_finite,
    choose_precision,
)

log = logging.getLogger(__name__)

OPENVINO_VERSION = openvino.__version__.partition("-")[0]
_OPENVINO_ELEMENT_TYPES = {FULL_PRECISION: "f32", "bf16": "bf16", "fp16": "f16"}
# The number of concurrent inference requests. One request can use only a limited number of threads.
_STREAM_COUNT = min(3, max(1, CPU_COUNT // 4))


@cache
def _get_openvino_core() -> openvino.Core:
    return openvino.Core()


def get_cpu_name() -> str:
    return str(_get_openvino_core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def list_reduced_precisions() -> list[str]:
    """Return the precisions below fp32 that this CPU supports.

    int8 is excluded, because SigLIP's int8 output has a cosine similarity of only 0.96 with fp32.
    """
    capabilities = _get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [
        precision
        for precision in _OPENVINO_ELEMENT_TYPES
        if precision != FULL_PRECISION and precision.upper() in capabilities
    ]


class _CompiledModel:
    """A graph compiled for the CPU in one precision.

    Each item has a separate inference request, so its output does not depend on the rest of the batch.
    """

    def __init__(self, graph: OpenvinoGraph, precision: str) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": _OPENVINO_ELEMENT_TYPES[precision],
            "INFERENCE_NUM_THREADS": CPU_COUNT,
            "NUM_STREAMS": _STREAM_COUNT,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Decoder processes share the same cores.
        }
        model = _get_openvino_core().compile_model(graph.model, "CPU", options)
        self._requests = [model.create_infer_request() for _ in range(_STREAM_COUNT)]
        self._prepare_input = graph.prepare_input
        graph.release_build_memory()

    def __call__(self, batch: Array) -> list[Array]:
        item_outputs = []
        for start_index in range(0, len(batch), _STREAM_COUNT):
            active_requests = list(zip(self._requests, batch[start_index:], strict=False))
            for request, item in active_requests:
                request.start_async(self._prepare_input(item)[None])
            for request, _ in active_requests:
                request.wait()
                item_outputs.append([tensor.data.astype(np.float32) for tensor in request.output_tensors])
        return [np.concatenate(outputs) for outputs in zip(*item_outputs, strict=True)]


def _get_cached_precision(
    cache_directory: Path, network_name: str, select_precision: Callable[[], PrecisionChoice]
) -> PrecisionChoice:
    """Return the cached precision choice for `network_name`, calling `select_precision` on a miss.

    The first choice stored in `cache_directory` is final, so that all processes on the same machine type
    compute identical features.
    """
    machine_identity = (
        get_cpu_name(),
        list_reduced_precisions(),
        os.environ.get("ONEDNN_MAX_CPU_ISA"),
        OPENVINO_VERSION,
    )
    key = f"precisions/{network_name}@{hash_text('machine', repr(machine_identity))[:16]}.json"
    precision_choice = None
    with suppress(OSError, MemorabilityError, ValueError):  # The cache may be read-only.
        choice_store = FileSystemStore(cache_directory)
        if not choice_store.exists(key):
            choice_store.put_if_absent(key, (precision_choice := select_precision()).to_bytes())
        return PrecisionChoice.model_validate_json(choice_store.get(key) or b"")
    return precision_choice or select_precision()


class OpenvinoRunner:
    """A `NetworkRunner` that uses OpenVINO on the CPU, and falls back to fp32 after a non-finite output.

    `cache_directory` stores converted networks and precision choices. With `allow_reduced_precision`, it uses
    the fastest precision that agrees with fp32.
    """

    def __init__(
        self, network: NetworkDefinition, cache_directory: Path, allow_reduced_precision: bool
    ) -> None:
        self._network_name = network.name
        self._graph = network.build_graph() or _load_converted_graph(
            network, cache_directory / f"{network.name}@openvino{OPENVINO_VERSION}"
        )
        self.precision_choice = PrecisionChoice()
        if allow_reduced_precision and (reduced_precisions := list_reduced_precisions()):
            self.precision_choice = _get_cached_precision(
                cache_directory,
                network.name,
                lambda: choose_precision(
                    self._compile_model, reduced_precisions, network.create_probe_batch()
                ),
            )
        self.lowest_precision = self.precision_choice.precision
        self._compiled_model = self._compile_model(self.precision_choice.precision)

    def _compile_model(self, precision: str) -> _CompiledModel:
        return _CompiledModel(self._graph, precision)

    @property
    def description(self) -> str:
        choice = self.precision_choice
        if choice.precision == FULL_PRECISION:
            return f"OpenVINO {choice.precision}"
        return f"OpenVINO {choice.precision} (cosine {choice.cosine:.5f} with fp32)"

    def __call__(self, batch: Array) -> list[Array]:
        outputs = self._compiled_model(batch)
        if self.precision_choice.precision == FULL_PRECISION or are_outputs_finite(outputs):
            return outputs
        log.warning(
            "%s overflowed in %s, and runs in fp32 from now on.",
            self._network_name,
            self.precision_choice.precision,
        )
        self.precision_choice, self._compiled_model = PrecisionChoice(), self._compile_model(FULL_PRECISION)
        return self._compiled_model(batch)


def _load_converted_graph(network: NetworkDefinition, model_directory: Path) -> OpenvinoGraph:
    """Return the graph in `model_directory`, converting `network` if the files are missing or corrupt."""
    model_path = model_directory / "network.xml"
    if model_directory.exists() and not is_model_intact(model_path):
        log.warning(
            "The converted network in %s fails its integrity check, and is converted again.", model_directory
        )
        shutil.rmtree(model_directory, ignore_errors=True)
    if not model_directory.exists():
        require_extra("worker")
        convert_network(network, model_path)
    return OpenvinoGraph(_get_openvino_core().read_model(model_path))
