"""Tests of stacking: training a bundle whose fusion includes the scores of a base bundle."""

import shutil

import numpy as np
import pytest

import memorability
from memorability import MemorabilityError
from memorability_trainer.data.readers import read_dataset
from tests.support.processes import Cluster, run_cli
from tests.support.synthetic_datasets import (
    create_feature_dataset,
    create_recipe,
    create_synthetic_dataset,
    get_spearman,
    write_labels,
)


@pytest.fixture(scope="module")
def base_training(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("base")
    return memorability.train(
        create_recipe("mine"), create_feature_dataset(root_directory / "data", 300), root_directory / "base"
    )


def create_two_signal_dataset(directory, sample_count, seed):
    """Write a feature dataset to `directory`, and return `directory`.

    The labels depend equally on `mine`, which the base bundle uses, and on `junk`, which it does not.
    """
    arrays = np.load(create_feature_dataset(directory, sample_count, seed) / "features.npz")
    labels = 0.5 + 0.05 * (arrays["mine"][:, 0] + arrays["junk"][:, 0])
    return write_labels(directory, zip(arrays["names"], labels, strict=True))


def test_stacked_model_uses_both_signals_and_needs_no_base_bundle_after_training(base_training, tmp_path):
    shutil.copytree(base_training, base_directory := tmp_path / "start")
    dataset_directory, test_directory = (
        create_two_signal_dataset(tmp_path / "data", 80, 1),
        create_two_signal_dataset(tmp_path / "test", 300, 2),
    )
    stacked_training = memorability.train(
        create_recipe("junk"), dataset_directory, tmp_path / "both", start=base_directory
    )
    shutil.rmtree(base_directory)
    standalone_training = memorability.train(create_recipe("junk"), dataset_directory, tmp_path / "alone")
    (gain,) = stacked_training.gains
    assert gain.interval[0] > 0 and "this model beats base" in stacked_training.card
    assert gain.difference == pytest.approx(
        get_spearman(stacked_training) - get_spearman(stacked_training, "base, unchanged"), abs=2e-4
    )
    gain_over_base, gain_over_standalone, _ = memorability.evaluate(
        [stacked_training, base_training, standalone_training], test_directory
    ).differences
    assert gain_over_base.interval[0] > 0.1 and gain_over_standalone.interval[0] > 0.1
    restacked_training = memorability.train(
        create_recipe("junk"),
        create_two_signal_dataset(tmp_path / "more", 40, 3),
        tmp_path / "again",
        start=stacked_training,
    )
    assert memorability.evaluate(restacked_training, test_directory).short_term.spearman > 0.9
    assert memorability.evaluate(restacked_training, base_training.path.with_name("data")).short_term is None


def test_model_card_reports_no_gain_when_new_head_is_uninformative(base_training, tmp_path):
    training = memorability.train(
        create_recipe("junk"),
        create_feature_dataset(tmp_path / "data", 60, 1),
        tmp_path / "out",
        start=base_training,
    )
    assert "beats" not in training.card and "Against the starting bundle" in training.card


def test_base_training_inputs_are_excluded_from_metrics(base_training, tmp_path):
    shutil.copytree(base_training.path.with_name("data"), tmp_path / "old")
    create_feature_dataset(tmp_path / "new", 30, 1)
    with pytest.raises(MemorabilityError, match="Provide at least 8 unseen inputs"):
        memorability.train(create_recipe("mine"), tmp_path / "old", tmp_path / "out", start=base_training)
    recipe = create_recipe("mine", sets={name: {"path": name} for name in ("old", "new")}, scale="new")
    training = memorability.train(recipe, tmp_path, tmp_path / "out", start=base_training)
    assert {metric.set for metric in training.metrics} == {
        "new"
    } and "trained on 300 of these" in training.card


def test_labels_that_are_not_hit_rates_are_rescaled_to_base_scale(base_training, tmp_path):
    dataset_directory = create_feature_dataset(tmp_path / "data", 60, 1, lambda signal: 4 + signal)
    training = memorability.train(
        create_recipe("mine"), dataset_directory, tmp_path / "out", start=base_training
    )
    assert np.mean([prediction.short_term for prediction in training.predictions]) == pytest.approx(
        0.7, abs=0.02
    )
    assert get_spearman(training) > 0.85 and "not shares of viewers" in training.card


def test_base_bundle_is_never_overwritten(base_training, tmp_path):
    with pytest.raises(MemorabilityError, match="this is the starting bundle"):
        memorability.train(
            create_recipe("mine"), create_feature_dataset(tmp_path, 20, 1), base_training, start=base_training
        )


def test_model_stacked_on_default_is_served_and_preserves_unlabeled_target(tmp_path):
    dataset_directory = create_synthetic_dataset(tmp_path / "data", 20, with_captions=False)
    write_labels(
        dataset_directory, [(row.name, row.labels["short_term"]) for row in read_dataset(dataset_directory)]
    )
    command_result = run_cli(
        "train", "adapt", "--data", dataset_directory, "--out", output_directory := tmp_path / "ours"
    )
    assert (
        "short-term, this model" in command_result.stdout
        and "LNSIM: Lu" in (output_directory / "README.md").read_text()
    )
    with Cluster(tmp_path / "served", model=str(output_directory)) as cluster:
        cluster.start_role("serve")
        cluster.wait_until_ready()
        result = cluster.run_job(dataset_directory / "clip0.mp4", caption="stripes", timeline=True)["result"]
    stacked_result, default_result = (
        memorability.score(dataset_directory / "clip0.mp4", "stripes", model=model)
        for model in (output_directory, "default")
    )
    assert (
        result["short_term"] == pytest.approx(stacked_result.short_term, abs=1e-3)
        and result["timeline"][0]["short_term"]
    )
    assert (
        stacked_result.detail["long_term"] == default_result.detail["long_term"]
        and stacked_result.long_term == default_result.long_term
    )
    assert {head.name for head in stacked_result.detail["short_term"].heads} == {
        "frames",
        "default on the video",
    }
