"""Tests of training one head on several datasets with different label scales."""

import numpy as np
import pytest

import memorability
from memorability import MemorabilityError
from tests.support.synthetic_datasets import (
    create_feature_dataset,
    create_recipe,
    create_synthetic_dataset,
    get_spearman,
    write_labels,
)

SET_CONFIGS = {name: {"path": name} for name in ("hits", "ratings", "centred")}
LEAVE_SET_OUT_SYSTEM = "fusion, trained without this set"


def create_three_datasets(root_directory, compute_rating=lambda signal: 40 + 9 * signal):
    """Write the datasets of `SET_CONFIGS`, each on a different label scale, and return `root_directory`.

    `compute_rating` maps the signal to the labels of the `ratings` dataset.
    """
    create_feature_dataset(root_directory / "hits", 30, 1)
    create_feature_dataset(root_directory / "ratings", 200, 2, compute_rating, feature_mean=0.5)
    create_feature_dataset(root_directory / "centred", 100, 3, lambda signal: signal / 50)
    return root_directory


@pytest.mark.parametrize("kind", ["kernel_ridge", "svr", "ridge"])
def test_head_trained_on_several_sets_predicts_on_configured_scale(tmp_path, kind):
    recipe = create_recipe("mine", kind, sets=SET_CONFIGS, scale="hits", fusion={"method": "learned"})
    recipe["heads"][0]["options"] = {
        "svr": {"epsilon": 0.01, "gamma": 0.02},
        "kernel_ridge": {"gamma": 0.02},
    }.get(kind, {})
    training = memorability.train(recipe, create_three_datasets(tmp_path), tmp_path / "out")
    assert (
        min(
            get_spearman(training, system, name)
            for name in SET_CONFIGS
            for system in ("fusion", LEAVE_SET_OUT_SYSTEM)
        )
        > 0.8
    )
    assert {metric.set for metric in training.metrics if metric.mse is not None or metric.coverage} == {
        "hits"
    }
    test_metrics = memorability.evaluate(
        training, create_feature_dataset(tmp_path / "fresh", 400, 4)
    ).short_term
    assert test_metrics.spearman > 0.85 and test_metrics.mse < 0.025**2 and 0.6 < test_metrics.coverage < 0.95
    assert [
        sum(prediction.set == "hits" and prediction.fold == fold for prediction in training.predictions)
        for fold in range(1, 6)
    ] == [6] * 5
    assert (training.path / "predictions.csv").read_text().startswith("video,fold,short_term,long_term,set\n")


def test_predictions_are_invariant_to_affine_rescaling_of_secondary_set(tmp_path):
    recipe, scores = create_recipe("mine", "kernel_ridge", sets=SET_CONFIGS, scale="hits"), []
    for compute_rating in (lambda signal: 40 + 9 * signal, lambda signal: signal / 1000 - 5):
        training = memorability.train(
            recipe, create_three_datasets(tmp_path, compute_rating), tmp_path / "out"
        )
        scores.append([prediction.short_term for prediction in training.predictions])
    assert scores[0] == pytest.approx(scores[1], abs=2e-6)


def test_held_out_set_leaks_no_labels_even_through_duplicates(tmp_path):
    create_three_datasets(tmp_path, lambda signal: -signal)
    recipe = create_recipe(
        "mine", sets={name: SET_CONFIGS[name] for name in ("hits", "ratings")}, scale="hits"
    )
    training = memorability.train(recipe, tmp_path, tmp_path / "out")
    assert (
        get_spearman(training, set_name="ratings") > 0.8
        and get_spearman(training, LEAVE_SET_OUT_SYSTEM, "ratings") < -0.8
    )

    # Both sets contain the same videos, with labels that `junk` can predict only by memorization.
    for name in ("hits", "ratings"):
        create_feature_dataset(tmp_path / name, 100, 1)
    recipe = create_recipe("junk", "kernel_ridge", sets=SET_CONFIGS, scale="hits")
    recipe["heads"][0]["options"] = {"alpha": 0.001, "gamma": 1}
    training = memorability.train(recipe, tmp_path, tmp_path / "out")
    assert max(metric.spearman for metric in training.metrics) < 0.3


def test_image_set_and_caption_set_train_one_bundle(tmp_path):
    create_synthetic_dataset(tmp_path / "photos", 16, with_captions=False)
    write_labels(
        tmp_path / "texts",
        [(index, index * 10, index / 40, "very " * index + "striking") for index in range(20)],
        ("video", "short_term", "long_term", "caption"),
    )
    heads = [
        {
            "name": "look",
            "kind": "ridge",
            "inputs": [{"feature": "siglip", "balance": True}],
        },
        {"name": "text", "kind": "ridge", "inputs": [{"feature": "words", "pca": 3}]},
    ]
    recipe = {
        "heads": heads,
        "sets": {name: {"path": name} for name in ("photos", "texts")},
        "fusion": {"method": "learned"},
    }
    scale = {"short_term": "photos", "long_term": "texts"}
    training = memorability.train(recipe | {"scale": scale}, tmp_path, tmp_path / "out")
    assert (
        min(get_spearman(training, set_name=name) for name in ("photos", "texts")) > 0.8
        and LEAVE_SET_OUT_SYSTEM not in training.card
    )
    for score_arguments in ({"video": tmp_path / "photos" / "clip1.png"}, {"caption": "very very striking"}):
        result = memorability.score(**score_arguments, model=training)
        assert 0.35 < result.short_term < 1 and 0 <= result.long_term < 0.6
    # The scale set has no captions, so the interval comes from the other set.
    assert result.detail["short_term"].interval


@pytest.mark.parametrize(
    ("recipe_fields", "expected_message"),
    [
        ({"sets": SET_CONFIGS}, "hits and ratings and centred have short_term labels. Name the one"),
        ({"sets": SET_CONFIGS, "scale": "hit"}, "no set `hit`. Did you mean `hits`"),
        (
            {"sets": SET_CONFIGS, "scale": "ratings"},
            r"labels.csv, line 2: the score [\d.]+ is not between 0 and 1",
        ),
        (
            {"sets": {"only": {"path": "ratings"}}},
            r"labels.csv, line 2: the score [\d.]+ is not between 0 and 1",
        ),
        (
            {"sets": SET_CONFIGS | {"few": {"path": "few"}}, "scale": "hits"},
            "the set few needs 8 usable labels; found 3",
        ),
        (
            {"sets": SET_CONFIGS | {"flat": {"path": "flat"}}, "scale": "flat"},
            "short_term labels are all the same",
        ),
    ],
)
def test_sets_without_valid_common_scale_are_rejected(tmp_path, recipe_fields, expected_message):
    create_feature_dataset(tmp_path / "few", 3, 5)
    create_feature_dataset(tmp_path / "flat", 20, 6, np.ones_like)
    with pytest.raises(MemorabilityError, match=expected_message):
        memorability.train(
            create_recipe("mine", **recipe_fields), create_three_datasets(tmp_path), tmp_path / "out"
        )


def test_evaluate_on_different_label_scale_reports_spearman_without_mse_or_coverage(tmp_path):
    training = memorability.train(
        create_recipe("mine"), create_three_datasets(tmp_path) / "hits", tmp_path / "out"
    )
    metrics = memorability.evaluate(training, tmp_path / "ratings").short_term
    assert metrics.spearman > 0.8 and metrics.mse is None and metrics.coverage is None
