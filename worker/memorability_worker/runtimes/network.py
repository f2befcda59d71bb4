"""The types that connect extractors, the inference runtime and its backends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from memorability_core.array_type import Array

if TYPE_CHECKING:
    import openvino
    from torch import nn


class OpenvinoGraph(NamedTuple):
    """An OpenVINO model with a batch size of one. `prepare_input` maps an item to the model's input."""

    model: "openvino.Model"
    release_build_memory: Callable[[], None] = lambda: None  # Called after each compilation.
    prepare_input: Callable[[Array], Array] = lambda item: item


@dataclass(frozen=True)
class NetworkDefinition:
    """The factories and parameters that the runtime needs to load a network."""

    name: str  # The cache key, which includes the version.
    load_module: Callable[[], "nn.Module"]
    build_graph: Callable[[], OpenvinoGraph | None]  # If it returns None, the torch module is converted.
    create_probe_batch: Callable[[], Array]  # Returns the inputs on which precisions are compared.
    batch_size: int
    requires_torch: bool = False  # Use torch on a CPU too, because conversion to OpenVINO may fail.


class NetworkRunner(Protocol):
    """An inference backend for one loaded network."""

    lowest_precision: str  # The lowest precision used so far, even after a fallback to fp32.

    @property
    def description(self) -> str:
        """The backend library and the current precision, for display."""

    def __call__(self, batch: Array) -> list[Array]:
        """Run the network on `batch`, and return one float32 array per output, with one row per item."""


class DeviceOutOfMemoryError(Exception):
    """Raised when a batch exceeds the device's memory. A smaller batch may succeed."""
