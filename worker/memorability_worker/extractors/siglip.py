"""SigLIP B/16 extractors, which embed frames and captions in a shared space."""

__lazy_modules__ = ["memorability_worker.networks.siglip", "torch"]

from pathlib import Path
from typing import ClassVar

from torch import nn

from memorability_core.features import MAIN_PART
from memorability_worker.extractors.base import CaptionExtractor, NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.siglip import SiglipTextTower, SiglipVisionTower
from memorability_worker.runtimes.network import OpenvinoGraph


class SiglipExtractor(NetworkExtractor):
    """An extractor of each frame's SigLIP embedding and the mean token of a middle layer.

    The middle layer retains more texture and layout information.
    """

    weights_name = "siglip"
    part_names: ClassVar[tuple[str, ...]] = (MAIN_PART, "middle")
    layer_indices: ClassVar[tuple[int, ...]] = (8,)  # The hidden layer of each part after the first.
    sampling = Sampling(Spread(3, 48), View("squash", 224))
    batch_size = 3
    duplicate_tolerance = 2.0

    def build_module(self, weights_path: Path) -> nn.Module:
        return SiglipVisionTower(weights_path, self.layer_indices)

    def build_graph(self) -> OpenvinoGraph:
        from memorability_worker.networks.siglip_graph import build_vision_graph

        return build_vision_graph(self.weights.fetch_files(), self.sampling.view.side, self.layer_indices)

    @property
    def network_name(self) -> str:
        return f"{self.weights_name}@{self.spec.version}"


class SiglipFastExtractor(SiglipExtractor):
    """A SigLIP extractor that samples fewer frames.

    A short clip's single frame is at one third of its duration, so that decoding stops early.
    """

    sampling = Sampling(Spread(1, 16, seconds_each=8, place=1 / 3), View("squash", 224))


class SiglipTextExtractor(CaptionExtractor):
    """An extractor of each caption's SigLIP embedding and the mean token of each of `layer_indices`."""

    weights_name = "siglip"
    token_count = 64
    layer_indices: ClassVar[tuple[int, ...]] = ()

    def build_module(self, weights_path: Path) -> nn.Module:
        return SiglipTextTower(weights_path, self.layer_indices)

    def build_graph(self) -> OpenvinoGraph:
        from memorability_worker.networks.siglip_graph import build_text_graph

        return build_text_graph(self.weights.fetch_files(), self.token_count, self.layer_indices)
