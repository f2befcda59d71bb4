"""Derives a bundle's metrics, gains, reference quantiles and predictions from cross-validation results."""

from collections.abc import Iterator, Sequence

import numpy as np

from memorability_core.array_type import Array
from memorability_core.results import TARGETS, Target
from memorability_scorer.bundle import ReferenceDistribution
from memorability_scorer.metrics import Metric, SpearmanDifference
from memorability_scorer.tensors import compute_group_means
from memorability_trainer.bundles.predictions import OutOfFoldScore
from memorability_trainer.data.examples import (
    Example,
    encode_names,
    get_inputs,
    get_set_mask,
    get_video_indices,
)
from memorability_trainer.metrics.statistics import FUSION_NAME, compute_metrics, compute_paired_difference
from memorability_trainer.training.cross_validation import CrossValidationResult, FoldResult
from memorability_trainer.training.plan import TrainingPlan

LEAVE_ONE_SET_OUT_SYSTEM = f"{FUSION_NAME}, trained without this set"


def _split_result_by_set(plan: TrainingPlan, result: FoldResult) -> Iterator[tuple[str, FoldResult]]:
    """Yield the name of each dataset that occurs in `result`, and its subset of `result`."""
    for set_name in plan.recipe.sets:
        if (mask := get_set_mask(result.out_of_fold.examples, set_name)).any():
            fused_predictions = {key: rows[:, mask] for key, rows in result.fused_predictions.items()}
            yield set_name, FoldResult(result.out_of_fold.select_rows(mask), fused_predictions)


def _average_by_group(group_indices: Array, scores: Array) -> tuple[Array, Array]:
    """Return, for each group in `group_indices`, the index of its first example and its mean of `scores`."""
    first_indices = np.unique(group_indices, return_index=True)[1]
    return first_indices, compute_group_means(group_indices, scores, len(first_indices))


def _predict_base_scores(plan: TrainingPlan, result: FoldResult) -> dict[Target, Array]:
    """Return the base bundle's scores for the examples of `result`, or an empty dict if `plan` has none."""
    predictions = (
        plan.base_bundle.manifest.predict(get_inputs(result.out_of_fold.examples)) if plan.base_bundle else {}
    )
    return {target: prediction.scores for target, prediction in predictions.items()}


def _is_duplicate_of_fusion(scores: Array, fusion_rows: Array | None) -> bool:
    """Return whether every non-NaN value in `scores` equals the fusion's score, in `fusion_rows[0]`."""
    return fusion_rows is not None and bool((np.isnan(scores) | (scores == fusion_rows[0])).all())


def _compute_target_metrics(result: FoldResult, target: Target, is_on_scale: bool) -> list[Metric]:
    """Return the `target` metrics in `result` of each distinct fusion and, if there are several, each head.

    The main fusion is also evaluated on scores averaged per video and per concept, where that merges
    examples.
    """
    examples, metrics = result.out_of_fold.examples, []
    for (system_target, system), rows in result.fused_predictions.items():
        if system_target != target or (
            system != FUSION_NAME
            and _is_duplicate_of_fusion(rows[0], result.fused_predictions.get((system_target, FUSION_NAME)))
        ):
            continue
        metrics += compute_metrics(system, target, examples, rows[0], rows[1:], is_on_scale)
        if system != FUSION_NAME:
            continue
        concept_indices = encode_names(
            [
                example.row.concept if target in example.row.imputed_targets else example.key
                for example in examples
            ]
        )
        for aggregation, group_indices, subgroup_indices in (
            ("all captions", get_video_indices(examples), np.arange(len(examples))),
            ("all pictures of a concept", concept_indices, get_video_indices(examples)),
        ):
            first_indices, mean_scores = _average_by_group(group_indices, rows[0])
            if group_indices.max() < subgroup_indices.max():
                representatives = [examples[index] for index in first_indices]
                metrics += compute_metrics(
                    f"{FUSION_NAME}, {aggregation}", target, representatives, mean_scores, None, is_on_scale
                )
    head_scores = {
        output: scores for output, scores in result.out_of_fold.outputs.items() if output.target == target
    }
    for output, scores in head_scores.items() if len(head_scores) > 1 else []:
        metrics += compute_metrics(
            f"{output.format_label(target)} alone", target, examples, scores, None, is_on_scale
        )
    return metrics


def compute_cross_validation_metrics(
    plan: TrainingPlan, cv_result: CrossValidationResult
) -> tuple[list[Metric], list[SpearmanDifference]]:
    """Return each dataset's metrics in `cv_result`, and the paired differences from the base bundle."""
    metrics, gains = [], []
    results_by_test_set = {
        set_result.out_of_fold.examples[0].set_name: set_result
        for set_result in cv_result.leave_one_set_out_results
    }
    for set_name, result in _split_result_by_set(plan, cv_result.pooled_result):
        examples, base_scores = result.out_of_fold.examples, _predict_base_scores(plan, result)
        for target, scale_set in plan.scale_sets.items():
            metrics += _compute_target_metrics(result, target, set_name == scale_set)
            set_result = results_by_test_set.get(set_name)
            if set_result and (rows := set_result.fused_predictions.get((target, FUSION_NAME))) is not None:
                test_examples = set_result.out_of_fold.examples
                metrics += compute_metrics(
                    LEAVE_ONE_SET_OUT_SYSTEM, target, test_examples, rows[0], None, is_on_scale=False
                )
            if (
                plan.base_bundle
                and target in base_scores
                and (target, FUSION_NAME) in result.fused_predictions
            ):
                base_name = plan.base_bundle.manifest.name
                metrics += compute_metrics(
                    f"{base_name}, unchanged",
                    target,
                    examples,
                    base_scores[target],
                    None,
                    set_name == scale_set,
                )
                fusion_scores = result.fused_predictions[target, FUSION_NAME][0]
                gains += compute_paired_difference(
                    (FUSION_NAME, base_name), target, examples, fusion_scores, base_scores[target]
                )
    return metrics, gains


def _compute_video_scores(result: FoldResult) -> tuple[Array, dict[Target, Array]]:
    """Return each video's first example index in `result`, and its mean fusion score for each target."""
    missing_scores = np.full((1, len(result.out_of_fold.examples)), np.nan)
    scores = np.stack(
        [result.fused_predictions.get((target, FUSION_NAME), missing_scores)[0] for target in TARGETS], 1
    )
    first_indices, mean_scores = _average_by_group(get_video_indices(result.out_of_fold.examples), scores)
    return first_indices, dict(zip(TARGETS, mean_scores.T, strict=True))


def fit_references(
    plan: TrainingPlan, cv_result: CrossValidationResult
) -> dict[Target, ReferenceDistribution]:
    """Return each target's quantiles of the unlabeled inputs' scores, or else of the out-of-fold scores."""
    if unlabeled_inputs := plan.unlabeled_data.inputs:
        predictions = cv_result.predictor.fuse_outputs(
            cv_result.fitted_heads.predict_outputs(unlabeled_inputs)
        )
        scores_by_target = {target: prediction.scores for target, prediction in predictions.items()}
    else:
        scores_by_target = _compute_video_scores(cv_result.pooled_result)[1]
    return {
        target: ReferenceDistribution(
            name=f"{len(finite_scores):,} {plan.recipe.reference}",
            quantiles=np.quantile(finite_scores, np.linspace(0, 1, 201)),
        )
        for target, scores in scores_by_target.items()
        if len(finite_scores := scores[np.isfinite(scores)])
    }


def collect_out_of_fold_scores(
    examples: Sequence[Example], cv_result: CrossValidationResult
) -> list[OutOfFoldScore]:
    """Return the out-of-fold scores of each validated video in `cv_result`, in the order of `examples`."""
    first_indices, scores = _compute_video_scores(cv_result.pooled_result)
    scores_by_key = {}
    for video_index, example_index in enumerate(first_indices):
        example = cv_result.pooled_result.out_of_fold.examples[example_index]
        short_term, long_term = (
            None if np.isnan(score := scores[target][video_index]) else round(float(score), 6)
            for target in TARGETS
        )
        scores_by_key[example.key] = OutOfFoldScore(
            example.row.name,
            int(cv_result.fold_numbers[example_index]),
            short_term,
            long_term,
            example.set_name,
        )
    return [scores_by_key[example.key] for example in examples if example.key in scores_by_key]
