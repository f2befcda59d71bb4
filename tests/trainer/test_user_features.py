"""Tests of training, evaluation and scoring from user-supplied features in features.npz, without videos."""

import csv
import shutil

import numpy as np
import pytest

import memorability
from memorability import MemorabilityError
from tests.support.media import create_random_texture, write_video
from tests.support.processes import parse_json_lines, run_cli
from tests.support.synthetic_datasets import (
    create_feature_dataset,
    create_recipe,
    create_synthetic_dataset,
    get_spearman,
    write_labels,
)


@pytest.fixture(scope="module")
def feature_training(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("own")
    return memorability.train(
        create_recipe("mine"),
        data=create_feature_dataset(root_directory / "data", 120),
        out=root_directory / "model",
    )


def rewrite_feature_arrays(directory, **transforms):
    """Update features.npz in `directory`, and return `directory`.

    Each function in `transforms` receives all arrays, and returns the new array for its key, or None to
    delete it.
    """
    arrays = dict(np.load(directory / "features.npz"))
    arrays |= {key: transform(arrays) for key, transform in transforms.items()}
    np.savez(directory / "features.npz", **{key: array for key, array in arrays.items() if array is not None})
    return directory


def test_bundle_trains_on_user_features_and_scores_unlabeled_test_set(feature_training, tmp_path):
    test_directory = create_feature_dataset(tmp_path / "test", 40, seed=1)
    evaluation = memorability.evaluate(feature_training, data=test_directory)
    assert (
        get_spearman(feature_training) > 0.85
        and evaluation.short_term.spearman > 0.85
        and evaluation.long_term is None
    )
    (test_directory / "labels.csv").unlink()
    run_file_path = tmp_path / "me19mem_us_shortterm_run1.csv"
    for path in (test_directory, test_directory / "features.npz"):
        command_result = run_cli(
            "score",
            path,
            "--model",
            feature_training.path,
            "--json",
            "--out",
            run_file_path,
            "--report",
            tmp_path / "r.html",
        )
        results = parse_json_lines(command_result.stdout)
        assert (
            [row["video"] for row in results]
            == evaluation.names
            == [row[0] for row in csv.reader(run_file_path.open())]
        )
        assert [row["short_term"] for row in results] == pytest.approx(
            evaluation.scores["short_term"], abs=1e-6
        )
    assert (
        "use `memorability score`"
        in run_cli("evaluate", feature_training.path, "--data", test_directory).stderr
    )
    with pytest.raises(MemorabilityError, match=r"no video has a label.*memorability score"):
        memorability.evaluate(
            feature_training, data=write_labels(test_directory, [(name, "") for name in evaluation.names])
        )


@pytest.mark.parametrize(
    "transforms",
    [
        {"names": lambda arrays: arrays["names"][::-1], "mine": lambda arrays: arrays["mine"][::-1]},
        {"names": lambda arrays: np.char.encode(arrays["names"])},
        {"names": lambda arrays: [f"Videos\\{name[:-4].upper()}" for name in arrays["names"]]},
        {"mine": lambda arrays: np.stack([arrays["mine"] - 1, arrays["mine"] + 1], 1)},
        {"notes": lambda arrays: np.array([{"never": "read"}])},
    ],
    ids=["another order", "bytes", "loose names", "a row for each frame", "an unread pickle"],
)
def test_equivalent_npz_layouts_yield_identical_predictions(feature_training, tmp_path, transforms):
    dataset_directory = rewrite_feature_arrays(create_feature_dataset(tmp_path / "data", 120), **transforms)
    new_training = memorability.train(create_recipe("mine"), data=dataset_directory, out=tmp_path / "out")
    assert new_training.predictions == feature_training.predictions


@pytest.mark.parametrize(
    ("transforms", "expected_message"),
    [
        ({"names": lambda arrays: None}, "no array `names`"),
        (
            {"names": lambda arrays: arrays["names"].astype(object)},
            "`names` is damaged, or has dtype object",
        ),
        ({"names": lambda arrays: [*arrays["names"][:-1], "v0-3.mp4"]}, "more than once: v0-3.mp4"),
        ({"mine": lambda arrays: arrays["mine"].T}, "`mine` has 12 rows, for 20 names"),
        ({"mine": lambda arrays: arrays["mine"].astype(str)}, "`mine` must be numbers"),
        (
            {"mine": lambda arrays: np.where(arrays["mine"] == arrays["mine"][2, 5], np.inf, arrays["mine"])},
            "infinity for v0-2.mp4",
        ),
        (
            {"mine": lambda arrays: None, "mine2": lambda arrays: arrays["junk"]},
            "no feature `mine`. Did you mean `mine2`",
        ),
    ],
)
def test_invalid_npz_error_states_cause(tmp_path, transforms, expected_message):
    with pytest.raises(MemorabilityError, match=expected_message):
        memorability.train(
            create_recipe("mine"),
            rewrite_feature_arrays(create_feature_dataset(tmp_path, 20), **transforms),
            tmp_path / "out",
        )


def test_feature_file_that_is_not_npz_archive_is_rejected(tmp_path):
    (create_feature_dataset(tmp_path, 20) / "features.npz").write_text("video,a,b")
    with pytest.raises(MemorabilityError, match=r"numpy\.savez"):
        memorability.train(create_recipe("mine"), tmp_path, tmp_path / "out")


def test_label_without_feature_row_is_reported_and_nan_row_fails_only_its_input(feature_training, tmp_path):
    missing_row_transforms = {
        "mine": lambda arrays: np.vstack([arrays["mine"][0] * np.nan, arrays["mine"][1:]]),
        "names": lambda arrays: [*arrays["names"][:-1], "x"],
    }
    dataset_directory = rewrite_feature_arrays(
        create_feature_dataset(tmp_path / "data", 20), **missing_row_transforms
    )
    exclusion_messages = memorability.train(
        create_recipe("mine"), dataset_directory, tmp_path / "out"
    ).left_out
    assert exclusion_messages == ["v0-0.mp4: no row of mine", "v0-19.mp4: no row of mine"]
    first_result, *remaining_results = parse_json_lines(
        run_cli("score", dataset_directory, "--model", feature_training.path, "--json").stdout
    )
    assert (
        first_result["error"]["code"] == "missing_input"
        and len(remaining_results) == 19
        and all(row["short_term"] for row in remaining_results)
    )


def test_user_feature_bundle_rejects_videos_and_mismatched_features(feature_training, tmp_path):
    with pytest.raises(MemorabilityError, match="your own mine features"):
        memorability.score(
            write_video(tmp_path / "a.mp4", [create_random_texture(0)]), model=feature_training
        )
    for transform, expected_message in (
        (lambda arrays: arrays["mine"][:, :5], "have 5 columns, but the bundle expects 12"),
        (lambda arrays: None, "`mine`"),
    ):
        with pytest.raises(MemorabilityError, match=expected_message):
            memorability.evaluate(
                feature_training,
                rewrite_feature_arrays(create_feature_dataset(tmp_path / "data", 20, seed=1), mine=transform),
            )


def test_equal_rows_are_duplicates_unless_feature_has_low_cardinality(tmp_path):
    duplicating_transforms = {
        "mine": lambda arrays: np.tile(arrays["mine"][:20], (2, 1)),
        "junk": lambda arrays: arrays["junk"][:, 0] > 0,
    }
    dataset_directory = rewrite_feature_arrays(
        create_feature_dataset(tmp_path / "data", 40), **duplicating_transforms
    )
    folds = [
        prediction.fold
        for prediction in memorability.train(
            create_recipe("mine"), dataset_directory, tmp_path / "a"
        ).predictions
    ]
    assert folds[:20] == folds[20:]
    assert (
        len(
            {
                prediction.fold
                for prediction in memorability.train(
                    create_recipe("junk"), dataset_directory, tmp_path / "b"
                ).predictions
            }
        )
        == 5
    )


def test_feature_shared_by_many_videos_does_not_mark_test_inputs_as_trained_on(tmp_path):
    category_vectors = np.random.default_rng(0).normal(size=(3, 20))
    dataset_directory, test_directory = (
        rewrite_feature_arrays(
            create_feature_dataset(tmp_path / str(index), 30, index),
            kind=lambda arrays: np.tile(category_vectors, (10, 1)),
        )
        for index in (0, 1)
    )
    recipe = {"heads": [{"name": "a", "kind": "ridge", "inputs": [{"feature": "kind"}, {"feature": "mine"}]}]}
    training = memorability.train(recipe, dataset_directory, tmp_path / "out")
    assert [
        memorability.evaluate(training, directory).is_trained_on.sum()
        for directory in (dataset_directory, test_directory)
    ] == [30, 0]


def test_user_features_combine_with_extracted_features_and_override_same_name_extractor(tmp_path):
    dataset_directory = create_synthetic_dataset(tmp_path / "data", 16)
    rows = list(csv.DictReader((dataset_directory / "labels.csv").open()))
    np.savez(
        dataset_directory / "features.npz",
        names=[row["video"] for row in rows],
        siglip=[float(row["short_term"]) for row in rows],
    )
    inputs = [{"feature": "siglip", "standardise": True}, {"feature": "aesthetic:mean", "unit": True}]
    training = memorability.train(
        {"heads": [{"name": "both", "kind": "ridge", "inputs": inputs}]}, dataset_directory, tmp_path / "out"
    )
    assert get_spearman(training) > 0.95 and "`siglip` (own)" in training.card
    scores = [
        row["short_term"]
        for row in parse_json_lines(
            run_cli("score", dataset_directory, "--model", training.path, "--json").stdout
        )
    ]
    assert scores == pytest.approx([float(row["short_term"]) for row in rows], abs=0.03)
    original_bytes = (dataset_directory / "features.npz").read_bytes()
    with pytest.raises(MemorabilityError, match="other data"):
        memorability.extract(dataset_directory, "aesthetic", out=dataset_directory / "features.npz")
    assert (dataset_directory / "features.npz").read_bytes() == original_bytes


def test_bundle_trained_on_exported_features_scores_videos_and_rows_equally(tmp_path):
    (video_directory := tmp_path / "videos").mkdir()
    for index in range(8):
        write_video(
            video_directory / f"{index}.mp4",
            [create_random_texture(3 * index + shot_index) for shot_index in range(3) for _ in range(4)],
        )
    (video_directory / "broken.mp4").write_text("no")
    dataset_directory = write_labels(tmp_path / "data", [(index, 0.5 + index / 20) for index in range(8)])
    table = memorability.extract(video_directory, ["SigLIP"], out=dataset_directory / "features.npz")
    assert table["siglip:middle"].shape == (8, 768) and [failure.video for failure in table.failures] == [
        "broken.mp4"
    ]
    recipe = {
        "heads": [
            {
                "name": "a",
                "kind": "kernel_ridge",
                "inputs": [{"feature": "siglip", "unit": True, "balance": True}],
            }
        ]
    }
    training = memorability.train(recipe, dataset_directory, tmp_path / "out")
    scores = [memorability.score(video_directory / name, model=training).short_term for name in table.names]
    assert scores == pytest.approx(
        memorability.evaluate(training, dataset_directory).scores["short_term"], abs=1e-5
    )
    # If the videos are present, training extracts per-frame features from them.
    shutil.copytree(video_directory, dataset_directory / "videos")
    assert (
        '"averaged": true'
        not in (
            memorability.train(recipe, dataset_directory, tmp_path / "out").path / "manifest.json"
        ).read_text()
    )
