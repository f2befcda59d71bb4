"""TSN ResNet-50 features from MMAction2's checkpoint, trained on Kinetics-400."""

__lazy_modules__ = [
    "memorability_worker.networks.checkpoints",
    "memorability_worker.networks.resnet",
    "torch",
]

import re
from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.checkpoints import read_state_dict
from memorability_worker.networks.resnet import PooledResNet

_TORCHVISION_KEY_REPLACEMENTS = (
    (r"^backbone\.", ""),
    (r"^cls_head\.fc_cls\.", "fc."),
    (r"conv(\d)\.conv\.", r"conv\1."),
    (r"conv(\d)\.bn\.", r"bn\1."),
    (r"downsample\.conv\.", "downsample.0."),
    (r"downsample\.bn\.", "downsample.1."),
)


def _convert_state_key(key: str) -> str:
    """Return the torchvision equivalent of the MMAction2 state-dict `key`."""
    for pattern, replacement in _TORCHVISION_KEY_REPLACEMENTS:
        key = re.sub(pattern, replacement, key)
    return key


class TsnExtractor(NetworkExtractor):
    """An extractor of the pooled activation for one frame from each of eight equal segments."""

    weights_name = "tsn"
    sampling = Sampling(Spread(8, 8), View("crop", 256, 224, "BILINEAR"))

    def build_module(self, weights_path: Path) -> nn.Module:
        state_dict = read_state_dict(weights_path)
        return PooledResNet({_convert_state_key(key): tensor for key, tensor in state_dict.items()})
