"""Fits late fusions and calibrates their error on out-of-fold predictions."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from scipy.optimize import minimize_scalar, nnls

from memorability_core.array_type import Array
from memorability_core.feature_specs import Modality
from memorability_core.results import Target
from memorability_scorer.fusion import ErrorCalibration, Fusion, FusionMember
from memorability_scorer.heads import OutputKey
from memorability_trainer.data.examples import (
    OutOfFoldPredictions,
    get_concept_mask,
    get_group_indices,
    get_labels,
    get_set_indices,
    get_set_mask,
)
from memorability_trainer.data.label_scaling import align_set_means
from memorability_trainer.heads.criterion import compute_mean_spearman
from memorability_trainer.metrics.statistics import FUSION_NAME, sample_score_differences
from memorability_trainer.recipes.schema import Recipe

MIN_GROUPS_FOR_WEIGHTS = 4
MIN_GROUPS_FOR_CALIBRATION = 20
VIDEO_ONLY, CAPTION_ONLY = "video only", "caption only"
_MODALITIES_BY_FUSION: dict[str, set[Modality]] = {
    FUSION_NAME: {"video", "caption"},
    VIDEO_ONLY: {"video"},
    CAPTION_ONLY: {"caption"},
}


def needs_inner_cross_validation(recipe: Recipe) -> bool:
    """Return whether the fusion weights of `recipe` are fitted on out-of-fold predictions."""
    return recipe.fusion_method == "learned" or (recipe.fusion_method == "lfweight" and len(recipe.heads) > 1)


def select_candidate_outputs(recipe: Recipe, outputs: Sequence[OutputKey], target: Target) -> list[OutputKey]:
    """Return the `outputs` that `recipe` allows in a fusion for `target`."""
    use_all_targets = (
        recipe.fusion_method == "learned" and recipe.fusion.across_targets and not recipe.separate_targets
    )
    return [output for output in outputs if use_all_targets or output.target == target]


def fit_fusion_members(
    out_of_fold: OutOfFoldPredictions, outputs: list[OutputKey], target: Target, recipe: Recipe
) -> list[FusionMember]:
    """Fit a weight and a linear calibration for each of `outputs`, on the `out_of_fold` predictions.

    The weights come from non-negative ridge regression on standardized predictions, and are shrunk toward
    uniform weights by `recipe.fusion.shrink`.
    """
    y, shrinkage = get_labels(out_of_fold.examples, target), recipe.fusion.shrink
    is_labeled = np.isfinite(y)
    columns = np.stack([out_of_fold.outputs[output] for output in outputs], 1)
    means, stds = np.nanmean(columns, 0), np.maximum(np.nanstd(columns, 0), 1e-9)
    set_weights = np.array([recipe.sets[example.set_name].weight for example in out_of_fold.examples])
    sample_weights = set_weights[is_labeled]
    sqrt_weights = np.sqrt(sample_weights / sample_weights.mean())
    standardized = np.nan_to_num((columns - means) / stds)[is_labeled] * sqrt_weights[:, None]
    y_centered = (y[is_labeled] - y[is_labeled].mean()) * sqrt_weights
    # A weaker signal gets a stronger ridge penalty, which distributes weight among correlated heads.
    explained_fraction = np.clip(
        1 - nnls(standardized, y_centered)[1] ** 2 / max(y_centered @ y_centered, 1e-12), 0.01, 1
    )
    rows_per_video = len(out_of_fold.examples) / (get_group_indices(out_of_fold.examples).max() + 1)
    alpha = len(outputs) * rows_per_video * (1 - explained_fraction) / explained_fraction
    penalty = np.sqrt(alpha) * np.eye(len(outputs))
    coefficients = nnls(np.vstack([standardized, penalty]), np.append(y_centered, np.zeros(len(outputs))))[0]
    uniform_weights = np.full(len(outputs), 1 / len(outputs))
    fitted_weights = coefficients / coefficients.sum() if coefficients.any() else uniform_weights
    weights = shrinkage * uniform_weights + (1 - shrinkage) * fitted_weights
    fused_scores = standardized @ weights
    # A positive lower bound on the slope preserves the ranking if the out-of-fold rows have no signal.
    slope = max(fused_scores @ y_centered / max(fused_scores @ fused_scores, 1e-12), 0.01 * y_centered.std())
    return [
        FusionMember(
            output=output,
            weight=max(weight, 1e-6),
            slope=slope / std,
            offset=y[is_labeled].mean() - slope * mean / std,
        )
        for output, weight, mean, std in zip(outputs, weights, means, stds, strict=True)
    ]


def fit_fusion(
    recipe: Recipe, outputs: list[OutputKey], target: Target, out_of_fold: OutOfFoldPredictions | None
) -> Fusion:
    """Return the fusion of `outputs` for `target`. If `out_of_fold` is None, the weights are uniform."""
    method, weights = recipe.fusion_method, [1.0] * len(outputs)
    if out_of_fold and method == "learned":
        return Fusion(target=target, members=fit_fusion_members(out_of_fold, outputs, target, recipe))
    if out_of_fold and method == "lfweight":
        y, set_indices = get_labels(out_of_fold.examples, target), get_set_indices(out_of_fold.examples)
        correlations = [
            compute_mean_spearman(out_of_fold.outputs[output], y, set_indices) for output in outputs
        ]
        weights = list(1 - np.argsort(np.argsort(np.negative(correlations), kind="stable")) / recipe.fusion.c)
    members = [
        FusionMember(output=output, weight=weight) for output, weight in zip(outputs, weights, strict=True)
    ]
    return Fusion(
        target=target,
        members=members,
        method="max" if method == "lfmax" else "min" if method == "lfmin" else "weighted",
    )


def fit_fusions(
    recipe: Recipe,
    modalities_by_output: Mapping[OutputKey, set[Modality]],
    target: Target,
    out_of_fold: OutOfFoldPredictions | None,
    scale_set: str,
) -> list[Fusion]:
    """Fit a fusion for `target` for each combination of input modalities: both, video only and caption only.

    Each has separate weights and error calibration. A combination is skipped if it has no outputs, or the
    same outputs as an earlier one. `scale_set` names the dataset that defines the score scale.
    """
    fusions: dict[tuple[OutputKey, ...], Fusion] = {}
    for name, available_modalities in _MODALITIES_BY_FUSION.items():
        if (
            name == FUSION_NAME
            and out_of_fold
            and any(target in example.row.imputed_targets for example in out_of_fold.examples)
        ):
            # The label comes from the concept, so its generated caption would leak it and outweigh frames.
            continue
        available_outputs = [
            output
            for output, modalities in modalities_by_output.items()
            if modalities <= available_modalities
        ]
        outputs = select_candidate_outputs(recipe, available_outputs, target)
        aligned_predictions = out_of_fold and align_set_means(
            _exclude_generated_captions(out_of_fold, target) if name == CAPTION_ONLY else out_of_fold,
            scale_set,
        )
        if aligned_predictions:
            is_labeled = np.isfinite(get_labels(aligned_predictions.examples, target))
            outputs = [
                output
                for output in outputs
                if output in aligned_predictions.outputs
                and np.isfinite(aligned_predictions.outputs[output][is_labeled]).any()
            ]
        if not outputs or tuple(outputs) in fusions:
            continue
        fusion = (
            _fit_calibrated_fusion(recipe, outputs, target, aligned_predictions, scale_set)
            if aligned_predictions
            else fit_fusion(recipe, outputs, target, None)
        )
        fusions[tuple(outputs)] = fusion.model_copy(update={"name": name})
    return list(fusions.values())


def _exclude_generated_captions(out_of_fold: OutOfFoldPredictions, target: Target) -> OutOfFoldPredictions:
    """Return `out_of_fold` without the examples whose caption is generated from a concept.

    Such captions measure what a caption adds to frames, but not the accuracy of a natural caption alone. They
    are retained if fewer than `MIN_GROUPS_FOR_CALIBRATION` other examples have a caption and a `target`
    label.
    """
    is_generated = get_concept_mask(out_of_fold.examples)
    captioned_examples = [
        example
        for example in compress(out_of_fold.examples, ~is_generated)
        if example.input.captions and target in example.row.labels
    ]
    return (
        out_of_fold.select_rows(~is_generated)
        if len(captioned_examples) >= MIN_GROUPS_FOR_CALIBRATION
        else out_of_fold
    )


def _fit_calibrated_fusion(
    recipe: Recipe,
    outputs: list[OutputKey],
    target: Target,
    out_of_fold: OutOfFoldPredictions,
    scale_set: str,
) -> Fusion:
    """Fit the fusion of `outputs`, and calibrate its error if `out_of_fold` has enough complete cases."""
    output_sums = sum(out_of_fold.outputs[output] for output in outputs)
    is_complete = np.isfinite(get_labels(out_of_fold.examples, target) + output_sums)
    complete_cases = out_of_fold.select_rows(is_complete)
    group_count = len(set(get_group_indices(complete_cases.examples)))
    # With too few complete cases, fit the weights on all examples, including those with missing outputs.
    fusion = fit_fusion(
        recipe, outputs, target, complete_cases if group_count >= MIN_GROUPS_FOR_WEIGHTS else out_of_fold
    )
    if group_count < MIN_GROUPS_FOR_CALIBRATION:
        return fusion
    # The interval describes labels of `scale_set`. Other datasets are included only if it has too few groups.
    scale_set_cases = complete_cases.select_rows(get_set_mask(complete_cases.examples, scale_set))
    if len(set(get_group_indices(scale_set_cases.examples))) >= MIN_GROUPS_FOR_CALIBRATION:
        complete_cases = scale_set_cases
    calibration = fit_error_calibration(
        fusion.combine_outputs(complete_cases.outputs).fused_scores,
        get_labels(complete_cases.examples, target),
    )
    return fusion.model_copy(update={"error": calibration})


def estimate_margin(scores: Array, y: Array) -> float | None:
    """Return the difference in `scores` at which a pair is ordered as in `y` with 75% probability.

    It is the larger of two estimates on random pairs. One fits a logistic curve to the probability of a
    correct order. The other is the difference that the residuals reverse with 25% probability, which keeps
    the margin consistent with the prediction interval. Return None if all differences are zero, or if the
    margin reaches their 99th percentile.
    """
    differences, (first_indices, second_indices) = sample_score_differences(scores, y)
    if not differences.any():
        return None
    mean_difference, residuals = np.abs(differences).mean(), y - scores
    optimum = minimize_scalar(
        lambda slope: np.logaddexp(0, -slope * differences / mean_difference).mean(),
        bounds=(1e-3, 50),
        method="bounded",
    )
    logistic_margin = np.log(3) * mean_difference / optimum.x
    residual_margin = np.median(np.abs(residuals[first_indices] - residuals[second_indices]))
    margin = float(max(logistic_margin, residual_margin))
    return margin if margin < np.quantile(np.abs(differences), 0.99) else None


def fit_error_calibration(scores: Array, y: Array) -> ErrorCalibration:
    """Return the margin and the 10th and 90th percentiles of `y - scores`, widened to include zero."""
    lower_quantile, upper_quantile = np.quantile(y - scores, [0.1, 0.9])
    return ErrorCalibration(
        below=min(lower_quantile, 0), above=max(upper_quantile, 0), margin=estimate_margin(scores, y)
    )
