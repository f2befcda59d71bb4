"""Fits a recipe's heads on a list of examples."""

__lazy_modules__ = ["memorability_trainer.heads.finetune"]

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from memorability_core.array_type import Array
from memorability_core.feature_specs import MODALITIES, Modality
from memorability_core.features import MAIN_PART, Features
from memorability_core.results import TARGETS, Target
from memorability_scorer.heads import Head, HeadOutputs, OutputKey, compute_head_outputs, concatenate_features
from memorability_scorer.sources import (
    MAX_CAPTION_TOKENS,
    WORDS_FEATURE_NAME,
    FeatureSource,
    InputFeatures,
    Vocabulary,
    gather_rows,
    split_words,
)
from memorability_scorer.tensors import compute_group_means
from memorability_trainer.data.examples import (
    Example,
    encode_names,
    get_group_indices,
    get_inputs,
    get_labels,
)
from memorability_trainer.heads import FINE_TUNED_KIND, import_head_module, parse_head_options
from memorability_trainer.heads.finetune import FineTunedNetwork
from memorability_trainer.heads.training_data import NO_GROUP, TrainingData
from memorability_trainer.recipes.schema import HeadRecipe, has_words_input
from memorability_trainer.training.plan import TrainingPlan


def select_usable_examples(head: HeadRecipe, examples: Sequence[Example]) -> list[Example]:
    """Return the `examples` that belong to a dataset of `head` and have all of its input features."""
    return [
        example
        for example in examples
        if head.uses_dataset(example.set_name)
        and all(
            example.input.captions
            if source.feature == WORDS_FEATURE_NAME
            else source.feature in example.input.features
            for source in head.inputs
        )
    ]


def build_vocabulary(examples: Sequence[Example]) -> Vocabulary:
    """Return the vocabulary of the last `MAX_CAPTION_TOKENS` words of each caption in `examples`."""
    captions = (caption for example in examples for caption in example.input.captions)
    word_counts = Counter(word for caption in captions for word in split_words(caption)[-MAX_CAPTION_TOKENS:])
    return Vocabulary(words=" ".join(word for word, _ in word_counts.most_common()))


def _center_labels_by_file(examples: Sequence[Example], y: Array) -> Array:
    """Shift the labels `y` so that each label file's mean equals the overall mean.

    Differences between file means are caused by their participants, not by their videos.
    """
    file_indices = encode_names([f"{example.set_name}/{example.row.label_file}" for example in examples])
    is_labeled = np.isfinite(y)
    file_means = compute_group_means(file_indices[is_labeled], y[is_labeled], int(file_indices.max()) + 1)
    return y - file_means[file_indices] + y[is_labeled].mean()


def _create_bridge_source(head: HeadRecipe) -> FeatureSource | None:
    return FeatureSource(feature=head.bridge, unit=True) if head.bridge else None


def _build_training_data(
    plan: TrainingPlan,
    head: HeadRecipe,
    sources: list[FeatureSource],
    examples: Sequence[Example],
    targets: list[Target],
) -> TrainingData:
    """Return the feature matrices, labels and sample weights of `examples` for `head` and `targets`."""
    inputs = get_inputs(examples)
    group_indices = get_group_indices(examples)
    set_names = list(plan.recipe.sets)
    matrices, example_indices = gather_rows(sources, inputs, per_row=has_words_input([head]))
    deviations = []
    for source, source_recipe in zip(sources, head.inputs, strict=True):
        if source_recipe.damp_packaging:
            rows = plan.unlabeled_data.compute_augmentation_shifts(_create_bridge_source(head) or source)
            deviations.append((rows, np.full(len(rows), NO_GROUP)))
            continue
        (rows,), row_example_indices = gather_rows(
            [source], inputs if source_recipe.damp else inputs[:1], per_row=True
        )
        example_means = compute_group_means(row_example_indices, rows, len(inputs))
        deviations.append((rows - example_means[row_example_indices], group_indices[row_example_indices]))
    label_columns = [get_labels(examples, target) for target in targets]
    if head.centre_parts:
        label_columns = [_center_labels_by_file(examples, column) for column in label_columns]
    y = np.stack(label_columns, 1)
    viewer_counts = [
        [example.row.viewer_counts.get(target, 1) if head.weigh_by_viewers else 1 for target in targets]
        for example in examples
    ]
    set_weights = [[plan.recipe.sets[example.set_name].weight] for example in examples]
    weights = np.array(viewer_counts) * np.array(set_weights)
    return TrainingData(
        sources=head.inputs,
        matrices=matrices,
        labels=y[example_indices],
        weights=weights[example_indices],
        groups=group_indices[example_indices],
        set_indices=np.array([set_names.index(example.set_name) for example in examples])[example_indices],
        scale_set_indices=[set_names.index(plan.scale_sets[target]) for target in targets],
        deviations=deviations,
        seed=plan.recipe.seed,
    )


def _fit_feature_head(
    plan: TrainingPlan, head: HeadRecipe, examples: Sequence[Example], targets: list[Target]
) -> Head:
    """Fit the transforms and the regressor of `head` on the extracted features of `examples`."""
    sources = [
        FeatureSource(
            feature=source_recipe.feature,
            part=source_recipe.part,
            averaged=plan.is_averaged(source_recipe.feature),
            unit=source_recipe.unit,
            vocabulary=build_vocabulary(examples) if source_recipe.feature == WORDS_FEATURE_NAME else None,
        )
        for source_recipe in head.inputs
    ]
    training_data = _build_training_data(plan, head, sources, examples, targets)
    transforms = training_data.fit_transforms()
    return Head(
        name=head.name,
        targets=targets,
        sources=sources,
        transforms=transforms,
        regressor=import_head_module(head.kind).fit(
            training_data, concatenate_features(transforms, training_data.matrices), parse_head_options(head)
        ),
        per_row=head.per_row or has_words_input([head]),
        bridge=_create_bridge_source(head),
    )


def _get_key_frames(inputs: Sequence[InputFeatures], feature: str) -> list[Array]:
    return [input_features.features[feature].parts[MAIN_PART] for input_features in inputs]


@dataclass
class FittedHeads:
    """The heads and fine-tuned networks that were fitted on one training split."""

    plan: TrainingPlan
    heads: list[Head] = field(default_factory=list)
    networks: list[FineTunedNetwork] = field(default_factory=list)
    modalities_by_output: dict[OutputKey, set[Modality]] = field(default_factory=dict)

    def fit_head(self, head: HeadRecipe, examples: Sequence[Example], targets: list[Target]) -> None:
        """Fit `head` for `targets` on `examples`, and append it to `heads`."""
        specs = self.plan.specs
        modalities: set[Modality] = {
            "caption"
            if source_recipe.feature == WORDS_FEATURE_NAME
            else specs[source_recipe.feature].modality
            for source_recipe in head.inputs
        }
        self.modalities_by_output |= {OutputKey(head.name, target): modalities for target in targets}
        self.modalities_by_output |= {
            OutputKey(head.name, target, True): {"video"} for target in targets if head.bridge
        }
        if head.kind != FINE_TUNED_KIND:
            return self.heads.append(_fit_feature_head(self.plan, head, examples, targets))
        feature = head.inputs[0].feature
        frames, y = _get_key_frames(get_inputs(examples), feature), get_labels(examples, targets[0])
        network = import_head_module(head.kind).fine_tune_network(
            self.plan.extractors, feature, frames, y, parse_head_options(head), self.plan.recipe.seed
        )
        self.networks.append(network)
        sources = [FeatureSource(feature=network.spec.name)]
        return self.heads.append(
            Head(
                name=head.name,
                targets=targets,
                sources=sources,
                transforms=[],
                regressor=network.output_layer,
            )
        )

    def predict_outputs(self, original_inputs: Sequence[InputFeatures]) -> HeadOutputs:
        """Return the outputs of every head, and of the base bundle, for `original_inputs`."""
        inputs = [*original_inputs]
        base_outputs = (
            self.plan.base_bundle.manifest.predict_by_modality(inputs) if self.plan.base_bundle else {}
        )
        for network in self.networks:
            feature = str(network.spec.key_frames)
            indices = [
                index for index, input_features in enumerate(inputs) if feature in input_features.features
            ]
            embeddings = network.compute_embeddings(
                self.plan.extractors, _get_key_frames([inputs[index] for index in indices], feature)
            )
            for index, rows in zip(indices, embeddings, strict=True):
                features = {**inputs[index].features, network.spec.name: Features({MAIN_PART: rows})}
                inputs[index] = replace(inputs[index], features=features)
        return compute_head_outputs(self.heads, inputs) | base_outputs


def _apply_pseudo_labels(examples: list[Example], teacher: OutputKey, heads: list[Head]) -> list[Example]:
    """Return `examples` with the `teacher` output as their label for its target, wherever it is finite."""
    outputs = compute_head_outputs(
        [head for head in heads if head.name == teacher.head], get_inputs(examples)
    )
    if (scores := outputs.get(teacher)) is None:
        return examples
    return [
        replace(example, row=replace(example.row, labels={**example.row.labels, teacher.target: score}))
        if np.isfinite(score)
        else example
        for example, score in zip(examples, scores, strict=True)
    ]


def fit_heads(plan: TrainingPlan, examples: Sequence[Example]) -> FittedHeads:
    """Fit each head of `plan.recipe` on `examples`, in order, so that a head can pseudo-label later ones."""
    fitted_heads = FittedHeads(plan)
    for head in plan.recipe.heads:
        usable_examples = select_usable_examples(head, examples)
        for target, teacher in head.taught_by.items():
            usable_examples = _apply_pseudo_labels(
                usable_examples, OutputKey(teacher, target), fitted_heads.heads
            )
        targets = [target for target in TARGETS if np.isfinite(get_labels(usable_examples, target)).sum() > 1]
        fit_separately = plan.recipe.separate_targets or head.kind == FINE_TUNED_KIND
        for joint_targets in filter(None, [[target] for target in targets] if fit_separately else [targets]):
            fitted_heads.fit_head(
                head,
                [example for example in usable_examples if example.row.labels.keys() & joint_targets],
                joint_targets,
            )
    if base_manifest := plan.base_bundle and plan.base_bundle.manifest:
        fitted_heads.modalities_by_output |= {
            base_manifest.get_output_key(modality, target): {modality}
            for modality in MODALITIES
            for target in TARGETS
        }
    return fitted_heads
