"""The `features.npz` format: a `names` array, and one array per `feature[:part]` with one row per name."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from memorability_core.array_type import Array
from memorability_core.errors import MemorabilityError, format_name_list
from memorability_core.feature_specs import FEATURE_PATTERN, NAME_PATTERN, USER_FEATURE_VERSION, FeatureSpec
from memorability_core.features import MAIN_PART, Features
from memorability_core.files.name_matching import NameIndex
from memorability_core.files.outputs import replace_output
from memorability_core.files.tables import create_data_error
from memorability_core.results import Failure

FEATURE_FILENAME = "features.npz"
_NAMES_KEY, _VERSIONS_KEY = "names", "versions"


@dataclass(frozen=True)
class FeatureTable:
    """Extracted features, with one row per input. `table[key]` returns `table.arrays[key]`.

    Attributes
    ----------
    names : list of str
        The name of the input in each row.

    arrays : dict of str to ndarray of shape (n_inputs, n_dimensions)
        The arrays, keyed by `feature` or `feature:part`. Each row is the mean over an input's frames or
        captions, or NaN if the input does not have that feature.

    versions : dict of str to str
        The extractor version of each feature, by feature name.

    failures : list of Failure
        The inputs whose extraction failed. They have no row.
    """

    names: list[str]
    arrays: dict[str, Array] = field(repr=False)
    versions: dict[str, str]
    failures: list[Failure]

    def __getitem__(self, key: str) -> Array:
        return self.arrays[key]

    def save(self, path: str | Path) -> None:
        """Write `names`, `versions` and `arrays` atomically to the .npz file `path`."""
        versions = [f"{name}@{version}" for name, version in self.versions.items()]
        metadata_arrays = {_NAMES_KEY: np.array(self.names, str), _VERSIONS_KEY: np.array(versions, str)}
        with replace_output(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **metadata_arrays, **self.arrays)


class FeatureFile:
    """A reader of a `features.npz` file. It loads arrays on demand, and never unpickles data.

    `names` has the video name of each row, and `feature_names` lists the features in the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as raw_file, NpzFile(raw_file) as file:
                self._keys = [key for key in file.files if key not in (_NAMES_KEY, _VERSIONS_KEY)]
                metadata_keys = [key for key in file.files if key in (_NAMES_KEY, _VERSIONS_KEY)]
        except (OSError, BadZipFile) as error:
            raise self._create_error(
                f"cannot be read as an .npz ({error}). Save it with numpy.savez."
            ) from error
        if _NAMES_KEY not in metadata_keys:
            raise self._create_error("there is no array `names`, which must list the video name of each row.")
        self.names = self._load_strings(_NAMES_KEY)
        if duplicate_names := [name for name, count in Counter(self.names).items() if count > 1]:
            raise self._create_error(
                f"listed in `names` more than once: {format_name_list(duplicate_names)}."
            )
        versions = self._load_strings(_VERSIONS_KEY) if _VERSIONS_KEY in metadata_keys else []
        self._versions = {name: version for name, _, version in (entry.partition("@") for entry in versions)}
        self.feature_names = list(dict.fromkeys(key.partition(":")[0] for key in self._keys))

    def _create_error(self, problem: str) -> MemorabilityError:
        return create_data_error(str(self.path), problem)

    def _load_array(self, key: str) -> Array:
        try:
            with self.path.open("rb") as raw_file, NpzFile(raw_file) as file:
                return np.asarray(file[key])
        except ValueError as error:
            problem = "is damaged, or has dtype object. Save it with `.astype(str)` or `.astype(float)`."
            raise self._create_error(f"the array `{key}` {problem}") from error
        except (BadZipFile, EOFError, zlib.error) as error:
            raise self._create_error(f"the array `{key}` is damaged. Save it again.") from error

    def _load_strings(self, key: str) -> list[str]:
        return [
            (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
            for value in self._load_array(key).ravel().tolist()
        ]

    def get_version(self, feature: str) -> str:
        """Return the extractor version of `feature` if `extract` wrote it, or else `USER_FEATURE_VERSION`.

        Raise `invalid_data` if `feature` is not a valid feature name.
        """
        if not re.match(FEATURE_PATTERN, feature):
            raise self._create_error(
                f"the array name {feature!r} is invalid. Use only letters, digits and _ . + -"
            )
        version = self._versions.get(feature, "")
        return version if re.match(NAME_PATTERN, version) else USER_FEATURE_VERSION

    def can_supply_feature(self, spec: FeatureSpec, can_extract: bool) -> bool:
        """Return whether the feature `spec` should be read from this file.

        An exported feature is a mean over frames, so it is used only if `can_extract` is false.
        """
        return spec.name in self.feature_names and (
            spec.version == USER_FEATURE_VERSION
            or (self.get_version(spec.name) == spec.version and not can_extract)
        )

    def _load_part(self, key: str) -> Array:
        """Validate the array `key`, and return it with shape (name_count, rows_per_name, column_count)."""
        array = self._load_array(key)
        if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 3 or not array.size:
            raise self._create_error(
                f"`{key}` must be numbers, with a row for each name. It is {array.shape} of {array.dtype}."
            )
        if len(array) != len(self.names):
            raise self._create_error(f"`{key}` has {len(array):,} rows, for {len(self.names):,} names.")
        array = array.reshape(len(array), -1, array.shape[-1] if array.ndim > 1 else 1)
        if (invalid_mask := ~np.isfinite(array).all((1, 2)) & ~np.isnan(array).all((1, 2))).any():
            invalid_names = list(compress(self.names, np.ravel(invalid_mask)))
            raise self._create_error(
                f"`{key}` has NaN or infinity for {format_name_list(invalid_names)}. "
                "Replace those values, or set the whole row to NaN to omit it."
            )
        return array

    def read_feature(self, feature: str, videos: Sequence[str]) -> list[Features | None]:
        """Return `feature` for each name in `videos`, or None for a video whose row is missing or NaN.

        Raise `invalid_data` if an array is invalid, or if a name matches several rows.
        """
        parts = {
            key.partition(":")[2] or MAIN_PART: self._load_part(key)
            for key in self._keys
            if key.partition(":")[0] == feature
        }
        name_index = NameIndex(self.names)
        row_indices = {name: row_index for row_index, name in enumerate(self.names)}

        def get_video_features(video: str) -> Features | None:
            if len(matches := name_index.find_matches(video)) > 1:
                raise self._create_error(
                    f"{video!r} could be {matches[0]!r} or {matches[1]!r}. Use a longer path."
                )
            rows = {part: array[row_indices[name]] for name in matches for part, array in parts.items()}
            is_missing = not rows or any(np.isnan(part_rows[0, 0]) for part_rows in rows.values())
            return None if is_missing else Features(rows)

        return [get_video_features(video) for video in videos]


def find_feature_file(*directories: Path) -> FeatureFile | None:
    """Open the `features.npz` of the first of `directories` that has one, or return None."""
    matching_paths = (
        path
        for directory in directories
        for path in directory.glob("*")
        if path.name.lower() == FEATURE_FILENAME
    )
    return next(map(FeatureFile, matching_paths), None)


def is_exported_feature_file(path: Path) -> bool:
    """Return whether `path` is a feature file that contains only features exported by `extract`."""
    with suppress(MemorabilityError):
        file = FeatureFile(path)
        return all(file.get_version(feature) != USER_FEATURE_VERSION for feature in file.feature_names)
    return False


def create_missing_feature_error(feature: str, path: Path) -> MemorabilityError:
    """Return an `invalid_data` error for a `feature` that the model requires and `path` does not supply."""
    return create_data_error(
        str(path), f"the model reads the array `{feature}`, and no {FEATURE_FILENAME} here has it."
    )
