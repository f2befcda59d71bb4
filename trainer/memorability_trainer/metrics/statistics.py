"""Computes Spearman's ρ with a bootstrap interval, Pearson's r, MSE, and paired differences in ρ."""

from collections.abc import Sequence

import numpy as np

from memorability_core.array_type import Array
from memorability_core.correlations import (
    compute_bootstrap_interval,
    compute_pearson,
    compute_spearman,
    round_metric,
)
from memorability_core.results import Target
from memorability_scorer.metrics import Metric, SpearmanDifference
from memorability_trainer.data.examples import Example, get_group_indices, get_labels, get_video_indices

SAMPLED_PAIR_COUNT = 100_000
# A score difference within this fraction of the margin counts as equal to the margin.
MARGIN_RELATIVE_TOLERANCE = 0.2
FUSION_NAME = "fusion"


def sample_score_differences(scores: Array, y: Array) -> tuple[Array, Array]:
    """Sample random index pairs with distinct labels `y`, and return their score differences and indices.

    A difference is positive if `scores` orders the pair correctly. The indices have shape (2, n_pairs).
    """
    pair_indices = np.random.default_rng(0).integers(len(y), size=(2, SAMPLED_PAIR_COUNT))
    first_indices, second_indices = pair_indices
    has_distinct_labels = y[first_indices] != y[second_indices]
    label_signs = np.sign(y[first_indices] - y[second_indices])
    differences = (scores[first_indices] - scores[second_indices]) * label_signs
    return differences[has_distinct_labels], pair_indices[:, has_distinct_labels]


def _compute_accuracy_at_margin(scores: Array, y: Array, margins: Array) -> float | None:
    """Return the pairwise accuracy where `scores` differ by about the margin, or None if no pair does."""
    differences, pair_indices = sample_score_differences(scores, y)
    is_near_margin = (
        np.abs(np.abs(differences) / margins[pair_indices].max(0) - 1) <= MARGIN_RELATIVE_TOLERANCE
    )
    return round_metric(float((differences[is_near_margin] > 0).mean())) if is_near_margin.any() else None


def compute_metrics(
    system: str,
    target: Target,
    examples: Sequence[Example],
    scores: Array,
    uncertainties: Array | None = None,
    is_on_scale: bool = True,
) -> list[Metric]:
    """Return a list with the `Metric` of `scores` for `examples`, which must belong to one dataset.

    The list is empty if no example has both a label and a finite score. `uncertainties` has shape
    (3, n_examples): lower bounds, upper bounds and margins. MSE and coverage are None unless `is_on_scale`.
    """
    y = get_labels(examples, target)
    is_valid = np.isfinite(y) & np.isfinite(scores)
    if not is_valid.any():
        return []
    scores, y, coverage = scores[is_valid], y[is_valid], None
    if is_on_scale and uncertainties is not None and np.isfinite(uncertainties[:2, is_valid]).all():
        is_covered = (uncertainties[0, is_valid] <= y) & (y <= uncertainties[1, is_valid])
        coverage = round_metric(float(is_covered.mean()))
    metric = Metric(
        set=examples[0].set_name,
        target=target,
        system=system,
        videos=len(np.unique(get_video_indices(examples)[is_valid])),
        spearman=round_metric(compute_spearman(scores, y)),
        interval=compute_bootstrap_interval(
            lambda indices: compute_spearman(scores[indices], y[indices]),
            get_group_indices(examples)[is_valid],
        ),
        pearson=round_metric(compute_pearson(scores, y)),
        mse=round(float(((scores - y) ** 2).mean()), 6) if is_on_scale else None,
        coverage=coverage,
        right_at_margin=None
        if uncertainties is None
        else _compute_accuracy_at_margin(scores, y, uncertainties[2, is_valid]),
    )
    return [metric]


def compute_paired_difference(
    system_names: tuple[str, str],
    target: Target,
    examples: Sequence[Example],
    first_scores: Array,
    second_scores: Array,
) -> list[SpearmanDifference]:
    """Return a list with the difference in Spearman's ρ between `first_scores` and `second_scores`.

    Only `examples` with a label and both scores are used, and the list is empty if there are none. Both
    systems are evaluated on the same bootstrap resamples.
    """
    y = get_labels(examples, target)
    is_valid = np.isfinite(y + first_scores + second_scores)
    if not is_valid.any():
        return []
    y, first_scores, second_scores = y[is_valid], first_scores[is_valid], second_scores[is_valid]

    def compute_rho_difference(indices: Array) -> float:
        first_rho = compute_spearman(first_scores[indices], y[indices])
        second_rho = compute_spearman(second_scores[indices], y[indices])
        return first_rho - second_rho

    video_count = len(np.unique(get_video_indices(examples)[is_valid]))
    interval = compute_bootstrap_interval(compute_rho_difference, get_group_indices(examples)[is_valid])
    return [
        SpearmanDifference(
            examples[0].set_name,
            target,
            *system_names,
            video_count,
            round_metric(compute_rho_difference(np.arange(len(y)))),
            interval,
        )
    ]
