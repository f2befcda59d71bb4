"""Resolves a recipe against a data directory: its datasets, feature versions and base bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from memorability_core.bundles import BundleFiles
from memorability_core.feature_specs import (
    ORGANIZER_FEATURE_VERSION,
    USER_FEATURE_VERSION,
    FeatureSpec,
    is_backbone,
)
from memorability_core.files.feature_file import find_feature_file
from memorability_core.files.tables import create_data_error
from memorability_scorer.bundle import Bundle, load_bundle
from memorability_scorer.sources import WORDS_FEATURE_NAME
from memorability_trainer.data.label_scaling import ScaleSets, select_scale_sets
from memorability_trainer.data.loading import LabeledDataset
from memorability_trainer.data.readers import LabelRow, read_dataset
from memorability_trainer.data.readers.concepts import (
    add_concept_captions,
    impute_concept_labels,
    read_concepts,
)
from memorability_trainer.data.readers.directory import get_dataset_directory
from memorability_trainer.data.readers.organizer_features import ORGANIZER_FEATURE_DIMENSIONS
from memorability_trainer.data.unlabeled import UnlabeledData
from memorability_trainer.recipes.errors import create_recipe_error, format_unknown_name
from memorability_trainer.recipes.schema import Recipe, SetRecipe, list_feature_names
from memorability_worker.extractors import get_latest_revision, list_extractor_names, load_extractor_class
from memorability_worker.extractors.cache import ExtractorCache


@dataclass(frozen=True)
class TrainingPlan:
    """A recipe with its datasets, feature specs and base bundle (the recipe's `start`) resolved."""

    recipe: Recipe
    datasets: list[LabeledDataset]
    scale_sets: ScaleSets
    specs: Mapping[str, FeatureSpec]  # The features of the heads and of the base bundle, by name.
    base_bundle: Bundle | None
    extractors: ExtractorCache
    unlabeled_data: UnlabeledData = field(default_factory=UnlabeledData)

    def is_averaged(self, feature: str) -> bool:
        """Return whether any dataset provides `feature` only as the mean row that `extract` exports."""
        spec = self.specs.get(feature)
        return bool(
            spec
            and spec.version != USER_FEATURE_VERSION
            and any(dataset.should_use_feature_file(spec) for dataset in self.datasets)
        )


def _get_spec_from_feature_file(name: str, dataset: LabeledDataset) -> FeatureSpec | None:
    """Return the spec of the feature `name` if the feature file of `dataset` supplies it, otherwise None."""
    if not dataset.feature_file or name not in dataset.feature_file.feature_names:
        return None
    spec = FeatureSpec(version=dataset.feature_file.get_version(name), name=name)
    if spec.version != USER_FEATURE_VERSION and name in list_extractor_names():
        spec = spec.model_copy(
            update={"modality": load_extractor_class(name, get_latest_revision(name)).modality}
        )
    return spec if dataset.should_use_feature_file(spec) else None


def _resolve_feature_spec(
    name: str, recipe: Recipe, datasets: Sequence[LabeledDataset], extractors: ExtractorCache
) -> FeatureSpec:
    """Return the spec of the feature `name`, from the feature files of `datasets` or else from its extractor.

    Raise `MemorabilityError` if the files have conflicting versions, or if `name` is unknown.
    """
    file_specs = {spec for dataset in datasets if (spec := _get_spec_from_feature_file(name, dataset))}
    if len(file_specs) > 1:
        raise create_data_error(
            name, "the sets' feature files contain different versions of this feature. Export them again."
        )
    if file_specs:
        return file_specs.pop()
    file_feature_names = [
        feature
        for dataset in datasets
        if dataset.feature_file
        for feature in dataset.feature_file.feature_names
    ]
    if not is_backbone(name) and name not in (
        valid_names := [*file_feature_names, *list_extractor_names(), WORDS_FEATURE_NAME]
    ):
        raise create_recipe_error(
            f"In the recipe, {format_unknown_name('feature', name, dict.fromkeys(valid_names))} "
            "A feature is an extractor, an array in the data's features.npz, "
            "or a backbone such as timm/resnet50.a1_in1k."
        )
    revision = recipe.get_revision(name)
    return extractors.get_by_name(f"{name}@{revision}" if revision else name).spec


def _read_label_rows(set_recipe: SetRecipe, recipe: Recipe, data_path: Path) -> list[LabelRow]:
    rows = (read_concepts if set_recipe.concepts else read_dataset)(path := data_path / set_recipe.path)
    if set_recipe.concept_column:
        rows = add_concept_captions(rows, set_recipe.concept_column, path)
    if set_recipe.concept_labels:
        rows = impute_concept_labels(
            rows, read_concepts(data_path / recipe.sets[set_recipe.concept_labels].path)
        )
    return rows


def create_training_plan(
    recipe: Recipe, data_path: Path, extractors: ExtractorCache, use_organizer_features: bool
) -> TrainingPlan:
    """Read the labels of `recipe` under `data_path`, and resolve its feature specs and base bundle.

    Raise `invalid_recipe` if a feature conflicts with the base bundle's or does not support `damp_packaging`.
    """
    base_bundle = load_bundle(BundleFiles.from_name_or_path(recipe.start)) if recipe.start else None
    datasets = []
    for name, set_recipe in recipe.sets.items():
        path, rows = data_path / set_recipe.path, _read_label_rows(set_recipe, recipe, data_path)
        feature_file = (
            None
            if set_recipe.concepts
            else find_feature_file(get_dataset_directory(path), get_dataset_directory(data_path))
        )
        datasets.append(LabeledDataset(name, path, rows, feature_file))
    scale_sets = select_scale_sets(recipe, {dataset.name: dataset.rows for dataset in datasets})
    specs = {
        name: FeatureSpec(name=name, version=ORGANIZER_FEATURE_VERSION)
        if use_organizer_features and name in ORGANIZER_FEATURE_DIMENSIONS
        else _resolve_feature_spec(name, recipe, datasets, extractors)
        for name in [
            *list_feature_names(recipe.heads),
            *(head.bridge for head in recipe.heads if head.bridge),
        ]
    }
    for spec in base_bundle.manifest.features if base_bundle else []:
        if specs.setdefault(spec.name, spec) != spec:
            raise create_recipe_error(
                f"The starting bundle uses {spec.name} version {spec.version}, but the recipe uses version "
                f"{specs[spec.name].version}. Rename your feature, or use the same weights."
            )
    for head in recipe.heads:
        damped_features = (
            [] if head.bridge else [source.feature for source in head.inputs if source.damp_packaging]
        )
        if any(name == WORDS_FEATURE_NAME or specs[name].modality == "caption" for name in damped_features):
            raise create_recipe_error(
                f'In the head "{head.name}", `damp_packaging` requires a video feature or a `bridge`.'
            )
    return TrainingPlan(recipe, datasets, scale_sets, specs, base_bundle, extractors)
