"""Detects examples with the same content regardless of name, and groups them to prevent leakage."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from memorability_core.array_type import Array
from memorability_core.feature_specs import FeatureSpec
from memorability_core.files.inputs import LocalInput
from memorability_core.hashing import hash_text
from memorability_scorer.tensors import compute_squared_distances
from memorability_study.trials import VERSION_GROUP_COLUMN
from memorability_trainer.data.examples import Example

# Two color signatures (`mosaic`) are duplicates if their difference is within both limits. JPEG re-encoding
# or resizing changes a photo's signature by one or two levels, and that of hard-edged graphics by several.
MAX_DUPLICATE_RMS_DIFFERENCE = 8.0  # In 8-bit levels.
MAX_DUPLICATE_DISTANCE_FRACTION = 0.1  # Relative to the median distance between the dataset's signatures.
_FINGERPRINT_HEX_DIGITS = 13  # A float64 represents this many hexadecimal digits exactly.
_MIN_DISTINCT_VALUE_COUNT = 8


def hash_supplied_features(inputs: Sequence[LocalInput], specs: Sequence[FeatureSpec]) -> list[list[str]]:
    """Return, for each of `inputs`, the hashes of its precomputed video features that identify its content.

    A feature does not identify content if it has few distinct values, or is equal for most inputs, such as a
    category code. If an input has only such features, its hashes also include its name.
    """
    content_hashes: list[list[str]] = [[] for _ in inputs]
    name_hashes: list[list[str]] = [[] for _ in inputs]
    for feature_name in (spec.name for spec in specs if spec.modality == "video"):
        rows = {
            index: np.concatenate([features.parts[part].ravel() for part in sorted(features.parts)])
            for index, local_input in enumerate(inputs)
            if (features := local_input.supplied_features.get(feature_name))
        }
        hashes = {index: hashlib.sha256(row.tobytes()).hexdigest() for index, row in rows.items()}
        is_discriminative = 2 * len(set(hashes.values())) >= len(hashes)
        for index, content_hash in hashes.items():
            if is_discriminative and len(np.unique(rows[index])) >= _MIN_DISTINCT_VALUE_COUNT:
                content_hashes[index].append(content_hash)
            name_hashes[index].append(hash_text(content_hash, inputs[index].name))
    return [
        input_content_hashes or input_name_hashes
        for input_content_hashes, input_name_hashes in zip(content_hashes, name_hashes, strict=True)
    ]


def _get_color_signature(example: Example) -> list[int]:
    """Return the first non-empty `mosaic` among the features of `example`, or an empty list."""
    return next(
        (
            features.description.mosaic
            for features in example.input.features.values()
            if features.description.mosaic
        ),
        [],
    )


def _find_representative_indices(signatures: Array) -> list[int]:
    """Return, for each row of `signatures`, the index of the first row that it duplicates, or its own index.

    Rows are matched only to representatives, so that matches are not transitive.
    """
    sample = signatures[:: 1 + len(signatures) // 500]
    median_squared_distance = np.median(compute_squared_distances(sample, sample))
    max_squared_distance = min(
        MAX_DUPLICATE_RMS_DIFFERENCE**2 * signatures.shape[1],
        MAX_DUPLICATE_DISTANCE_FRACTION**2 * median_squared_distance,
    )
    representative_indices, is_representative = list(range(len(signatures))), np.ones(len(signatures), bool)
    # A median of zero means that the signatures do not distinguish these images, so nothing is matched.
    for start in range(0, len(signatures) if median_squared_distance else 0, 500):
        block_distances = compute_squared_distances(signatures[start : start + 500], signatures)
        for index, distances in enumerate(block_distances, start):
            is_match = (distances <= max_squared_distance) & is_representative
            representative_indices[index] = int(np.argmax(is_match))
            is_representative[index] = representative_indices[index] == index
    return representative_indices


def group_duplicates(examples: Sequence[Example]) -> list[Example]:
    """Return `examples` with `group` set, so that duplicates and versions of one video share a group.

    Duplicates have matching color signatures or video hashes or, if they have no video, the same captions.
    """
    visual_examples = [example for example in examples if _get_color_signature(example)]
    signatures = np.array([_get_color_signature(example) for example in visual_examples], float)
    representative_indices = _find_representative_indices(signatures) if visual_examples else []
    representative_hashes = {
        example.video_hash: visual_examples[index].video_hash
        for example, index in zip(visual_examples, representative_indices, strict=True)
    }
    groups_by_content: dict[str | frozenset[str], str] = {}
    grouped_examples = []
    for example in examples:
        content_key = (
            representative_hashes.get(example.video_hash)
            or example.video_hash
            or frozenset(example.input.captions)
            or example.key
        )
        grouped_examples.append(
            replace(example, group=groups_by_content.setdefault(content_key, example.key))
        )
    return _group_versions(grouped_examples)


def _merge_groups(examples: Sequence[Example], index_pairs: Iterable[tuple[int, int]]) -> list[Example]:
    """Return `examples` with the groups of the two examples in each of `index_pairs` merged."""
    disjoint_set = DisjointSet(example.group for example in examples)
    for first_index, second_index in index_pairs:
        disjoint_set.merge(examples[first_index].group, examples[second_index].group)
    return [replace(example, group=disjoint_set[example.group]) for example in examples]


def _group_versions(examples: Sequence[Example]) -> list[Example]:
    """Merge the groups of `examples` from one dataset that have the same `VERSION_GROUP_COLUMN` cell.

    Edits of one video are too similar to be split between training and test folds.
    """
    indexed_keys = [
        (index, (example.set_name, group_name))
        for index, example in enumerate(examples)
        if (group_name := example.row.cells.get(VERSION_GROUP_COLUMN))
    ]
    last_indices = {key: index for index, key in indexed_keys}
    return _merge_groups(examples, [(index, last_indices[key]) for index, key in indexed_keys])


def group_by_concept(examples: Sequence[Example]) -> list[Example]:
    """Merge each concept's row and its images into one group, so that they are held out together."""
    indexed_concepts = [
        (index, example.row.concept) for index, example in enumerate(examples) if example.row.concept
    ]
    concept_row_indices = {
        concept: index for index, concept in indexed_concepts if not examples[index].may_hold_out
    }
    index_pairs = [
        (index, concept_row_indices[concept])
        for index, concept in indexed_concepts
        if concept in concept_row_indices
    ]
    return _merge_groups(examples, index_pairs)


def _compute_fingerprints(example: Example) -> list[float]:
    """Return the hashes of `example`, or of its captions if it has none, truncated to floats.

    Different videos can have the same caption, so a caption hash also includes the label.
    """
    caption_hashes = [
        hash_text(f"{target} {label:.3f}", caption)
        for target, label in example.row.labels.items()
        for caption in example.input.captions
    ]
    return [float(int(digest[:_FINGERPRINT_HEX_DIGITS], 16)) for digest in example.hashes or caption_hashes]


def compute_training_fingerprints(examples: Sequence[Example]) -> Array:
    """Return the sorted unique fingerprints of `examples`, which a manifest stores as `trained_on`."""
    return np.unique([fingerprint for example in examples for fingerprint in _compute_fingerprints(example)])


def is_in_training_set(examples: Sequence[Example], fingerprints: Array) -> Array:
    """Return a boolean mask of the `examples` that have a fingerprint in `fingerprints`."""
    fingerprint_set = set(fingerprints.tolist())
    return np.array([not fingerprint_set.isdisjoint(_compute_fingerprints(example)) for example in examples])
