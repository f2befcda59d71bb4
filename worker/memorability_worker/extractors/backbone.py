"""The extractor for any transformers or timm image model on the Hugging Face Hub."""

__lazy_modules__ = ["memorability_worker.networks.backbone", "torch"]

from dataclasses import replace
from pathlib import Path

from torch import nn

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import FeatureSpec
from memorability_core.settings import Settings
from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.backbone import PooledBackbone
from memorability_worker.runtimes.network import NetworkDefinition
from memorability_worker.runtimes.runtime import InferenceRuntime
from memorability_worker.weights.hub_snapshots import COMMIT_PATTERN, fetch_snapshot, find_cached_snapshot

BACKBONE_REVISION = 1


def resolve_backbone_spec(name: str) -> FeatureSpec:
    """Download the model `name` (OWNER/MODEL[@REVISION]), and return a spec pinned to its commit."""
    commit = fetch_snapshot(name).name
    return FeatureSpec(name=name.partition("@")[0], version=f"{BACKBONE_REVISION}-{commit}")


class BackboneExtractor(NetworkExtractor):
    """An extractor of the pooled output of a Hub model. The version in `spec` includes the model's commit."""

    _view: View

    def __init__(self, spec: FeatureSpec, settings: Settings, runtime: InferenceRuntime) -> None:
        super().__init__(spec.name, spec.revision, settings, runtime)
        self._commit = spec.version.partition("-")[2]
        if spec.revision != BACKBONE_REVISION or not COMMIT_PATTERN.fullmatch(self._commit):
            raise MemorabilityError(
                ErrorCode.FEATURE_MISMATCH,
                f"This release does not support version {spec.version} of the feature {spec.name}. "
                "Upgrade memorability.",
            )
        self.spec = spec
        self.weights_name = f"{spec.name}@{self._commit}"

    @property
    def sampling(self) -> Sampling:  # type: ignore[override]
        """The frame sampling, whose view is known only after the model is built.

        Reading it loads the network on the runtime's thread, because two threads must not import transformers
        concurrently.
        """
        self.load_network()
        return Sampling(Spread(3, 48), self._view)

    def build_module(self, weights_path: Path) -> nn.Module:
        backbone = PooledBackbone(self.name, weights_path)
        self._view = backbone.preprocess.view
        return backbone

    def load_module(self) -> nn.Module:
        return self.build_module(fetch_snapshot(self.weights_name))

    def create_network_definition(self) -> NetworkDefinition:
        return replace(super().create_network_definition(), requires_torch=True)

    def is_missing_weights(self) -> bool:
        return find_cached_snapshot(self.name, self._commit) is None

    def _fetch_weights(self) -> None:
        fetch_snapshot(self.weights_name)
