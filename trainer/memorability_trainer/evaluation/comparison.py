"""Compares bundles on one labeled dataset, with paired bootstrap intervals for their differences."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations

import numpy as np

from memorability_core.files.tables import escape_formula
from memorability_core.results import TARGETS, Target
from memorability_scorer.metrics import SpearmanDifference
from memorability_trainer.bundles.predictions import read_predictions
from memorability_trainer.evaluation.evaluator import Evaluation
from memorability_trainer.metrics.statistics import compute_paired_difference
from memorability_trainer.metrics.tables import (
    DIFFERENCE_COLUMNS,
    escape_markdown,
    format_difference_row,
    render_markdown_table,
)


@dataclass(frozen=True)
class PairedEvaluation:
    """The result of `memorability.evaluate` for multiple bundles on the same dataset.

    Attributes
    ----------
    evaluations : list of Evaluation
        The evaluation of each bundle, in argument order.
    differences : list of SpearmanDifference
        The paired difference in Spearman's ρ, with its 95% interval, for each pair of bundles and each
        target that both predict.
    """

    evaluations: list[Evaluation]
    differences: list[SpearmanDifference]

    def to_dict(self) -> dict[str, object]:
        """Return the evaluations (under "models") and the differences as a JSON-serializable dict."""
        return {
            "models": [evaluation.to_dict() for evaluation in self.evaluations],
            "differences": [asdict(difference) for difference in self.differences],
        }

    def get_leakage_warning(self) -> str | None:
        """Return a note on how `differences` treats training inputs, or None if no metric includes any."""
        if not any(evaluation.trained_on_metrics for evaluation in self.evaluations):
            return None
        return (
            "In the differences, an input that a bundle was trained on has its held-out score from "
            "predictions.csv, and is left out if it has none."
        )

    def to_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the formatted rows of `differences`."""
        return [*DIFFERENCE_COLUMNS], [format_difference_row(difference) for difference in self.differences]

    def _repr_markdown_(self) -> str:
        sections = [
            f"**{escape_markdown(evaluation.model)}**\n\n{evaluation._repr_markdown_()}"
            for evaluation in self.evaluations
        ]
        return "\n\n".join(
            [render_markdown_table(*self.to_table()), self.get_leakage_warning() or "", *sections]
        )


def _get_out_of_sample_scores(evaluation: Evaluation) -> dict[tuple[str, Target], float]:
    """Return the scores of `evaluation` without label leakage, keyed by input name and target.

    A training input gets its out-of-fold score from predictions.csv, or NaN if it has none.
    """
    is_trained_on, out_of_fold_scores = evaluation.is_trained_on, read_predictions(evaluation.bundle.files)
    return {
        (name, target): out_of_fold_scores.get((escape_formula(name), target), np.nan)
        if is_trained_on is not None and is_trained_on[index]
        else scores[index]
        for target, scores in evaluation.scores.items()
        for index, name in enumerate(evaluation.names)
    }


def compare_evaluations(evaluations: Sequence[Evaluation]) -> PairedEvaluation:
    """Return the paired differences between all `evaluations`, which must be of the same dataset.

    Bundles that have the same name are identified by their directory.
    """
    model_names = [evaluation.model for evaluation in evaluations]
    renamed_evaluations = [
        replace(evaluation, model=str(evaluation.bundle.files.directory))
        if model_names.count(evaluation.model) > 1
        else evaluation
        for evaluation in evaluations
    ]
    evaluations_with_scores = [
        (evaluation, _get_out_of_sample_scores(evaluation)) for evaluation in renamed_evaluations
    ]
    differences = []
    for (first_evaluation, first_scores), (second_evaluation, second_scores) in combinations(
        evaluations_with_scores, 2
    ):
        for target in TARGETS:
            aligned_scores = (
                np.array([scores_by_key.get((name, target), np.nan) for name in first_evaluation.names])
                for scores_by_key in (first_scores, second_scores)
            )
            differences += compute_paired_difference(
                (first_evaluation.model, second_evaluation.model),
                target,
                first_evaluation.examples,
                *aligned_scores,
            )
    return PairedEvaluation(renamed_evaluations, differences)
