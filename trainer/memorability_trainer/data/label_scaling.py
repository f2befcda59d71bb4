"""Maps the labels of multiple datasets to one score scale per target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from memorability_core.array_type import Array
from memorability_core.files.tables import create_data_error
from memorability_core.results import TARGETS, Target
from memorability_scorer.tensors import compute_group_means
from memorability_trainer.data.examples import (
    Example,
    OutOfFoldPredictions,
    get_labels,
    get_set_indices,
    get_set_mask,
)
from memorability_trainer.data.readers.label_row import LabelRow, find_out_of_range_row
from memorability_trainer.recipes.errors import create_recipe_error
from memorability_trainer.recipes.schema import Recipe

# Maps each labeled target to the name of the dataset that defines its score scale.
ScaleSets = Mapping[Target, str]


def select_scale_sets(recipe: Recipe, rows_by_set: Mapping[str, Sequence[LabelRow]]) -> ScaleSets:
    """Return the name of the dataset in `rows_by_set` that defines the score scale of each labeled target.

    Raise `MemorabilityError` if `recipe` leaves the choice ambiguous, or if that dataset has a label outside
    [0, 1] and `recipe` has no `start`.
    """
    scale_sets = {}
    for target in TARGETS:
        labeled_sets = [
            name for name, rows in rows_by_set.items() if any(target in row.labels for row in rows)
        ]
        if (requested_set := recipe.get_scale_set(target)) in labeled_sets:
            candidates = [str(requested_set)]
        else:
            candidates = [name for name in labeled_sets if not recipe.sets[name].concepts] or labeled_sets
        if len(candidates) > 1:
            raise create_recipe_error(
                f"The sets {' and '.join(candidates)} have {target} labels. "
                "Name the one that defines the score scale, "
                f'as in scale = {{ {target} = "{candidates[0]}" }}.'
            )
        if candidates:
            scale_sets[target] = candidates[0]
            if not recipe.start and (row := find_out_of_range_row(rows_by_set[candidates[0]], target)):
                raise create_data_error(
                    row.label_file,
                    f"the score {row.labels[target]:g} is not between 0 and 1. Provide fractions of viewers, "
                    "name another set as the `scale`, or use `--start`.",
                    row.line_number,
                )
    return scale_sets


def match_label_moments(
    examples: Sequence[Example], set_name: str, target: Target, source_values: Array, reference_values: Array
) -> list[Example]:
    """Return `examples` with an affine map applied to the `target` labels of the dataset `set_name`.

    The map gives `source_values` the mean and standard deviation of `reference_values`.
    """
    slope = np.nanstd(reference_values) / (np.nanstd(source_values) or 1)
    offset = np.nanmean(reference_values) - slope * np.nanmean(source_values)

    def transform_label(row: LabelRow) -> LabelRow:
        return replace(row, labels={**row.labels, target: offset + slope * row.labels[target]})

    return [
        replace(example, row=transform_label(example.row))
        if example.set_name == set_name and target in example.row.labels
        else example
        for example in examples
    ]


def rescale_labels(
    examples: Sequence[Example], scale_sets: ScaleSets, reference_examples: Sequence[Example]
) -> list[Example]:
    """Return `examples` with each dataset's labels matched to the moments of the dataset in `scale_sets`.

    All means and standard deviations are estimated on `reference_examples`.
    """
    for target, scale_set in scale_sets.items():
        labels_by_set = {
            name: get_labels(
                list(compress(reference_examples, get_set_mask(reference_examples, name))), target
            )
            for name in dict.fromkeys(
                example.set_name for example in reference_examples if target in example.row.labels
            )
        }
        for name in labels_by_set.keys() - {scale_set} if scale_set in labels_by_set else []:
            examples = match_label_moments(
                examples, name, target, labels_by_set[name], labels_by_set[scale_set]
            )
    return list(examples)


def align_set_means(out_of_fold: OutOfFoldPredictions, scale_set: str) -> OutOfFoldPredictions:
    """Shift each output in `out_of_fold` so that its mean in every dataset equals its mean in `scale_set`.

    `rescale_labels` has already given the labels equal means.
    """
    set_indices = get_set_indices(out_of_fold.examples)
    is_in_scale_set = get_set_mask(out_of_fold.examples, scale_set)

    def align_scores(scores: Array) -> Array:
        is_finite = np.isfinite(scores)
        if len(set(set_indices[is_finite])) < 2:
            return scores
        means = compute_group_means(set_indices[is_finite], scores[is_finite], set_indices.max() + 1)
        reference_mask = is_finite & is_in_scale_set if (is_finite & is_in_scale_set).any() else is_finite
        return scores - means[set_indices] + scores[reference_mask].mean()

    return OutOfFoldPredictions(
        out_of_fold.examples, {output: align_scores(scores) for output, scores in out_of_fold.outputs.items()}
    )
