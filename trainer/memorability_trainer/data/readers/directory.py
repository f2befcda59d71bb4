"""Reads a directory of labels, captions and videos in the VideoMem, MediaEval 2021 or plain table layout."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from memorability_core.errors import MemorabilityError, format_name_list
from memorability_core.files.captions import NAME_COLUMNS, get_row_captions, read_captions
from memorability_core.files.name_matching import NameIndex, is_media_path, list_files_recursively
from memorability_core.files.tables import (
    TableRow,
    create_data_error,
    parse_table,
    read_text,
    unescape_formula,
)
from memorability_core.results import Target
from memorability_trainer.data.readers.label_row import LabelRow

# Use the raw scores of MediaEval 2021, because its normalized scores exist only for the short-term target.
_SCORE_COLUMNS: dict[Target, tuple[str, ...]] = {
    "short_term": (
        "short_term",
        "short_term_memorability",
        "scores_raw_short_term",
        "shortterm",
        "memorability",
        "score",
    ),
    "long_term": ("long_term", "long_term_memorability", "scores_raw_long_term", "longterm"),
}
_VIEWER_COUNT_COLUMNS: dict[Target, tuple[str, ...]] = {
    "short_term": ("short_term_viewers", "nb_short_term_annotations", "annotations_short_term"),
    "long_term": ("long_term_viewers", "nb_long_term_annotations", "annotations_long_term"),
}
SCORE_COMMAND_HINT = "To score videos that have no labels, use `memorability score`."
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def _is_label_header(header: set[str]) -> bool:
    return bool(header & {*NAME_COLUMNS}) and any(header & {*columns} for columns in _SCORE_COLUMNS.values())


def _read_label_tables(files: list[Path], root: Path) -> dict[Path, list[TableRow]]:
    """Return the rows of each of `files` that has a label header, keyed by path.

    Raise `invalid_data` if there is none, or if they span multiple directories or both test and training
    files.
    """
    tables, parse_errors = {}, []
    for file in files:
        try:
            if rows := parse_table(read_text(file), file.name, _is_label_header):
                tables[file] = rows
        except MemorabilityError as error:
            if file.suffix.lower() != ".txt":
                raise
            parse_errors.append(error)  # An unparsable .txt file is usually a license or notes.
    if not tables:
        if parse_errors:
            raise parse_errors[0]
        raise create_data_error(
            str(root),
            "no labels found. Add a CSV whose header has `video` and `short_term` or `long_term`. "
            f"{SCORE_COMMAND_HINT}",
        )
    relative_paths = {file: file.relative_to(root).as_posix() for file in tables}
    splits = {
        (file.parent, bool(re.search(r"(?<![a-z])test", relative_path.lower())))
        for file, relative_path in relative_paths.items()
    }
    if len(splits) > 1:
        raise create_data_error(
            str(root),
            "these label files appear to belong to different sets: "
            f"{format_name_list(list(relative_paths.values()))}. "
            "Set --data to the directory of one set, or to one label file.",
        )
    return tables


def _parse_label_row(row: TableRow) -> LabelRow:
    labels = {
        target: score
        for target, columns in _SCORE_COLUMNS.items()
        if (score := row.parse_number(columns)) is not None
    }
    if labels and not row.get_cell(NAME_COLUMNS):
        raise row.create_error("a score has no video name.")
    viewer_counts = {
        target: count
        for target, columns in _VIEWER_COUNT_COLUMNS.items()
        if (count := row.parse_number(columns))
    }
    return LabelRow(
        unescape_formula(row.get_cell(NAME_COLUMNS)),
        labels,
        tuple(get_row_captions(row)),
        viewer_counts=viewer_counts,
        label_file=row.source,
        line_number=row.line_number,
        cells=row.cells,
    )


def _collect_captions(files: list[Path], label_rows: list[LabelRow]) -> dict[str, list[str]]:
    """Return the captions of each of `label_rows` by name, with those in the caption `files` appended."""
    name_index = NameIndex(label_row.name for label_row in label_rows)
    captions = {label_row.name: list(label_row.captions) for label_row in label_rows}
    for file in files:
        for name, texts in read_captions(file).items():
            if len(matches := name_index.find_matches(name)) > 1:
                raise create_data_error(file.name, f"{name!r} could be {matches[0]!r} or {matches[1]!r}.")
            if matches:
                captions[matches[0]] += texts
    return captions


def get_dataset_directory(path: Path) -> Path:
    """Return the root directory of the dataset at `path`, a directory or a label file.

    For a label file in a ground-truth subdirectory, the root is that subdirectory's parent.
    """
    root = path if path.is_dir() else path.parent
    return root.parent if path.is_file() and re.fullmatch(r"ground.?truth", root.name.lower()) else root


def _is_feature_file(file: Path, root: Path) -> bool:
    return "features" in file.relative_to(root).parent.as_posix().lower()


def _is_caption_file(file: Path) -> bool:
    return bool(re.search("caption|description", file.name.lower()))


def list_dataset_text_files(path: Path) -> list[Path]:
    """Return `path` and the text files that may be opened when the dataset at `path` is read."""
    root = get_dataset_directory(path)
    text_paths = [
        file
        for file in list_files_recursively(root)
        if file.suffix.lower() in _TABLE_SUFFIXES or file.name == "annotations.json"
    ]
    return [
        path,
        *(
            file
            for file in text_paths
            if path.is_dir() or _is_caption_file(file) or _is_feature_file(file, root)
        ),
    ]


def read_dataset_directory(path: Path) -> list[LabelRow]:
    """Return the label rows of the dataset at `path`, with their captions and matching video files.

    Raise `invalid_data` if a video has more than one row.
    """
    files = list_files_recursively(root := get_dataset_directory(path))
    text_paths = [
        file for file in files if file.suffix.lower() in _TABLE_SUFFIXES and not _is_feature_file(file, root)
    ]
    tables = _read_label_tables(text_paths if path.is_dir() else [path], root)
    label_rows = [
        label_row for rows in tables.values() for row in rows if (label_row := _parse_label_row(row)).name
    ]
    media_files = {file.relative_to(root).as_posix(): file for file in files if is_media_path(file)}
    name_index = NameIndex(media_files)
    video_paths_by_name = {
        label_row.name: tuple(media_files[name] for name in name_index.find_matches(label_row.name))
        for label_row in label_rows
    }
    video_keys = [
        video_paths_by_name[label_row.name]
        if len(video_paths_by_name[label_row.name]) == 1
        else label_row.name.casefold()
        for label_row in label_rows
    ]
    key_counts = Counter(video_keys)
    if duplicate_names := sorted(
        {
            label_row.name
            for label_row, video_key in zip(label_rows, video_keys, strict=True)
            if key_counts[video_key] > 1
        }
    ):
        raise create_data_error(
            ", ".join(file.name for file in tables),
            f"labelled more than once: {format_name_list(duplicate_names)}.",
        )
    caption_files = [file for file in text_paths if file not in tables and _is_caption_file(file)]
    captions = _collect_captions(caption_files, label_rows)
    return [
        replace(
            label_row,
            captions=tuple(dict.fromkeys(captions[label_row.name])),
            video_paths=video_paths_by_name[label_row.name],
        )
        for label_row in label_rows
    ]
