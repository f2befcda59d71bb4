"""Inference for stored bundles with gates: one fusion per training set, blended per frame.

The trainer does not produce gates, and only the `bundle` module imports this one. A frame close to the image
training set is scored by that set's fusion, and any other frame by heads trained on text. A style classifier
distributes a caption's weight over the caption sets' fusions.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from memorability_core.array_type import Array
from memorability_core.results import Target
from memorability_scorer.fusion import Fusion, HeadContributions
from memorability_scorer.heads import HeadOutputs, compute_head_outputs
from memorability_scorer.out_of_distribution import PrincipalSubspace
from memorability_scorer.predictor import Prediction, Predictor
from memorability_scorer.regressors import DenseRegressor
from memorability_scorer.sources import FeatureSource, InputFeatures, gather_rows
from memorability_scorer.tensors import compute_group_means

OTHER_FRAMES_FUSION_NAME = "other frames"


class GatingModel(BaseModel, frozen=True):
    """The parameters that determine each fusion's weight for an input.

    `pixel_set` names the image dataset and its fusion, and `pixels` is the subspace of its features.
    """

    pixel_set: str
    pixels: PrincipalSubspace
    fade_radii: float  # The pixel set's weight falls linearly from 1 at one radius to 0 at this distance.
    # The caption's fraction of the remaining weight, if the input has both frames and a caption.
    caption_share: dict[Target, float]
    caption_sets: list[str]
    captions: FeatureSource
    classifier: DenseRegressor  # Outputs one logit per caption set.

    def compute_fusion_weights(
        self, inputs: Sequence[InputFeatures], target: Target
    ) -> tuple[Array, dict[str, Array]]:
        """Return the pixel set's weight, and each other fusion's fraction of the remaining weight by name.

        Each array has one value per item of `inputs`.
        """
        relative_distances = self.pixels.compute_relative_distances(inputs)
        pixel_weights = np.nan_to_num(
            np.clip((self.fade_radii - relative_distances) / (self.fade_radii - 1), 0, 1)
        )
        matrices, input_indices = gather_rows([self.captions], inputs, per_row=True)
        odds = (
            np.exp(self.classifier.predict(matrices[0]))
            if matrices
            else np.empty((0, len(self.caption_sets)))
        )
        style_probabilities = compute_group_means(
            input_indices, odds / odds.sum(1, keepdims=True), len(inputs)
        )
        has_frames, has_caption = np.isfinite(relative_distances), np.isfinite(style_probabilities[:, 0])
        caption_weights = has_caption * np.where(has_frames, self.caption_share[target], 1)
        remaining_fractions = {OTHER_FRAMES_FUSION_NAME: has_frames * (1 - caption_weights)}
        for name, probabilities in zip(self.caption_sets, np.nan_to_num(style_probabilities).T, strict=True):
            remaining_fractions[name] = caption_weights * probabilities
        return pixel_weights, remaining_fractions


class GatedPredictor(Predictor, frozen=True):
    """A predictor that blends the fusions of each target with the weights that `gates` computes."""

    gates: GatingModel

    def predict(self, inputs: Sequence[InputFeatures], base_outputs: HeadOutputs) -> dict[Target, Prediction]:
        """Return the predictions for `inputs` by target. `base_outputs` is ignored.

        Frames are scored separately and then averaged, because shots can need different gate weights.
        """
        frames_by_input = [
            _split_by_frame(input_features, self.gates.pixels.source.feature) for input_features in inputs
        ]
        frames = [frame for input_frames in frames_by_input for frame in input_frames]
        input_indices = np.repeat(
            np.arange(len(inputs)), [len(input_frames) for input_frames in frames_by_input]
        )
        predictions = self._apply_gates(frames, compute_head_outputs(self.heads, frames))
        return {
            target: _average_frame_predictions(prediction, input_indices, len(inputs))
            for target, prediction in predictions.items()
        }

    def _apply_gates(self, inputs: Sequence[InputFeatures], outputs: HeadOutputs) -> dict[Target, Prediction]:
        """Return, by target, the gate-weighted blend of the fusions of `outputs` for `inputs`."""
        predictions = {}
        # Ratio of the short-term score on the pixel set's scale to that on the caption sets' scale.
        scale_factors = np.ones(len(inputs))
        for target, fusions in self.group_fusions_by_target().items():
            fusions_by_name = {fusion.name: fusion for fusion in fusions}
            pixel_weights, remaining_fractions = self.gates.compute_fusion_weights(inputs, target)
            # The weight of a caption set without this target is split evenly among those that have it.
            unassigned_weights = sum(
                weight for name, weight in remaining_fractions.items() if name not in fusions_by_name
            )
            caption_fusion_names = [
                name
                for name in fusions_by_name
                if name in remaining_fractions and name != OTHER_FRAMES_FUSION_NAME
            ]
            non_pixel_fusions = [
                (
                    fusion,
                    remaining_fractions[name]
                    + (unassigned_weights / len(caption_fusion_names) if name in caption_fusion_names else 0),
                )
                for name, fusion in fusions_by_name.items()
                if name in remaining_fractions
            ]
            if self.gates.pixel_set in fusions_by_name:
                weighted_fusions = [
                    (fusions_by_name[self.gates.pixel_set], pixel_weights),
                    *((fusion, weight * (1 - pixel_weights)) for fusion, weight in non_pixel_fusions),
                ]
                predictions[target] = _blend_fusions(weighted_fusions, outputs)
                non_pixel_scores = _blend_fusions(non_pixel_fusions, outputs).scores
                scale_factors = predictions[target].scores / np.maximum(non_pixel_scores, 1e-6)
            else:
                predictions[target] = _blend_fusions(non_pixel_fusions, outputs, scale_factors)
        return predictions


def _split_by_frame(input_features: InputFeatures, feature_name: str) -> list[InputFeatures]:
    """Return one input per row of the feature `feature_name`, or `[input_features]` if it is absent."""
    if feature_name not in input_features.features:
        return [input_features]
    frame_features = input_features.features[feature_name]
    return [
        InputFeatures(
            {**input_features.features, feature_name: frame_features.slice_rows(row_index)},
            input_features.captions,
        )
        for row_index in range(frame_features.row_count)
    ]


def _average_frame_predictions(
    frame_prediction: Prediction, input_indices: Array, input_count: int
) -> Prediction:
    """Average `frame_prediction` over the frames of each input. `input_indices` maps frames to inputs."""

    def compute_input_means(values: Array) -> Array:
        return compute_group_means(input_indices, values.T, input_count).T

    contributions = frame_prediction.contributions
    weights = compute_input_means(contributions.weights)
    scores = compute_input_means(contributions.weights * contributions.scores) / np.maximum(weights, 1e-300)
    # A head's raw output is on its training set's scale, so report the rescaled score from the fusions.
    head_scores = dict(zip(contributions.output_keys, np.where(weights > 0, scores, np.nan), strict=True))
    return Prediction(
        HeadContributions(contributions.output_keys, scores, weights),
        head_scores,
        compute_input_means(frame_prediction.interval_low),
        compute_input_means(frame_prediction.interval_high),
        compute_input_means(frame_prediction.margin),
    )


def _blend_fusions(
    weighted_fusions: list[tuple[Fusion, Array]], outputs: HeadOutputs, scale_factor: Array | float = 1.0
) -> Prediction:
    """Return the weighted sum of the fusions of `outputs`, with scores multiplied by `scale_factor`.

    `weighted_fusions` pairs each fusion with its weight for each input.
    """
    output_keys = list(
        dict.fromkeys(member.output for fusion, _ in weighted_fusions for member in fusion.members)
    )
    weights = np.zeros((len(output_keys), len(weighted_fusions[0][1])))
    weighted_sums, interval_offsets = np.zeros_like(weights), np.zeros((2, weights.shape[1]))
    weighted_margins, calibrated_weights = np.zeros((2, weights.shape[1]))
    for fusion, fusion_weights in weighted_fusions:
        contributions = fusion.combine_outputs(outputs)
        row_indices = [output_keys.index(key) for key in contributions.output_keys]
        weights[row_indices] += fusion_weights * contributions.weights
        weighted_sums[row_indices] += fusion_weights * contributions.weights * contributions.scores
        calibration = fusion.error
        residual_quantiles = np.array(
            [calibration.below, calibration.above] if calibration else [None] * 2, float
        )
        interval_offsets += np.where(fusion_weights > 0, fusion_weights * residual_quantiles[:, None], 0)
        if calibration and calibration.margin is not None:
            weighted_margins = weighted_margins + fusion_weights * calibration.margin
            calibrated_weights = calibrated_weights + fusion_weights
    scores = np.nan_to_num(scale_factor * weighted_sums / np.maximum(weights, 1e-300))
    blended = HeadContributions(output_keys, scores, weights)
    low, high = np.clip(blended.fused_scores + interval_offsets, 0, 1)
    # Only fusions with a calibrated margin contribute. The lower their total weight, the larger the margin.
    margin = weighted_margins / np.maximum(calibrated_weights, 1e-100) ** 2
    return Prediction(
        blended, {}, low, high, np.where((calibrated_weights > 0) & (margin < 1), margin, np.nan)
    )
