"""The training pipeline: builds a bundle from a recipe and a data directory, and saves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from memorability_core.bundles import MODEL_CARD_FILENAME, PREDICTIONS_FILENAME, AnyPath, get_network_filename
from memorability_core.errors import format_name_list
from memorability_core.files.tables import create_data_error
from memorability_core.progress_bar import stderr
from memorability_core.results import TARGETS, format_target
from memorability_scorer.bundle import Manifest
from memorability_scorer.metrics import Metric, SpearmanDifference
from memorability_scorer.sources import WORDS_FEATURE_NAME
from memorability_trainer.bundles.model_card import render_model_card
from memorability_trainer.bundles.predictions import OutOfFoldScore, render_predictions
from memorability_trainer.bundles.writer import save_bundle, validate_output_directory
from memorability_trainer.data.deduplication import (
    compute_training_fingerprints,
    group_by_concept,
    group_duplicates,
)
from memorability_trainer.data.examples import Example, count_labeled_groups
from memorability_trainer.data.loading import load_examples
from memorability_trainer.data.unlabeled import UnlabeledData, load_unlabeled_data
from memorability_trainer.heads import parse_head_options
from memorability_trainer.recipes.loader import read_recipe
from memorability_trainer.recipes.schema import HeadRecipe, Recipe, has_words_input, list_feature_names
from memorability_trainer.training import stacking
from memorability_trainer.training.cross_validation import MIN_LABEL_COUNT, cross_validate_and_refit
from memorability_trainer.training.cv_metrics import (
    collect_out_of_fold_scores,
    compute_cross_validation_metrics,
    fit_references,
)
from memorability_trainer.training.heads import select_usable_examples
from memorability_trainer.training.out_of_distribution import (
    create_caption_matcher,
    fit_out_of_distribution_detector,
)
from memorability_trainer.training.plan import TrainingPlan, create_training_plan
from memorability_worker.local import LocalWorker


@dataclass(frozen=True)
class Training:
    """The result of `memorability.train`: a saved bundle and its cross-validation results.

    It implements `os.PathLike`, so it is accepted wherever a bundle path is.

    Attributes
    ----------
    path : Path
        The bundle directory.
    metrics : list of Metric
        Cross-validated metrics for each dataset, target and system (a fusion or a head).
    gains : list of SpearmanDifference
        Paired differences in Spearman's ρ from the `start` bundle. Empty if the recipe has no `start`.
    left_out : list of str
        A "name: reason" entry for each label row that was excluded from training.
    predictions : list of OutOfFoldScore
        The out-of-fold scores of each validated video, as saved in predictions.csv.
    card : str
        The model card, in Markdown.
    """

    path: Path
    metrics: list[Metric]
    gains: list[SpearmanDifference]
    left_out: list[str]
    predictions: list[OutOfFoldScore] = field(repr=False)
    card: str = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_markdown_(self) -> str:
        return self.card


def load_recipe(recipe: AnyPath | Mapping[str, Any], **overrides: object) -> Recipe:
    """Read and validate `recipe`: a shipped recipe's name, a TOML path, or a mapping with the same keys.

    Each value in `overrides` that is not None replaces the recipe key of the same name.
    """
    parsed_recipe, recipe_name = read_recipe(recipe, **overrides)
    for head in parsed_recipe.heads:
        parse_head_options(head, recipe_name)
    return parsed_recipe


def _load_training_examples(plan: TrainingPlan, worker: LocalWorker) -> tuple[list[Example], list[str]]:
    """Return the grouped examples of all datasets in `plan`, and a message for each excluded label row."""
    base_bundle, examples, left_out = plan.base_bundle, [], []
    for dataset in plan.datasets:
        # The fusion is fitted on captions generated from concepts, so every head must score them.
        needs_all_heads = plan.recipe.sets[dataset.name].concept_column
        heads = [head for head in plan.recipe.heads if needs_all_heads or head.uses_dataset(dataset.name)]
        specs = [
            *(plan.specs[name] for name in list_feature_names(heads)),
            *(base_bundle.manifest.features if base_bundle else []),
        ]
        needs_words = has_words_input(heads) or bool(base_bundle and base_bundle.manifest.reads_words)
        dataset_examples, reasons = load_examples(
            dataset, [*dict.fromkeys(specs)], needs_words, worker, base_bundle.files if base_bundle else None
        )
        examples += (
            [replace(example, may_hold_out=False) for example in dataset_examples]
            if plan.recipe.sets[dataset.name].concepts
            else dataset_examples
        )
        left_out += reasons if len(plan.datasets) == 1 else [f"{dataset.name}/{reason}" for reason in reasons]
    examples = group_duplicates(examples)
    if duplicate_names := [example.row.name for example in examples if example.group != example.key]:
        stderr.print(
            f"{len(duplicate_names)} inputs look like copies or versions, and share folds: "
            f"{format_name_list(duplicate_names)}"
        )
    return group_by_concept(examples), left_out


def _load_unlabeled_data(plan: TrainingPlan, data_path: Path, worker: LocalWorker) -> UnlabeledData:
    if not (unlabeled_recipe := plan.recipe.unlabelled):
        return UnlabeledData()
    specs = [spec for spec in plan.specs.values() if spec.modality == "video"]
    bundle_files = plan.base_bundle.files if plan.base_bundle else None
    return load_unlabeled_data(
        data_path / unlabeled_recipe.path, specs, worker, bundle_files, plan.recipe.needs_augmentation
    )


def _validate_label_counts(examples: Sequence[Example], requirement: str, data_path: Path) -> None:
    """Raise `invalid_data` if `examples` have no labels, or fewer than `MIN_LABEL_COUNT` for a target.

    A target with no labels is allowed, and duplicates count once. `requirement` starts the message if no
    target has enough labels.
    """
    label_counts = {target: count_labeled_groups(examples, target) for target in TARGETS}
    if max(label_counts.values()) < MIN_LABEL_COUNT:
        raise create_data_error(
            str(data_path), f"{requirement}; found {max(label_counts.values())}, counting duplicates once."
        )
    if scarce_targets := [target for target, count in label_counts.items() if 0 < count < MIN_LABEL_COUNT]:
        raise create_data_error(
            str(data_path),
            f"found only {label_counts[scarce_targets[0]]} {scarce_targets[0]} labels. "
            f"Provide at least {MIN_LABEL_COUNT}, or none.",
        )


def _select_trainable_heads(
    plan: TrainingPlan, examples: Sequence[Example], data_path: Path
) -> list[HeadRecipe]:
    """Return the heads of `plan.recipe`, omitting optional heads that have too few labeled `examples`.

    Raise `invalid_data` if a dataset or a required head has too few labels, if one of several datasets has
    constant labels, or if the remaining heads are insufficient for the recipe.
    """
    for dataset in plan.datasets if len(plan.datasets) > 1 else []:
        dataset_examples = [example for example in examples if example.set_name == dataset.name]
        _validate_label_counts(
            dataset_examples, f"the set {dataset.name} needs {MIN_LABEL_COUNT} usable labels", dataset.path
        )
        for target in TARGETS:
            labels = {example.row.labels.get(target) for example in dataset_examples} - {None}
            if len(labels) == 1:
                raise create_data_error(
                    str(dataset.path), f"its {target} labels are all the same, so they cannot be rescaled."
                )
    heads = []
    for head in plan.recipe.heads:
        usable_examples = select_usable_examples(head, examples)
        feature_names = dict.fromkeys(source.feature for source in head.inputs)
        required_inputs = " and ".join(
            "captions" if name == WORDS_FEATURE_NAME else f"{name} features" for name in feature_names
        )
        if head.optional and all(
            count_labeled_groups(usable_examples, target) < MIN_LABEL_COUNT for target in TARGETS
        ):
            stderr.print(f"Leaving out the head {head.name}: too few labels come with {required_inputs}.")
        else:
            _validate_label_counts(
                usable_examples,
                f"the head {head.name} needs {MIN_LABEL_COUNT} labels with {required_inputs}",
                data_path,
            )
            heads.append(head)
    screening = plan.recipe.screening
    if screening and (
        missing_features := {screening.frames, screening.captions} - {*list_feature_names(heads)}
    ):
        raise create_data_error(
            str(data_path),
            f"`screening` requires the feature {min(missing_features)}, but no trainable head uses it.",
        )
    if not heads:
        raise create_data_error(
            str(data_path), f"no head has the required {MIN_LABEL_COUNT} labels with a video or caption."
        )
    return heads


def _describe_validation(plan: TrainingPlan) -> list[str]:
    """Return the model card's sentences that describe the validation procedure of `plan`."""
    recipe = plan.recipe
    split_description = (
        f"{recipe.folds}-fold cross-validation" if recipe.folds > 1 else "One held-out quarter"
    )
    return [
        f"{split_description}, grouped by content, with seed {recipe.seed}. "
        "Preprocessing, searches and fusion weights were fitted without the held-out fold. "
        "Captions were scored one at a time unless a row says so.",
        *["Neither target saw the other's labels."] * recipe.separate_targets,
        *(
            f"The {format_target(target)} scores are on the scale of {recipe.sets[name].title or name}."
            for target, name in plan.scale_sets.items()
            if len(plan.datasets) > 1
        ),
    ]


def build_bundle(
    recipe: Recipe,
    data_path: Path,
    output_directory: Path,
    worker: LocalWorker,
    use_organizer_features: bool = False,
) -> Training:
    """Cross-validate and fit `recipe` on the data at `data_path`, and save the bundle in `output_directory`.

    `worker` extracts the features. With `use_organizer_features`, the MediaEval feature files are read for
    the features that they provide.
    """
    validate_output_directory(output_directory)
    plan = create_training_plan(recipe, data_path, worker.pipeline.extractors, use_organizer_features)
    base_bundle = plan.base_bundle
    base_directory = base_bundle.files.directory if base_bundle else None
    if base_directory and base_directory.resolve() == output_directory.resolve():
        raise create_data_error(
            str(output_directory),
            "this is the starting bundle, which would be overwritten. Choose another directory.",
        )
    plan = replace(plan, unlabeled_data=_load_unlabeled_data(plan, data_path, worker))
    examples, left_out = _load_training_examples(plan, worker)
    recipe = recipe.model_copy(update={"heads": _select_trainable_heads(plan, examples, data_path)})
    plan = replace(plan, recipe=recipe)
    stacking_notes: list[str] = []
    if base_bundle:
        examples, stacking_notes = stacking.prepare_examples(base_bundle.manifest, examples, plan.scale_sets)
        stderr.print(" ".join(stacking_notes))
    cv_result = cross_validate_and_refit(plan, examples)
    heads, tuned_networks = cv_result.predictor.heads, cv_result.fitted_heads.networks
    used_features = {source.feature for head in heads for source in [*head.sources, head.bridge] if source}
    metrics, gains = compute_cross_validation_metrics(plan, cv_result)
    manifest = Manifest(
        name=output_directory.resolve().name,
        description=recipe.description,
        features=[
            *(spec for name, spec in plan.specs.items() if name in used_features),
            *(network.spec for network in tuned_networks),
        ],
        reads_words=WORDS_FEATURE_NAME in used_features,
        credits=[
            data_recipe.credit
            for data_recipe in [*recipe.sets.values(), recipe.unlabelled]
            if data_recipe and data_recipe.credit
        ],
        validation=" ".join([*_describe_validation(plan), *stacking_notes]),
        metrics=metrics,
        gains=gains,
        left_out_count=len(left_out),
        references=fit_references(plan, cv_result),
        familiarity=fit_out_of_distribution_detector(plan, heads, examples),
        caption_match=recipe.screening and create_caption_matcher(recipe.screening),
        trained_on=compute_training_fingerprints(examples),
        predictor=cv_result.predictor,
    )
    network_files = {get_network_filename(network.spec): network.state for network in tuned_networks}
    if base_bundle:
        manifest = stacking.merge_base_manifest(base_bundle.manifest, manifest, examples)
        network_files = network_files | stacking.read_network_files(base_bundle)
    predictions, card = collect_out_of_fold_scores(examples, cv_result), render_model_card(manifest, recipe)
    save_bundle(
        output_directory,
        manifest,
        {MODEL_CARD_FILENAME: card, PREDICTIONS_FILENAME: render_predictions(predictions)},
        network_files,
        recipe.compact,
    )
    return Training(output_directory, metrics, gains, left_out, predictions, card)
