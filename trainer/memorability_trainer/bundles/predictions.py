"""Writes and reads a bundle's predictions.csv, which contains each training video's out-of-fold scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from memorability_core.bundles import PREDICTIONS_FILENAME, BundleFiles
from memorability_core.export import add_bom_if_needed
from memorability_core.files.tables import TableRow, format_csv, parse_table, read_text
from memorability_core.results import TARGETS, Target


@dataclass(frozen=True)
class OutOfFoldScore:
    """One row of predictions.csv. The field names are the column names."""

    video: str
    fold: int  # One-based.
    short_term: float | None
    long_term: float | None
    set: str


def render_predictions(scores: Sequence[OutOfFoldScore]) -> str:
    """Return `scores` as CSV text. The last column, `set`, is omitted unless there are multiple datasets."""
    column_count = len(fields(OutOfFoldScore)) - (len({score.set for score in scores}) < 2)
    rows = [[column.name for column in fields(OutOfFoldScore)], *map(astuple, scores)]
    return add_bom_if_needed(format_csv([[row[0], str(row[1]), *row[2:column_count]] for row in rows]))


def _read_prediction_rows(path: Path) -> list[TableRow]:
    """Return the rows of the CSV file at `path`, or an empty list if it is missing or has other columns."""
    text = read_text(path) if path.is_file() else ""
    return parse_table(text, str(path), lambda header: {"video", "fold", *TARGETS} <= header) or []


def is_predictions_file(path: Path) -> bool:
    """Return whether `path` contains out-of-fold scores, rather than a user's output with the same name."""
    return bool(_read_prediction_rows(path))


def read_predictions(bundle_files: BundleFiles) -> dict[tuple[str, Target], float]:
    """Return the out-of-fold scores in `bundle_files`, keyed by video name (as in the file) and target.

    Names that occur in more than one dataset are ambiguous, and are omitted.
    """
    rows = (
        _read_prediction_rows(bundle_files.directory / PREDICTIONS_FILENAME) if bundle_files.directory else []
    )
    name_counts = Counter(row.cells["video"] for row in rows)
    return {
        (row.cells["video"], target): score
        for row in rows
        for target in TARGETS
        if name_counts[row.cells["video"]] == 1 and (score := row.parse_number([target])) is not None
    }
