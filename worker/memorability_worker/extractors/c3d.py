"""C3D features from MMAction2's checkpoint, trained on Sports-1M and UCF101."""

__lazy_modules__ = ["memorability_worker.networks.c3d", "memorability_worker.networks.checkpoints", "torch"]

from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, Stacks, View
from memorability_worker.networks.c3d import C3dNetwork
from memorability_worker.networks.checkpoints import load_validated_state_dict, read_state_dict


class C3dExtractor(NetworkExtractor):
    """An extractor of 101 class probabilities for each stack of 16 frames."""

    weights_name = "c3d"
    frames_per_stack = 16
    sampling = Sampling(
        Stacks(frames_per_stack, 25, Spread(1, 8, seconds_each=2.5)), View("crop", 128, 112, "BILINEAR")
    )
    batch_size = 2

    def build_module(self, weights_path: Path) -> nn.Module:
        return load_validated_state_dict(C3dNetwork(), read_state_dict(weights_path))
