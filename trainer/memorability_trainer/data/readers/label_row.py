"""The record for one row of a label file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from memorability_core.results import Target


@dataclass(frozen=True)
class LabelRow:
    """The labels, captions and candidate files of one video, before feature extraction."""

    name: str
    labels: Mapping[Target, float]
    captions: tuple[str, ...] = ()
    video_paths: tuple[Path, ...] = ()  # The files that match `name`. A usable video has exactly one.
    viewer_counts: Mapping[Target, float] = field(default_factory=dict)
    label_file: str = ""
    line_number: int | None = None
    cells: Mapping[str, str] = field(default_factory=dict)  # The complete row of the label file, by column.
    concept: str = ""  # The depicted concept, if the caption is generated from it.
    imputed_targets: frozenset[Target] = frozenset()  # The targets whose labels are imputed from `concept`.


def find_out_of_range_row(rows: Iterable[LabelRow], target: Target) -> LabelRow | None:
    """Return the first of `rows` whose `target` label is outside [0, 1], or None if there is none."""
    return next((row for row in rows if not 0 <= row.labels.get(target, 0) <= 1), None)
