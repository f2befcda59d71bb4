"""Small labeled datasets whose labels are a known function of their images, captions or features."""

import csv

import numpy as np
from PIL import Image

from tests.support.media import write_video

FILLER_WORDS = ["a", "the", "dog", "person", "street", "room", "walks", "sits"]


def create_striped_image(level, rng):
    """Return a (64, 64, 3) uint8 image of noisy stripes: dark blue at `level` 0, and bright red at 1."""
    stripes = 30 * (np.arange(64) // 8 % 2)[None, :, None]
    color = np.array([30 + 190 * level, 40 + 100 * level, 150 - 120 * level])
    return (color + stripes + rng.uniform(0, 3, (64, 64, 3))).astype(np.uint8)


def create_synthetic_dataset(
    directory, sample_count, *, with_images=True, with_captions=True, shuffle_labels=False, seed=0
):
    """Write `sample_count` samples and their labels.csv to the new `directory`, and return `directory`.

    One level in [0, 1] determines each sample's color, caption and labels, unless `shuffle_labels` is true.
    Every fourth sample is a one-frame video, and the rest are PNG images.
    """
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    levels = rng.permutation(np.linspace(0, 1, sample_count))
    rows = []
    label_levels = rng.permutation(levels) if shuffle_labels else levels
    for index, (level, label_level) in enumerate(zip(levels, label_levels, strict=True)):
        name = f"clip{index}.{'png' if index % 4 else 'mp4'}"
        if with_images and index % 4:
            Image.fromarray(create_striped_image(level, rng)).save(directory / name)
        elif with_images:
            write_video(directory / name, [create_striped_image(level, rng)])
        caption = (
            " ".join([*rng.choice(FILLER_WORDS, 3), *["striking"] * round(5 * level)])
            if with_captions
            else ""
        )
        rows.append([name, 0.4 + 0.55 * label_level, 0.3 + 0.5 * label_level, caption])
    return write_labels(directory, rows, ("video", "short_term", "long_term", "caption"))


def write_labels(directory, rows, header=("video", "short_term", "caption")):
    """Write `header` and `rows` to labels.csv in `directory`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "labels.csv").open("w") as file:
        csv.writer(file).writerows([header, *rows])
    return directory


def create_feature_dataset(
    directory,
    sample_count,
    seed=0,
    compute_label=lambda signal: 0.7 + 0.05 * signal,
    feature_mean=0.0,
    noise_std=0.3,
):
    """Write labels.csv and features.npz, but no videos, to `directory`, and return `directory`.

    Each label is `compute_label` of the first column of the array `mine` plus Gaussian noise of `noise_std`.
    The array `junk` is independent of the labels.
    """
    rng = np.random.default_rng(seed)
    names = [f"v{seed}-{index}.mp4" for index in range(sample_count)]
    features = rng.normal(feature_mean, 1, (sample_count, 12))
    labels = compute_label(features[:, 0] + rng.normal(0, noise_std, sample_count))
    write_labels(directory, zip(names, labels, strict=True))
    np.savez(directory / "features.npz", names=names, mine=features, junk=rng.normal(size=(sample_count, 12)))
    return directory


def create_recipe(feature, kind="ridge", **recipe_fields):
    """Return a recipe dict with one head of `kind` on `feature`, and the top-level `recipe_fields`."""
    return {"heads": [{"name": "head", "kind": kind, "inputs": [{"feature": feature}]}], **recipe_fields}


def get_spearman(training, system="fusion", set_name="data"):
    """Return the Spearman correlation of the first metric in `training` for `system` and `set_name`."""
    return next(
        metric.spearman for metric in training.metrics if (metric.system, metric.set) == (system, set_name)
    )
