"""Ridge regression, with `alpha` selected by cross-validated Spearman correlation."""

import numpy as np
from pydantic import Field, PositiveFloat
from sklearn.linear_model import Ridge

from memorability_core.array_type import Array
from memorability_scorer.regressors import DenseRegressor
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.recipes.errors import SearchGrid, StrictModel


class Options(StrictModel, frozen=True):
    """The hyperparameters of the `ridge` head."""

    alpha: SearchGrid[PositiveFloat] = [1.0]
    search_folds: int = Field(4, ge=2)


def _fit_ridge(training_data: TrainingData, x: Array, column: int, alpha: float) -> Ridge:
    is_labeled, y, weights = training_data.get_labeled_rows(column)
    return Ridge(alpha).fit(x[is_labeled], y, weights)


def fit(training_data: TrainingData, x: Array, options: Options) -> DenseRegressor:
    """Select `alpha` for each target by grid search, and return the linear regressor fitted on `x`."""
    cv_scores = np.zeros((training_data.labels.shape[1], len(options.alpha)))
    folds = training_data.generate_folds(options.search_folds) if len(options.alpha) > 1 else []
    for train_data, x_train, test_data, x_test in folds:
        for column, alpha_index in np.ndindex(cv_scores.shape):
            model = _fit_ridge(train_data, x_train, column, options.alpha[alpha_index])
            cv_scores[column, alpha_index] += test_data.compute_spearman(model.predict(x_test), column)
    models = [
        _fit_ridge(training_data, x, column, options.alpha[best_index])
        for column, best_index in enumerate(cv_scores.argmax(1))
    ]
    return DenseRegressor(
        weights=[np.stack([model.coef_ for model in models], 1)],
        biases=[np.array([model.intercept_ for model in models])],
    )
