"""Tests that the shipped bundles are consistent with their recipes, and that the default recipe trains."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import norm, spearmanr

import memorability
from memorability_core.bundles import MODELS_DIRECTORY, BundleFiles
from memorability_scorer.bundle import load_bundle
from memorability_trainer.build import load_recipe
from memorability_trainer.bundles.model_card import render_model_card


def load_manifest(name):
    return load_bundle(BundleFiles.from_name_or_path(name)).manifest


@pytest.mark.parametrize("name", ["default", "fast"])
def test_shipped_bundle_is_under_10_mb_without_pickle_and_model_card_matches_recipe(name):
    paths = list((MODELS_DIRECTORY / name).iterdir())
    assert {path.suffix for path in paths} == {".json", ".safetensors", ".md", ".csv"}
    assert sum(path.stat().st_size for path in paths) < 10**7
    assert (MODELS_DIRECTORY / name / "README.md").read_text() == render_model_card(
        load_manifest(name), load_recipe(name)
    )


def test_fast_and_default_models_give_same_scores_for_still_images(sample_data_directory, score_paths):
    image_paths = sorted((sample_data_directory / "everyday").iterdir())[:4]
    for default_result, fast_result in zip(
        score_paths(image_paths), score_paths(image_paths, model="fast"), strict=True
    ):
        assert (fast_result.short_term, fast_result.long_term) == pytest.approx(
            (default_result.short_term, default_result.long_term), abs=1e-3
        )


def test_interval_and_margin_imply_same_error_standard_deviation():
    for fusion in load_manifest("default").predictor.fusions:
        if calibration := fusion.error.margin and fusion.error:
            standard_deviation = (calibration.above - calibration.below) / (2 * norm.ppf(0.9))
            assert calibration.margin == pytest.approx(
                norm.ppf(0.75) * np.sqrt(2) * standard_deviation, rel=0.15
            ), fusion.name


def test_held_out_predictions_reproduce_manifest_spearman(sample_data_directory):
    def read_rows(path):
        return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))

    labels = {
        row["video"]: float(row["short_term"])
        for row in read_rows(sample_data_directory / "memcat" / "labels.csv")
    }
    held_out_rows = [
        row for row in read_rows(MODELS_DIRECTORY / "default" / "predictions.csv") if row["set"] == "memcat"
    ]
    correlation = spearmanr([(float(row["short_term"]), labels[row["video"]]) for row in held_out_rows])[0]
    assert correlation == pytest.approx(load_manifest("default").metrics[0].spearman, abs=1e-3)


def test_default_recipe_trains_on_subset_and_uses_unlabeled_images_as_percentile_reference(
    sample_data_directory, tmp_path
):
    table_paths = ["memcat/labels.csv", "ominds/labels.csv", "lnsim/scores.csv", "trecvid/dev_scores.csv"]
    for name in table_paths:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("\n".join((sample_data_directory / name).read_text().splitlines()[:11]))
        (tmp_path / name).with_name("images").symlink_to((sample_data_directory / name).with_name("images"))
    (tmp_path / "trecvid" / "captions.csv").symlink_to(
        sample_data_directory / "trecvid" / "dev_text_descriptions.csv"
    )
    object_names = [
        row["object"] for row in csv.DictReader((tmp_path / table_paths[1]).read_text().splitlines())
    ]
    (tmp_path / "concepts").mkdir()
    # Reassign the table's scores to the objects in the subset, so that enough objects have a label.
    scores = [
        line.split(",")[1]
        for line in (sample_data_directory / "concepts" / "next_day.csv").read_text().splitlines()
    ]
    lines = map(",".join, zip(["concept", *object_names], scores, strict=False))
    (tmp_path / "concepts" / "next_day.csv").write_text("\n".join(lines))
    annotations = json.loads((sample_data_directory / "bold_moments" / "annotations.json").read_bytes())
    (tmp_path / "bold_moments").mkdir()
    (tmp_path / "bold_moments" / "annotations.json").write_text(json.dumps(dict([*annotations.items()][:10])))
    (tmp_path / "everyday").mkdir()
    for path in sorted((sample_data_directory / "everyday").iterdir())[:20]:
        (tmp_path / "everyday" / path.name).symlink_to(path)

    recipe = load_recipe("default", folds=2, inner_folds=2).model_dump()
    trained_manifest = load_manifest(memorability.train(recipe, tmp_path, tmp_path / "out"))
    shipped_manifest = load_manifest("default")
    assert (trained_manifest.features, trained_manifest.caption_match, trained_manifest.credits) == (
        shipped_manifest.features,
        shipped_manifest.caption_match,
        shipped_manifest.credits,
    )
    results = [memorability.score(path, model=tmp_path / "out") for path in (tmp_path / "everyday").iterdir()]
    reference = trained_manifest.references["short_term"]
    assert reference.name == "20 everyday photos"
    assert reference.quantiles[100] == pytest.approx(
        np.median([result.short_term for result in results]), abs=1e-3
    )
