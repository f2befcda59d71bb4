"""The extractor for a fine-tuned ResNet whose weights are stored in a bundle."""

__lazy_modules__ = ["memorability_worker.networks.resnet", "safetensors.torch", "torch"]

import hashlib
from functools import cached_property

import safetensors.torch
from torch import nn

from memorability_core.feature_specs import FeatureSpec
from memorability_core.settings import Settings
from memorability_worker.extractors import load_extractor_class
from memorability_worker.extractors.resnet101 import ResNet101Extractor
from memorability_worker.networks.resnet import PooledResNet
from memorability_worker.runtimes.runtime import InferenceRuntime


class FineTunedResNetExtractor(ResNet101Extractor):
    """An extractor of pooled features from a ResNet whose safetensors weights are `state_bytes`.

    It uses the revision and sampling of the key frame extractor `spec.key_frames`.
    """

    def __init__(
        self, spec: FeatureSpec, state_bytes: bytes, settings: Settings, runtime: InferenceRuntime
    ) -> None:
        super().__init__(spec.name, spec.revision, settings, runtime)
        self.spec = spec
        self.sampling = load_extractor_class(str(spec.key_frames), spec.revision).sampling
        self._state_bytes = state_bytes

    @cached_property
    def network_name(self) -> str:
        """The network's cache key, derived from the weights' hash because a bundle can declare any name."""
        return f"tuned@{self.revision}-{hashlib.sha256(self._state_bytes).hexdigest()[:32]}"

    def load_torch_network(self) -> None:
        """Load the network in torch, because converting each training fold's network would save no time."""
        self._loaded_network = self.runtime.load_torch_network(self.create_network_definition())

    def is_missing_weights(self) -> bool:
        return False

    def _fetch_weights(self) -> None:
        """Do nothing, because the bundle contains the weights."""

    def load_module(self) -> nn.Module:
        return PooledResNet(safetensors.torch.load(self._state_bytes))
