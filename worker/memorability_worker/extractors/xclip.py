"""X-CLIP B/32 extractors, trained on Kinetics-400, which embed videos and captions in a shared space."""

__lazy_modules__ = ["memorability_worker.networks.xclip", "torch"]

from pathlib import Path

from torch import nn

from memorability_worker.extractors.base import CaptionExtractor, NetworkExtractor
from memorability_worker.media.sampling import Sampling, Spread, View
from memorability_worker.networks.xclip import XClipTextTower, XClipVideoTower


class XClipExtractor(NetworkExtractor):
    """An extractor of one X-CLIP embedding from a stack of eight frames."""

    weights_name = "xclip"
    sampling = Sampling(Spread(8, 8), View("crop", 224, 224, "BILINEAR"))
    frames_per_stack = 8
    batch_size = 2

    def build_module(self, weights_path: Path) -> nn.Module:
        return XClipVideoTower(weights_path)


class XClipTextExtractor(CaptionExtractor):
    """An extractor of each caption's X-CLIP embedding."""

    weights_name = "xclip"
    token_count = 77

    def build_module(self, weights_path: Path) -> nn.Module:
        return XClipTextTower(weights_path)
