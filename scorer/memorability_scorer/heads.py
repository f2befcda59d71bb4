"""Trained heads: their feature sources, preprocessing transforms and regressor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.results import Target, format_target
from memorability_scorer.regressors import Regressor
from memorability_scorer.sources import FeatureSource, InputFeatures, gather_rows
from memorability_scorer.tensors import Tensor, compute_group_means, l2_normalize

BATCH_ROW_COUNT = 1024


class OutputKey(NamedTuple):
    """The key of one head's scores for one target.

    `bridged` is true for the scores that a head trained on captions computes from frame embeddings.
    """

    head: str
    target: Target
    bridged: bool = False

    def format_label(self, target: Target) -> str:
        """Return the display name of this output in the result for `target`."""
        qualifiers = ["on frames"] * self.bridged + [format_target(self.target)] * (self.target != target)
        return f"{self.head} ({', '.join(qualifiers)})" if qualifiers else self.head


HeadOutputs = dict[OutputKey, Array]  # One score per input. NaN if the input lacks the head's features.


class FeatureTransform(BaseModel, frozen=True):
    """Fitted preprocessing: standardization, then optional damping, projection and L2 normalization.

    `sphere` enables the L2 normalization.
    """

    shift: Tensor
    scale: Tensor
    damping: Tensor | None = None  # Directions to attenuate. A column's squared norm is the fraction removed.
    projection: Tensor | None = None
    sphere: bool = False

    def __call__(self, rows: Array) -> Array:
        """Return the transformed `rows`. Raise `MemorabilityError` if the column count is wrong."""
        if rows.shape[1] != len(self.shift):
            raise MemorabilityError(
                ErrorCode.FEATURE_MISMATCH,
                f"The features have {rows.shape[1]} columns, but the bundle expects {len(self.shift)}.",
            )
        rows = (rows - self.shift) * self.scale
        if self.damping is not None:
            rows = rows - rows @ self.damping @ self.damping.T
        rows = rows if self.projection is None else rows @ self.projection
        return l2_normalize(rows) if self.sphere else rows


class Head(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A trained regressor for `targets`, with the `sources` that it reads and their `transforms`."""

    name: str
    targets: list[Target]
    sources: list[FeatureSource]
    transforms: list[FeatureTransform]  # One per source, one for the concatenated sources, or none.
    regressor: Regressor = Field(alias="form")
    per_row: bool = False  # Average the scores of the frames or captions, instead of their features.
    bridge: FeatureSource | None = None  # Frame features in the embedding space of the training captions.

    def predict(self, matrices: Sequence[Array]) -> Array:
        """Return scores of shape (rows, targets) for `matrices`, which has one feature matrix per source."""
        return self.regressor.predict(concatenate_features(self.transforms, matrices))

    def compute_outputs(self, inputs: Sequence[InputFeatures]) -> HeadOutputs:
        """Return one score per item of `inputs` for each target, and also from `bridge` if it is set."""
        outputs = {}
        for bridge in [None, self.bridge] if self.bridge else [None]:
            matrices, input_indices = gather_rows([bridge] if bridge else self.sources, inputs, self.per_row)
            scores = np.empty((len(input_indices), len(self.targets)))
            for start in range(0, len(input_indices), BATCH_ROW_COUNT):
                batch = [matrix[start : start + BATCH_ROW_COUNT] for matrix in matrices]
                scores[start : start + BATCH_ROW_COUNT] = self.predict(batch)
            mean_scores = compute_group_means(input_indices, scores, len(inputs))
            for target, column in zip(self.targets, mean_scores.T, strict=True):
                outputs[OutputKey(self.name, target, bridge is not None)] = column
        return outputs


def concatenate_features(transforms: Sequence[FeatureTransform], matrices: Sequence[Array]) -> Array:
    """Apply `transforms` to `matrices` and concatenate their columns (early fusion).

    `transforms` has one item per matrix, one item for the concatenated matrix, or no items.
    """
    if len(transforms) == len(matrices):
        return np.hstack([transform(matrix) for transform, matrix in zip(transforms, matrices, strict=True)])
    return transforms[0](np.hstack(matrices)) if transforms else np.hstack(matrices)


def compute_head_outputs(heads: Sequence[Head], inputs: Sequence[InputFeatures]) -> HeadOutputs:
    """Return the outputs of all `heads` for `inputs`."""
    return {key: scores for head in heads for key, scores in head.compute_outputs(inputs).items()}
