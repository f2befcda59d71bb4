"""The training data of one head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from memorability_core.array_type import Array
from memorability_scorer.heads import FeatureTransform, concatenate_features
from memorability_trainer.heads.criterion import compute_mean_spearman
from memorability_trainer.heads.folds import generate_test_masks
from memorability_trainer.heads.preprocessing import fit_source_transform
from memorability_trainer.recipes.schema import SourceRecipe

NO_GROUP = -1  # The group index of deviations that do not come from a labeled video.


@dataclass(frozen=True)
class TrainingData:
    """The feature matrices (one per source), labels, sample weights and groups of one head."""

    sources: Sequence[SourceRecipe]
    matrices: list[Array]
    labels: Array  # Shape (n_rows, n_targets), with NaN for missing labels.
    weights: Array  # Sample weights, with the same shape as `labels`.
    groups: Array  # Equal for the rows of one video and of its duplicates.
    set_indices: Array  # The dataset index of each row.
    scale_set_indices: list[int]  # For each target, the index of the dataset that defines the score scale.
    deviations: list[tuple[Array, Array]]  # For each source: the deviation rows and their group indices.
    seed: int

    def select_rows(self, row_mask: Array) -> "TrainingData":
        """Return the rows in `row_mask`, with the deviations of their groups and those of `NO_GROUP`."""
        groups = self.groups[row_mask]
        masked_deviations = [
            (matrix, deviation_groups, np.isin(deviation_groups, [NO_GROUP, *groups]))
            for matrix, deviation_groups in self.deviations
        ]
        return replace(
            self,
            matrices=[matrix[row_mask] for matrix in self.matrices],
            labels=self.labels[row_mask],
            weights=self.weights[row_mask],
            groups=groups,
            set_indices=self.set_indices[row_mask],
            deviations=[
                (matrix[mask], deviation_groups[mask]) for matrix, deviation_groups, mask in masked_deviations
            ],
        )

    def fit_transforms(self) -> list[FeatureTransform]:
        """Return one preprocessing transform per source, fitted on these rows."""
        return [
            fit_source_transform(matrix, recipe, deviations)
            for matrix, recipe, (deviations, _) in zip(
                self.matrices, self.sources, self.deviations, strict=True
            )
        ]

    def generate_folds(
        self, fold_count: int
    ) -> Iterator[tuple["TrainingData", Array, "TrainingData", Array]]:
        """Yield (train_data, x_train, test_data, x_test) for each of `fold_count` folds.

        The preprocessing is fitted on each fold's training rows only.
        """
        for test_mask in generate_test_masks(self.groups, self.set_indices, fold_count, self.seed):
            train_data = self.select_rows(~test_mask)
            x = concatenate_features(train_data.fit_transforms(), self.matrices)
            yield train_data, x[~test_mask], self.select_rows(test_mask), x[test_mask]

    def get_labeled_rows(self, column: int) -> tuple[Array, Array, Array]:
        """Return the mask of rows labeled in `column`, their labels, and their weights scaled to mean 1."""
        is_labeled = np.isfinite(self.labels[:, column])
        weights = self.weights[is_labeled, column]
        return (
            is_labeled,
            self.labels[is_labeled, column],
            weights / weights.mean() if is_labeled.any() else weights,
        )

    def compute_spearman(self, scores: Array, column: int) -> float:
        """Return Spearman's ρ between `scores` and the labels in `column`, averaged over datasets."""
        return compute_mean_spearman(scores, self.labels[:, column], self.set_indices)
