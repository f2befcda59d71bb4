"""Stacks a new bundle on a base bundle: prepares the examples, and merges the manifests and networks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from memorability_core.bundles import get_network_filename
from memorability_core.files.tables import create_data_error
from memorability_core.results import TARGETS, format_target
from memorability_scorer.bundle import Bundle, Manifest
from memorability_scorer.screening import CaptionMatcher
from memorability_trainer.data.deduplication import is_in_training_set
from memorability_trainer.data.examples import (
    Example,
    count_testable_groups,
    get_inputs,
    get_labels,
    get_set_mask,
)
from memorability_trainer.data.label_scaling import ScaleSets, match_label_moments
from memorability_trainer.data.readers.label_row import find_out_of_range_row
from memorability_trainer.training.cross_validation import MIN_LABEL_COUNT

MIN_CAPTION_MATCH_FRACTION = 0.8


def prepare_examples(
    base_manifest: Manifest, examples: Sequence[Example], scale_sets: ScaleSets
) -> tuple[list[Example], list[str]]:
    """Return `examples` prepared for stacking on `base_manifest`, and notes for the model card.

    The base bundle's training inputs are excluded from test folds. If a dataset in `scale_sets` has labels
    outside [0, 1], they are mapped to the mean and standard deviation of the base scores. Raise
    `invalid_data` if too few inputs are unseen, or if the required base scores are unavailable.
    """
    notes = [f"It starts from {base_manifest.name}, whose scores are fused with the heads'."]
    if base_manifest.trained_on is None:
        notes.append(
            f"{base_manifest.name} does not record its training inputs; any that are here raise the figures."
        )
    elif seen_groups := {
        example.group
        for example in compress(examples, is_in_training_set(examples, base_manifest.trained_on))
    }:
        examples = [
            replace(example, may_hold_out=False) if example.group in seen_groups else example
            for example in examples
        ]
        notes.append(
            f"{base_manifest.name} was trained on {len(seen_groups):,} of these inputs, "
            "so they are in no figure."
        )
    if count_testable_groups(examples) < MIN_LABEL_COUNT:
        raise create_data_error(
            base_manifest.name,
            f"its training set includes these inputs. Provide at least {MIN_LABEL_COUNT} unseen inputs.",
        )
    base_scores = {
        target: prediction.scores
        for target, prediction in base_manifest.predict(get_inputs(examples)).items()
    }
    if not any(np.isfinite(scores).any() for scores in base_scores.values()):
        raise create_data_error(
            base_manifest.name,
            "it cannot score any of these inputs. Add the videos or captions that it requires.",
        )
    for target, scale_set in scale_sets.items():
        mask = get_set_mask(examples, scale_set)
        if row := find_out_of_range_row((example.row for example in compress(examples, mask)), target):
            scores = base_scores[target][mask] if target in base_scores else np.empty(0)
            if len(set(scores[np.isfinite(scores)])) < 2:
                raise create_data_error(
                    row.label_file,
                    f"the score {row.labels[target]:g} is not between 0 and 1, and "
                    f"{base_manifest.name} has no {target} scale to map it to.",
                    row.line_number,
                )
            examples = match_label_moments(
                examples, scale_set, target, get_labels(examples, target)[mask], scores
            )
            notes.append(
                f"The {format_target(target)} labels are not shares of viewers, so they got the mean "
                f"and spread of {base_manifest.name}'s scores."
            )
    notes += [
        f"Its {format_target(target)} score is {base_manifest.name}'s, as no such labels were given."
        for target in TARGETS
        if target in base_scores and target not in scale_sets
    ]
    return list(examples), notes


def _inherit_caption_matcher(base_manifest: Manifest, examples: Sequence[Example]) -> CaptionMatcher | None:
    """Return the caption matcher of `base_manifest`, or None if it rejects too many captions of `examples`.

    A low match fraction indicates that the captions do not describe the frames: they may be titles.
    """
    if (matcher := base_manifest.caption_match) is None:
        return None
    match_fractions = [
        is_match.mean()
        for example in examples
        if (is_match := matcher.compute_match_mask(example.input)) is not None
    ]
    return matcher if not match_fractions or np.mean(match_fractions) >= MIN_CAPTION_MATCH_FRACTION else None


def merge_base_manifest(base_manifest: Manifest, manifest: Manifest, examples: Sequence[Example]) -> Manifest:
    """Return `manifest` with `base_manifest` embedded, and with their features and metadata merged."""
    detector = manifest.familiarity
    fingerprints = [
        source_manifest.trained_on
        for source_manifest in (base_manifest, manifest)
        if source_manifest.trained_on is not None
    ]
    updates = {
        "start": base_manifest.model_copy(update={"sha256": {}, "trained_on": None}),
        "features": list(dict.fromkeys([*manifest.features, *base_manifest.features])),
        "reads_words": manifest.reads_words or base_manifest.reads_words,
        "credits": list(dict.fromkeys([*manifest.credits, *base_manifest.credits])),
        "references": base_manifest.references | manifest.references,
        # The fusion and its calibration are fitted on the new inputs, so their subspaces take precedence.
        "familiarity": detector.model_copy(
            update={
                "subspaces": base_manifest.familiarity.subspaces | detector.subspaces,
                "vocabulary": base_manifest.familiarity.vocabulary or detector.vocabulary,
                "lookalikes": detector.lookalikes or base_manifest.familiarity.lookalikes,
            }
        ),
        "caption_match": manifest.caption_match or _inherit_caption_matcher(base_manifest, examples),
        "trained_on": np.unique(np.concatenate(fingerprints)),
    }
    return manifest.model_copy(update=updates)


def read_network_files(base_bundle: Bundle) -> dict[str, bytes]:
    """Return the serialized fine-tuned networks of `base_bundle`, keyed by file name."""
    return {
        get_network_filename(spec): base_bundle.files.read_network_weights(spec)
        for spec in base_bundle.manifest.features
        if spec.key_frames
    }
