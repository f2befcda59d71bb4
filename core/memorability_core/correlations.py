"""Pearson's and Spearman's correlations, and their bootstrap intervals."""

from collections.abc import Callable

import numpy as np

from memorability_core.array_type import Array

BOOTSTRAP_RESAMPLE_COUNT = 500


def compute_pearson(first: Array, second: Array) -> float:
    """Return Pearson's correlation of two 1-D arrays, or NaN if either is constant or shorter than 3."""
    if len(first) < 3 or not np.ptp(first) or not np.ptp(second):
        return np.nan
    return float(np.corrcoef(first, second)[0, 1])


def _compute_ranks(values: Array) -> Array:
    """Return the 1-based ranks of `values`. Ties get their mean rank, and NaN stays NaN.

    This replaces `scipy.stats.rankdata`, because SciPy is too large for the API's container image.
    """
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - (counts - 1) / 2)[unique_indices])


def compute_spearman(first: Array, second: Array) -> float:
    """Return Spearman's correlation of two 1-D arrays, or NaN if either is constant or shorter than 3."""
    return compute_pearson(_compute_ranks(first), _compute_ranks(second))


def round_metric(value: float) -> float | None:
    """Round `value` to 4 decimals. Return None if it is NaN or infinite."""
    return round(value, 4) if np.isfinite(value) else None


def compute_bootstrap_interval(
    compute_metric: Callable[[Array], float], row_groups: Array
) -> tuple[float, float] | None:
    """Return the 95% cluster bootstrap interval of a metric, or None if every resample gives NaN.

    `compute_metric` receives an array of row indices. `row_groups` has the group of each row, and whole
    groups are resampled.
    """
    unique_groups, group_indices = np.unique(row_groups, return_inverse=True)
    rng, group_count, row_indices = np.random.default_rng(0), len(unique_groups), np.arange(len(row_groups))
    metric_values = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        metric_values.append(compute_metric(np.repeat(row_indices, draw_counts[group_indices])))
    if np.isnan(metric_values).all():
        return None
    low, high = np.nanquantile(metric_values, [0.025, 0.975]).round(4)
    return float(low), float(high)
