"""Late fusion, which combines the outputs of several heads into one score."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.results import Target
from memorability_scorer.heads import HeadOutputs, OutputKey


class FusionMember(BaseModel, frozen=True):
    """One weighted head output in a fusion. `slope` and `offset` map it linearly to the fusion's scale."""

    output: OutputKey
    weight: float
    slope: float = 1
    offset: float = 0


class ErrorCalibration(BaseModel, frozen=True):
    """A fusion's residual quantiles and comparison margin, measured on held-out predictions."""

    below: float  # 10th percentile of the residuals (label minus score).
    above: float  # 90th percentile of the residuals.
    margin: float | None  # Score difference at which a pair is ordered like its labels 75% of the time.


@dataclass(frozen=True)
class HeadContributions:
    """The score and fusion weight of each head output for each input.

    `scores` and `weights` have shape (outputs, inputs). Each column of `weights` sums to 1, or to 0 if the
    input has no score.
    """

    output_keys: list[OutputKey]
    scores: Array
    weights: Array

    @property
    def fused_scores(self) -> Array:
        """The weighted sum for each input, clipped to [0, 1]. NaN if all of the input's weights are 0."""
        return np.where(self.weights.any(0), np.clip((self.scores * self.weights).sum(0), 0, 1), np.nan)


class Fusion(BaseModel, frozen=True):
    """The weighted mean, maximum or minimum (by `method`) of several head outputs for one `target`."""

    name: str = "fusion"
    target: Target
    method: Literal["weighted", "max", "min"] = "weighted"
    members: list[FusionMember]
    error: ErrorCalibration | None = None

    def has_all_outputs(self, outputs: HeadOutputs) -> Array:
        """Return a boolean mask of the inputs for which `outputs` has a finite score from every member."""
        return np.isfinite(np.sum([outputs[member.output] for member in self.members], axis=0))

    def combine_outputs(self, outputs: HeadOutputs) -> HeadContributions:
        """Return each member's rescaled score and weight for each input in `outputs`.

        A member whose score is NaN gets weight 0, and the remaining weights are renormalized.
        """
        scores = np.stack([member.offset + member.slope * outputs[member.output] for member in self.members])
        weights = np.isfinite(scores) * np.array([[member.weight] for member in self.members])
        if self.method != "weighted":
            sort_keys = np.where(weights > 0, scores if self.method == "max" else -scores, -np.inf)
            weights = weights * (np.arange(len(scores))[:, None] == sort_keys.argmax(0))
        weights = weights / np.maximum(weights.sum(0), 1e-300)
        return HeadContributions([member.output for member in self.members], np.nan_to_num(scores), weights)
