"""Base classes for feature extractors."""

__lazy_modules__ = ["torch"]

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import FeatureSpec, Modality
from memorability_core.features import MAIN_PART
from memorability_core.job_progress import suspend_stall_detection
from memorability_core.settings import Settings
from memorability_worker.media.sampling import Sampling
from memorability_worker.networks.tokenization import Tokenizer, load_tokenizer
from memorability_worker.runtimes.network import NetworkDefinition, OpenvinoGraph
from memorability_worker.runtimes.precision import FULL_PRECISION, are_outputs_finite
from memorability_worker.runtimes.probe_inputs import PROBE_CAPTIONS, create_probe_frames
from memorability_worker.runtimes.runtime import InferenceRuntime, LoadedNetwork
from memorability_worker.weights.downloads import PretrainedWeights


class Extractor(ABC):
    """The base class of feature extractors, which map video frames or captions to named arrays.

    To add an extractor, subclass this class, set `sampling`, implement `__call__`, and register the subclass
    under the entry point group `memorability.extractors`. The worker creates one instance per process and may
    call it from several threads concurrently. A hash of the subclass's source code is part of the feature
    version, so an edit invalidates stored features. See docs/workbench.md.

    Attributes
    ----------
    modality
        "video" (the default) to receive frames, or "caption" to receive a list of captions.
    sampling
        The timestamps and size of the frames to decode. Required if `modality` is "video".
    name
        The feature name that recipes use, from the entry point.
    revision
        N for an entry point named NAME@N, otherwise 1.
    settings
        The worker's settings.
    runtime
        The inference runtime that the process's extractors share.

    Examples
    --------
    Define the subclass, here in `my_extractors.py`::

        from memorability.extractors import Extractor, Sampling, Spread, View

        class MeanColor(Extractor):
            sampling = Sampling(Spread(least=3, most=12), View("squash", 32))

            def __call__(self, frames):
                return {"main": frames.mean(axis=(1, 2)) / 255}  # Shape (frame_count, 3).

    Register it in the `[project]` table of `pyproject.toml`::

        entry-points."memorability.extractors".mean_color = "my_extractors:MeanColor"
    """

    modality: ClassVar[Modality] = "video"
    sampling: Sampling  # Required if `modality` is "video".

    def __init__(self, name: str, revision: int, settings: Settings, runtime: InferenceRuntime) -> None:
        self.name = name
        self.revision = revision
        self.settings = settings
        self.runtime = runtime

    @cached_property
    def spec(self) -> FeatureSpec:
        """The name, version and modality that identify this extractor's features."""
        return FeatureSpec(name=self.name, version=str(self.revision), modality=self.modality)

    def get_lowest_precision(self) -> str:
        """Return the lowest floating-point precision in which this extractor has computed features."""
        return FULL_PRECISION

    def preload_network(self) -> None:
        """Start loading the network, if there is one and its weights need no download."""
        return

    def warm_up_network(self) -> str:
        """Run the network, if any, on a synthetic input, and return a description of its backend."""
        return "NumPy"

    @abstractmethod
    def __call__(self, items: Any) -> dict[str, Array]:
        """Return the features of `items` as a dict of arrays by part name.

        `items` is one video's sampled frames, a uint8 RGB array of shape (frame_count, height, width, 3), or
        a list of captions. Each returned array must be non-empty and finite and have at least two dimensions,
        typically with one row per frame or caption.
        """

    def extract_batch(self, videos: Sequence[Array]) -> list[dict[str, Array]]:
        """Return the result of `__call__` for each frame array in `videos`."""
        return [self(frames) for frames in videos]


def deduplicate_consecutive_items(items: Array, tolerance: float = 0.0) -> tuple[Array, Array]:
    """Return `items` without consecutive duplicates, and each original item's index in that array.

    Each item is compared with the last retained one. With a nonzero `tolerance`, two frames are duplicates if
    no 16×16 patch has a larger mean absolute difference, in 8-bit levels.
    """

    def is_duplicate(first_item: Array, second_item: Array) -> bool:
        if not tolerance:
            return np.array_equal(first_item, second_item)
        difference = np.abs(first_item.astype(np.int16) - second_item)
        patch_differences = difference.reshape(len(first_item) // 16, 16, -1, 16 * 3).mean((1, 3))
        return bool(patch_differences.max() <= tolerance)

    unique_indices, inverse_indices = [0], [0]
    for index in range(1, len(items)):
        if not is_duplicate(items[unique_indices[-1]], items[index]):
            unique_indices.append(index)
        inverse_indices.append(len(unique_indices) - 1)
    return items[unique_indices], np.array(inverse_indices)


class NetworkExtractor(Extractor):
    """The base class of extractors that run a neural network on the shared runtime.

    A subclass's module must import torch lazily, only for `build_module`, so that CPU inference works without
    torch. `weights_name` is a key of `WEIGHTS_SOURCES`, and `part_names` names the network's outputs in
    order.
    """

    weights_name: str
    part_names: ClassVar[tuple[str, ...]] = (MAIN_PART,)
    frames_per_stack: ClassVar[int] = 0  # The frame count of one network input, or 0 for single frames.
    batch_size: ClassVar[int] = 8  # The maximum item count per CPU batch. Jobs alternate between batches.
    duplicate_tolerance: ClassVar[float] = 0.0  # See `deduplicate_consecutive_items`.
    _loaded_network: LoadedNetwork | None = None

    @cached_property
    def weights(self) -> PretrainedWeights:
        return PretrainedWeights(self.weights_name, self.settings)

    @cached_property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(
            name=self.name, version=f"{self.revision}-{self.weights.version_tag}", modality=self.modality
        )

    @abstractmethod
    def build_module(self, weights_path: Path) -> nn.Module:
        """Return the torch module, with its weights loaded from the file or directory `weights_path`."""

    def build_graph(self) -> OpenvinoGraph | None:
        """Return an OpenVINO graph for CPU inference, or None to have the torch module converted once."""
        return None

    def load_module(self) -> nn.Module:
        """Return the torch module, downloading its weights if necessary."""
        return self.build_module(self.weights.fetch_files())

    @property
    def network_name(self) -> str:
        """The network's cache key. Extractors that differ only in their sampling can share one key."""
        return f"{self.name}@{self.spec.version}"

    def create_network_definition(self) -> NetworkDefinition:
        return NetworkDefinition(
            self.network_name, self.load_module, self.build_graph, self.create_probe_batch, self.batch_size
        )

    def create_probe_batch(self) -> Array:
        """Return a batch of synthetic network inputs for warm-up, conversion and precision selection."""
        view = self.sampling.view
        frames = create_probe_frames(view.crop_side or view.side, max(1, self.frames_per_stack))
        return self.prepare_inputs(frames)

    def load_network(self) -> LoadedNetwork:
        """Return the loaded network. The first call fetches the weights and waits for loading."""
        if self._loaded_network is None:
            with suspend_stall_detection():
                self._fetch_weights()
            self._loaded_network = self.runtime.load_shared_network(self.create_network_definition()).result()
        return self._loaded_network

    def get_lowest_precision(self) -> str:
        return self.load_network().runner.lowest_precision

    def preload_network(self) -> None:
        if self._loaded_network is None and not self.is_missing_weights():
            self.runtime.load_shared_network(self.create_network_definition())

    def is_missing_weights(self) -> bool:
        """Return whether the weights must be downloaded before the network can load."""
        return self.weights.find_local_path() is None

    def _fetch_weights(self) -> None:
        """Fetch the weights on the calling thread, so that a download does not block the inference thread."""
        self.weights.fetch_files()

    def warm_up_network(self) -> str:
        outputs = self.runtime.run_inference(self.load_network(), self.create_probe_batch()[:1])
        if not are_outputs_finite(outputs):
            raise MemorabilityError(
                ErrorCode.WEIGHTS_INVALID,
                f"The extractor {self.name} returned non-finite values. Check its weights.",
            )
        return self.load_network().runner.description

    def prepare_inputs(self, items: Any) -> Array:
        """Return `items` as network inputs, grouped into stacks of `frames_per_stack` if that is nonzero."""
        return items.reshape(-1, self.frames_per_stack, *items.shape[1:]) if self.frames_per_stack else items

    def __call__(self, items: Any) -> dict[str, Array]:
        return self.extract_batch([items])[0]

    def extract_batch(self, videos: Sequence[Any]) -> list[dict[str, Array]]:
        """Return the features of each item sequence in `videos`, batching their inputs together."""
        deduplicated_inputs = [
            deduplicate_consecutive_items(self.prepare_inputs(items), self.duplicate_tolerance)
            for items in videos
        ]
        outputs = self.runtime.run_inference(
            self.load_network(), np.concatenate([unique_inputs for unique_inputs, _ in deduplicated_inputs])
        )
        row_offsets = np.cumsum([0, *(len(unique_inputs) for unique_inputs, _ in deduplicated_inputs)])
        return [
            {
                part_name: rows[row_offset + inverse_indices]
                for part_name, rows in zip(self.part_names, outputs, strict=True)
            }
            for row_offset, (_, inverse_indices) in zip(row_offsets, deduplicated_inputs, strict=False)
        ]


class CaptionExtractor(NetworkExtractor):
    """The base class of extractors that embed captions, each truncated or padded to `token_count` tokens."""

    modality = "caption"
    batch_size = 16
    token_count: ClassVar[int]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        with suspend_stall_detection():
            return load_tokenizer(self.weights.fetch_files(), self.token_count)

    def create_probe_batch(self) -> Array:
        return self.prepare_inputs(PROBE_CAPTIONS)

    def prepare_inputs(self, items: list[str]) -> Array:
        return np.array([self._tokenizer(caption) for caption in items], np.int64)
