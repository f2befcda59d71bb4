"""Fits a bundle's out-of-distribution detector."""

from collections.abc import Sequence

import numpy as np

from memorability_core.array_type import Array
from memorability_core.features import MAIN_PART
from memorability_scorer.heads import Head
from memorability_scorer.out_of_distribution import (
    OutOfDistributionDetector,
    PrincipalSubspace,
    ZeroShotOutlierDetector,
)
from memorability_scorer.quantization import quantize_matrix
from memorability_scorer.screening import CaptionMatcher
from memorability_scorer.sources import FeatureSource, gather_rows
from memorability_scorer.tensors import l2_normalize
from memorability_trainer.data.examples import Example, get_group_indices, get_inputs, get_set_indices
from memorability_trainer.heads.folds import generate_test_masks
from memorability_trainer.heads.preprocessing import compute_principal_axes
from memorability_trainer.recipes.schema import ScreeningRecipe
from memorability_trainer.training.heads import build_vocabulary
from memorability_trainer.training.plan import TrainingPlan

MAX_COMPONENT_COUNT = 32
MIN_GROUP_COUNT = 20
MIN_VOCABULARY_SIZE = 200  # A smaller vocabulary would flag most captions.
MAX_REFERENCE_CAPTION_COUNT = 768


def fit_subspace(source: FeatureSource, examples: Sequence[Example]) -> PrincipalSubspace | None:
    """Fit a PCA subspace to the `source` rows of `examples`.

    The radius is the 98th percentile of the residual norms on a validation split. Return None if the rows
    come from fewer than `MIN_GROUP_COUNT` groups.
    """
    matrices, example_indices = gather_rows([source], get_inputs(examples), per_row=True)
    group_indices = get_group_indices(examples)[example_indices]
    if len(set(group_indices)) < MIN_GROUP_COUNT:
        return None

    def create_subspace(rows: Array, radius: float) -> PrincipalSubspace:
        std = rows.std(0)
        scale = np.ones_like(std) if source.unit else 1 / np.maximum(std, 0.1 * np.median(std) + 1e-6)
        component_count = min(MAX_COMPONENT_COUNT, max(1, min(rows.shape) // 4))
        basis = compute_principal_axes((rows - rows.mean(0)) * scale, component_count)[1]
        return PrincipalSubspace(
            source=source, centre=rows.mean(0), scale=scale, basis=basis, radius=max(radius, 1e-6)
        )

    validation_mask = next(
        generate_test_masks(group_indices, get_set_indices(examples)[example_indices], 1, 0)
    )
    train_subspace = create_subspace(matrices[0][~validation_mask], 1)
    residual_norms = train_subspace.compute_residual_norms(matrices[0][validation_mask])
    return create_subspace(matrices[0], float(np.quantile(residual_norms, 0.98)))


def create_caption_matcher(screening: ScreeningRecipe) -> CaptionMatcher:
    """Return the caption-frame similarity test that `screening` configures."""
    frames, captions = (
        FeatureSource(feature=name, unit=True) for name in (screening.frames, screening.captions)
    )
    return CaptionMatcher(frames=frames, captions=captions, least_cosine=screening.least_cosine)


def _fit_zero_shot_detector(
    plan: TrainingPlan, screening: ScreeningRecipe, examples: Sequence[Example]
) -> ZeroShotOutlierDetector:
    """Embed the outlier descriptions of `screening`, and sample reference captions from `examples`."""
    matcher = create_caption_matcher(screening)
    embeddings_by_caption = {
        example.input.captions[:1]: rows[0]
        for example in examples
        if (rows := matcher.captions.get_rows(example.input)) is not None
    }
    shuffled_embeddings = np.random.default_rng(0).permutation([*embeddings_by_caption.values()])
    text_extractor = plan.extractors.get_by_spec(plan.specs[screening.captions])
    return ZeroShotOutlierDetector(
        frames=matcher.frames,
        descriptions=screening.unlike,
        embeddings=l2_normalize(text_extractor(screening.unlike)[MAIN_PART]),
        ordinary=quantize_matrix(shuffled_embeddings[:MAX_REFERENCE_CAPTION_COUNT]),
        lead=screening.unlike_lead,
    )


def fit_out_of_distribution_detector(
    plan: TrainingPlan, heads: Sequence[Head], examples: Sequence[Example]
) -> OutOfDistributionDetector:
    """Fit a subspace for each extracted feature that `heads` use, and a vocabulary, on `examples`.

    Add the zero-shot outlier detector if the recipe sets `screening.unlike`.
    """
    specs, screening = plan.specs, plan.recipe.screening
    sources = {
        source.feature: source
        for head in reversed(heads)
        for source in reversed(head.sources)
        if source.feature in specs
    }
    subspaces: dict[str, list[PrincipalSubspace]] = {}
    for name, source in sources.items():
        if subspace := fit_subspace(source, examples):
            subspaces.setdefault(specs[name].modality, []).append(subspace)
    vocabulary = build_vocabulary(examples)
    return OutOfDistributionDetector(
        subspaces=subspaces,
        vocabulary=vocabulary if len(vocabulary.token_ids) >= MIN_VOCABULARY_SIZE else None,
        lookalikes=_fit_zero_shot_detector(plan, screening, examples)
        if screening and screening.unlike
        else None,
    )
