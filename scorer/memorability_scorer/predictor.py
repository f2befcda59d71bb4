"""The predictor, which applies heads to features and fuses their outputs into scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.results import TARGETS, Target
from memorability_scorer.fusion import Fusion, HeadContributions
from memorability_scorer.heads import Head, HeadOutputs, compute_head_outputs
from memorability_scorer.sources import InputFeatures


@dataclass(frozen=True)
class Prediction:
    """One target's scores for a batch of inputs.

    The bounds of the 80% prediction interval and `margin` are NaN for inputs with no error calibration.
    """

    contributions: HeadContributions
    head_scores: HeadOutputs  # Each head's scores before fusion.
    interval_low: Array
    interval_high: Array
    margin: Array

    @property
    def scores(self) -> Array:
        return self.contributions.fused_scores

    @property
    def uncertainties(self) -> Array:
        """The lower bounds, upper bounds and margins, with shape (3, inputs)."""
        return np.stack([self.interval_low, self.interval_high, self.margin])


class Predictor(BaseModel, frozen=True):
    """A bundle's trained heads and the fusions of their outputs."""

    heads: list[Head]
    fusions: list[Fusion]  # Per target, in priority order: video and caption, then each modality alone.

    def predict(self, inputs: Sequence[InputFeatures], base_outputs: HeadOutputs) -> dict[Target, Prediction]:
        """Apply each head to `inputs`, and return the fused predictions by target.

        `base_outputs` are the base bundle's scores, which the fusions use like head outputs.
        """
        return self.fuse_outputs(compute_head_outputs(self.heads, inputs) | base_outputs)

    def fuse_outputs(self, outputs: HeadOutputs) -> dict[Target, Prediction]:
        """Return the late fusion of `outputs` for each target that has a fusion."""
        return {
            target: _apply_first_complete_fusion(fusions, outputs)
            for target, fusions in self.group_fusions_by_target().items()
        }

    def group_fusions_by_target(self) -> dict[Target, list[Fusion]]:
        return {
            target: fusions
            for target in TARGETS
            if (fusions := [fusion for fusion in self.fusions if fusion.target == target])
        }


def _apply_first_complete_fusion(fusions: list[Fusion], outputs: HeadOutputs) -> Prediction:
    """Score each input with the first of `fusions` whose members all have a finite value in `outputs`.

    If there is none, use the first fusion with its available members. Its error calibration does not apply in
    that case, so the interval and the margin are NaN.
    """
    is_complete = np.stack([fusion.has_all_outputs(outputs) for fusion in fusions])
    output_keys = list(dict.fromkeys(member.output for fusion in fusions for member in fusion.members))
    scores, weights = np.zeros((2, len(output_keys), is_complete.shape[1]))
    calibration_values = np.full((is_complete.shape[1], 3), np.nan)
    for fusion_index, fusion in enumerate(fusions):
        is_selected = is_complete.argmax(0) == fusion_index
        fusion_contributions = fusion.combine_outputs(outputs)
        cell_indices = np.ix_(
            [output_keys.index(key) for key in fusion_contributions.output_keys], is_selected
        )
        scores[cell_indices] = fusion_contributions.scores[:, is_selected]
        weights[cell_indices] = fusion_contributions.weights[:, is_selected]
        if calibration := fusion.error:
            calibration_values[is_selected & is_complete[fusion_index]] = np.array(
                [calibration.below, calibration.above, calibration.margin], float
            )
    contributions = HeadContributions(output_keys, scores, weights)
    low, high = np.clip(contributions.fused_scores + calibration_values.T[:2], 0, 1)
    return Prediction(
        contributions, {key: outputs[key] for key in output_keys}, low, high, calibration_values[:, 2]
    )
