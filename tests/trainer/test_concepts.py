"""Tests of images that inherit a caption and labels from their concept."""

import numpy as np
import pytest

import memorability
from memorability import MemorabilityError
from memorability_core.bundles import BundleFiles
from memorability_scorer.bundle import load_bundle
from memorability_trainer.data.readers.concepts import read_concepts
from tests.support.synthetic_datasets import get_spearman, write_labels

CONCEPT_COUNT = 60
PER_CONCEPT_SYSTEM = "fusion, all pictures of a concept"


def create_concept_datasets(root_directory, long_term_labels, labeled_concept_count=CONCEPT_COUNT):
    """Write an image dataset with two images per concept and a concept table, and return a recipe for both.

    The array `mine` identifies each concept, and its first column is proportional to the count of "very" in
    the concept's name. The table contains the first `labeled_concept_count` values of `long_term_labels`.
    """
    rng, concept_indices = np.random.default_rng(0), np.repeat(np.arange(CONCEPT_COUNT), 2)
    concept_names = [
        "very " * (concept_index % 15) + f"kind{'x' * (concept_index // 15)}"
        for concept_index in range(CONCEPT_COUNT)
    ]
    rows = [
        (f"{image_index}.jpg", rng.uniform(), concept_names[concept_index].upper())
        for image_index, concept_index in enumerate(concept_indices)
    ]
    write_labels(
        root_directory / "photos", [*rows, ("unknown.jpg", 0.5, "NA")], ("video", "short_term", "Shows")
    )
    features = np.c_[
        concept_indices % 15 / 4, rng.normal(0, 0.3, (CONCEPT_COUNT, 8))[concept_indices]
    ] + rng.normal(0, 0.01, (2 * CONCEPT_COUNT, 9))
    np.savez(
        root_directory / "features.npz",
        names=[*(row[0] for row in rows), "unknown.jpg"],
        mine=np.r_[features, features[:1] * 0],
    )
    write_labels(
        root_directory / "table",
        [*zip(concept_names, long_term_labels, strict=True)][:labeled_concept_count],
        ("concept", "long_term"),
    )
    kernel_ridge_config = {"kind": "kernel_ridge", "options": {"alpha": 0.01, "gamma": 0.3}}
    return {
        "sets": {
            "photos": {"path": "photos", "concept_column": "shows", "concept_labels": "table"},
            "table": {"path": "table/labels.csv", "concepts": True},
        },
        "heads": [
            {"name": "names", "kind": "ridge", "sets": ["table"], "inputs": [{"feature": "words", "pca": 5}]},
            {"name": "look", "sets": ["photos"], "inputs": [{"feature": "mine"}], **kernel_ridge_config},
        ],
        "fusion": {"method": "learned"},
    }


def get_long_term_metric(training, system):
    return next(
        metric for metric in training.metrics if (metric.target, metric.system) == ("long_term", system)
    )


def test_all_images_of_a_concept_share_a_fold(tmp_path):
    recipe = create_concept_datasets(tmp_path, np.random.default_rng(1).uniform(size=CONCEPT_COUNT))
    training = memorability.train(recipe, tmp_path, tmp_path / "out")
    assert (
        get_long_term_metric(training, "fusion").videos,
        get_long_term_metric(training, PER_CONCEPT_SYSTEM).videos,
    ) == (
        2 * CONCEPT_COUNT,
        CONCEPT_COUNT,
    )
    # The concept's other image would leak the label if it were in a training fold.
    assert get_long_term_metric(training, "look alone").spearman < 0.3
    folds = [prediction.fold for prediction in training.predictions]
    assert folds[:-1:2] == folds[1::2]


def test_head_trains_on_pseudo_labels_for_concepts_missing_from_table(tmp_path, monkeypatch):
    from memorability_trainer.heads import kernel_ridge

    recipe = create_concept_datasets(
        tmp_path, 0.2 + np.arange(CONCEPT_COUNT) % 15 / 20, labeled_concept_count=30
    )
    recipe["heads"][1]["taught_by"] = {"long_term": "names"}
    original_fit, label_counts = kernel_ridge.fit, []
    monkeypatch.setattr(
        kernel_ridge,
        "fit",
        lambda rows, *args: (
            label_counts.append(rows.get_labeled_rows(1)[0].sum()) or original_fit(rows, *args)
        ),
    )
    training = memorability.train(recipe, tmp_path, tmp_path / "out")
    assert label_counts[-1] == 2 * CONCEPT_COUNT and get_long_term_metric(training, "look alone").videos == 60
    assert get_long_term_metric(training, "look alone").spearman > 0.8
    # No image has its own long-term label, so no fusion combines the caption head with the image head.
    fusions = load_bundle(BundleFiles.from_name_or_path(training.path)).manifest.predictor.fusions
    assert {fusion.name for fusion in fusions if fusion.target == "long_term"} == {
        "video only",
        "caption only",
    }
    assert get_spearman(training, set_name="photos") < 0.3


def test_concept_table_accepts_either_target(tmp_path):
    (tmp_path / "a.csv").write_text(
        "\ufeffNext day\n\nConcept;Long term;hit rate\nBat2;0,5;\nice_cream;;80%\n"
    )
    assert [(row.captions, row.labels) for row in read_concepts(tmp_path / "a.csv")] == [
        (("a photo of bat",), {"long_term": 0.5}),
        (("a photo of ice cream",), {"short_term": 0.8}),
    ]


def test_missing_concept_column_error_suggests_closest_name(tmp_path):
    recipe = create_concept_datasets(tmp_path, np.linspace(0, 1, CONCEPT_COUNT))
    recipe["sets"]["photos"]["concept_column"] = "show"
    with pytest.raises(MemorabilityError, match=r"no column `show`\. Did you mean `shows`"):
        memorability.train(recipe, tmp_path, tmp_path / "out")
