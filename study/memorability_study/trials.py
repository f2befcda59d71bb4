"""Trial records, their CSV format, and the attention checks for sessions."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple, get_args

from memorability_core.export import add_bom_if_needed
from memorability_core.files.tables import (
    TableRow,
    create_data_error,
    format_csv,
    parse_table,
    unescape_formula,
)
from memorability_study.records import TrialRole

VERSION_GROUP_COLUMN = "version_group"  # The last CSV column, present only if the study has groups.
DropReason = Literal["vigilance", "false_alarms"]
_SESSION_CHOICES = {"1": 1, "2": 2}
_ROLE_CHOICES: dict[str, TrialRole] = {role: role for role in get_args(TrialRole)}
_BOOLEAN_CHOICES = {"0": False, "1": True, "false": False, "true": True}


class Trial(NamedTuple):
    """One presentation of a clip and the participant's response. The field names are the CSV columns."""

    participant: str
    session: int
    position: int
    video: str
    role: TrialRole
    repeat: bool
    pressed: bool

    @property
    def is_target_repeat(self) -> bool:
        """Whether this trial is the repeat of a target, and so contributes to the video's score."""
        return self.repeat and self.role == "target"


def compute_press_rate(trials: Iterable[Trial]) -> float | None:
    """Return the fraction of `trials` with a press, or None if `trials` is empty."""
    presses = [trial.pressed for trial in trials]
    return sum(presses) / len(presses) if presses else None


def compute_vigilance_rate(session: Sequence[Trial]) -> float | None:
    """Return the hit rate on the vigilance repeats in `session`, or None if there are none."""
    return compute_press_rate(trial for trial in session if trial.repeat and trial.role == "vigilance")


def compute_false_alarm_rate(session: Sequence[Trial]) -> float | None:
    """Return the press rate on the first presentations in `session`, or None if there are none."""
    return compute_press_rate(trial for trial in session if not trial.repeat)


@dataclass(frozen=True)
class AttentionChecks:
    """The minimum vigilance hit rate and maximum false alarm rate of a session. The defaults are MemCat's."""

    min_vigilance: float = 0.6
    max_false_alarms: float = 0.4

    def get_drop_reason(self, session: Sequence[Trial]) -> DropReason | None:
        """Return the first check that `session` fails, or None if it passes both."""
        vigilance_rate = compute_vigilance_rate(session)
        if vigilance_rate is not None and vigilance_rate < self.min_vigilance:
            return "vigilance"
        return "false_alarms" if (compute_false_alarm_rate(session) or 0) > self.max_false_alarms else None


DEFAULT_CHECKS = AttentionChecks()


def format_grouped_csv(
    header: Sequence[str], rows: Iterable[tuple[str, list[str | float | None]]], groups: Mapping[str, str]
) -> str:
    """Return spreadsheet-safe CSV text for `header` and `rows`, which are (video name, cells) pairs.

    If `groups` is not empty, append a column with each video's version group.
    """
    output_rows = ([*row, groups.get(video)] if groups else row for video, row in rows)
    return add_bom_if_needed(
        format_csv(chain([[*header, VERSION_GROUP_COLUMN] if groups else header], output_rows))
    )


def format_trials_csv(sessions: Iterable[Sequence[Trial]], groups: Mapping[str, str]) -> str:
    """Return the trials of `sessions` as CSV text, with a version group column if `groups` is not empty."""

    def format_cells(trial: Trial) -> list[str | float | None]:
        return [cell if isinstance(cell, str) else str(int(cell)) for cell in trial]

    return format_grouped_csv(
        Trial._fields,
        ((trial.video, format_cells(trial)) for session in sessions for trial in session),
        groups,
    )


def _parse_choice[T](row: TableRow, column: str, choices: Mapping[str, T]) -> T:
    """Return the value in `choices` for the cell of `row` in `column`, ignoring case and number format.

    Raise `MemorabilityError` if the cell matches no key of `choices`.
    """
    if (text := row.cells[column].casefold()) in choices:
        return choices[text]
    with suppress(ValueError):  # Data frame libraries can write 1 as 1.0.
        text = f"{float(text.replace(',', '.')):g}"
    if text not in choices:
        raise row.create_error(f"{column} is {row.cells[column]!r}, and must be one of {', '.join(choices)}.")
    return choices[text]


def _parse_trial(row: TableRow) -> Trial:
    """Return the trial in `row`. Raise `MemorabilityError` if a cell is empty or invalid."""
    if empty_columns := [column for column in Trial._fields if not row.cells[column]]:
        raise row.create_error(f"{empty_columns[0]} is empty. Fill it in, or remove the row.")
    if (position := row.parse_number(["position"])) is None or position % 1:
        raise row.create_error(f"position is {row.cells['position']!r}, and must be an integer.")
    return Trial(
        unescape_formula(row.cells["participant"]),
        _parse_choice(row, "session", _SESSION_CHOICES),
        int(position),
        unescape_formula(row.cells["video"]),
        _parse_choice(row, "role", _ROLE_CHOICES),
        _parse_choice(row, "repeat", _BOOLEAN_CHOICES),
        _parse_choice(row, "pressed", _BOOLEAN_CHOICES),
    )


def parse_trials(text: str, source_name: str) -> tuple[list[list[Trial]], dict[str, str]]:
    """Parse the CSV `text`, and return the trials of each session and the version group by video name.

    Duplicate rows count once. Raise `MemorabilityError`, citing `source_name`, if the header or a row is
    invalid, two rows conflict, or there are no rows.
    """
    columns = set(Trial._fields)
    rows = parse_table(text, source_name, lambda header: len(columns & header) > 3)
    if rows is None:
        raise create_data_error(source_name, f"no header found. It must have {', '.join(Trial._fields)}.")
    if not rows:
        raise create_data_error(source_name, "there are no trials yet.")
    if missing_columns := [column for column in Trial._fields if column not in rows[0].cells]:
        raise create_data_error(source_name, f"the header lacks {', '.join(missing_columns)}.")
    sessions: dict[tuple[str, int], dict[int, Trial]] = {}
    groups = {}
    for row in rows:
        trial = _parse_trial(row)
        if sessions.setdefault(trial[:2], {}).setdefault(trial.position, trial) != trial:
            raise row.create_error(
                f"an earlier row has the same participant, session ({trial.session}) and "
                f"position ({trial.position}), but different values."
            )
        if group := row.cells.get(VERSION_GROUP_COLUMN):
            groups[trial.video] = unescape_formula(group)
    return [list(session.values()) for session in sessions.values()], groups
