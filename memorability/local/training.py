"""The public `train` and `evaluate` functions."""

__lazy_modules__ = [
    "memorability_trainer.evaluation",
    "memorability_trainer.build",
    "memorability_trainer.evaluation.evaluator",
    "memorability_trainer.evaluation.comparison",
]

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from memorability.local.session import get_shared_session
from memorability_core.bundles import AnyPath, BundleFiles
from memorability_core.extras import require_extra
from memorability_scorer.bundle import load_bundle
from memorability_trainer.build import Training, build_bundle, load_recipe
from memorability_trainer.evaluation import evaluator
from memorability_trainer.evaluation.comparison import PairedEvaluation, compare_evaluations
from memorability_trainer.evaluation.evaluator import Evaluation, read_test_set

__all__ = ["Evaluation", "PairedEvaluation", "Training", "evaluate", "train"]


def train(
    recipe: AnyPath | Mapping[str, Any],
    data: AnyPath,
    out: AnyPath,
    *,
    start: AnyPath | None = None,
    seed: int | None = None,
    separate_targets: bool = False,
    organiser_features: bool = False,
) -> Training:
    """Cross-validate a recipe, train it on the whole dataset, and write a model bundle.

    Parameters
    ----------
    recipe : path-like or mapping
        The name of a built-in recipe, a TOML file, or a mapping with the same keys. See docs/recipes.md.
    data : path-like
        Dataset directory of labels, captions and videos, or one label file in it.
    out : path-like
        Directory to which the bundle is written.
    start : path-like, optional
        Base bundle to stack on: ``"default"``, ``"fast"`` or a directory. Overrides the recipe's `start`.
    seed : int, optional
        Random seed. Overrides the recipe's `seed`.
    separate_targets : bool, default=False
        If true, train each target on its own labels only, as MediaEval's required runs specify.
    organiser_features : bool, default=False
        If true, read the MediaEval organisers' feature files instead of extracting those features.

    Returns
    -------
    Training
        The bundle's `path`, cross-validated `metrics`, `gains` over `start`, and the labels that were
        `left_out`. It is path-like, so it is accepted wherever a bundle directory is.

    Raises
    ------
    MemorabilityError
        If `recipe` or `data` is invalid, `out` cannot be written, or the ``train`` extra is missing. Its
        `code` identifies the cause.

    Examples
    --------
    >>> import memorability
    >>> head = {"name": "ridge", "kind": "ridge", "inputs": [{"feature": "siglip2"}]}
    >>> training = memorability.train({"heads": [head]}, data="my-data", out="ridge-model")
    >>> result = memorability.score("clip.mp4", model=training)
    """
    require_extra("train")
    parsed_recipe = load_recipe(
        recipe, start=start and os.fspath(start), seed=seed, separate_targets=separate_targets or None
    )
    return build_bundle(parsed_recipe, Path(data), Path(out), get_shared_session().worker, organiser_features)


@overload
def evaluate(bundle: AnyPath, data: AnyPath) -> Evaluation: ...
@overload
def evaluate(bundle: list[Any] | tuple[AnyPath, ...], data: AnyPath) -> PairedEvaluation: ...
def evaluate(bundle: AnyPath | Sequence[AnyPath], data: AnyPath) -> Evaluation | PairedEvaluation:
    """Evaluate one or more model bundles on a labeled dataset.

    Parameters
    ----------
    bundle : path-like or sequence of path-like
        ``"default"``, ``"fast"``, a bundle directory or a `Training`, or a list or tuple of these.
    data : path-like
        Dataset directory of labels, captions and videos, or one label file in it.

    Returns
    -------
    Evaluation or PairedEvaluation
        For one bundle, an `Evaluation` with the Spearman, Pearson and MSE metrics of each target. For a
        sequence, a `PairedEvaluation` with each evaluation and the paired differences between bundles.

    Raises
    ------
    MemorabilityError
        If a bundle cannot be loaded, `data` is invalid, or the ``train`` extra is missing.

    Examples
    --------
    >>> import memorability
    >>> spearman = memorability.evaluate("default", data="my-test-data").short_term.spearman
    >>> differences = memorability.evaluate(["default", "fast"], data="my-test-data").differences
    """
    require_extra("train")
    test_set, worker = read_test_set(Path(data)), get_shared_session().worker

    def evaluate_named_bundle(name_or_path: AnyPath) -> Evaluation:
        return evaluator.evaluate_bundle(
            load_bundle(BundleFiles.from_name_or_path(name_or_path)), test_set, worker
        )

    return (
        evaluate_named_bundle(bundle)
        if isinstance(bundle, str | os.PathLike)
        else compare_evaluations([*map(evaluate_named_bundle, bundle)])
    )
