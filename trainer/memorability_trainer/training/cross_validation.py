"""Runs nested cross-validation of a recipe, then refits it on all examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from memorability_core.array_type import Array
from memorability_core.progress_bar import show_progress_bar
from memorability_core.results import TARGETS, Target
from memorability_scorer.predictor import Prediction, Predictor
from memorability_trainer.data.examples import (
    Example,
    OutOfFoldPredictions,
    count_testable_groups,
    get_concept_mask,
    get_group_indices,
    get_inputs,
    get_set_indices,
)
from memorability_trainer.data.label_scaling import rescale_labels
from memorability_trainer.heads.folds import generate_test_masks
from memorability_trainer.metrics.statistics import FUSION_NAME
from memorability_trainer.training.fusion import VIDEO_ONLY, fit_fusions, needs_inner_cross_validation
from memorability_trainer.training.heads import FittedHeads, fit_heads
from memorability_trainer.training.plan import TrainingPlan

MIN_LABEL_COUNT = 8
# Maps (target, system) to an array of shape (4, n_examples): scores, lower bounds, upper bounds and margins.
FusedPredictions = dict[tuple[Target, str], Array]
FitFunction = Callable[[Sequence[Example]], FittedHeads]


@dataclass(frozen=True)
class FoldResult:
    """The head and fusion predictions for a test fold, with one example per caption."""

    out_of_fold: OutOfFoldPredictions
    fused_predictions: FusedPredictions


@dataclass(frozen=True)
class CrossValidationResult:
    """The heads and predictor refitted on all examples, and their cross-validation results."""

    fitted_heads: FittedHeads
    predictor: Predictor
    pooled_result: FoldResult  # The results of all folds, concatenated.
    fold_numbers: Array  # The one-based fold number of each example in `pooled_result`.
    # One result per dataset, from a model that was trained on the other datasets.
    leave_one_set_out_results: list[FoldResult]


def cross_validate_and_refit(plan: TrainingPlan, examples: Sequence[Example]) -> CrossValidationResult:
    """Cross-validate `plan.recipe` on `examples` by fold and by dataset, then refit it on all `examples`.

    The final fusions are fitted on the pooled out-of-fold predictions.
    """
    recipe = plan.recipe
    set_splits = list(_split_by_set(examples))
    fits_per_split = 1 + needs_inner_cross_validation(recipe) * recipe.inner_folds
    fit_count = (recipe.folds + len(set_splits)) * fits_per_split + 1
    with show_progress_bar("Fitting", fit_count) as update_progress:

        def fit_with_progress(train_examples: Sequence[Example]) -> FittedHeads:
            fitted_heads = fit_heads(plan, train_examples)
            update_progress(1)
            return fitted_heads

        fold_results = [
            _evaluate_split(
                plan,
                rescale_labels(train_examples, plan.scale_sets, train_examples),
                test_examples,
                fit_with_progress,
            )
            for train_examples, test_examples in _split_into_folds(examples, recipe.folds, recipe.seed)
        ]
        # The scale dataset may be the test set. Using its mean and standard deviation changes no ranking.
        set_results = [
            _evaluate_split(
                plan,
                rescale_labels(train_examples, plan.scale_sets, examples),
                test_examples,
                fit_with_progress,
            )
            for train_examples, test_examples in set_splits
        ]
        fitted_heads = fit_with_progress(rescale_labels(examples, plan.scale_sets, examples))
    out_of_fold = OutOfFoldPredictions.from_folds([fold_result.out_of_fold for fold_result in fold_results])
    fused_predictions = {
        key: np.concatenate([fold_result.fused_predictions[key] for fold_result in fold_results], 1)
        for key in fold_results[0].fused_predictions
        if all(key in fold_result.fused_predictions for fold_result in fold_results)
    }
    rescaled_examples = rescale_labels(out_of_fold.examples, plan.scale_sets, examples)
    predictor = _build_predictor(fitted_heads, OutOfFoldPredictions(rescaled_examples, out_of_fold.outputs))
    fold_numbers = np.repeat(
        np.arange(1, len(fold_results) + 1),
        [len(fold_result.out_of_fold.examples) for fold_result in fold_results],
    )
    return CrossValidationResult(
        fitted_heads, predictor, FoldResult(out_of_fold, fused_predictions), fold_numbers, set_results
    )


def _exclude_test_groups(examples: Sequence[Example], test_examples: Sequence[Example]) -> list[Example]:
    test_groups = {example.group for example in test_examples}
    return [example for example in examples if example.group not in test_groups]


def _split_into_folds(
    examples: Sequence[Example], fold_count: int, seed: int
) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield the training and test examples of each of `fold_count` folds, which have no group in common."""
    testable_examples = [example for example in examples if example.may_hold_out]
    for test_mask in generate_test_masks(
        get_group_indices(testable_examples), get_set_indices(testable_examples), fold_count, seed
    ):
        test_examples = list(compress(testable_examples, test_mask))
        yield _exclude_test_groups(examples, test_examples), test_examples


def _split_by_set(examples: Sequence[Example]) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield leave-one-dataset-out splits of `examples`, except those with too few training groups."""
    testable_examples = [example for example in examples if example.may_hold_out]
    for set_name in dict.fromkeys(example.set_name for example in testable_examples):
        train_examples = _exclude_test_groups(
            examples, [example for example in examples if example.set_name == set_name]
        )
        if count_testable_groups(train_examples) >= MIN_LABEL_COUNT:
            yield train_examples, [example for example in testable_examples if example.set_name == set_name]


def _predict_test_examples(
    fitted_heads: FittedHeads, test_examples: Sequence[Example]
) -> OutOfFoldPredictions:
    """Return the predictions of `fitted_heads` for `test_examples`, scoring each caption separately."""
    plan = fitted_heads.plan
    caption_features = {name for name, spec in plan.specs.items() if spec.modality == "caption"}
    single_caption_examples = [
        single_caption_example
        for example in test_examples
        for single_caption_example in example.split_by_caption(caption_features)
    ]
    return OutOfFoldPredictions(
        single_caption_examples, fitted_heads.predict_outputs(get_inputs(single_caption_examples))
    )


def _evaluate_split(
    plan: TrainingPlan,
    train_examples: Sequence[Example],
    test_examples: Sequence[Example],
    fit_function: FitFunction,
) -> FoldResult:
    """Fit heads and fusions on `train_examples`, with inner folds if needed, and score `test_examples`."""
    fitted_heads, recipe = fit_function(train_examples), plan.recipe
    inner_splits = (
        _split_into_folds(train_examples, recipe.inner_folds, recipe.seed)
        if needs_inner_cross_validation(recipe)
        else []
    )
    inner_predictions = [
        _predict_test_examples(fit_function(inner_train), inner_test)
        for inner_train, inner_test in inner_splits
    ]
    out_of_fold = _predict_test_examples(fitted_heads, test_examples)
    inner_out_of_fold = OutOfFoldPredictions.from_folds(inner_predictions) if inner_predictions else None
    predictor = _build_predictor(fitted_heads, inner_out_of_fold)
    return FoldResult(out_of_fold, _compute_fused_predictions(predictor, out_of_fold))


def _build_predictor(fitted_heads: FittedHeads, out_of_fold: OutOfFoldPredictions | None) -> Predictor:
    """Return a predictor that combines `fitted_heads` with fusions that are fitted only on `out_of_fold`."""
    plan = fitted_heads.plan
    fusions = [
        fusion
        for target in TARGETS
        if any(target in head.targets for head in fitted_heads.heads)
        for fusion in fit_fusions(
            plan.recipe, fitted_heads.modalities_by_output, target, out_of_fold, plan.scale_sets[target]
        )
    ]
    return Predictor(heads=fitted_heads.heads, fusions=fusions)


def _compute_fused_predictions(predictor: Predictor, out_of_fold: OutOfFoldPredictions) -> FusedPredictions:
    """Apply the fusions of `predictor` to `out_of_fold`, with all modalities and with each one alone."""

    def stack_prediction_rows(prediction: Prediction) -> Array:
        return np.vstack([prediction.scores, prediction.uncertainties])

    fused_predictions = {
        (target, FUSION_NAME): stack_prediction_rows(prediction)
        for target, prediction in predictor.fuse_outputs(out_of_fold.outputs).items()
    }
    for fusion in [fusion for fusion in predictor.fusions if fusion.name != FUSION_NAME]:
        # Simulate a missing modality by setting the outputs that require it to NaN.
        member_outputs = {member.output for member in fusion.members}
        masked_outputs = {
            output: scores if output in member_outputs else scores * np.nan
            for output, scores in out_of_fold.outputs.items()
        }
        fused_predictions[fusion.target, f"{FUSION_NAME}, {fusion.name}"] = stack_prediction_rows(
            predictor.fuse_outputs(masked_outputs)[fusion.target]
        )
    # A caption generated from a concept is not part of the labeled input, so it is reported separately.
    is_generated = get_concept_mask(out_of_fold.examples)
    for target in TARGETS:
        video_only_rows = fused_predictions.get((target, f"{FUSION_NAME}, {VIDEO_ONLY}"))
        if is_generated.any() and video_only_rows is not None:
            all_modality_rows = fused_predictions[target, FUSION_NAME]
            fused_predictions[target, f"{FUSION_NAME}, with its concept as caption"] = np.where(
                is_generated, all_modality_rows, np.nan
            )
            fused_predictions[target, FUSION_NAME] = np.where(
                is_generated, video_only_rows, all_modality_rows
            )
    return fused_predictions
