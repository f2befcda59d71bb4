"""Loads or extracts the features of a labeled dataset, and reports the rows that are excluded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from memorability_core.bundles import BundleFiles
from memorability_core.errors import format_name_list
from memorability_core.feature_specs import ORGANIZER_FEATURE_VERSION, USER_FEATURE_VERSION, FeatureSpec
from memorability_core.features import Features
from memorability_core.files.captions import join_captions
from memorability_core.files.feature_file import FeatureFile, create_missing_feature_error
from memorability_core.files.inputs import LocalInput
from memorability_core.progress_bar import show_progress_bar, stderr
from memorability_core.results import Failure
from memorability_scorer.screening import BLANK_VIDEO_WARNING, is_blank
from memorability_scorer.sources import InputFeatures
from memorability_trainer.data.deduplication import hash_supplied_features
from memorability_trainer.data.examples import Example
from memorability_trainer.data.readers import LabelRow
from memorability_trainer.data.readers.organizer_features import read_organizer_features
from memorability_worker.local import LocalWorker


@dataclass(frozen=True)
class LabeledDataset:
    """The label rows of one dataset, and its file of precomputed features, if any."""

    name: str
    path: Path
    rows: list[LabelRow]
    feature_file: FeatureFile | None

    def should_use_feature_file(self, spec: FeatureSpec) -> bool:
        """Return whether the feature `spec` is read from `feature_file` rather than extracted."""
        can_extract = any(row.video_paths if spec.modality == "video" else row.captions for row in self.rows)
        return bool(self.feature_file and self.feature_file.can_supply_feature(spec, can_extract))

    def read_supplied_features(
        self, specs: Sequence[FeatureSpec]
    ) -> dict[FeatureSpec, list[Features | None]]:
        """Return the precomputed features of each row, for those `specs` that are read from files.

        A row without the feature has None. Raise `MemorabilityError` if a user-defined feature is not in
        `feature_file`.
        """
        names, features_by_spec = [row.name for row in self.rows], {}
        for spec in specs:
            if spec.version == ORGANIZER_FEATURE_VERSION:
                features_by_spec[spec] = read_organizer_features(self.path, spec.name, names)
            elif self.feature_file and self.should_use_feature_file(spec):
                features_by_spec[spec] = self.feature_file.read_feature(spec.name, names)
            elif spec.version == USER_FEATURE_VERSION:
                raise create_missing_feature_error(spec.name, self.path)
        return features_by_spec


def _prepare_inputs(
    dataset: LabeledDataset, specs: Sequence[FeatureSpec], reads_words: bool
) -> list[LocalInput | str]:
    """Return, for each row of `dataset`, the input to extract from, or the reason to exclude the row."""
    supplied_features = dataset.read_supplied_features(specs)
    extracted_modalities = {spec.modality for spec in specs if spec not in supplied_features}
    reads_video = "video" in extracted_modalities
    reads_caption = reads_words or "caption" in extracted_modalities
    needs_video = reads_video and any(row.video_paths for row in dataset.rows)

    def prepare_input(row: LabelRow, features: Mapping[FeatureSpec, Features | None]) -> LocalInput | str:
        if reads_video and len(row.video_paths) > 1:
            return "more than one file has its name"
        if needs_video and not row.video_paths:
            return "no video file"
        for spec, feature in features.items():
            if not feature and spec.modality == "video":
                return (
                    "no organisers' feature file"
                    if spec.version == ORGANIZER_FEATURE_VERSION
                    else f"no row of {spec.name}"
                )
        path = row.video_paths[0] if needs_video else None
        caption = join_captions(row.captions) if reads_caption else ""
        if not (path or caption or any(features.values())):
            return "no caption" if reads_caption or not reads_video else "no video file"
        return LocalInput(
            row.name, path, caption or None, {spec.name: feature for spec, feature in features.items()}
        )

    return [
        prepare_input(row, {spec: rows[row_index] for spec, rows in supplied_features.items()})
        for row_index, row in enumerate(dataset.rows)
    ]


def load_examples(
    dataset: LabeledDataset,
    specs: list[FeatureSpec],
    reads_words: bool,
    worker: LocalWorker,
    bundle_files: BundleFiles | None = None,
) -> tuple[list[Example], list[str]]:
    """Return the examples of `dataset` with the features in `specs`, and "name: reason" per excluded row.

    `bundle_files` provides the fine-tuned networks, if any.
    """
    names_by_reason: dict[str, list[str]] = {}
    usable_rows, examples = [], []
    for row, local_input in zip(dataset.rows, _prepare_inputs(dataset, specs, reads_words), strict=True):
        if isinstance(local_input, str):
            names_by_reason.setdefault(local_input, []).append(row.name)
        else:
            usable_rows.append((row, local_input))
    inputs = [local_input for _, local_input in usable_rows]
    outcomes = worker.extract_inputs(inputs, specs, bundle_files)
    hashes = hash_supplied_features(inputs, specs)
    with show_progress_bar("Extracting features", len(usable_rows)) as update_progress:
        for (row, local_input), outcome, feature_hashes in zip(usable_rows, outcomes, hashes, strict=True):
            update_progress(1)
            if isinstance(outcome, Failure):
                names_by_reason.setdefault(outcome.error.code, []).append(row.name)
                continue
            input_features = InputFeatures(outcome.features, tuple((local_input.caption or "").splitlines()))
            if is_blank(input_features):
                names_by_reason.setdefault(BLANK_VIDEO_WARNING.code, []).append(row.name)
                continue
            file_hashes = [outcome.sha256] if outcome.sha256 else []
            examples.append(Example(dataset.name, row, input_features, (*file_hashes, *feature_hashes)))
    for reason, names in names_by_reason.items():
        stderr.print(
            f"Left out {len(names)} of {len(dataset.rows)} labels ({reason}): {format_name_list(names, 50)}"
        )
    return examples, [f"{name}: {reason}" for reason, names in names_by_reason.items() for name in names]
