"""Human-readable console output of tables, results and errors."""

from collections.abc import Iterable, Sequence

import typer
from rich.console import Console
from rich.table import Table

from memorability_core.export import get_window_note
from memorability_core.progress_bar import replace_control_characters, stderr
from memorability_core.results import TARGETS, Failure, Result, Target, Window

stdout = Console(markup=False, highlight=False, emoji=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `header` to stdout, 400 columns wide if stdout is not a terminal."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(replace_control_characters, row))
    stdout.width = stdout.width if stdout.is_terminal else 400
    stdout.print(table)


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.4f}"


def _format_score_with_interval(result: Result, target: Target) -> str:
    detail = result.detail.get(target)
    interval = f" ({detail.interval[0]:.2f}-{detail.interval[1]:.2f})" if detail and detail.interval else ""
    return _format_score(getattr(result, target)) + interval


def _format_window_label(window: Window) -> str:
    label = f"  {window.start_seconds:.1f}-{window.end_seconds:.1f} s, {get_window_note(window)}"
    return label.removesuffix(", ")


def print_results(outcomes: Sequence[Result | Failure]) -> None:
    """Print a table of the scores and timeline windows in `outcomes`, then their errors and warnings."""
    rows = []
    for result in outcomes:
        if isinstance(result, Result):
            rows.append([result.video, *(_format_score_with_interval(result, target) for target in TARGETS)])
            rows += [
                [
                    _format_window_label(window),
                    _format_score(window.short_term),
                    _format_score(window.long_term),
                ]
                for window in result.timeline or []
            ]
    if rows:
        print_table(["video", "short-term (80% interval)", "long-term (80% interval)"], rows)
    print_errors_and_warnings(outcomes)


def print_errors_and_warnings(outcomes: Sequence[Result | Failure]) -> None:
    """Print the error or the warnings of each of `outcomes` to stderr."""
    for outcome in outcomes:
        severity, notices = (
            ("failed", [outcome.error]) if isinstance(outcome, Failure) else ("warning", outcome.warnings)
        )
        for notice in notices:
            stderr.print(
                replace_control_characters(f"{outcome.video}: {severity} ({notice.code}): {notice.message}")
            )


def exit_on_failure(outcomes: Sequence[Result | Failure]) -> None:
    """Exit with status 1 if any of `outcomes` is a `Failure`."""
    if any(isinstance(outcome, Failure) for outcome in outcomes):
        raise typer.Exit(1)
