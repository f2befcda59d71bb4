"""Grouped k-fold splitting, which keeps a video's captions and duplicates in one fold."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.model_selection import GroupKFold

from memorability_core.array_type import Array

SINGLE_FOLD_SPLIT_COUNT = 4  # With `fold_count` 1, the test set is the first of this many splits.


def generate_test_masks(groups: Array, set_indices: Array, fold_count: int, seed: int) -> Iterator[Array]:
    """Yield a boolean test mask for each of `fold_count` folds, keeping rows with equal `groups` together.

    The folds are stratified by `set_indices`. There is at most one fold per group, and none for a single
    group.
    """
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_indices)
    if group_count < 2:
        return
    # GroupKFold assigns equal-sized groups round-robin, in descending key order. These keys order the groups
    # by dataset, and randomly within each dataset.
    sort_keys = -(
        set_indices[first_indices] * group_count + np.random.default_rng(seed).permutation(group_count)
    )
    splitter = GroupKFold(min(fold_count if fold_count > 1 else SINGLE_FOLD_SPLIT_COUNT, group_count))
    for _, test_groups in islice(splitter.split(sort_keys, groups=sort_keys), fold_count):
        yield np.isin(group_indices, test_groups)
