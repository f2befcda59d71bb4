"""Caption normalization, and parsing of files that map video names to captions."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.files.name_matching import MEDIA_SUFFIXES, NameIndex
from memorability_core.files.tables import (
    TableRow,
    create_data_error,
    normalize_column_name,
    parse_table,
    read_text,
    split_rows,
)

MAX_CAPTION_CHARACTERS = 2000
MAX_CAPTIONS = 20
_MAX_RAW_CHARACTERS = 100_000  # Before normalization. It allows for extra whitespace and repeated lines.
NAME_COLUMNS = ("video", "video_id", "image", "file", "filename", "file_name", "name", "path", "clip", "id")
CAPTION_COLUMNS = ("caption", "captions", "description", "text")


def _normalize_line(line: str) -> str:
    words = unicodedata.normalize("NFC", line).split()
    return " ".join(words[0].replace("-", " ").split() if len(words) == 1 else words)


def normalize_caption(text: str | None) -> str | None:
    """Return `text` with normalized whitespace and without duplicate lines, or None if it is blank.

    Each line is a separate caption, and their scores are averaged. A line of hyphen-joined words, as in
    VideoMem, is split. Raise `invalid_request` if `text` exceeds `MAX_CAPTIONS` or `MAX_CAPTION_CHARACTERS`.
    """
    text, lines = text or "", dict[str, None]()
    for line in dict.fromkeys(text[:_MAX_RAW_CHARACTERS].splitlines()):
        if len(lines) <= MAX_CAPTIONS and (normalized_line := _normalize_line(line)):
            lines[normalized_line] = None
    if (
        len(text) > _MAX_RAW_CHARACTERS
        or len(lines) > MAX_CAPTIONS
        or any(len(line) > MAX_CAPTION_CHARACTERS for line in lines)
    ):
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST,
            f"A video takes at most {MAX_CAPTIONS} captions of {MAX_CAPTION_CHARACTERS} characters, "
            f"and `caption` ({len(text):,} characters) exceeds a limit. Use one sentence.",
        )
    return "\n".join(lines) or None


def join_captions(captions: Iterable[str]) -> str:
    """Return the first `MAX_CAPTIONS` distinct `captions`, one per line."""
    return "\n".join(list(dict.fromkeys(captions))[:MAX_CAPTIONS])


def _parse_caption_cell(cell: str, source: str, line_number: int) -> list[str]:
    """Return a list of the normalized caption in `cell`, or an empty list if it is blank."""
    try:
        return [caption] if (caption := normalize_caption(" ".join(cell.split()))) else []
    except MemorabilityError as error:
        raise create_data_error(source, error.message, line_number) from error


def get_row_captions(row: TableRow) -> list[str]:
    """Return the normalized, non-blank captions in the caption columns of `row`."""
    return [
        caption
        for column in _find_caption_columns(row.cells)
        for caption in _parse_caption_cell(row.cells[column], row.source, row.line_number)
    ]


def parse_captions(text: str, source: str) -> dict[str, list[str]]:
    """Return the captions by video name, from `name<TAB>caption` lines or a table with a header in `text`.

    Raise `invalid_data`, naming the file `source`, if `text` is malformed or has no entries.
    """
    table = parse_table(text, source, _is_caption_header)
    if table is None:
        entries = [
            (line_number, name, _parse_caption_cell(cell, source, line_number))
            for line_number, name, cell in _parse_headerless_captions(text, source)
        ]
    else:
        entries = [(row.line_number, row.get_cell(NAME_COLUMNS), get_row_captions(row)) for row in table]
    captions: dict[str, list[str]] = {}
    for line_number, name, entry_captions in entries:
        if not name:
            raise create_data_error(source, "a caption has no video name.", line_number)
        captions.setdefault(name, []).extend(entry_captions)
    if not captions:
        raise create_data_error(source, "no captions found. Write one `name<TAB>caption` per line.")
    return captions


def _is_caption_header(column_names: set[str]) -> bool:
    return bool(column_names & {*NAME_COLUMNS} and _find_caption_columns(column_names))


def _find_caption_columns(column_names: Iterable[str]) -> list[str]:
    """Return the `column_names` that are in `CAPTION_COLUMNS`, ignoring a numeric suffix."""
    return [name for name in column_names if re.sub(r"_?\d+$", "", name) in CAPTION_COLUMNS]


def _parse_headerless_captions(text: str, source: str) -> list[tuple[int, str, str]]:
    """Return (line number, video name, caption) for each entry in `text`, which has no header."""
    lines = [
        (line_number, line)
        for line_number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
        if line.strip(" \t,;|")
    ]
    # Use the separator that follows the name on the most lines.
    first_separators = [
        match[0] for _, line in lines if (match := re.search("\t", line) or re.search("[,;|]", line))
    ]
    separator = max("\t,;|", key=first_separators.count)
    entries: list[tuple[int, str, str]] = []
    for line_number, line in lines:
        name, found_separator, caption = line.strip(" ").rstrip(separator + " ").partition(separator)
        if not found_separator and not _is_media_filename(name):
            if not entries:
                continue  # Skip a title line.
            if separator not in line:
                raise create_data_error(source, "expected a video name, a tab and a caption.", line_number)
        if name.startswith('"') or re.fullmatch(r'"([^"]|"")*"', caption.strip()):
            name, *caption_cells = split_rows(line, separator, source)[0][1]
            caption = separator.join(filter(None, caption_cells))
        if "\t" in caption.strip() or (not entries and _is_name_column(name)):
            problem = "the caption column is ambiguous. Use a header that names `video` and `caption`."
            raise create_data_error(source, problem, line_number)
        if _is_media_filename(caption) and not _is_media_filename(name):
            name, caption = caption, name
        entries.append((line_number, name.strip(), caption))
    return entries


def _is_name_column(name: str) -> bool:
    return normalize_column_name(name) in NAME_COLUMNS


def _is_media_filename(name: str) -> bool:
    return PurePosixPath(name.strip().casefold()).suffix in MEDIA_SUFFIXES


def read_captions(path: Path) -> dict[str, list[str]]:
    return parse_captions(read_text(path), path.name)


def match_captions(captions: dict[str, list[str]], videos: Iterable[str], source: str) -> dict[str, str]:
    """Return the newline-joined `captions` of each name in `videos` that has any.

    Raise `invalid_data`, naming the file `source`, if a name matches several videos or no video gets a
    caption.
    """
    name_index = NameIndex(videos)
    captions_by_video: dict[str, str] = {}
    for name, texts in captions.items():
        matches = name_index.find_matches(name)
        if len(matches) > 1:
            raise create_data_error(
                source, f"{name!r} could be {matches[0]!r} or {matches[1]!r}. Use a longer path."
            )
        if matches and texts and (matches[0] == name or matches[0] not in captions_by_video):
            captions_by_video[matches[0]] = join_captions(texts)
    if not captions_by_video:
        raise create_data_error(
            source, f"none of its names, such as {next(iter(captions))!r}, matches a video."
        )
    return captions_by_video
