"""Collection of a study's target and filler clips from local paths, and parsing of the groups file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from memorability_core.files.captions import NAME_COLUMNS
from memorability_core.files.inputs import LocalInput, collect_inputs
from memorability_core.files.name_matching import NameIndex
from memorability_core.files.tables import (
    MISSING_VALUE_MARKERS,
    create_data_error,
    parse_table,
    read_text,
    unescape_formula,
)
from memorability_study.trials import VERSION_GROUP_COLUMN

_GROUP_COLUMNS = ("group", VERSION_GROUP_COLUMN)


@dataclass(frozen=True)
class ClipCollection:
    """The local input files of a study. `groups` maps clip names to version group names."""

    targets: list[LocalInput]
    fillers: list[LocalInput]
    groups: dict[str, str]

    @property
    def inputs(self) -> list[LocalInput]:
        return [*self.targets, *self.fillers]

    def count_groups(self) -> int:
        """Return the number of distinct groups, counting each ungrouped clip as one group."""
        return len(self.inputs) - len(self.groups) + len(set(self.groups.values()))


def read_groups(path: Path, target_names: Sequence[str], filler_names: Sequence[str]) -> dict[str, str]:
    """Read the table at `path`, and return the group name of each listed clip, keyed by clip name.

    Group names are case-insensitive and keep their first spelling. Clips are looked up in `target_names`,
    then in `filler_names`. Raise `MemorabilityError` if a row is invalid or no group has two clips.
    """

    def is_header(header: set[str]) -> bool:
        return bool(header & {*NAME_COLUMNS} and header & {*_GROUP_COLUMNS})

    if (rows := parse_table(read_text(path), path.name, is_header)) is None:
        raise create_data_error(path.name, "no header found. It must have `video` and `group`.")
    target_name_index, filler_name_index = NameIndex(target_names), NameIndex(filler_names)
    canonical_names: dict[str, str] = {}
    groups: dict[str, str] = {}
    for row in rows:
        name = unescape_formula(row.get_cell(NAME_COLUMNS))
        group = unescape_formula(row.get_cell(_GROUP_COLUMNS))
        if group.casefold() in MISSING_VALUE_MARKERS:
            continue
        if len(group) > 200:
            raise row.create_error(f"the group name has {len(group)} characters, and the limit is 200.")
        matches = target_name_index.find_matches(name) or filler_name_index.find_matches(name)
        if not matches:
            raise row.create_error(f"{name!r} matches no clip.")
        if len(matches) > 1:
            raise row.create_error(f"{name!r} is ambiguous: it matches {matches[0]!r} and {matches[1]!r}.")
        group = canonical_names.setdefault(group.casefold(), group)
        if groups.setdefault(matches[0], group) != group:
            raise row.create_error(f"{name!r} is already in the group {groups[matches[0]]!r}.")
    if len(canonical_names) == len(groups):
        raise create_data_error(
            path.name, "no two clips share a group. Assign all versions of a video to one group."
        )
    return groups


def _normalize_path(path: Path) -> Path:
    """Return `path` as a normalized absolute path. A symlink is not resolved, so its own location counts."""
    return Path(os.path.normpath(path.absolute()))


def collect_clips(
    target_paths: Sequence[Path], filler_paths: Sequence[Path], groups_file: Path | None
) -> ClipCollection:
    """Return the clips under `target_paths` and `filler_paths`, with the groups from `groups_file`, if any.

    If the directories are nested, the innermost one determines a file's role. Filler names get the prefix
    `fillers/`.
    """
    is_target_by_path = {
        _normalize_path(path): is_target
        for paths, is_target in ((filler_paths, False), (target_paths, True))
        for path in paths
    }

    def is_target(local_input: LocalInput) -> bool:
        path = _normalize_path(local_input.path or Path())
        return next(
            is_target_by_path[ancestor] for ancestor in (path, *path.parents) if ancestor in is_target_by_path
        )

    target_inputs = [local_input for local_input in collect_inputs(target_paths) if is_target(local_input)]
    filler_inputs = [
        replace(local_input, name=f"fillers/{local_input.name}")
        for local_input in (collect_inputs(filler_paths) if filler_paths else [])
        if not is_target(local_input)
    ]
    name_lists = ([local_input.name for local_input in inputs] for inputs in (target_inputs, filler_inputs))
    return ClipCollection(
        target_inputs, filler_inputs, read_groups(groups_file, *name_lists) if groups_file else {}
    )
