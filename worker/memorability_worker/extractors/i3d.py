"""Inception-v1 I3D features, trained on Kinetics-400."""

__lazy_modules__ = [
    "memorability_worker.networks.checkpoints",
    "memorability_worker.networks.inception3d",
    "torch",
]

from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, Stacks, View
from memorability_worker.networks.checkpoints import load_validated_state_dict, read_state_dict
from memorability_worker.networks.inception3d import Inception3d


class I3dExtractor(NetworkExtractor):
    """An extractor of the mean Mixed_5c activation for each stack of 16 frames."""

    weights_name = "i3d"
    frames_per_stack = 16
    sampling = Sampling(
        Stacks(frames_per_stack, 25, Spread(1, 8, seconds_each=2.5)), View("crop", 256, 224, "BILINEAR")
    )
    batch_size = 2

    def build_module(self, weights_path: Path) -> nn.Module:
        network = Inception3d()
        load_validated_state_dict(
            network.layers, read_state_dict(weights_path), ignored_prefixes=("logits.",)
        )
        return network
