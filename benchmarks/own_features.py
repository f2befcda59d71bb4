"""Measure the time and peak memory of `train` on a large user-supplied features.npz."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RECIPE_OPTIONS_BY_HEAD = {
    "kernel_ridge": ("", "alpha = [0.3, 1, 3], gamma = [0.1, 0.5]"),
    "svr": ("pca = 256,", "c = [0.3, 1], gamma = [0.1, 0.5], standardise_target = true, search_folds = 3"),
    "ridge": ("", "alpha = [1, 10, 100]"),
}


def write_dataset(output_directory: Path, row_count: int, feature_count: int) -> None:
    """Write a synthetic features.npz and labels.csv to `output_directory`.

    The features have shape (`row_count`, `feature_count`) and an embedding's decaying spectrum. Both targets
    have about VideoMem's predictability.
    """
    rng = np.random.default_rng(0)
    feature_stds = np.arange(1, feature_count + 1) ** -0.5
    x = (rng.normal(size=(row_count, feature_count)) * feature_stds).astype(np.float32)
    signal = np.tanh(x @ rng.normal(size=feature_count) / 3)
    noise = rng.normal(size=(2, row_count)) * [[0.05], [0.1]]
    short_term_labels, long_term_labels = np.clip(
        [[0.8], [0.7]] + 0.035 * signal / signal.std() + noise, 0, 1
    )
    names = [f"video{index}.webm" for index in range(row_count)]
    np.savez(output_directory / "features.npz", names=names, mine=x)
    lines = [
        f"{name},{short_term:.3f},{long_term:.3f}"
        for name, short_term, long_term in zip(names, short_term_labels, long_term_labels, strict=True)
    ]
    (output_directory / "labels.csv").write_text("\n".join(["video,short_term,long_term", *lines]))


def time_training(working_directory: Path, head_kind: str) -> None:
    """Run `train` with a `head_kind` head on `working_directory`/data. Print its time and peak memory."""
    preprocessing, options = RECIPE_OPTIONS_BY_HEAD[head_kind]
    (recipe_path := working_directory / "recipe.toml").write_text(
        f'[[heads]]\nname = "mine"\nkind = "{head_kind}"\noptions = {{ {options} }}\n'
        f'inputs = [{{ feature = "mine", {preprocessing} balance = true }}]\n'
    )
    path_options = [
        "--data",
        working_directory / "data",
        "--out",
        working_directory / "bundle",
        "--data-dir",
        working_directory / "store",
    ]
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "memorability", "train", recipe_path, *path_options])
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{head_kind} failed")
    print(
        f"{head_kind}: {time.perf_counter() - start_time:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument(
        "--kinds", nargs="+", choices=RECIPE_OPTIONS_BY_HEAD, default=list(RECIPE_OPTIONS_BY_HEAD)
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "data").mkdir()
        write_dataset(Path(temporary_directory, "data"), arguments.rows, arguments.width)
        for head_kind in arguments.kinds:
            time_training(Path(temporary_directory), head_kind)


if __name__ == "__main__":
    main()
