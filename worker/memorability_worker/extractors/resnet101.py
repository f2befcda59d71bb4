"""ResNet-101 features, from torchvision's IMAGENET1K_V2 weights and transform or from a custom checkpoint."""

__lazy_modules__ = [
    "memorability_worker.networks.checkpoints",
    "memorability_worker.networks.resnet",
    "torch",
]

from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.checkpoints import read_state_dict
from memorability_worker.networks.resnet import PooledResNet

RESNET_VIEW = View("crop", 232, 224, "BILINEAR")


class ResNet101Extractor(NetworkExtractor):
    """An extractor of the pooled ResNet-101 activation for each frame."""

    weights_name = "resnet101"
    sampling = Sampling(Spread(3, 48), RESNET_VIEW)

    def build_module(self, weights_path: Path) -> nn.Module:
        return PooledResNet(read_state_dict(weights_path))
