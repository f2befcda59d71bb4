"""Out-of-distribution detection for videos and captions."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.results import Notice
from memorability_scorer.sources import FeatureSource, InputFeatures, Vocabulary, gather_rows
from memorability_scorer.tensors import Tensor, compute_group_means

MAX_RELATIVE_DISTANCE = 1.3  # In multiples of a subspace's radius.
MIN_KNOWN_WORD_FRACTION = 0.4


class PrincipalSubspace(BaseModel, frozen=True):
    """The leading principal components (`basis`) of one feature over the training data.

    `radius` is the 98th percentile of the residual norms of held-out rows.
    """

    source: FeatureSource
    centre: Tensor
    scale: Tensor
    basis: Tensor
    radius: float

    def compute_residual_norms(self, rows: Array) -> Array:
        """Standardize `rows`, and return the Euclidean distance of each one from the subspace."""
        rows = (rows - self.centre) * self.scale
        return np.sqrt(np.maximum((rows**2).sum(1) - ((rows @ self.basis) ** 2).sum(1), 0))

    def compute_relative_distances(self, inputs: Sequence[InputFeatures]) -> Array:
        """Return the mean residual norm of each of `inputs`, in multiples of `radius`.

        The value is NaN for an input that lacks the feature.
        """
        matrices, input_indices = gather_rows([self.source], inputs, per_row=True)
        distances = self.compute_residual_norms(matrices[0]) / self.radius if matrices else np.empty(0)
        return compute_group_means(input_indices, distances, len(inputs))


class ZeroShotOutlierDetector(BaseModel, frozen=True):
    """A zero-shot detector of image categories that are absent from the training data.

    `embeddings` are the text embeddings of `descriptions`. A frame is an outlier if its highest similarity to
    them exceeds its highest similarity to `ordinary` by more than `lead`.
    """

    frames: FeatureSource
    descriptions: list[str]
    embeddings: Tensor
    ordinary: Tensor  # Embeddings of training captions, the baseline for similarity.
    lead: float

    def find_outlier_description(self, input_features: InputFeatures) -> str | None:
        """Return the description most similar to the outlier frames of `input_features`.

        Return None if the input has no frames, or if fewer than half of them are outliers.
        """
        if (rows := self.frames.get_rows(input_features)) is None:
            return None
        similarities = rows @ self.embeddings.T
        is_outlier = similarities.max(1) > (rows @ self.ordinary.T).max(1) + self.lead
        if is_outlier.mean() >= 0.5:
            return self.descriptions[similarities[is_outlier].mean(0).argmax()]
        return None


class OutOfDistributionDetector(BaseModel, frozen=True):
    """A bundle's out-of-distribution checks: subspace distance, vocabulary and zero-shot (`lookalikes`)."""

    subspaces: dict[str, list[PrincipalSubspace]] = {}  # Keyed by modality.
    vocabulary: Vocabulary | None = None
    lookalikes: ZeroShotOutlierDetector | None = None

    def get_warnings(self, input_features: InputFeatures) -> list[Notice]:
        """Return one `unfamiliar_input` warning for each out-of-distribution modality of `input_features`."""
        reasons_by_modality = {
            modality: "is unlike the training data"
            for modality, subspaces in self.subspaces.items()
            if any(
                subspace.compute_relative_distances([input_features])[0] > MAX_RELATIVE_DISTANCE
                for subspace in subspaces
            )
        }
        captions = input_features.captions
        if (
            self.vocabulary
            and captions
            and self.vocabulary.compute_known_word_fraction(captions) < MIN_KNOWN_WORD_FRACTION
        ):
            reasons_by_modality["caption"] = "is mostly words that the model never saw"
        if self.lookalikes and (description := self.lookalikes.find_outlier_description(input_features)):
            reasons_by_modality["video"] = f"looks like {description}, which is unlike the training data"
        return [
            Notice(code="unfamiliar_input", message=f"The {modality} {reason}. Treat the score as a guess.")
            for modality, reason in reasons_by_modality.items()
        ]
