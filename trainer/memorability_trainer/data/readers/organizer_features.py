"""Reads the precomputed features that the MediaEval organizers distribute as features/<Name>/videoN.txt."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from memorability_core.array_type import Array
from memorability_core.features import MAIN_PART, Features
from memorability_core.files.name_matching import list_files_recursively, normalize_name
from memorability_core.files.tables import create_data_error, read_text

ORGANIZER_FEATURE_DIMENSIONS = {"c3d": 101, "aesthetic": 109, "hmp": 6075, "inceptionv3": 1000}
_FIRST_BIN_INDEX = {"hmp": 1, "inceptionv3": 0}  # These features are stored as sparse `bin:value` pairs.


def _read_feature_row(path: Path, name: str) -> Array:
    """Parse the file at `path` as one vector of the feature `name`, with non-finite values set to zero."""
    cells, dimension = re.findall(r"[^\s,;]+", read_text(path)), ORGANIZER_FEATURE_DIMENSIONS[name]
    try:
        if name not in _FIRST_BIN_INDEX:
            row = np.array(cells, np.float32)
        else:
            row = np.zeros(dimension, np.float32)
            valid_bins = range(_FIRST_BIN_INDEX[name], dimension + _FIRST_BIN_INDEX[name])
            for bin_index, value in (cell.split(":") for cell in cells):
                row[valid_bins.index(int(bin_index))] = float(value)
    except ValueError as error:
        raise create_data_error(
            f"{path.parent.name}/{path.name}", f"not {name} features ({error})."
        ) from error
    if len(row) != dimension or not cells:
        raise create_data_error(
            f"{path.parent.name}/{path.name}", f"found {len(cells)} values, expected {dimension} for {name}."
        )
    return np.nan_to_num(row, posinf=0, neginf=0)


def read_organizer_features(root: Path, name: str, video_names: list[str]) -> list[Features | None]:
    """Return the feature `name` of each of `video_names`, or None for a video with missing files.

    Raise `invalid_data` if `name` is not an organizer feature, or if it has no files under `root`.
    """
    if name not in ORGANIZER_FEATURE_DIMENSIONS:
        raise create_data_error(
            str(root),
            f"the organisers provide no {name} features, only {', '.join(ORGANIZER_FEATURE_DIMENSIONS)}.",
        )
    paths_by_video: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in list_files_recursively(root):
        directory_name = path.parent.name.lower()
        if path.suffix.lower() == ".txt" and directory_name.startswith(name):
            part = directory_name.rpartition("_")[2] if name == "aesthetic" else MAIN_PART
            paths_by_video[normalize_name(re.sub(r"-\d+$", "", path.stem))][part].append(path)
    if not paths_by_video:
        raise create_data_error(
            str(root), f"no directory of {name} features. Expected features/<Name>/videoN.txt."
        )
    parts = {part for paths_by_part in paths_by_video.values() for part in paths_by_part}
    return [
        Features(
            {
                part: np.stack([_read_feature_row(path, name) for path in paths])
                for part, paths in paths_by_part.items()
            }
        )
        if (paths_by_part := paths_by_video.get(normalize_name(video), {})).keys() == parts
        else None
        for video in video_names
    ]
