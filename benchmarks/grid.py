"""Compare the SVR's grid search time (9×9 grid, 4 folds) and prediction time with scikit-learn's."""

import argparse
import resource
import time
import timeit

import numpy as np
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, ParameterSampler
from sklearn.svm import SVR

from memorability_scorer.regressors import KernelRegressor
from memorability_trainer.heads import svr
from memorability_trainer.heads.criterion import compute_mean_spearman
from memorability_trainer.heads.folds import generate_test_masks
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.recipes.schema import SourceRecipe

GRID_VALUES = [10.0**power for power in range(-4, 5)]
SVR_OPTIONS = svr.Options(c=GRID_VALUES, gamma=[*GRID_VALUES], epsilon=0.05)


def generate_dataset(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return features of shape (`row_count`, 256) and their labels.

    The features resemble two balanced PCA blocks. The labels have VideoMem's mean, standard deviation and
    predictability.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 256)) * np.tile(np.arange(1, 129) ** -0.5, 2)
    x *= np.sqrt(2 / x.var(0).sum())
    signal = np.tanh(x @ rng.normal(size=256))
    return x, 0.86 + 0.04 * signal / signal.std() + 0.07 * rng.normal(size=row_count)


def time_search(row_count: int, baseline_candidate_count: int) -> None:
    """Time the full grid search, and GridSearchCV on `baseline_candidate_count` grid points."""
    x, y = generate_dataset(row_count)
    groups = np.arange(row_count)
    training_data = TrainingData(
        [SourceRecipe(feature="x")],
        [x],
        y[:, None],
        np.ones((row_count, 1)),
        groups,
        0 * groups,
        [0],
        [(x[:0], groups[:0])],
        0,
    )
    start_time = time.perf_counter()
    rhos = svr.run_grid_search(training_data, SVR_OPTIONS)[0]
    elapsed_seconds = time.perf_counter() - start_time
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"ours, {row_count} rows, 81 cells: {elapsed_seconds:.0f} s, "
        f"{peak_kilobytes / 1e6:.2f} GB, best ρ {rhos.max():.4f}",
        flush=True,
    )

    candidates = ParameterSampler(
        {"C": GRID_VALUES, "gamma": GRID_VALUES}, baseline_candidate_count, random_state=0
    )
    search = GridSearchCV(
        SVR(epsilon=SVR_OPTIONS.epsilon),
        [{name: [value] for name, value in candidate.items()} for candidate in candidates],
        scoring=make_scorer(
            lambda labels, scores: compute_mean_spearman(scores, labels, np.zeros(len(labels)))
        ),
        cv=[
            (np.flatnonzero(~validation_mask), np.flatnonzero(validation_mask))
            for validation_mask in generate_test_masks(groups, 0 * groups, 4, 0)
        ],
        n_jobs=-1,
        refit=False,
    )
    start_time = time.perf_counter()
    best_rho = search.fit(x, y).best_score_
    elapsed_seconds = time.perf_counter() - start_time
    print(f"GridSearchCV, {baseline_candidate_count} cells: {elapsed_seconds:.0f} s, best ρ {best_rho:.4f}")


def time_prediction(row_count: int) -> None:
    """Fit an SVR to `row_count` rows, and print each implementation's time to predict 2,000 more."""
    x, y = generate_dataset(row_count + 2000)
    sklearn_model = SVR(C=0.1, gamma=0.1, epsilon=SVR_OPTIONS.epsilon).fit(x[:row_count], y[:row_count])
    kernel_model = KernelRegressor(
        support=sklearn_model.support_vectors_,
        dual=sklearn_model.dual_coef_.T,
        gammas=[0.1],
        intercepts=[*sklearn_model.intercept_],
    )
    for name, model in (("ours", kernel_model), ("scikit-learn", sklearn_model)):
        elapsed_seconds = min(
            timeit.repeat(lambda model=model: model.predict(x[row_count:]), number=1, repeat=3)
        )
        print(
            f"{name} predicts 2,000 rows from {len(kernel_model.support)} support vectors "
            f"in {elapsed_seconds:.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument(
        "--plain-cells", type=int, default=81, help="Number of grid points sampled for GridSearchCV."
    )
    arguments = parser.parse_args()
    time_search(arguments.rows, arguments.plain_cells)
    time_prediction(arguments.rows)


if __name__ == "__main__":
    main()
