"""Contract tests for every head: it learns a synthetic signal, and NumPy inference matches the training
library.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from memorability_core.correlations import compute_spearman
from memorability_scorer.fusion import Fusion, FusionMember
from memorability_scorer.heads import OutputKey, concatenate_features
from memorability_scorer.quantization import quantize_matrix
from memorability_scorer.sources import Vocabulary
from memorability_scorer.tensors import Tensor, TensorContext, TensorOrQuantized, compute_squared_distances
from memorability_trainer.heads import (
    FEATURE_HEAD_KINDS,
    ann,
    import_head_module,
    kernel_ridge,
    ridge,
    rnn,
    svr,
)
from memorability_trainer.heads.folds import generate_test_masks
from memorability_trainer.heads.quantization import quantize_support_vectors
from memorability_trainer.heads.training_data import TrainingData
from memorability_trainer.recipes.schema import SourceRecipe

pytestmark = pytest.mark.main_path


def create_training_rows(use_tokens=False, row_count=300, **preprocessing):
    """Return `row_count` seeded `TrainingData` whose two targets are noisy linear functions of the last
    column.

    With `use_tokens`, each row is 20 token IDs instead of 12 floats. `preprocessing` holds `SourceRecipe`
    fields.
    """
    rng = np.random.default_rng(0)
    x = (
        rng.integers(1, 5, (row_count, 20)).astype(float)
        if use_tokens
        else rng.normal(size=(row_count, 12)) * np.linspace(0.5, 1, 12)
    )
    y = 0.7 + 0.1 * (x[:, -1:] - x.mean()) * [1, -1] + 0.01 * rng.normal(size=(row_count, 2))
    inputs = [SourceRecipe(feature="words" if use_tokens else "x", **preprocessing)]
    return TrainingData(
        inputs,
        [x],
        y,
        np.ones_like(y),
        np.arange(row_count),
        np.zeros(row_count, int),
        [0, 0],
        [(x[:0], np.arange(0))],
        0,
    )


@pytest.mark.parametrize("kind", FEATURE_HEAD_KINDS)
def test_head_learns_both_targets_deterministically_with_missing_labels(kind):
    all_rows, module = create_training_rows(use_tokens=kind == "rnn", row_count=700), import_head_module(kind)
    training_split = all_rows.select_rows(np.arange(600))
    training_split.labels[::3, 1] = np.nan
    predictions, repeated_predictions = (
        module.fit(training_split, training_split.matrices[0], module.Options()).predict(
            all_rows.matrices[0][600:]
        )
        for _ in "12"
    )
    assert (predictions == repeated_predictions).all()
    assert (
        min(
            compute_spearman(predictions[:, target_index], all_rows.labels[600:, target_index])
            for target_index in (0, 1)
        )
        > 0.6
    )
    assert np.abs(predictions.mean(0) - 0.7).max() < 0.06


@pytest.mark.parametrize("gamma", ["auto", "scale", 0.3])
def test_svr_and_preprocessing_match_scikit_learn(gamma):
    training_data = create_training_rows(standardise=True, pca=0.8)
    x = concatenate_features(training_data.fit_transforms(), training_data.matrices)
    actual = svr.fit(training_data, x, svr.Options(c=[0.5], gamma=[gamma], epsilon=0.01)).predict(x)
    reference_pipeline = make_pipeline(StandardScaler(), PCA(0.8), SVR(C=0.5, gamma=gamma, epsilon=0.01))
    assert (
        np.abs(
            actual[:, 1]
            - reference_pipeline.fit(training_data.matrices[0], training_data.labels[:, 1]).predict(
                training_data.matrices[0]
            )
        ).max()
        < 2e-3
    )


def run_both_grid_searches(training_data, options, monkeypatch):
    """Run `svr.search` and `GridSearchCV` on `training_data` over the grid in `options`.

    Return the Spearman scores of each, with shape (gamma count, C count), and the status of each fit in
    `svr.search`, which is 1 if the fit reached its iteration limit.
    """
    splits = [
        (np.flatnonzero(~validation_mask), np.flatnonzero(validation_mask))
        for validation_mask in generate_test_masks(training_data.groups, training_data.set_indices, 4, 0)
    ]
    parameter_grid = {"svr__C": options.c, "svr__gamma": options.gamma}
    reference_search = GridSearchCV(
        make_pipeline(PCA(6), SVR(epsilon=0.05)),
        parameter_grid,
        scoring=make_scorer(compute_spearman),
        cv=splits,
    )
    expected = reference_search.fit(training_data.matrices[0], training_data.labels[:, 0]).cv_results_[
        "mean_test_score"
    ]
    fit_statuses, original_fit = [], SVR.fit
    monkeypatch.setattr(
        SVR, "fit", lambda self, *args: fit_statuses.append(original_fit(self, *args).fit_status_)
    )
    return (
        svr.run_grid_search(training_data, options)[0],
        expected.reshape(len(options.c), -1).T,
        fit_statuses,
    )


def test_grid_search_matches_gridsearchcv_with_fewer_fits(monkeypatch):
    options = svr.Options(c=[0.01, 1, 100, 1000, 10_000], gamma=[0.3, 1.0], epsilon=0.05)
    actual, expected, fit_statuses = run_both_grid_searches(create_training_rows(pca=6), options, monkeypatch)
    assert np.abs(actual - expected).max() < 5e-3
    # 2 targets, 4 folds and 2 gammas, with on average at most 3 of the 5 values of C.
    assert len(fit_statuses) <= 2 * 4 * 2 * 3


def test_iteration_limit_approximately_preserves_grid_scores_and_best_parameters(monkeypatch):
    training_data = create_training_rows(pca=6, row_count=160)
    training_data.labels[:] += np.random.default_rng(1).normal(0, 0.1, training_data.labels.shape)
    options = svr.Options(c=[0.01, 1, 100, 1000], gamma=[0.003, 0.03], epsilon=0.05)
    actual, expected, fit_statuses = run_both_grid_searches(training_data, options, monkeypatch)
    assert any(fit_statuses) and np.abs(actual - expected)[:, :2].max() < 5e-3
    assert np.abs(actual - expected).max() < 0.05 and actual.argmax() == expected.argmax()


def test_kernel_ridge_matches_gaussian_process_with_per_set_intercept():
    training_data = create_training_rows(row_count=90)
    training_data = replace(
        training_data,
        set_indices=np.arange(90) % 3,
        weights=np.tile([[1.0], [2.0], [3.0]], (30, 2)),
        scale_set_indices=[1, 1],
    )
    (x,), y = training_data.matrices, training_data.labels[:, 0]
    actual = kernel_ridge.fit(training_data, x, kernel_ridge.Options(alpha=0.4, gamma=0.1)).predict(x)[:, 0]
    kernel = rbf_kernel(x, gamma=0.1)
    reference_model = KernelRidge(0.4, kernel="precomputed")
    reference_model.fit(
        kernel + (training_data.set_indices[:, None] == training_data.set_indices),
        y - y.mean(),
        training_data.weights[:, 0] / 2,
    )
    assert actual == pytest.approx(
        y.mean() + reference_model.predict(kernel + (training_data.set_indices == 1)), abs=1e-6
    )


def test_kernel_ridge_search_selects_options_with_highest_spearman():
    training_data = create_training_rows(standardise=True)
    options = kernel_ridge.Options(alpha=[0.1, 1e-9], gamma=[30, 0.01])
    assert kernel_ridge.fit(
        training_data, concatenate_features(training_data.fit_transforms(), training_data.matrices), options
    ).gammas == [0.01, 0.01]


def test_ridge_matches_scikit_learn():
    training_data = create_training_rows()
    actual = ridge.fit(training_data, x := training_data.matrices[0], ridge.Options(alpha=[3])).predict(x)
    assert np.allclose(actual, Ridge(3).fit(x, training_data.labels).predict(x))


@pytest.mark.parametrize("module", [ann, rnn])
def test_neural_head_inference_matches_torch(module):
    training_data, options = (
        create_training_rows(use_tokens=module is rnn),
        module.Options(epochs=2, standardise_target=True),
    )
    x = training_data.matrices[0]
    expected = module.train_model(training_data, x, options)(
        torch.tensor(x).to(torch.long if module is rnn else torch.float)
    )
    assert np.abs(module.fit(training_data, x, options).predict(x) - expected.detach().numpy()).max() < 1e-5


def test_captions_are_lowercased_tokenized_and_left_padded():
    (row,) = Vocabulary(words="a dog runs").encode_captions(["A big-dog, RUNS!"])
    assert row.tolist() == [0] * 17 + [1, 2, 3]


@pytest.mark.parametrize(
    ("method", "expected"), [("weighted", [1.22 / 1.8, 0.5]), ("max", [0.9, 0.5]), ("min", [0.5, 0.5])]
)
def test_fusion_ignores_head_with_nan_score(method, expected):
    outputs = {
        OutputKey("a", "short_term"): np.array([0.5, 0.5]),
        OutputKey("b", "short_term"): np.array([0.9, np.nan]),
    }
    members = [FusionMember(output=key, weight=weight) for key, weight in zip(outputs, (1, 0.8), strict=True)]
    assert Fusion(target="short_term", method=method, members=members).combine_outputs(
        outputs
    ).fused_scores == pytest.approx(expected)


@given(
    st.lists(st.integers(0, 30), min_size=2).filter(lambda groups: len({*groups}) > 1),
    st.integers(2, 6),
    st.integers(0, 99),
)
def test_folds_hold_out_every_row_once_and_never_split_a_group(groups, fold_count, seed):
    groups = np.array(groups)
    masks = list(generate_test_masks(groups, groups % 3, fold_count, seed))
    assert (np.sum(masks, 0) == 1).all()
    assert not any({*groups[mask]} & {*groups[~mask]} for mask in masks)
    for set_mask in (groups % 3 == set_index for set_index in range(3)):
        assert np.ptp([len({*groups[mask & set_mask]}) for mask in masks]) <= 1


@given(st.integers(0, 99), st.booleans())
@settings(max_examples=10)
def test_quantized_matrix_round_trips_at_four_bits_per_element(seed, is_quantized):
    matrix = np.random.default_rng(seed).normal(np.arange(200), np.arange(200) % 5, (400, 200))
    matrix = quantize_matrix(matrix) if is_quantized else matrix
    adapter = TypeAdapter(Tensor)
    tensor_name = adapter.dump_python(matrix, context=(tensor_context := TensorContext()))
    assert tensor_context.arrays[tensor_name].nbytes == matrix.size * (0.5 if is_quantized else 4)
    assert np.allclose(
        adapter.validate_python(tensor_name, context=tensor_context),
        matrix,
        atol=1e-9 if is_quantized else 1e-4,
        rtol=0,
    )
    loaded_matrix = TypeAdapter(TensorOrQuantized).validate_python(tensor_name, context=tensor_context)
    assert getattr(loaded_matrix, "levels", loaded_matrix).nbytes == matrix.size * (1 if is_quantized else 8)
    assert np.allclose(
        compute_squared_distances(matrix[:3], loaded_matrix),
        compute_squared_distances(matrix[:3], matrix),
        atol=1e-6,
    )
    assert TypeAdapter(TensorOrQuantized).dump_python(
        loaded_matrix, context=(second_context := TensorContext())
    )
    assert [array.nbytes for array in second_context.arrays.values()] == [
        array.nbytes for array in tensor_context.arrays.values()
    ]


@given(st.integers(0, 99))
@settings(max_examples=5)
def test_support_rounding_stays_on_grid_and_has_lower_error_than_nearest_rounding(seed):
    rng = np.random.default_rng(seed)
    support_rows, query_rows = rng.normal(size=(2, 600, 100)) * (np.arange(100) % 5)
    dual_coefficients = rng.normal(size=(600, 2)) * [1, 1e-3]
    rounded_rows = quantize_support_vectors(support_rows, dual_coefficients)
    assert np.allclose(quantize_matrix(rounded_rows), rounded_rows, rtol=1e-12, atol=1e-12)
    exact_predictions, rounded_predictions, nearest_predictions = (
        np.exp(-compute_squared_distances(query_rows, support_matrix) / 4000) @ dual_coefficients
        for support_matrix in (support_rows, rounded_rows, quantize_matrix(support_rows))
    )
    assert (
        (rounded_predictions - exact_predictions).std(0)
        < (nearest_predictions - exact_predictions).std(0) / 2
    ).all()
