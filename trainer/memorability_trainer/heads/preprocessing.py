"""Fits the transform of one input feature: standardization, noise damping, PCA and variance scaling."""

import numpy as np
from scipy.linalg import eigh

from memorability_core.array_type import Array
from memorability_scorer.heads import FeatureTransform
from memorability_trainer.recipes.schema import SourceRecipe

MAX_DAMPED_COMPONENT_COUNT = 64


def compute_principal_axes(x_centered: Array, max_components: int | None = None) -> tuple[Array, Array]:
    """Return the variances and principal axes (as columns) of `x_centered`, in descending variance order.

    At most `max_components` are returned, and components with negligible variance are dropped.
    """
    is_tall = x_centered.shape[0] >= x_centered.shape[1]
    gram = x_centered.T @ x_centered if is_tall else x_centered @ x_centered.T
    eigenvalues, eigenvectors = eigh(
        gram, subset_by_index=[max(0, len(gram) - max_components), len(gram) - 1] if max_components else None
    )
    component_indices = np.flatnonzero(eigenvalues > 1e-10 * eigenvalues[-1])[::-1]
    axes = (
        eigenvectors[:, component_indices]
        if is_tall
        else x_centered.T @ eigenvectors[:, component_indices] / np.sqrt(eigenvalues[component_indices])
    )
    return eigenvalues[component_indices] / len(x_centered), axes


def fit_source_transform(x: Array, recipe: SourceRecipe, deviations: Array) -> FeatureTransform:
    """Return the `FeatureTransform` that `recipe` specifies, fitted on the feature matrix `x`.

    `deviations` are samples of label-independent variation, within a video or from augmentation. Damping
    shrinks their principal components.
    """
    std = x.std(0)
    scale = 1 / np.where(std > 1e-9, std, 1) if recipe.standardise else np.ones(x.shape[1])
    should_center = recipe.standardise or recipe.pca or recipe.balance or recipe.sphere
    transform = FeatureTransform(shift=x.mean(0) if should_center else np.zeros(x.shape[1]), scale=scale)
    if (damping_threshold := recipe.damp or recipe.damp_packaging) and deviations.any():
        noise = deviations * scale
        variances, axes = compute_principal_axes(noise, MAX_DAMPED_COMPONENT_COUNT)
        shrinkage = 1 - (1 + variances / (damping_threshold * (noise**2).mean())) ** -0.5
        transform = transform.model_copy(update={"damping": axes * np.sqrt(shrinkage)})
    if recipe.pca and std.any():
        variances, axes = compute_principal_axes(transform(x), int(recipe.pca) if recipe.pca >= 1 else None)
        if recipe.pca < 1:
            axes = axes[:, : np.searchsorted(np.cumsum(variances) / variances.sum(), recipe.pca, "right") + 1]
        transform = transform.model_copy(update={"projection": axes})
    if recipe.balance and std.any():
        variance = transform(x).var(0).sum()
        transform = transform.model_copy(update={"scale": scale / np.sqrt(variance / recipe.balance)})
    return transform.model_copy(update={"sphere": recipe.sphere})
