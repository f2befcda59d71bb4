"""The examples used in training and evaluation: label rows with their features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from memorability_core.array_type import Array
from memorability_core.results import Target
from memorability_scorer.heads import HeadOutputs
from memorability_scorer.sources import InputFeatures
from memorability_trainer.data.readers import LabelRow


@dataclass(frozen=True)
class Example:
    """A label row of one dataset, with its features and its cross-validation group."""

    set_name: str
    row: LabelRow
    input: InputFeatures
    hashes: tuple[str, ...] = ()  # The hash of the video file, if read, then those of precomputed features.
    group: str = ""  # Equal for duplicates of one input.
    may_hold_out: bool = True  # False for concept rows and for the base bundle's training inputs.

    @property
    def key(self) -> str:
        return f"{self.set_name}/{self.row.name}"

    @property
    def video_hash(self) -> str | None:
        return next(iter(self.hashes), None)

    def split_by_caption(self, caption_features: Collection[str]) -> list["Example"]:
        """Return one example per caption, because most requests have a single caption.

        The features named in `caption_features` are sliced to the row of that caption.
        """
        features, captions = self.input.features, self.input.captions
        if len(captions) < 2:
            return [self]

        # An exported feature has a single mean row for all captions, so it cannot be split.
        per_caption_features = {
            name for name in features.keys() & caption_features if features[name].row_count == len(captions)
        }

        def select_caption(caption_index: int) -> InputFeatures:
            selected_features = {
                name: feature.slice_rows(caption_index) if name in per_caption_features else feature
                for name, feature in features.items()
            }
            return InputFeatures(selected_features, (captions[caption_index],))

        return [replace(self, input=select_caption(caption_index)) for caption_index in range(len(captions))]


def get_inputs(examples: Sequence[Example]) -> list[InputFeatures]:
    return [example.input for example in examples]


def get_labels(examples: Sequence[Example], target: Target) -> Array:
    """Return the `target` label of each of `examples`, with NaN for missing labels."""
    return np.array([example.row.labels.get(target, np.nan) for example in examples])


def encode_names(names: Sequence[str]) -> Array:
    """Return the index of each of `names` among the sorted unique names."""
    return np.unique(names, return_inverse=True)[1]


def get_video_indices(examples: Sequence[Example]) -> Array:
    """Return an integer for each of `examples` that is equal for the examples of one label row."""
    return encode_names([example.key for example in examples])


def get_group_indices(examples: Sequence[Example]) -> Array:
    """Return an integer for each of `examples` that is equal within a cross-validation group."""
    return encode_names([example.group or example.key for example in examples])


def get_set_indices(examples: Sequence[Example]) -> Array:
    """Return an integer for each of `examples` that is equal within a dataset."""
    return encode_names([example.set_name for example in examples])


def get_set_mask(examples: Sequence[Example], set_name: str) -> Array:
    """Return a boolean mask of the `examples` that belong to the dataset `set_name`."""
    return np.array([example.set_name == set_name for example in examples], bool)


def get_concept_mask(examples: Sequence[Example]) -> Array:
    """Return a boolean mask of the `examples` whose caption is generated from a concept."""
    return np.array([bool(example.row.concept) for example in examples], bool)


def count_labeled_groups(examples: Sequence[Example], target: Target) -> int:
    """Return the number of distinct groups among the `examples` that have a `target` label."""
    return len({example.group or example.key for example in examples if target in example.row.labels})


def count_testable_groups(examples: Sequence[Example]) -> int:
    """Return the number of distinct `group` values among the `examples` whose `may_hold_out` is true."""
    return len({example.group for example in examples if example.may_hold_out})


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The `outputs` of heads for `examples` that were not in their training folds."""

    examples: list[Example]
    outputs: HeadOutputs

    def select_rows(self, mask: Array) -> "OutOfFoldPredictions":
        """Return the examples and outputs where the boolean `mask` is true."""
        return OutOfFoldPredictions(
            list(compress(self.examples, mask)),
            {output: scores[mask] for output, scores in self.outputs.items()},
        )

    @classmethod
    def from_folds(cls, folds: Sequence["OutOfFoldPredictions"]) -> "OutOfFoldPredictions":
        """Concatenate the predictions of `folds`, keeping only the outputs that every fold has."""
        common_outputs = [
            output for output in folds[0].outputs if all(output in fold.outputs for fold in folds)
        ]
        outputs = {
            output: np.concatenate([fold.outputs[output] for fold in folds]) for output in common_outputs
        }
        return cls([example for fold in folds for example in fold.examples], outputs)
