"""Input screening, which excludes blank videos and mismatched captions from scoring."""

from itertools import compress

from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.features import Features
from memorability_core.results import Notice
from memorability_scorer.sources import FeatureSource, InputFeatures

BLANK_VIDEO_WARNING = Notice(
    code="blank_video", message="Every sampled frame is blank, so there is no score."
)
CAPTION_MISMATCH_WARNING = Notice(
    code="caption_mismatch", message="A caption does not seem to describe the frames, so it was ignored."
)


class CaptionMatcher(BaseModel, frozen=True):
    """A cosine similarity test between caption embeddings and frame embeddings.

    SigLIP scores each image-text pair independently, so one threshold applies to all inputs.
    """

    frames: FeatureSource
    captions: FeatureSource
    least_cosine: float  # Minimum cosine similarity between a caption and its most similar frame.

    def compute_match_mask(self, input_features: InputFeatures) -> Array | None:
        """Return a boolean mask of the captions in `input_features` that match at least one frame.

        Return None if the input lacks frames or captions.
        """
        frame_embeddings = self.frames.get_rows(input_features)
        caption_embeddings = self.captions.get_rows(input_features)
        if frame_embeddings is None or caption_embeddings is None:
            return None
        return (caption_embeddings @ frame_embeddings.T).max(1) >= self.least_cosine


def is_blank(input_features: InputFeatures) -> bool:
    """Return whether any feature of `input_features` was extracted from blank frames only."""
    return any(feature.description.blank for feature in input_features.features.values())


def screen_input(
    input_features: InputFeatures, matcher: CaptionMatcher | None
) -> tuple[InputFeatures, list[Notice]]:
    """Return the part of `input_features` that can be scored, and warnings about the excluded part.

    A blank video excludes the entire input. Captions are checked only if `matcher` is not None.
    """
    if is_blank(input_features):
        return InputFeatures({}), [BLANK_VIDEO_WARNING]
    if (
        matcher is None
        or (match_mask := matcher.compute_match_mask(input_features)) is None
        or match_mask.all()
    ):
        return input_features, []
    features = dict(input_features.features)
    parts = features.pop(matcher.captions.feature).parts
    if match_mask.any():
        features[matcher.captions.feature] = Features(
            {name: rows[match_mask] for name, rows in parts.items()}
        )
    matching_captions = tuple(compress(input_features.captions, match_mask))
    return InputFeatures(features, matching_captions), [CAPTION_MISMATCH_WARNING]
