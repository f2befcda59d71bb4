"""Converts a user's scikit-learn SVR pipeline to a bundle. This is the only module that unpickles data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Normalizer
from sklearn.svm import SVR

from memorability_core.bundles import MODEL_CARD_FILENAME
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import FeatureSpec
from memorability_core.features import format_part_key
from memorability_core.results import Target
from memorability_scorer.bundle import Manifest
from memorability_scorer.fusion import Fusion, FusionMember
from memorability_scorer.heads import FeatureTransform, Head, OutputKey
from memorability_scorer.predictor import Predictor
from memorability_scorer.regressors import KernelRegressor
from memorability_scorer.sources import FeatureSource
from memorability_trainer.bundles.writer import save_bundle
from memorability_worker.extractors.base import Extractor

_DESCRIPTION = (
    "Converted from a scikit-learn pipeline. Its error is unmeasured, so its results carry no interval."
)


def _create_pipeline_error(path: Path, problem: str) -> MemorabilityError:
    return MemorabilityError(
        ErrorCode.INVALID_BUNDLE,
        f"{path.name} {problem}. It must be a fitted RBF SVR, alone or after scalers and PCA.",
    )


def _load_pipeline_steps(path: Path) -> tuple[list[Any], SVR]:
    """Unpickle the estimator at `path`, and return its transformers and its final fitted RBF `SVR`."""
    try:
        model = joblib.load(path)
    except Exception as error:
        raise _create_pipeline_error(path, f"cannot be loaded ({error})") from error
    model = getattr(model, "best_estimator_", model)
    *transformers, svr = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    if not isinstance(svr, SVR) or svr.kernel != "rbf" or not hasattr(svr, "support_vectors_"):
        raise _create_pipeline_error(path, f"has the final estimator {svr!r:.80}")
    return [step for step in transformers if step not in (None, "passthrough")], svr


def _convert_pipeline_to_head(
    path: Path, target: Target, sources: list[FeatureSource], feature_count: int
) -> Head:
    """Return a head for `target` that is equivalent to the pipeline at `path`.

    Raise `MemorabilityError` if its transformers are not affine, or it does not take `feature_count`
    features.
    """
    transformers, svr = _load_pipeline_steps(path)
    if any(isinstance(transformer, Normalizer) for transformer in transformers):
        raise _create_pipeline_error(path, "contains a Normalizer")
    if (expected_feature_count := [*transformers, svr][0].n_features_in_) != feature_count:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"{path.name} expects {expected_feature_count} input features; "
            f"the selected features have {feature_count} columns.",
        )

    def apply_transformers(rows: Any) -> Any:
        for transformer in transformers:
            rows = transformer.transform(rows)
        return np.asarray(rows, np.float64)

    # An affine map is determined by its values at zero and at each unit vector.
    offset = apply_transformers(np.zeros((1, feature_count)))
    matrix = apply_transformers(np.eye(feature_count)) - offset
    probe_rows = np.random.default_rng(0).normal(size=(16, feature_count))
    if not np.allclose(
        probe_rows @ matrix + offset,
        apply_transformers(probe_rows),
        rtol=1e-3,
        atol=1e-3 * np.abs(matrix).max(),
    ):
        raise _create_pipeline_error(path, "contains a step that is not linear")
    projected_offset = offset @ np.linalg.pinv(matrix)
    transform = FeatureTransform(
        shift=-projected_offset[0], scale=np.ones(feature_count), projection=matrix if transformers else None
    )
    regressor = KernelRegressor(
        support=svr.support_vectors_ - offset + projected_offset @ matrix,
        dual=svr.dual_coef_.T,
        gammas=[svr._gamma],
        intercepts=[svr.intercept_[0]],
    )
    return Head(name="svr", targets=[target], sources=sources, transforms=[transform], regressor=regressor)


def measure_part_dimension(extractor: Extractor, part: str) -> int:
    """Run `extractor` on a dummy input, and return the column count of its output `part`.

    Raise `MemorabilityError` if the output has no such part.
    """
    if extractor.modality == "caption":
        parts = extractor(["a caption"])
    else:
        side_pixels = extractor.sampling.view.crop_side or extractor.sampling.view.side
        parts = extractor(np.zeros((len(extractor.sampling.times(0)), side_pixels, side_pixels, 3), np.uint8))
    if part not in parts:
        choices = ", ".join(format_part_key(extractor.name, part_name) for part_name in parts)
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH, f"{extractor.name} has no part {part!r}. Choose from: {choices}."
        )
    return parts[part].shape[1]


def convert_pipelines(
    pipelines: Mapping[Target, Path], features: list[tuple[FeatureSpec, str, int]], output_directory: Path
) -> None:
    """Convert the pickled `pipelines`, one per target, and save the bundle in `output_directory`.

    `features` lists each feature's spec, part and dimension, in the column order that the pipelines expect.
    """
    sources = [FeatureSource(feature=spec.name, part=part) for spec, part, _ in features]
    heads = [
        _convert_pipeline_to_head(path, target, sources, sum(dimension for *_, dimension in features))
        for target, path in pipelines.items()
    ]
    fusions = [
        Fusion(target=target, members=[FusionMember(output=OutputKey("svr", target), weight=1)])
        for target in pipelines
    ]
    manifest = Manifest(
        name=output_directory.resolve().name,
        description=_DESCRIPTION,
        features=list(dict.fromkeys(spec for spec, *_ in features)),
        predictor=Predictor(heads=heads, fusions=fusions),
    )
    save_bundle(
        output_directory,
        manifest,
        {MODEL_CARD_FILENAME: f"# Model card: {manifest.name}\n\n{_DESCRIPTION}\n"},
        {},
    )
