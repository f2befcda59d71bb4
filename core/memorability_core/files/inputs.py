"""Conversion of user-specified paths and captions to a list of `LocalInput`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from memorability_core.errors import ErrorCode, MemorabilityError, format_name_list
from memorability_core.feature_specs import USER_FEATURE_VERSION, FeatureSpec
from memorability_core.features import Features
from memorability_core.files.captions import join_captions, match_captions, normalize_caption, read_captions
from memorability_core.files.feature_file import FeatureFile, create_missing_feature_error, find_feature_file
from memorability_core.files.name_matching import NameIndex, is_media_path, scan_directory
from memorability_core.progress_bar import replace_control_characters, stderr


@dataclass(frozen=True)
class LocalInput:
    """A local video or still image, a caption, or both."""

    name: str
    path: Path | None = None
    caption: str | None = None
    # Features read from a file instead of extracted, by name. None if the file has no row for this input.
    supplied_features: Mapping[str, Features | None] = field(default_factory=dict)


def _replace_undecodable_bytes(name: str) -> str:
    """Return `name` with the bytes that are not valid UTF-8 replaced by U+FFFD."""
    return os.fsencode(name).decode(errors="replace")


def _find_media_files(directory: Path) -> list[Path]:
    """Return the media files under `directory`, recursively, and print the skipped paths to stderr."""
    files, excluded_paths = scan_directory(directory)
    non_media_files = [file for file in files if not is_media_path(file)]
    for reason, skipped_paths in (
        ("not named as videos or images", non_media_files),
        ("hidden or unreadable", excluded_paths),
    ):
        if skipped_paths:
            names = format_name_list([path.relative_to(directory).as_posix() for path in skipped_paths])
            message = _replace_undecodable_bytes(f"Skipped in {directory}, as {reason}: {names}")
            stderr.print(replace_control_characters(message))
    return [file for file in files if is_media_path(file)]


def _select_feature_file(paths: Sequence[Path], specs: Sequence[FeatureSpec]) -> FeatureFile | None:
    """Return the .npz in `paths`, a directory's `features.npz` if `specs` has a user feature, or None.

    Raise `invalid_request` if there is such a file and `paths` has more than one item.
    """
    needs_user_features = any(spec.version == USER_FEATURE_VERSION for spec in specs)
    files = [
        FeatureFile(path)
        if path.suffix.lower() == ".npz"
        else find_feature_file(path)
        if needs_user_features
        else None
        for path in (paths if specs else [])
    ]
    if any(files) and len(paths) > 1:
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST,
            f"Score one feature file at a time, by itself. Got {len(paths):,} paths.",
        )
    return next(iter(files), None)


def _create_inputs_from_feature_file(
    feature_file: FeatureFile, specs: Sequence[FeatureSpec]
) -> list[LocalInput]:
    """Return one input for each name in `feature_file`.

    If `specs` has video features that the file does not supply, each name must match a video under its
    directory.
    """
    supplied_features = {
        spec.name: feature_file.read_feature(spec.name, feature_file.names)
        for spec in specs
        if feature_file.can_supply_feature(spec, can_extract=False)
    }
    remaining_specs = [spec for spec in specs if spec.name not in supplied_features]
    if missing_specs := [
        spec for spec in remaining_specs if spec.version == USER_FEATURE_VERSION or not supplied_features
    ]:
        raise create_missing_feature_error(missing_specs[0].name, feature_file.path)
    directory = feature_file.path.parent
    needs_video = any(spec.modality == "video" for spec in remaining_specs)
    name_index = NameIndex(
        path.relative_to(directory).as_posix()
        for path in (_find_media_files(directory) if needs_video else [])
    )
    video_paths = {
        name: directory / matches[0]
        for name in feature_file.names
        if len(matches := name_index.find_matches(name)) == 1
    }
    names_without_video = [name for name in feature_file.names if name not in video_paths]
    if needs_video and names_without_video:
        raise MemorabilityError(
            ErrorCode.MISSING_INPUT,
            f"This model also reads frames. Put one video of each name in {directory}: "
            f"{format_name_list(names_without_video)}.",
        )
    return [
        LocalInput(
            name,
            video_paths.get(name),
            supplied_features={key: rows[row_index] for key, rows in supplied_features.items()},
        )
        for row_index, name in enumerate(feature_file.names)
    ]


def _create_media_inputs(paths: Sequence[Path]) -> list[LocalInput]:
    """Return one input for each file in `paths` and each media file under a directory in `paths`.

    An input's name is its basename, or its path relative to that directory. If names collide, the full paths
    are used.
    """
    short_names: dict[Path, str] = {}
    for path in paths:
        names_by_path = (
            {file: file.relative_to(path).as_posix() for file in _find_media_files(path)}
            if path.is_dir()
            else {path: path.name}
        )
        if not names_by_path:
            raise MemorabilityError(ErrorCode.INVALID_REQUEST, f"There are no videos or images in {path}.")
        short_names |= names_by_path
    name_counts = Counter(short_names.values())
    return [
        LocalInput(_replace_undecodable_bytes(name if name_counts[name] == 1 else str(path)), path)
        for path, name in short_names.items()
    ]


def collect_inputs(
    paths: Sequence[Path],
    caption: str | None = None,
    captions_file: Path | None = None,
    specs: Sequence[FeatureSpec] = (),
) -> list[LocalInput]:
    """Return the inputs in `paths`, each with `caption` or with its captions from `captions_file`.

    If `paths` is empty, return caption-only inputs. If a bundle's `specs` are passed, a path may also be a
    file of those features, or a directory that contains one.
    """
    if caption is not None and captions_file:
        raise MemorabilityError(ErrorCode.INVALID_REQUEST, "Pass --caption or --captions, not both.")
    caption = normalize_caption(caption and _replace_undecodable_bytes(caption))
    captions = read_captions(captions_file) if captions_file else {}
    if not paths:
        if not (captions or caption):
            raise MemorabilityError(
                ErrorCode.INVALID_REQUEST, "Pass a video, a directory or a captions file."
            )
        inputs = [LocalInput(name, caption=join_captions(texts) or None) for name, texts in captions.items()]
        return inputs or [LocalInput("caption", caption=caption)]
    inputs = (
        _create_inputs_from_feature_file(feature_file, specs)
        if (feature_file := _select_feature_file(paths, specs))
        else _create_media_inputs(paths)
    )
    if not captions_file:
        return [replace(local_input, caption=caption) for local_input in inputs]
    input_names = [local_input.name for local_input in inputs]
    captions_by_name = match_captions(captions, input_names, captions_file.name)
    if names_without_caption := [name for name in input_names if name not in captions_by_name]:
        stderr.print(f"No caption in {captions_file.name} for: {format_name_list(names_without_caption)}")
    return [replace(local_input, caption=captions_by_name.get(local_input.name)) for local_input in inputs]
