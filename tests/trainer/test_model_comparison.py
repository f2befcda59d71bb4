"""Tests of predictions.csv, and of paired comparisons between bundles."""

import csv
import json
import shutil

import numpy as np
import pytest
from scipy.stats import spearmanr

import memorability
from memorability_trainer.data.examples import Example
from memorability_trainer.data.readers import LabelRow
from memorability_trainer.metrics.statistics import compute_paired_difference
from tests.support.processes import run_cli
from tests.support.synthetic_datasets import create_feature_dataset, create_recipe, get_spearman, write_labels


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    """Return a directory with the datasets `data` and `test`, and the bundles `good` and `<b>bad`, which
    overfits.
    """
    directory = tmp_path_factory.mktemp("pairs")
    create_feature_dataset(directory / "data", 100)
    create_feature_dataset(directory / "test", 80, seed=1)
    overfitting_recipe = create_recipe("junk", "kernel_ridge")
    overfitting_recipe["heads"][0]["options"] = {"alpha": 0.001, "gamma": 1}
    for name, recipe in {"good": create_recipe("mine"), "<b>bad": overfitting_recipe}.items():
        memorability.train(recipe, directory / "data", directory / name)
    return directory


def read_csv_rows(path):
    return list(csv.DictReader(path.open(encoding="utf-8-sig")))


def test_predictions_reproduce_manifest_spearman_and_folds_match_across_recipes(comparison_directory):
    good_rows, bad_rows = (
        read_csv_rows(comparison_directory / name / "predictions.csv") for name in ("good", "<b>bad")
    )
    label_rows = read_csv_rows(comparison_directory / "data" / "labels.csv")
    assert list(good_rows[0]) == ["video", "fold", "short_term", "long_term"] and {
        row["long_term"] for row in good_rows
    } == {""}
    assert [row["video"] for row in good_rows] == [row["video"] for row in label_rows]
    assert [row["fold"] for row in good_rows] == [row["fold"] for row in bad_rows] and {
        row["fold"] for row in good_rows
    } == set("12345")
    for rows, name in ((good_rows, "good"), (bad_rows, "<b>bad")):
        (metric,) = json.loads((comparison_directory / name / "manifest.json").read_text())["metrics"]
        actual_spearman = spearmanr(
            *([float(row["short_term"]) for row in table] for table in (rows, label_rows))
        ).statistic
        assert actual_spearman == pytest.approx(metric["spearman"], abs=0.02 if rows is bad_rows else 1e-3)


def test_video_with_several_captions_has_one_prediction_row_with_escaped_name(tmp_path):
    rows = [
        (f"=é{index}", index / 20, "very " * index + "good", "so " * index + "fine") for index in range(20)
    ]
    dataset_directory = write_labels(
        tmp_path / "data", rows, ("video", "short_term", "caption_1", "caption_2")
    )
    training = memorability.train(create_recipe("words"), dataset_directory, tmp_path / "out")
    prediction_rows = read_csv_rows(training.path / "predictions.csv")
    assert [row["video"] for row in prediction_rows] == [f"'=é{index}" for index in range(20)]
    scores = [float(row["short_term"]) for row in prediction_rows]
    assert spearmanr(scores, range(20)).statistic == pytest.approx(
        get_spearman(training, "fusion, all captions"), abs=1e-3
    )
    assert memorability.evaluate([training, training], dataset_directory).differences[0].videos == 20


def test_retraining_overwrites_generated_predictions_csv_but_not_user_file(comparison_directory, tmp_path):
    shutil.copytree(comparison_directory / "good", output_directory := tmp_path / "out")
    memorability.train(create_recipe("mine"), comparison_directory / "test", output_directory)
    assert len(read_csv_rows(output_directory / "predictions.csv")) == 80
    (output_directory / "predictions.csv").write_text("video,short_term,long_term\na.mp4,0.5,\n")
    with pytest.raises(memorability.MemorabilityError, match="contains files that are not part of a bundle"):
        memorability.train(create_recipe("mine"), comparison_directory / "test", output_directory)


def test_evaluate_reports_metrics_per_bundle_and_their_difference(comparison_directory, tmp_path):
    command = [
        "evaluate",
        comparison_directory / "good",
        comparison_directory / "<b>bad",
        "--data",
        comparison_directory / "test",
    ]
    summary = json.loads(run_cli(*command, "--json", "--report", tmp_path / "r.html").stdout)
    good_spearman, bad_spearman = (model["short_term"]["spearman"] for model in summary["models"])
    (difference,) = summary["differences"]
    assert (difference["first"], difference["second"], difference["target"], difference["videos"]) == (
        "good",
        "<b>bad",
        "short_term",
        80,
    )
    assert (
        0
        < difference["interval"][0]
        < difference["difference"]
        == pytest.approx(good_spearman - bad_spearman, abs=2e-4)
    )
    report_html = (tmp_path / "r.html").read_text()
    for text in (report_html, run_cli(*command).stdout):
        assert f"{difference['interval'][0]:+.3f} to {difference['interval'][1]:+.3f}" in text
    assert "<b>" not in report_html and report_html.count("data:image/png") == 3
    assert "one bundle" in run_cli(*command, "--out", tmp_path / "a.csv").stderr


def test_comparison_on_training_data_uses_out_of_fold_predictions(comparison_directory, tmp_path):
    paired_evaluation = memorability.evaluate(
        [comparison_directory / "good", comparison_directory / "<b>bad"], comparison_directory / "data"
    )
    assert (
        paired_evaluation.evaluations[1].trained_on_metrics[0].spearman > 0.99
        and paired_evaluation.differences[0].interval[0] > 0.5
    )
    assert (
        "\\<b>bad" in paired_evaluation._repr_markdown_()
        and "predictions.csv" in paired_evaluation.get_leakage_warning()
    )
    shutil.copytree(comparison_directory / "good", tmp_path / "good", ignore=shutil.ignore_patterns("*.csv"))
    assert (
        memorability.evaluate(
            [tmp_path / "good", comparison_directory / "<b>bad"], comparison_directory / "data"
        ).differences
        == []
    )
    (self_difference,) = memorability.evaluate(
        [tmp_path / "good", comparison_directory / "good"], comparison_directory / "test"
    ).differences
    assert self_difference.first != self_difference.second and self_difference.interval == (0, 0)


def test_difference_interval_is_paired_and_rarely_excludes_zero_for_equivalent_models():
    rng, intervals = np.random.default_rng(0), []
    for _ in range(20):
        y, shared_noise, first_noise, second_noise = rng.normal(size=(4, 60))
        examples = [
            Example("a", LabelRow(str(index), {"short_term": label}), None) for index, label in enumerate(y)
        ]
        scores = (y + shared_noise + 0.2 * model_noise for model_noise in (first_noise, second_noise))
        intervals.append(compute_paired_difference(("a", "b"), "short_term", examples, *scores)[0].interval)
    lower_bounds, upper_bounds = np.transpose(intervals)
    # An unpaired interval would have a width of 0.4.
    assert ((lower_bounds < 0) & (upper_bounds > 0)).sum() >= 18 and (
        upper_bounds - lower_bounds
    ).mean() < 0.2
