"""The scoring function for model selection."""

import numpy as np

from memorability_core.array_type import Array
from memorability_core.correlations import compute_spearman


def compute_mean_spearman(scores: Array, labels: Array, set_indices: Array) -> float:
    """Return Spearman's ρ of `scores` and `labels` within each dataset in `set_indices`, averaged.

    Non-finite values are ignored. An undefined correlation counts as -1.
    """
    is_valid = np.isfinite(labels) & np.isfinite(scores)
    correlations = [
        compute_spearman(scores[mask], labels[mask])
        for mask in (is_valid & (set_indices == set_index) for set_index in set(set_indices[is_valid]))
    ]
    return float(np.nan_to_num(correlations or np.nan, nan=-1).mean())
