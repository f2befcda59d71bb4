"""Reads memorability labels of concepts, such as "kettle", and links images to the concept they depict."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from memorability_core.files.tables import (
    MISSING_VALUE_MARKERS,
    create_data_error,
    normalize_column_name,
    parse_table,
    read_text,
)
from memorability_core.results import Target
from memorability_trainer.data.readers.label_row import LabelRow
from memorability_trainer.recipes.errors import format_unknown_name

_CONCEPT_COLUMNS = ("concept", "subcategory")
_SCORE_COLUMNS: dict[Target, tuple[str, ...]] = {
    "short_term": ("short_term", "memorability", "hit_rate"),
    "long_term": ("long_term",),
}


def _assign_concept(row: LabelRow, concept: str) -> LabelRow:
    """Return `row` with the normalized `concept`, and with a caption generated from it."""
    # The THINGS dataset appends a number to distinguish word senses: bat1, bat2.
    normalized_concept = " ".join(re.sub(r"\d+$", "", concept).replace("_", " ").casefold().split())
    return replace(row, concept=normalized_concept, captions=(f"a photo of {normalized_concept}",))


def _is_concept_header(header: set[str]) -> bool:
    return bool(header & {*_CONCEPT_COLUMNS}) and any(
        header & {*columns} for columns in _SCORE_COLUMNS.values()
    )


def read_concepts(path: Path) -> list[LabelRow]:
    """Return a label row with a generated caption for each labeled concept in the table at `path`."""
    if (rows := parse_table(read_text(path), path.name, _is_concept_header)) is None:
        raise create_data_error(
            path.name, "expected the columns `concept` and `memorability` or `long_term`."
        )
    concept_rows = []
    for row in rows:
        if labels := {
            target: score
            for target, columns in _SCORE_COLUMNS.items()
            if (score := row.parse_number(columns)) is not None
        }:
            concept = row.get_cell(_CONCEPT_COLUMNS)
            if not (concept and all(0 <= score <= 1 for score in labels.values())):
                raise row.create_error("expected a concept and a score between 0 and 1.")
            concept_rows.append(_assign_concept(LabelRow(concept, labels), concept))
    return concept_rows


def add_concept_captions(rows: Sequence[LabelRow], column: str, label_path: Path) -> list[LabelRow]:
    """Return `rows`, with a caption generated from the concept in `column` for each row that has no caption.

    Raise `invalid_data`, naming `label_path`, if `column` does not exist.
    """
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    if (column := normalize_column_name(column)) not in columns:
        raise create_data_error(str(label_path), format_unknown_name("column", column, columns))
    return [
        row
        if row.captions or row.cells.get(column, "").casefold() in MISSING_VALUE_MARKERS
        else _assign_concept(row, row.cells[column])
        for row in rows
    ]


def impute_concept_labels(rows: Sequence[LabelRow], concept_rows: Sequence[LabelRow]) -> list[LabelRow]:
    """Return `rows`, with each missing label imputed from the row's concept in `concept_rows`."""
    labels_by_concept = {concept_row.concept: concept_row.labels for concept_row in concept_rows}

    def impute_labels(row: LabelRow, concept_labels: Mapping[Target, float]) -> LabelRow:
        return replace(
            row,
            labels={**concept_labels, **row.labels},
            imputed_targets=frozenset(concept_labels.keys() - row.labels),
        )

    return [impute_labels(row, labels_by_concept.get(row.concept, {})) for row in rows]
