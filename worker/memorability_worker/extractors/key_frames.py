"""Key frames for ResNet fine-tuning, stored as pixels so that training epochs need no decoding."""

from memorability_core.array_type import Array
from memorability_core.features import MAIN_PART
from memorability_worker.extractors.base import Extractor
from memorability_worker.extractors.resnet101 import RESNET_VIEW
from memorability_worker.media.sampling import At, Every, Sampling


class _KeyFrameExtractor(Extractor):
    """The base class of extractors that return the sampled frames unchanged."""

    def __call__(self, items: Array) -> dict[str, Array]:
        return {MAIN_PART: items}


class Second4KeyFrameExtractor(_KeyFrameExtractor):
    """An extractor of the frame at 4 s."""

    sampling = Sampling(At((4,)), RESNET_VIEW)


class Second5KeyFrameExtractor(_KeyFrameExtractor):
    """An extractor of the frame at 5 s."""

    sampling = Sampling(At((5,)), RESNET_VIEW)


class Second6KeyFrameExtractor(_KeyFrameExtractor):
    """An extractor of the frame at 6 s."""

    sampling = Sampling(At((6,)), RESNET_VIEW)


class Every2SecondsKeyFrameExtractor(_KeyFrameExtractor):
    """An extractor of one frame every 2 s, or of 32 evenly spaced frames if the video exceeds 64 s."""

    sampling = Sampling(Every(2, most=32), RESNET_VIEW)
