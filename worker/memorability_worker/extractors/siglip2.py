"""SigLIP 2 B/16 extractors, which the shipped models use."""

from dataclasses import replace

from memorability_core.features import MAIN_PART
from memorability_worker.extractors.siglip import SiglipExtractor, SiglipFastExtractor, SiglipTextExtractor
from memorability_worker.media.sampling import Sampling, View


class Siglip2Extractor(SiglipExtractor):
    """An extractor of SigLIP 2 frame embeddings that crops letterbox bars and skips blank frames."""

    weights_name = "siglip2"
    part_names = (MAIN_PART, "middle", "late")
    layer_indices = (8, 10)
    sampling = Sampling(SiglipExtractor.sampling.times, View("squash", 224, crop_bars=True), skip_blank=True)


class Siglip2FastExtractor(Siglip2Extractor):
    """A SigLIP 2 extractor with the sparser frame sampling of `SiglipFastExtractor`."""

    sampling = replace(Siglip2Extractor.sampling, times=SiglipFastExtractor.sampling.times)


class Siglip2TextExtractor(SiglipTextExtractor):
    """An extractor of multilingual SigLIP 2 caption embeddings."""

    weights_name = "siglip2"
    part_names = (MAIN_PART, "middle")
    layer_indices = (6,)
