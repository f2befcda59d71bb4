"""The recipe schema: datasets, heads, their input features, and the fusion. See docs/recipes.md."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from memorability_core.feature_specs import is_backbone
from memorability_core.features import MAIN_PART
from memorability_core.results import TARGETS, Target
from memorability_scorer.sources import WORDS_FEATURE_NAME
from memorability_trainer.recipes.errors import StrictModel, format_unknown_name

DEFAULT_SET_NAME = "data"


class SourceRecipe(StrictModel, frozen=True):
    """One entry of a head's `inputs`: a feature and its preprocessing."""

    feature: str
    revision: str | None = None
    part: str = MAIN_PART
    unit: bool = False
    standardise: bool = False
    damp: float | None = Field(None, gt=0)
    damp_packaging: float | None = Field(None, gt=0)
    pca: float | None = Field(None, gt=0)
    balance: float = Field(0, ge=0)  # `true` is coerced to 1.
    sphere: bool = False

    @model_validator(mode="before")
    @classmethod
    def _parse_feature_reference(cls, values: Any) -> Any:
        """Split `feature`, written as FEATURE[@REVISION][:PART], into its keys, and reject conflicting keys.

        The syntax matches features.npz keys (FEATURE:PART) and the command line (OWNER/MODEL@REVISION).
        """
        if not isinstance(values, Mapping) or not isinstance(values.get("feature"), str):
            return values
        feature_with_revision, _, part = values["feature"].partition(":")
        feature, _, revision = feature_with_revision.partition("@")
        parsed_values = {"feature": feature, "part": part, "revision": revision}
        values = {**values, **{key: value for key, value in parsed_values.items() if value}}
        if values.get("revision") and not is_backbone(feature):
            raise ValueError(
                f"only a backbone, named as OWNER/MODEL, accepts a `revision`; `feature` is {feature!r}."
            )
        if values.get("damp") and values.get("damp_packaging"):
            raise ValueError("`damp` and `damp_packaging` are mutually exclusive. Set only one.")
        return values


class HeadRecipe(StrictModel, frozen=True):
    """One `[[heads]]` table: an estimator's kind, inputs and hyperparameters."""

    name: str
    kind: str
    inputs: list[SourceRecipe] = Field(min_length=1)
    options: dict[str, Any] = {}
    sets: list[str] | None = None
    optional: bool = False
    per_row: bool = False
    weigh_by_viewers: bool = False
    centre_parts: bool = False  # "Parts" are label files here. The key is public, so it cannot change.
    bridge: str | None = None
    taught_by: dict[Target, str] = {}

    def uses_dataset(self, set_name: str) -> bool:
        return self.sets is None or set_name in self.sets


class FusionRecipe(StrictModel, frozen=True):
    """The `[fusion]` table: how the outputs of the heads are combined."""

    method: Literal["equal", "lfmax", "lfmin", "lfweight", "learned"] = "equal"
    c: float = Field(5, gt=0)
    shrink: float = Field(0.1, ge=0, le=1)
    across_targets: bool = False


class SetRecipe(StrictModel, frozen=True):
    """One `[sets.NAME]` table: a labeled dataset."""

    path: str = "."
    title: str = ""
    weight: float = Field(1, gt=0)
    concepts: bool = False  # A concept table is used to fit heads, and is never in a test fold.
    concept_column: str | None = None
    concept_labels: str | None = None
    credit: str = ""


class UnlabeledRecipe(StrictModel, frozen=True):
    """The `[unlabelled]` table: a directory of inputs for reference quantiles and augmentation."""

    path: str
    credit: str = ""


class ScreeningRecipe(StrictModel, frozen=True):
    """The `[screening]` table: input checks that require a joint image-text embedding space."""

    frames: str
    captions: str
    least_cosine: float = Field(gt=-1, lt=1)
    unlike: list[str] = []
    unlike_lead: float = 0


class Recipe(StrictModel, frozen=True):
    """The complete configuration of a training run."""

    description: str = ""
    notes: str = ""
    seed: int = Field(0, ge=0)
    folds: int = Field(5, ge=1)
    inner_folds: int = Field(3, ge=1)
    separate_targets: bool = False
    compact: bool = False
    reference: str = "videos that it was trained on"
    start: str | None = None
    scale: str | dict[str, str] | None = None
    sets: dict[str, SetRecipe] = {DEFAULT_SET_NAME: SetRecipe(title="the training videos")}
    unlabelled: UnlabeledRecipe | None = None
    screening: ScreeningRecipe | None = None
    heads: list[HeadRecipe] = Field(min_length=1)
    fusion: FusionRecipe = FusionRecipe()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        head_names = [head.name for head in self.heads]
        if duplicate_names := [name for name in head_names if head_names.count(name) > 1]:
            raise ValueError(f'two heads are named "{duplicate_names[0]}".')
        if isinstance(self.scale, dict) and (unknown_targets := self.scale.keys() - TARGETS):
            raise ValueError(f"in `scale`, {format_unknown_name('target', min(unknown_targets), TARGETS)}")
        referenced_sets = [
            *(name for head in self.heads for name in head.sets or []),
            *map(self.get_scale_set, TARGETS),
        ]
        if unknown_sets := [name for name in referenced_sets if name and name not in self.sets]:
            raise ValueError(format_unknown_name("set", unknown_sets[0], self.sets))
        if unused_sets := [
            name for name in self.sets if not any(head.uses_dataset(name) for head in self.heads)
        ]:
            raise ValueError(f"no head is trained on the set `{unused_sets[0]}`.")
        if all(set_recipe.concepts for set_recipe in self.sets.values()):
            raise ValueError("at least one set must have `concepts` false: concept sets are never held out.")
        if self.fusion.method == "lfweight" and self.fusion.c < len(self.heads):
            raise ValueError(
                f"`fusion.c` must be at least the number of heads ({len(self.heads)}), got {self.fusion.c:g}."
            )
        if self.start and "method" in self.fusion.model_fields_set and self.fusion.method != "learned":
            raise ValueError(
                f'a starting bundle needs `fusion.method` "learned", not "{self.fusion.method}".'
            )
        pinned_revisions = {
            (source.feature, source.revision)
            for head in self.heads
            for source in head.inputs
            if source.revision
        }
        if conflicting_features := [
            feature for feature, revision in pinned_revisions if self.get_revision(feature) != revision
        ]:
            raise ValueError(f"the feature {conflicting_features[0]} has conflicting `revision` values.")
        return self

    @model_validator(mode="after")
    def _validate_cross_references(self) -> Self:
        concept_sets = [name for name, set_recipe in self.sets.items() if set_recipe.concepts]
        for set_recipe in self.sets.values():
            if set_recipe.concept_labels and (
                set_recipe.concept_labels not in concept_sets or not set_recipe.concept_column
            ):
                raise ValueError(
                    "`concept_labels` names a set of `concepts`, and requires a `concept_column`; got "
                    f"{set_recipe.concept_labels!r} with `concept_column` {set_recipe.concept_column!r}."
                )
        for head_index, head in enumerate(self.heads):
            preceding_names = [preceding_head.name for preceding_head in self.heads[:head_index]]
            if unknown_teachers := [name for name in head.taught_by.values() if name not in preceding_names]:
                raise ValueError(
                    f'"{head.name}" is `taught_by` "{unknown_teachers[0]}", which is not an earlier head.'
                )
        if self.needs_augmentation and not self.unlabelled:
            raise ValueError("`damp_packaging` needs `unlabelled` images to augment.")
        feature_names = list_feature_names(self.heads)
        for feature in [self.screening.frames, self.screening.captions] if self.screening else []:
            if feature not in feature_names:
                raise ValueError(
                    f"in `screening`, {format_unknown_name('feature of a head', feature, feature_names)}"
                )
        return self

    @property
    def needs_augmentation(self) -> bool:
        return any(source.damp_packaging for head in self.heads for source in head.inputs)

    @property
    def fusion_method(self) -> str:
        return "learned" if self.start else self.fusion.method

    def get_scale_set(self, target: Target) -> str | None:
        """Return the name of the dataset that `scale` specifies for `target`, or None if unspecified."""
        return self.scale.get(target) if isinstance(self.scale, dict) else self.scale

    def get_revision(self, feature: str) -> str | None:
        """Return the first revision that a head input pins for `feature`, or None if none does."""
        sources = (source for head in self.heads for source in head.inputs)
        return next(
            (source.revision for source in sources if source.feature == feature and source.revision), None
        )


def list_feature_names(heads: Sequence[HeadRecipe]) -> list[str]:
    """Return the distinct features that `heads` read, except `WORDS_FEATURE_NAME`, which is not extracted."""
    names = (source.feature for head in heads for source in head.inputs)
    return [name for name in dict.fromkeys(names) if name != WORDS_FEATURE_NAME]


def has_words_input(heads: Sequence[HeadRecipe]) -> bool:
    """Return whether any of `heads` has the caption tokens (`WORDS_FEATURE_NAME`) as an input."""
    return any(source.feature == WORDS_FEATURE_NAME for head in heads for source in head.inputs)
