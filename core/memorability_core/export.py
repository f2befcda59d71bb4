"""Serialization of scores and timelines as CSV, JSON and MediaEval run files."""

import json
import re
from collections.abc import Iterable, Sequence

from memorability_core.files.tables import escape_formula, format_csv
from memorability_core.results import TARGETS, Failure, Result, Target, Window

_DETAIL_COLUMNS = [f"{target}_{name}" for target in TARGETS for name in ("low", "high", "percentile")]
_MODEL_COLUMNS = ["model", "model_id", *(f"{target}_margin" for target in TARGETS)]
CSV_COLUMNS = ["video", *TARGETS, *_DETAIL_COLUMNS, "warnings", "error_code", "error_message"]
_WINDOW_COLUMNS = ["video", "start_seconds", "end_seconds", "shot", *TARGETS, "note", *_MODEL_COLUMNS]
CsvCell = str | float | None


def _get_model_cells(outcome: Result | Failure) -> list[CsvCell]:
    """Return the values of `_MODEL_COLUMNS` for `outcome`."""
    if isinstance(outcome, Failure):
        return [None] * len(_MODEL_COLUMNS)
    return [outcome.model, outcome.model_id, *map(outcome.get_margin, TARGETS)]


def _build_csv_row(outcome: Result | Failure) -> list[CsvCell]:
    """Return the values of `CSV_COLUMNS` for `outcome`."""
    if isinstance(outcome, Failure):
        return [outcome.video, *[None] * (len(CSV_COLUMNS) - 3), outcome.error.code, outcome.error.message]
    row: list[CsvCell] = [outcome.video, outcome.short_term, outcome.long_term]
    for target in TARGETS:
        detail = outcome.detail.get(target)
        row += [*(detail.interval or (None, None)), detail.percentile] if detail else [None] * 3
    return [*row, " ".join(notice.code for notice in outcome.warnings), None, None]


def get_window_note(window: Window) -> str:
    """Return "blank" if `window` has no scores, "unfamiliar" if it is out of distribution, or else ""."""
    is_blank = all(getattr(window, target) is None for target in TARGETS)
    return "blank" if is_blank else "unfamiliar" if window.unfamiliar else ""


def format_timelines_csv(outcomes: Iterable[Result | Failure]) -> str:
    """Return CSV text with one row for each timeline window in `outcomes`."""
    rows = [
        [
            result.video,
            window.start_seconds,
            window.end_seconds,
            None if window.shot is None else str(window.shot),
            window.short_term,
            window.long_term,
            get_window_note(window),
            *_get_model_cells(result),
        ]
        for result in outcomes
        if isinstance(result, Result)
        for window in result.timeline or []
    ]
    return add_bom_if_needed(format_csv([_WINDOW_COLUMNS, *rows]))


def add_bom_if_needed(text: str) -> str:
    """Prefix non-ASCII `text` with a byte-order mark, which Excel needs to decode it as UTF-8."""
    return text if text.isascii() else f"\ufeff{text}"


def to_csv(outcomes: Iterable[Result | Failure], separator: str = ",") -> str:
    """Return `outcomes` as text delimited by `separator`, with the header `CSV_COLUMNS`."""
    return add_bom_if_needed(format_csv([CSV_COLUMNS, *map(_build_csv_row, outcomes)], separator))


def format_library_csv(captioned_outcomes: Iterable[tuple[Result | Failure, str | None]]) -> str:
    """Return the web library's (outcome, caption) pairs as CSV text. Each row names its own model."""
    rows = (
        [*_build_csv_row(outcome), *_get_model_cells(outcome), caption]
        for outcome, caption in captioned_outcomes
    )
    return add_bom_if_needed(format_csv([[*CSV_COLUMNS, *_MODEL_COLUMNS, "caption"], *rows]))


def to_json(outcomes: Iterable[Result | Failure]) -> str:
    return json.dumps([outcome.model_dump(mode="json") for outcome in outcomes], indent=1) + "\n"


def to_json_lines(outcomes: Iterable[Result | Failure]) -> str:
    return "".join(outcome.model_dump_json() + "\n" for outcome in outcomes)


def format_run_file_video_name(name: str) -> str:
    """Return the basename of the video `name`, as MediaEval run files list it.

    Many valid names start with a hyphen, so only a name that could call a spreadsheet function is escaped.
    """
    basename = re.split(r"[/\\]", name)[-1]
    return escape_formula(basename) if re.search(r"[(|!]", basename) else basename


def to_run_file(outcomes: Sequence[Result | Failure], target: Target) -> str:
    """Return a MediaEval run file of `video,score,confidence` rows for the results that have `target`.

    The confidence is 1 minus the width of the 80% interval, or 1 if there is no interval.
    """
    rows = []
    for outcome in outcomes:
        if isinstance(outcome, Result) and target in outcome.detail:
            low, high = outcome.detail[target].interval or (0, 0)
            rows.append((outcome.video, getattr(outcome, target), 1 - (high - low)))
    return format_csv(rows, escape=format_run_file_video_name).replace("\r\n", "\n")
