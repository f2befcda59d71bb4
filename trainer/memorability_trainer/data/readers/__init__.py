"""Readers for labeled datasets."""

from pathlib import Path

from memorability_core.errors import format_name_list
from memorability_core.files.tables import create_data_error
from memorability_core.progress_bar import stderr
from memorability_trainer.data.readers.bold_moments import read_bold_moments
from memorability_trainer.data.readers.directory import read_dataset_directory
from memorability_trainer.data.readers.label_row import LabelRow

__all__ = ["LabelRow", "read_dataset"]


def read_dataset(path: Path, keep_unlabeled: bool = False) -> list[LabelRow]:
    """Return the label rows at `path`: a dataset directory, or one label file within it.

    Rows without labels are reported and dropped, unless `keep_unlabeled` is true.
    """
    if not path.exists():
        raise create_data_error(str(path), "there is no such file or directory.")
    annotations_path = path / "annotations.json" if path.is_dir() else path
    if annotations_path.suffix.lower() == ".json" and annotations_path.exists():
        return read_bold_moments(annotations_path)
    rows = read_dataset_directory(path)
    if not keep_unlabeled and (unlabeled_names := [row.name for row in rows if not row.labels]):
        stderr.print(f"Left out, with no score: {format_name_list(unlabeled_names)}")
    return [row for row in rows if row.labels or keep_unlabeled]
