"""Tests that duplicates share a fold, training inputs are excluded from test metrics, and intervals are
calibrated.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from memorability_core.bundles import BundleFiles
from memorability_core.errors import MemorabilityError
from memorability_core.files.inputs import LocalInput
from memorability_scorer.bundle import load_bundle
from memorability_trainer.build import build_bundle
from memorability_trainer.data.readers import read_dataset
from memorability_trainer.evaluation.evaluator import evaluate_bundle, read_test_set
from memorability_trainer.recipes.schema import Recipe
from tests.support.media import create_random_texture
from tests.support.processes import run_cli
from tests.support.synthetic_datasets import FILLER_WORDS, create_striped_image, write_labels

IMAGE_HEAD = {
    "name": "pictures",
    "kind": "ridge",
    "inputs": [{"feature": "aesthetic", "part": "mean", "standardise": True}],
}
CAPTION_HEAD = {"name": "words", "kind": "ridge", "inputs": [{"feature": "words", "standardise": True}]}


def train_and_load_bundle(session, dataset_directory, output_directory, heads, **recipe_fields):
    """Train a recipe of `heads` and `recipe_fields` on `dataset_directory`, and return the loaded bundle."""
    build_bundle(
        Recipe.model_validate({"heads": heads, **recipe_fields}),
        dataset_directory,
        output_directory,
        session.worker,
    )
    return load_bundle(BundleFiles.from_name_or_path(output_directory))


def write_random_images(directory, seeds):
    """Write one random image per value in `seeds` to `directory`, and return labels.csv rows with random
    labels.
    """
    directory.mkdir(exist_ok=True)
    for seed in seeds:
        Image.fromarray(create_random_texture(seed, 128)).save(directory / f"{seed}.png")
    return [(f"{seed}.png", np.random.default_rng([seed, 1]).uniform(0.4, 1), "") for seed in seeds]


@pytest.mark.parametrize("is_reencoded", [False, True], ids=["same bytes", "a smaller JPEG"])
def test_duplicate_images_share_a_fold(session, tmp_path, is_reencoded, capsys):
    rows = write_random_images(dataset_directory := tmp_path / "data", range(40))
    for name, label, _ in list(rows):
        if is_reencoded:
            Image.open(dataset_directory / name).resize((112, 112)).save(
                dataset_directory / f"copy-{name}", "JPEG", quality=85
            )
        else:
            shutil.copy(dataset_directory / name, dataset_directory / f"copy-{name}")
        rows.append((f"copy-{name}", label, ""))
    (metric,) = train_and_load_bundle(
        session, write_labels(dataset_directory, rows), tmp_path / "out", [IMAGE_HEAD]
    ).manifest.metrics
    assert (
        metric.videos == 80
        and metric.spearman < 0.3
        and "40 inputs look like copies" in capsys.readouterr().err
    )


def test_duplicate_captions_share_a_fold(session, tmp_path):
    rng = np.random.default_rng(0)
    unique_rows = [(rng.uniform(0.4, 1), " ".join(rng.choice(FILLER_WORDS, 12))) for _ in range(40)]
    dataset_directory = write_labels(
        tmp_path / "data", [(index, *unique_rows[index % 40]) for index in range(80)]
    )
    overfitting_head = CAPTION_HEAD | {"kind": "svr", "options": {"gamma": [1.0], "epsilon": 0.001}}
    assert (
        train_and_load_bundle(session, dataset_directory, tmp_path / "out", [overfitting_head])
        .manifest.metrics[0]
        .spearman
        < 0.3
    )
    with pytest.raises(MemorabilityError, match="found 2, counting duplicates once"):
        train_and_load_bundle(
            session,
            write_labels(dataset_directory, [(index, *unique_rows[index % 2]) for index in range(20)]),
            tmp_path / "out",
            [CAPTION_HEAD],
        )


def test_evaluate_reports_renamed_training_inputs_separately(session, tmp_path):
    training_rows = write_random_images(dataset_directory := tmp_path / "data", range(20))
    bundle = train_and_load_bundle(
        session, write_labels(dataset_directory, training_rows), tmp_path / "out", [IMAGE_HEAD]
    )
    for name, *_ in training_rows:
        (dataset_directory / name).rename(dataset_directory / f"renamed-{name}")
    rows = [
        *((f"renamed-{name}", *label_and_caption) for name, *label_and_caption in training_rows),
        *write_random_images(dataset_directory, range(20, 50)),
    ]
    summary = evaluate_bundle(
        bundle, read_test_set(write_labels(dataset_directory, rows)), session.worker
    ).to_dict()
    trained_on_summary = summary["trained_on"]
    assert (
        trained_on_summary["videos"] == [row[0] for row in rows[:20]]
        and trained_on_summary["short_term"]["spearman"] > 0.9
    )
    assert summary["short_term"]["videos"] == 30 and summary["short_term"]["spearman"] < 0.4


@pytest.mark.parametrize("model", ["default", "fast"])
def test_builtin_model_detects_its_training_images(sample_data_directory, tmp_path, model):
    samples = read_dataset(sample_data_directory / "lnsim")[:4]
    directory = write_labels(
        tmp_path / "data",
        [(f"{index}.jpg", sample.labels["short_term"], "") for index, sample in enumerate(samples)],
    )
    for index, sample in enumerate(samples):
        shutil.copy(sample.video_paths[0], directory / f"{index}.jpg")
    command_result = run_cli(
        "evaluate", model, "--data", directory, "--json", "--report", tmp_path / "r.html"
    )
    summary = json.loads(command_result.stdout)
    assert summary["short_term"] is None and summary["trained_on"]["short_term"]["videos"] == 4
    assert all(
        "trained on 4 of these 4" in text
        for text in (command_result.stderr, (tmp_path / "r.html").read_text())
    )


def create_two_signal_dataset(directory, sample_count, seed):
    """Write `sample_count` captioned images to `directory`, and return `directory`.

    Each label depends strongly on the caption and weakly on the image.
    """
    directory.mkdir()
    rng, rows = np.random.default_rng(seed), []
    for index in range(sample_count):
        color_level, word_count = rng.uniform(), rng.integers(7)
        Image.fromarray(create_striped_image(color_level, rng)).save(directory / f"{index}.png")
        label = 0.3 + 0.08 * word_count + 0.12 * color_level + rng.normal(0, 0.01)
        rows.append((f"{index}.png", label, " ".join(["very"] * word_count + ["striking"])))
    return write_labels(directory, rows)


@pytest.mark.parametrize("method", ["learned", "equal"])
def test_prediction_interval_has_nominal_coverage_for_each_modality_combination(session, tmp_path, method):
    pca_override = {"inputs": [IMAGE_HEAD["inputs"][0] | {"pca": 2}]}
    dataset_directory = create_two_signal_dataset(tmp_path / "data", 250, 0)
    bundle = train_and_load_bundle(
        session,
        dataset_directory,
        tmp_path / "out",
        [IMAGE_HEAD | pca_override, CAPTION_HEAD],
        fusion={"method": method},
    )
    test_samples, interval_widths = read_dataset(create_two_signal_dataset(tmp_path / "fresh", 150, 1)), []
    for has_video, has_caption in ((True, True), (False, True), (True, False)):
        local_inputs = [
            LocalInput(
                "", sample.video_paths[0] if has_video else None, sample.captions[0] if has_caption else None
            )
            for sample in test_samples
        ]
        lower_bounds, upper_bounds = np.array(
            [result.detail["short_term"].interval for result in session.score_inputs(local_inputs, bundle)]
        ).T
        labels = np.array([sample.labels["short_term"] for sample in test_samples])
        assert 0.7 < ((lower_bounds <= labels) & (labels <= upper_bounds)).mean() < 0.9
        interval_widths.append((upper_bounds - lower_bounds).mean())
    if method == "learned":
        assert interval_widths == sorted(interval_widths)
        coverage_by_system = {
            metric.system: metric.coverage for metric in bundle.manifest.metrics if metric.coverage
        }
        assert coverage_by_system == pytest.approx(
            dict.fromkeys(["fusion", "fusion, video only", "fusion, caption only"], 0.8), abs=0.1
        )

    # Format 1 stores only the first fusion, whose calibration does not apply to a video without a caption.
    predictor = bundle.manifest.predictor.model_copy(
        update={"fusions": bundle.manifest.predictor.fusions[:1]}
    )
    format_1_bundle = type(bundle)(bundle.manifest.model_copy(update={"predictor": predictor}), bundle.files)
    assert session.score_input(local_inputs[0], format_1_bundle).detail["short_term"].interval is None
