"""Kernel ridge regression (a Gaussian process mean) with an RBF kernel and an intercept per dataset.

A dataset's intercept absorbs the label offset of its protocol. Predictions use the scale dataset's intercept.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from pydantic import Field, PositiveFloat
from scipy.linalg import cho_factor, cho_solve

from memorability_core.array_type import Array
from memorability_scorer.regressors import KernelRegressor
from memorability_scorer.tensors import compute_squared_distances
from memorability_trainer.heads.gamma import Gamma, resolve_gamma
from memorability_trainer.heads.quantization import quantize_support_vectors
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.recipes.errors import SearchGrid, StrictModel

_JITTER = 1e-8  # Keeps the kernel matrix positive definite with duplicate rows and a tiny `alpha`.


class Options(StrictModel, frozen=True):
    """The hyperparameters of the `kernel_ridge` head. `coarse` quantizes the support vectors to 4 bits."""

    alpha: SearchGrid[PositiveFloat] = [1.0]
    gamma: SearchGrid[Gamma] = ["scale"]
    coarse: bool = False
    search_folds: int = Field(4, ge=2)


def _solve_dual(
    training_data: TrainingData, distances: Array, gamma: float, alpha: float, columns: Sequence[int]
) -> Array:
    """Return the dual coefficients for the label `columns`, with shape (n_rows, len(columns)).

    `distances` are squared. Consecutive targets with the same rows and weights share one Cholesky
    factorization.
    """
    dual_coefficients, factor_key, factor = np.zeros((len(distances), len(columns))), None, None
    for index, column in enumerate(columns):
        is_labeled, y, weights = training_data.get_labeled_rows(column)
        if not is_labeled.any():
            continue
        if factor_key != (system_key := (is_labeled.tobytes(), weights.tobytes())):
            factor = kernel = None  # Free the previous matrix before allocating the next.
            kernel = distances[np.ix_(is_labeled, is_labeled)]
            set_indices = training_data.set_indices[is_labeled]
            kernel *= -gamma
            np.exp(kernel, out=kernel)
            kernel += set_indices[:, None] == set_indices
            kernel[np.diag_indices_from(kernel)] += alpha / weights + _JITTER
            # The kernel is symmetric, and its transpose is Fortran-ordered, so LAPACK factorizes it in place.
            factor, factor_key = cho_factor(kernel.T, overwrite_a=True, check_finite=False), system_key
        dual_coefficients[is_labeled, index] = cho_solve(factor, y - y.mean(), check_finite=False)
    return dual_coefficients


def _fit_dual_coefficients(
    training_data: TrainingData, x: Array, best_params: Sequence[tuple[float, float]]
) -> Array:
    """Return the dual coefficients for `x`, given one (gamma, alpha) per target in `best_params`."""
    distances, dual_coefficients = compute_squared_distances(x, x), np.zeros((len(x), len(best_params)))
    for params in set(best_params):
        columns = [column for column, column_params in enumerate(best_params) if column_params == params]
        dual_coefficients[:, columns] = _solve_dual(training_data, distances, *params, columns)
    return dual_coefficients


def _compute_intercept(training_data: TrainingData, column: int, dual_coefficients: Array) -> float:
    """Return the intercept of the scale dataset for `column`, or the mean intercept if it has no labels."""
    is_labeled, y, _ = training_data.get_labeled_rows(column)
    set_offsets = {
        set_index: dual_coefficients[training_data.set_indices == set_index].sum()
        for set_index in set(training_data.set_indices[is_labeled])
    }
    mean_offset = np.mean([*set_offsets.values()])
    return y.mean() + set_offsets.get(training_data.scale_set_indices[column], mean_offset)


def fit(training_data: TrainingData, x: Array, options: Options) -> KernelRegressor:
    """Select `gamma` and `alpha` for each target by grid search, and return the regressor fitted on `x`."""
    param_grid, columns = list(product(options.gamma, options.alpha)), range(training_data.labels.shape[1])
    cv_scores = np.zeros((len(param_grid), len(columns)))
    folds = training_data.generate_folds(options.search_folds) if len(param_grid) > 1 else []
    for train_data, x_train, test_data, x_test in folds:
        train_distances = compute_squared_distances(x_train, x_train)
        test_distances = compute_squared_distances(x_test, x_train)
        for grid_index, (gamma, alpha) in enumerate(param_grid):
            resolved_gamma = resolve_gamma(gamma, x_train)
            fold_coefficients = _solve_dual(train_data, train_distances, resolved_gamma, alpha, columns)
            scores = np.exp(-resolved_gamma * test_distances) @ fold_coefficients
            cv_scores[grid_index] += [
                test_data.compute_spearman(scores[:, column], column) for column in columns
            ]
    best_params = [
        (resolve_gamma(param_grid[best_index][0], x), param_grid[best_index][1])
        for best_index in cv_scores.argmax(0)
    ]
    dual_coefficients = _fit_dual_coefficients(training_data, x, best_params)
    if options.coarse:
        # Refit on the quantized rows: the original coefficients would amplify the quantization error.
        x = quantize_support_vectors(x, dual_coefficients)
        dual_coefficients = _fit_dual_coefficients(training_data, x, best_params)
    intercepts = [
        _compute_intercept(training_data, column, dual_coefficients[:, column]) for column in columns
    ]
    return KernelRegressor(
        support=x, dual=dual_coefficients, gammas=[gamma for gamma, _ in best_params], intercepts=intercepts
    )
