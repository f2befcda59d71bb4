"""Tests that built-in recipes train and can be served, and that no labels leak across folds or targets."""

import json
import shutil

import joblib
import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler
from sklearn.svm import SVR

from memorability.local.session import Session
from memorability_core.bundles import BundleFiles
from memorability_core.errors import MemorabilityError
from memorability_core.files.inputs import LocalInput
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_trainer.build import build_bundle, load_recipe
from memorability_trainer.bundles.sklearn_import import convert_pipelines
from memorability_trainer.data.readers import read_dataset
from memorability_trainer.evaluation.evaluator import evaluate_bundle, read_test_set
from memorability_trainer.recipes.loader import RECIPES_DIRECTORY
from memorability_trainer.recipes.schema import Recipe
from memorability_worker.local import LocalWorker
from tests.support.processes import Cluster, parse_json_lines, run_cli
from tests.support.synthetic_datasets import create_synthetic_dataset

PAPER_RECIPE_NAMES = sorted(path.stem for path in RECIPES_DIRECTORY.glob("*20*.toml"))
DATASET_BY_RECIPE = {"sun2018-run1": "pictures", "sun2018-run2": "pictures", "sun2018-run3": "pictures"}
DATASET_BY_RECIPE |= {"sun2018-run4": "captions", "sun2018-run5": "captions"}


@pytest.fixture(scope="module")
def checkpoint_session(checkpoints):
    """Yield a `Session` whose worker loads the weights in `checkpoints`."""
    with LocalWorker(Settings(checkpoint=checkpoints)) as worker:
        yield Session(worker)


@pytest.fixture(scope="module")
def dataset_directories(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("sets")
    return {
        "pictures": create_synthetic_dataset(root_directory / "pictures", 200, with_captions=False),
        "captions": create_synthetic_dataset(root_directory / "captions", 500, with_images=False),
        "small": create_synthetic_dataset(root_directory / "small", 16),
        "fresh": create_synthetic_dataset(root_directory / "fresh", 9, seed=1),
    }


def train_bundle(session, recipe, dataset_directory, output_directory, **options):
    """Train `recipe`, a `Recipe` or a recipe name, on `dataset_directory`, and return the `Training`."""
    recipe = load_recipe(recipe) if isinstance(recipe, str) else recipe
    return build_bundle(recipe, dataset_directory, output_directory, session.worker, **options)


def get_fusion_spearmans(training):
    return [metric.spearman for metric in training.metrics if metric.system == "fusion"]


def load_shortened_recipe(name):
    """Return the recipe `name` with fine-tuning reduced to 1 epoch, or 3 for `upb2019-aesthetic`."""
    recipe_fields = load_recipe(name).model_dump()
    for head in recipe_fields["heads"]:
        if head["kind"] == "finetune":
            head["options"] |= {"epochs": 3 if name == "upb2019-aesthetic" else 1, "batch_size": 4}
    return Recipe.model_validate(recipe_fields)


@pytest.fixture(scope="module")
def bundles_directory(checkpoint_session, dataset_directories, tmp_path_factory):
    """Return a directory with one trained bundle per recipe, in a subdirectory named after the recipe."""
    root_directory = tmp_path_factory.mktemp("bundles")
    for name in [*PAPER_RECIPE_NAMES, "action-caption", "siglip"]:
        train_bundle(
            checkpoint_session,
            load_shortened_recipe(name),
            dataset_directories[DATASET_BY_RECIPE.get(name, "small")],
            root_directory / name,
        )
    return root_directory


@pytest.fixture(scope="module")
def serving_cluster(bundles_directory, checkpoints):
    """Yield a running `Cluster` that serves every bundle in `bundles_directory`."""
    models = ",".join(str(path) for path in bundles_directory.iterdir())
    with Cluster(
        bundles_directory.with_name("served"), model=models, checkpoint=",".join(checkpoints)
    ) as cluster:
        cluster.start_role("serve")
        cluster.wait_until_ready()
        yield cluster


def test_paper_recipe_count_is_ten():
    assert len(PAPER_RECIPE_NAMES) == 10


@pytest.mark.parametrize("name", [*PAPER_RECIPE_NAMES, "action-caption", "siglip"])
def test_served_bundle_scores_match_in_process_scores(
    name, serving_cluster, bundles_directory, checkpoint_session, dataset_directories
):
    clip_path, caption = dataset_directories["fresh"] / "clip0.mp4", "a dog striking striking"
    job = serving_cluster.run_job(clip_path, caption=caption, model=name)
    expected = checkpoint_session.score_input(
        LocalInput(clip_path.name, clip_path, caption),
        load_bundle(BundleFiles.from_name_or_path(bundles_directory / name)),
    )
    assert job["status"] == "done", job
    assert [job["result"][target] for target in ("short_term", "long_term")] == pytest.approx(
        [expected.short_term, expected.long_term], abs=1e-3
    )


@pytest.mark.parametrize("name", [*DATASET_BY_RECIPE, "upb2019-aesthetic", "siglip"])
def test_recipes_without_random_weights_recover_synthetic_signal(
    name, bundles_directory, checkpoint_session, dataset_directories
):
    summary = evaluate_bundle(
        load_bundle(BundleFiles.from_name_or_path(bundles_directory / name)),
        read_test_set(dataset_directories["fresh"]),
        checkpoint_session.worker,
    ).to_dict()
    assert min(summary["short_term"]["spearman"], summary["long_term"]["spearman"]) > 0.6


def test_stacked_bundle_inherits_fine_tuned_networks_of_base(
    bundles_directory, checkpoint_session, dataset_directories, tmp_path
):
    base_bundle = load_bundle(BundleFiles.from_name_or_path(bundles_directory / "upb2019-aesthetic"))
    recipe = load_recipe("sun2018-run2", start=str(base_bundle.files.directory))
    stacked_bundle = load_bundle(
        BundleFiles.from_name_or_path(
            train_bundle(checkpoint_session, recipe, dataset_directories["fresh"], tmp_path / "out")
        )
    )
    assert all(
        stacked_bundle.files.read_network_weights(spec) == base_bundle.files.read_network_weights(spec)
        for spec in base_bundle.manifest.features
    )
    heads = (
        checkpoint_session.score_input(
            LocalInput("x", dataset_directories["small"] / "clip1.png"), stacked_bundle
        )
        .detail["short_term"]
        .heads
    )
    assert {head.name for head in heads} == {"aesthetic svr", "upb2019-aesthetic on the video"}


def test_lfweight_fusion_weights_heads_by_out_of_fold_rank(bundles_directory):
    expected_weights = {"fusion": [0.4, 0.6, 0.8, 1], "video only": [0.6, 0.8, 1], "caption only": [1]}
    for fusion in load_bundle(
        BundleFiles.from_name_or_path(bundles_directory / "action-caption")
    ).manifest.predictor.fusions:
        assert sorted(member.weight for member in fusion.members) == pytest.approx(
            expected_weights[fusion.name]
        )


def test_shuffled_labels_yield_near_zero_spearman(checkpoint_session, tmp_path):
    dataset_directory = create_synthetic_dataset(
        tmp_path / "data", 300, with_images=False, shuffle_labels=True
    )
    # A video's captions share a unique word, which would leak its label if they were in different folds.
    lines = [
        f"clip{index}.png\t{first_word} word{index}\n"
        for index in range(300)
        for first_word in ("one", "two", "three")
    ]
    (dataset_directory / "captions.txt").write_text("".join(lines))
    heads = [
        {"name": "svr", "kind": "svr", "inputs": [{"feature": "words", "pca": 3, "standardise": True}],
         "options": {"c": [0.1, 10], "gamma": [1.0, 1000.0], "epsilon": 0.01}},
        {"name": "rnn", "kind": "rnn", "inputs": [{"feature": "words"}],
         "options": {"epochs": 3, "batch_size": 64, "learning_rate": 0.02}},
    ]  # fmt: skip
    recipe = Recipe.model_validate(
        {"heads": heads, "folds": 3, "inner_folds": 2, "fusion": {"method": "learned"}}
    )
    assert (
        max(
            abs(metric.spearman)
            for metric in train_bundle(
                checkpoint_session, recipe, dataset_directory, tmp_path / "out"
            ).metrics
        )
        < 0.15
    )


def test_separate_targets_makes_short_term_independent_of_long_term_labels(
    checkpoint_session, dataset_directories, tmp_path
):
    shutil.copytree(dataset_directories["captions"], inverted_directory := tmp_path / "other")
    rows = [line.split(",") for line in (inverted_directory / "labels.csv").read_text().splitlines()]
    inverted_rows = [
        [video, short_term, str(1 - float(long_term)) if row_index else long_term, caption]
        for row_index, (video, short_term, long_term, caption) in enumerate(rows)
    ]
    (inverted_directory / "labels.csv").write_text("\n".join(map(",".join, inverted_rows)))
    recipe = load_recipe("sun2018-run4").model_copy(update={"separate_targets": True, "folds": 1})
    results = []
    for dataset_directory in (dataset_directories["captions"], inverted_directory):
        train_bundle(checkpoint_session, recipe, dataset_directory, tmp_path / "out")
        results.append(
            checkpoint_session.score_input(
                LocalInput("x", None, "a dog striking"),
                load_bundle(BundleFiles.from_name_or_path(tmp_path / "out")),
            )
        )
    assert results[0].short_term == results[1].short_term and results[0].long_term != results[1].long_term


def test_untrained_target_is_none_and_missing_videos_are_reported_outside_bundle(
    checkpoint_session, dataset_directories, tmp_path, capsys
):
    shutil.copytree(dataset_directories["small"], dataset_directory := tmp_path / "data")
    (dataset_directory / "labels.csv").write_text(
        (dataset_directory / "labels.csv").read_text().replace("long_term", "other")
    )
    (dataset_directory / "clip3.png").unlink()
    (dataset_directory / "clip5.png").write_text("broken")
    training = train_bundle(checkpoint_session, "sun2018-run2", dataset_directory, tmp_path / "out")
    assert training.left_out == ["clip3.png: no video file", "clip5.png: not_a_video"]
    assert "clip3.png" in capsys.readouterr().err
    bundle_bytes = b"".join(path.read_bytes() for path in training.path.iterdir())
    assert b"clip3.png" not in bundle_bytes and b"clip5.png" not in bundle_bytes
    assert "2 labels were left out" in training.card
    run_cli(
        "train",
        "sun2018-run2",
        "--data",
        dataset_directory,
        "--out",
        tmp_path / "out",
        "--left-out",
        tmp_path / "left.txt",
    )
    assert (tmp_path / "left.txt").read_text().splitlines() == training.left_out
    bundle = load_bundle(BundleFiles.from_name_or_path(tmp_path / "out"))
    assert (
        checkpoint_session.score_input(LocalInput("x", dataset_directory / "clip1.png"), bundle).long_term
        is None
    )
    with pytest.raises(MemorabilityError, match="needs a video"):
        checkpoint_session.score_input(LocalInput("x", None, "a caption"), bundle)


def test_bundle_trained_on_organizer_features_rejects_extracted_features(
    checkpoint_session, dataset_directories, tmp_path
):
    shutil.copytree(dataset_directories["captions"], dataset_directory := tmp_path / "data")
    (dataset_directory / "features" / "Aesthetic_feat_mean").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for sample in read_dataset(dataset_directory)[:200]:
        path = dataset_directory / "features" / "Aesthetic_feat_mean" / f"{sample.name[:-4]}.txt"
        path.write_text(",".join(map(str, rng.normal(sample.labels["short_term"], 0.2, 109))))
    assert (
        min(
            get_fusion_spearmans(
                train_bundle(
                    checkpoint_session,
                    "sun2018-run2",
                    dataset_directory,
                    tmp_path / "out",
                    use_organizer_features=True,
                )
            )
        )
        > 0.6
    )
    bundle = load_bundle(BundleFiles.from_name_or_path(tmp_path / "out"))
    assert (
        evaluate_bundle(bundle, read_test_set(dataset_directory), checkpoint_session.worker).to_dict()[
            "trained_on"
        ]["short_term"]["spearman"]
        > 0.6
    )
    with pytest.raises(MemorabilityError, match="organisers' aesthetic features"):
        checkpoint_session.score_input(LocalInput("x", dataset_directories["small"] / "clip1.png"), bundle)


def test_bundle_rejects_weights_that_differ_from_training_weights(
    bundles_directory, session, dataset_directories
):
    with pytest.raises(MemorabilityError, match="MEMORABILITY_CHECKPOINT"):
        session.score_input(
            LocalInput("x", dataset_directories["pictures"] / "clip1.png"),
            load_bundle(BundleFiles.from_name_or_path(bundles_directory / "upb2019-tsn-i3d")),
        )


def test_training_never_overwrites_non_bundle_directory(checkpoint_session, dataset_directories):
    with pytest.raises(MemorabilityError, match="contains files that are not part of a bundle"):
        train_bundle(
            checkpoint_session, "sun2018-run5", dataset_directories["small"], dataset_directories["small"]
        )


def test_bundle_with_modified_file_is_rejected(bundles_directory, tmp_path):
    shutil.copytree(bundles_directory / "sun2018-run5", tmp_path / "b")
    (tmp_path / "b" / "heads.safetensors").write_bytes(b"x")
    with pytest.raises(MemorabilityError, match=r"altered heads\.safetensors"):
        BundleFiles.from_name_or_path(tmp_path / "b").read_file("heads.safetensors")


def test_evaluate_writes_metrics_report_and_run_file(bundles_directory, dataset_directories, tmp_path):
    report_path, run_file_path = tmp_path / "r.html", tmp_path / "me19mem_us_longterm_run1-required.csv"
    command_result = run_cli(
        "evaluate",
        bundles_directory / "sun2018-run5",
        "--data",
        create_synthetic_dataset(tmp_path / "new", 500, with_images=False, seed=2),
        "--json",
        "--report",
        report_path,
        "--out",
        run_file_path,
    )
    metrics = json.loads(command_result.stdout)["short_term"]
    assert (
        metrics["interval"][0] <= metrics["spearman"] <= metrics["interval"][1]
        and "caption svr" in metrics["heads"]
    )
    assert (
        metrics["pearson"] > 0.5
        and metrics["mse"] < 0.03
        and report_path.read_text().count("data:image/png") == 2
    )
    rows = [line.split(",") for line in run_file_path.read_text().splitlines()]
    assert (
        len(rows) == 500 and rows[0][0] == "clip0.mp4" and all(0 <= float(cell) <= 1 for cell in rows[0][1:])
    )


def test_converted_sklearn_pipeline_matches_original_predictions(dataset_directories, tmp_path):
    assert (
        run_cli(
            "extract", dataset_directories["small"], "--features", "aesthetic", "--out", tmp_path / "f.npz"
        ).returncode
        == 0
    )
    exported_arrays, labels = (
        np.load(tmp_path / "f.npz"),
        {sample.name: sample.labels["short_term"] for sample in read_dataset(dataset_directories["small"])},
    )
    x, y = (
        exported_arrays["aesthetic:mean"].astype(float),
        [labels[name] for name in exported_arrays["names"]],
    )
    pipeline = make_pipeline(StandardScaler(), PCA(5, whiten=True), SVR(epsilon=0.01)).fit(x, y)
    joblib.dump(pipeline, pipeline_path := tmp_path / "p.joblib")
    assert (
        run_cli(
            "convert", "--short-term", pipeline_path, "--features", "aesthetic:mean", "--out", tmp_path / "b"
        ).returncode
        == 0
    )
    results = parse_json_lines(
        run_cli("score", dataset_directories["small"], "--model", tmp_path / "b", "--json").stdout
    )
    assert [result["short_term"] for result in results] == pytest.approx(pipeline.predict(x), abs=1e-4)
    joblib.dump(make_pipeline(PowerTransformer(), SVR()).fit(x[:, :3], y), pipeline_path)
    with pytest.raises(MemorabilityError, match="not linear"):
        convert_pipelines(
            {"short_term": pipeline_path},
            [(BundleFiles.from_name_or_path(tmp_path / "b").manifest.features[0], "mean", 3)],
            tmp_path / "c",
        )


def test_pictures_recipe_trains_deterministically_on_open_data_subset_with_concepts(
    sample_data_directory, checkpoint_session, tmp_path
):
    for name in ("memcat/labels.csv", "lnsim/scores.csv", "ominds/labels.csv", "concepts/things.csv"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("\n".join((sample_data_directory / name).read_text().splitlines()[:11]))
        (tmp_path / name).with_name("images").symlink_to((sample_data_directory / name).with_name("images"))
    recipe_fields = load_recipe("pictures").model_dump()
    recipe_fields["sets"]["things"] = {"path": "concepts/things.csv", "concepts": True}
    text_input = {"feature": "siglip2_text", "unit": True}
    recipe_fields["heads"] += [
        {"name": "text", "kind": "ridge", "inputs": [text_input], "sets": ["things"], "bridge": "siglip2"}
    ]
    bundle_ids = set()
    for _ in range(2):
        training = train_bundle(checkpoint_session, load_recipe(recipe_fields), tmp_path, tmp_path / "out")
        bundle_ids.add(BundleFiles.from_name_or_path(training).id)
    assert len(bundle_ids) == 1 and len(training.predictions) == 30
    for system in ("fusion", "fusion, trained without this set", "text (on frames) alone"):
        assert [metric.set for metric in training.metrics if metric.system == system] == [
            "memcat",
            "lnsim",
            "ominds",
        ]
