"""I3D ResNet-50 features from PyTorchVideo's checkpoint, trained on Kinetics-400."""

__lazy_modules__ = [
    "memorability_worker.networks.checkpoints",
    "memorability_worker.networks.resnet3d",
    "torch",
]

from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, Stacks, View
from memorability_worker.networks.checkpoints import load_validated_state_dict, read_state_dict
from memorability_worker.networks.resnet3d import ResNet3d


class I3dR50Extractor(NetworkExtractor):
    """An extractor of the pooled activation before the classifier, for each stack of 8 frames."""

    weights_name = "i3d_r50"
    frames_per_stack = 8
    # Every eighth frame of 30 fps video.
    sampling = Sampling(Stacks(frames_per_stack, 30 / 8, Spread(1, 8)), View("crop", 256, 256, "BILINEAR"))
    batch_size = 2

    def build_module(self, weights_path: Path) -> nn.Module:
        return load_validated_state_dict(
            ResNet3d(), read_state_dict(weights_path), ignored_prefixes=(ResNet3d.CLASSIFIER_PREFIX,)
        )
