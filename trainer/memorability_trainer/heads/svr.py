"""RBF SVR, with a grid search that is scored by Spearman's ρ and reuses one kernel matrix for every C."""

import warnings

import numpy as np
from joblib import Parallel, cpu_count, delayed
from pydantic import Field, PositiveFloat
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR

from memorability_core.array_type import Array
from memorability_scorer.regressors import KernelRegressor
from memorability_scorer.tensors import compute_squared_distances
from memorability_trainer.heads.gamma import Gamma, resolve_gamma
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.recipes.errors import SearchGrid, StrictModel

MAX_KERNEL_BYTES = 2 * 1024**3  # The memory budget for all concurrent kernel matrices of a grid search.
# Applies only to the grid search. Fits that need more iterations have a very large C and score poorly.
MAX_ITERATIONS_PER_ROW = 10


class Options(StrictModel, frozen=True):
    """The hyperparameters of the `svr` head."""

    c: SearchGrid[PositiveFloat] = [1.0]
    gamma: SearchGrid[Gamma] = ["scale"]
    epsilon: float = Field(0.1, ge=0)
    standardise_target: bool = False
    search_folds: int = Field(4, ge=2)


def _compute_rbf_kernel(first_rows: Array, second_rows: Array, gamma: float) -> Array:
    kernel = compute_squared_distances(first_rows, second_rows)
    kernel *= -gamma
    return np.exp(kernel, out=kernel)


def _solve_dual(
    kernel: Array, y: Array, weights: Array, c: float, options: Options, max_iterations: int
) -> tuple[Array, float, bool]:
    """Fit an SVR on the precomputed `kernel`, with at most `max_iterations` (-1 for no limit).

    Return the dual coefficients, the intercept, and whether a larger `c` would give the same solution.
    """
    y_mean, y_std = (y.mean(), y.std() or 1) if options.standardise_target else (0, 1)
    svr = SVR(kernel="precomputed", C=c, epsilon=options.epsilon, max_iter=max_iterations, cache_size=100)
    svr.fit(kernel, (y - y_mean) / y_std, weights)
    dual_coefficients = np.zeros(len(y))
    dual_coefficients[svr.support_] = svr.dual_coef_[0]
    return (
        y_std * dual_coefficients,
        y_mean + y_std * float(svr.intercept_[0]),
        bool((np.abs(dual_coefficients) < 0.999 * c * weights).all()),
    )


def _predict_for_each_c(
    x_train: Array, y: Array, weights: Array, x_test: Array, gamma: Gamma, options: Options
) -> list[Array]:
    """Return the predictions for `x_test`, without the intercept, for each `options.c` in ascending order."""
    kernel, test_kernel = (
        _compute_rbf_kernel(rows, x_train, resolve_gamma(gamma, x_train)) for rows in (x_train, x_test)
    )
    scores, is_unconstrained = [], False
    for c in sorted(options.c):
        if not is_unconstrained:
            dual_coefficients, _, is_unconstrained = _solve_dual(
                kernel, y, weights, c, options, max(10_000, MAX_ITERATIONS_PER_ROW * len(y))
            )
        scores.append(test_kernel @ dual_coefficients)
    return scores


def run_grid_search(training_data: TrainingData, options: Options) -> Array:
    """Return the mean cross-validated Spearman's ρ, with shape (n_targets, n_gamma, n_c) and C ascending."""
    thread_count = max(1, min(cpu_count(), MAX_KERNEL_BYTES // (8 * len(training_data.labels) ** 2)))
    cv_scores = np.zeros((training_data.labels.shape[1], len(options.gamma), len(options.c)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for train_data, x_train, test_data, x_test in training_data.generate_folds(options.search_folds):
            for column in range(len(cv_scores)):
                is_labeled, y, weights = train_data.get_labeled_rows(column)
                if len(y) > 1:
                    scores_by_gamma = Parallel(thread_count, prefer="threads")(
                        delayed(_predict_for_each_c)(x_train[is_labeled], y, weights, x_test, gamma, options)
                        for gamma in options.gamma
                    )
                    cv_scores[column] += [
                        [test_data.compute_spearman(scores, column) for scores in scores_by_c]
                        for scores_by_c in scores_by_gamma
                    ]
    return cv_scores / options.search_folds


def fit(training_data: TrainingData, x: Array, options: Options) -> KernelRegressor:
    """Select `gamma` and `c` for each target by grid search, and return the regressor fitted on `x`."""
    target_count = training_data.labels.shape[1]
    cv_scores = (
        run_grid_search(training_data, options)
        if len(options.c) * len(options.gamma) > 1
        else np.zeros((target_count, 1, 1))
    )
    dual_coefficients, gammas, intercepts = np.zeros((len(x), target_count)), [], []
    for column in range(target_count):
        # A tiny C or a huge gamma can reach the best rank correlation with nearly constant predictions.
        # Break near ties by the smallest gamma, then by the largest C.
        tied_indices = np.argwhere(cv_scores[column] >= cv_scores[column].max() - 1e-3)
        gamma_index, c_index = min(
            tied_indices,
            key=lambda grid_index: (resolve_gamma(options.gamma[grid_index[0]], x), -grid_index[1]),
        )
        is_labeled, y, weights = training_data.get_labeled_rows(column)
        gammas.append(resolve_gamma(options.gamma[gamma_index], x[is_labeled]))
        kernel = _compute_rbf_kernel(x[is_labeled], x[is_labeled], gammas[-1])
        dual_coefficients[is_labeled, column], intercept, _ = _solve_dual(
            kernel, y, weights, sorted(options.c)[c_index], options, -1
        )
        intercepts.append(intercept)
    is_support = dual_coefficients.any(1)
    return KernelRegressor(
        support=x[is_support], dual=dual_coefficients[is_support], gammas=gammas, intercepts=intercepts
    )
