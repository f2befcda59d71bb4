"""Tolerant parsing of delimited text, and CSV writing that escapes spreadsheet formulas."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from memorability_core.errors import ErrorCode, MemorabilityError

SEPARATORS = "\t,;|"
MAX_HEADER_SEARCH_LINES = 20
MISSING_VALUE_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


def create_data_error(source: str, problem: str, line_number: int | None = None) -> MemorabilityError:
    """Return an `invalid_data` error for `problem`, prefixed with the file `source` and `line_number`."""
    return MemorabilityError(
        ErrorCode.INVALID_DATA, f"{source}{f', line {line_number}' if line_number else ''}: {problem}"
    )


def decode_text(data: bytes, source: str) -> str:
    """Decode `data` as UTF-8. Raise `invalid_data`, naming `source`, if it is invalid or contains NUL."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise create_data_error(source, "this is not UTF-8 text. Save it as UTF-8.")
    return text


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`. Raise `invalid_data` if it cannot be read or decoded."""
    try:
        return decode_text(path.read_bytes(), path.name)
    except OSError as error:
        raise create_data_error(str(path), f"{error.strerror}.") from error


def normalize_column_name(cell: str) -> str:
    """Return the header `cell` in snake case, so that "Short-Term" gives "short_term"."""
    return re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")


def split_rows(text: str, separator: str, source: str) -> list[tuple[int, list[str]]]:
    """Return the line number and stripped cells of each non-empty row in `text`."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise create_data_error(
            source, f"{error}. Check for an unclosed quotation mark.", reader.line_num
        ) from error
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


@dataclass(frozen=True)
class TableRow:
    """One row of the file `source`. `cells` is keyed by normalized column name."""

    source: str
    line_number: int
    cells: dict[str, str]

    def get_cell(self, columns: Sequence[str]) -> str:
        """Return the cell in the first of `columns` that the table has, or "" if it has none of them."""
        return next((self.cells[column] for column in columns if column in self.cells), "")

    def parse_number(self, columns: Sequence[str]) -> float | None:
        """Parse `get_cell(columns)` as a number, which may have a decimal comma or be a percentage.

        Return None for a missing value. Raise `invalid_data` for other non-numeric text.
        """
        text = self.get_cell(columns)
        if text.casefold() in MISSING_VALUE_MARKERS:
            return None
        numeric_text = text.removesuffix("%").strip().replace(",", ".")
        if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", numeric_text):
            raise self.create_error(f"{text!r} is not a number.")
        return float(numeric_text) / (100 if text.endswith("%") else 1)

    def create_error(self, problem: str) -> MemorabilityError:
        """Return an `invalid_data` error for `problem` that names this row's file and line."""
        return create_data_error(self.source, problem, self.line_number)


def parse_table(text: str, source: str, is_header: Callable[[set[str]], bool]) -> list[TableRow] | None:
    """Return the rows of `text` after its header, or None if it has no header.

    The header is a leading row whose normalized column names satisfy `is_header`. It determines the
    separator.
    """
    leading_text = "\n".join(text.splitlines()[:MAX_HEADER_SEARCH_LINES])
    for separator in SEPARATORS:
        for header_line_number, cells in split_rows(leading_text, separator, source):
            header = [normalize_column_name(cell) for cell in cells]
            if is_header(set(header)):
                return _build_table_rows(
                    split_rows(text, separator, source), header, header_line_number, source
                )
    return None


def _build_table_rows(
    rows: list[tuple[int, list[str]]], header: list[str], header_line_number: int, source: str
) -> list[TableRow]:
    """Convert the `rows` after `header_line_number` to `TableRow`, and skip repetitions of `header`."""
    if duplicate_columns := [name for name in header if name and header.count(name) > 1]:
        raise create_data_error(
            source, f"the column {duplicate_columns[0]!r} appears twice.", header_line_number
        )
    table = []
    for line_number, cells in rows:
        if line_number <= header_line_number or (
            normalize_column_name(cells[0]) == header[0] and [*map(normalize_column_name, cells)] == header
        ):
            continue
        if any(cells[len(header) :]):
            raise create_data_error(
                source,
                f"more cells than the header's {len(header)}. Quote cells that contain the separator.",
                line_number,
            )
        padded_cells = cells + [""] * len(header)
        table.append(TableRow(source, line_number, dict(zip(header, padded_cells, strict=False))))
    return table


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in ("\t", "\r") else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `cell`, if any."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def format_csv(
    rows: Iterable[Sequence[str | float | None]],
    separator: str = ",",
    escape: Callable[[str], str] = escape_formula,
) -> str:
    """Return `rows` as CSV text. Strings pass through `escape`, numbers get 6 decimals, and None is empty."""

    def format_cell(value: str | float | None) -> str:
        return escape(value) if isinstance(value, str) else "" if value is None else f"{value:.6f}"

    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(map(format_cell, row) for row in rows)
    return buffer.getvalue()
