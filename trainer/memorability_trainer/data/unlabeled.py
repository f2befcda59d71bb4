"""Loads unlabeled inputs, which define the reference quantiles and the feature shifts of augmentation."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from memorability_core.array_type import Array
from memorability_core.bundles import BundleFiles
from memorability_core.feature_specs import FeatureSpec
from memorability_core.files.input_file import InputFile
from memorability_core.files.inputs import LocalInput, collect_inputs
from memorability_core.files.tables import create_data_error
from memorability_core.progress_bar import show_progress_bar
from memorability_core.results import Failure
from memorability_scorer.screening import is_blank
from memorability_scorer.sources import FeatureSource, InputFeatures, gather_rows
from memorability_trainer.data.augmentation import augment_image
from memorability_worker.local import LocalWorker
from memorability_worker.media.decoding.images import open_image

MIN_UNLABELED_COUNT = 20
MAX_AUGMENTED_COUNT = 1000


@dataclass(frozen=True)
class UnlabeledData:
    """The features of the unlabeled inputs, and of pairs of original and augmented images."""

    inputs: list[InputFeatures] = field(default_factory=list)
    # The source image of each item in `augmented`.
    originals: list[InputFeatures] = field(default_factory=list)
    augmented: list[InputFeatures] = field(default_factory=list)

    def compute_augmentation_shifts(self, source: FeatureSource) -> Array:
        """Return the `source` row of each augmented image minus the row of its original."""
        (original_rows,), (augmented_rows,) = (
            gather_rows([source], inputs, False)[0] for inputs in (self.originals, self.augmented)
        )
        return augmented_rows - original_rows


def load_unlabeled_data(
    directory: Path,
    specs: list[FeatureSpec],
    worker: LocalWorker,
    bundle_files: BundleFiles | None,
    with_augmentation: bool,
) -> UnlabeledData:
    """Extract the features in `specs` from the non-blank inputs in `directory`.

    If `with_augmentation` is true, also extract them from augmented copies of the images. Raise
    `invalid_data` if an extraction fails, or if there are fewer than `MIN_UNLABELED_COUNT` inputs or images.
    """

    def extract_features(inputs: Sequence[LocalInput]) -> list[InputFeatures]:
        extracted_features = []
        with show_progress_bar("Extracting unlabelled pictures", len(inputs)) as update_progress:
            for outcome in worker.extract_inputs(inputs, specs, bundle_files):
                if isinstance(outcome, Failure):
                    raise create_data_error(str(directory / outcome.video), outcome.error.message)
                extracted_features.append(InputFeatures(outcome.features))
                update_progress(1)
        return extracted_features

    local_inputs = collect_inputs([directory])
    features_by_path = {
        local_input.path: input_features
        for local_input, input_features in zip(local_inputs, extract_features(local_inputs), strict=True)
        if local_input.path and not is_blank(input_features)
    }
    if len(features_by_path) < MIN_UNLABELED_COUNT:
        raise create_data_error(
            str(directory),
            f"`unlabelled` requires at least {MIN_UNLABELED_COUNT} non-blank inputs; "
            f"found {len(features_by_path)}.",
        )
    if not with_augmentation:
        return UnlabeledData([*features_by_path.values()])
    with tempfile.TemporaryDirectory() as temporary_directory:
        augmented_inputs: dict[Path, LocalInput] = {}
        for index, path in enumerate([*features_by_path][:MAX_AUGMENTED_COUNT]):
            with InputFile(path) as input_file:
                image = open_image(worker.pipeline.decoders.create_media_file(input_file))
            if isinstance(image, Image.Image):
                augmented_path = Path(temporary_directory, f"{index}.png")
                augmented_inputs[path] = LocalInput(path.name, augmented_path)
                augment_image(image, index).save(augmented_path, compress_level=1)
        if len(augmented_inputs) < MIN_UNLABELED_COUNT:
            raise create_data_error(
                str(directory),
                f"`damp_packaging` requires at least {MIN_UNLABELED_COUNT} still images, not videos; "
                f"found {len(augmented_inputs)}.",
            )
        return UnlabeledData(
            [*features_by_path.values()],
            [features_by_path[path] for path in augmented_inputs],
            extract_features([*augmented_inputs.values()]),
        )
