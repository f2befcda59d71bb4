"""Measure the held-out gain from adapting a bundle with 50 to 500 labels of an unseen dataset."""

import argparse
import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import memorability
from memorability_trainer.build import load_recipe
from memorability_trainer.data.readers import LabelRow, read_dataset
from memorability_trainer.metrics.tables import get_significant_sign

TRAINING_SIZES = (50, 100, 200, 500)


def write_dataset(output_directory: Path, rows: list[LabelRow]) -> Path:
    """Create `output_directory` with a symlink to each input in `rows` and a labels.csv, and return it."""
    output_directory.mkdir()
    for row in rows:
        (output_directory / row.video_paths[0].name).symlink_to(row.video_paths[0].resolve())
    with (output_directory / "labels.csv").open("w", newline="") as file:
        csv_rows = [(row.video_paths[0].name, row.labels["short_term"]) for row in rows]
        csv.writer(file).writerows([("video", "short_term"), *csv_rows])
    return output_directory


def evaluate_split(rows: list[LabelRow], base_bundle: str, working_directory: Path) -> list[list[float]]:
    """Train on prefixes of `rows`, test on the rest, and return five values for each of `TRAINING_SIZES`.

    The first three are the test ρ of `base_bundle`, of a model trained on the labels alone, and of the
    adapted model. The last two are the ρ on the adapted model's card, and whether the card reports a
    significant gain.
    """
    test_directory = write_dataset(working_directory / "test", rows[max(TRAINING_SIZES) :])
    metrics_by_size = []
    base_rho = memorability.evaluate(base_bundle, test_directory).short_term.spearman
    standalone_recipe = load_recipe("adapt").model_dump(exclude={"start"})
    for training_size in TRAINING_SIZES:
        training_directory = write_dataset(working_directory / str(training_size), rows[:training_size])
        standalone_training = memorability.train(
            standalone_recipe, training_directory, working_directory / "alone"
        )
        adapted_training = memorability.train(
            "adapt", training_directory, working_directory / "both", start=base_bundle
        )
        trained_rhos = [
            memorability.evaluate(training, test_directory).short_term.spearman
            for training in (standalone_training, adapted_training)
        ]
        metrics_by_size.append(
            [
                base_rho,
                *trained_rhos,
                adapted_training.metrics[0].spearman,
                get_significant_sign(adapted_training.gains[0]) > 0,
            ]
        )
    return metrics_by_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A labeled dataset of more than 500 images.")
    parser.add_argument("--start", default="default")
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    rows = read_dataset(arguments.data)
    # Training without a base bundle requires labels in [0, 1]. Min-max scaling preserves their ranks.
    labels = [row.labels["short_term"] for row in rows]
    min_label, label_range = min(labels), np.ptp(labels)
    rows = [
        replace(row, labels={"short_term": (row.labels["short_term"] - min_label) / label_range})
        for row in rows
    ]
    split_metrics = []
    for seed in range(arguments.draws):
        with tempfile.TemporaryDirectory() as temporary_directory:
            shuffled_rows = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))]
            split_metrics.append(evaluate_split(shuffled_rows, arguments.start, Path(temporary_directory)))
    print("labels | start | labels alone | both | both, by its card | share of cards that claim a gain")
    for training_size, means, standard_deviations in zip(
        TRAINING_SIZES, np.mean(split_metrics, 0), np.std(split_metrics, 0), strict=True
    ):
        cells = [f"{mean:.3f} ± {std:.3f}" for mean, std in zip(means[:4], standard_deviations, strict=False)]
        print(" | ".join([str(training_size), *cells, f"{means[4]:.0%}"]))


if __name__ == "__main__":
    main()
