"""Evaluates a bundle's predictions on a labeled dataset."""

from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from memorability_core.array_type import Array
from memorability_core.files.feature_file import find_feature_file
from memorability_core.files.tables import create_data_error
from memorability_core.progress_bar import stderr
from memorability_core.results import TARGETS, Result, Target
from memorability_scorer.bundle import Bundle
from memorability_scorer.metrics import Metric
from memorability_scorer.scoring import build_result
from memorability_trainer.data.deduplication import group_duplicates, is_in_training_set
from memorability_trainer.data.examples import Example, get_inputs
from memorability_trainer.data.loading import LabeledDataset, load_examples
from memorability_trainer.data.readers import read_dataset
from memorability_trainer.data.readers.directory import SCORE_COMMAND_HINT, get_dataset_directory
from memorability_trainer.data.readers.label_row import find_out_of_range_row
from memorability_trainer.metrics.statistics import FUSION_NAME, compute_metrics
from memorability_trainer.metrics.tables import METRIC_COLUMNS, format_metric_row, render_markdown_table
from memorability_worker.local import LocalWorker


@dataclass(frozen=True)
class Evaluation:
    """The result of `memorability.evaluate` for one bundle.

    Attributes
    ----------
    model : str
        The bundle's name.
    short_term, long_term : Metric or None
        The fusion's entry in `metrics` for each target, or None if there is none.
    metrics : list of Metric
        Metrics of the fusion and of each head, on the inputs that are not in the training set.
    trained_on_metrics : list of Metric
        The same metrics on the inputs that are in the training set.
    left_out : list of str
        A "name: reason" entry for each label row that was excluded.
    names : list of str
        The name of each example.
    scores : dict of str to ndarray of shape (n_examples,)
        The predicted scores for each target, in the order of `names`.
    is_trained_on : ndarray of shape (n_examples,) or None
        Whether each example is in the training set. None if the bundle does not record its training inputs.
    examples : list of Example
        The label row and features of each example.
    bundle : Bundle
        The evaluated bundle.
    """

    model: str
    metrics: list[Metric]
    trained_on_metrics: list[Metric]
    left_out: list[str]
    scores: dict[Target, Array] = field(repr=False)
    is_trained_on: Array | None = field(repr=False)
    examples: list[Example] = field(repr=False)
    bundle: Bundle = field(repr=False)

    @property
    def names(self) -> list[str]:
        return [example.row.name for example in self.examples]

    @property
    def short_term(self) -> Metric | None:
        return self._get_fusion_metric("short_term")

    @property
    def long_term(self) -> Metric | None:
        return self._get_fusion_metric("long_term")

    def _get_fusion_metric(self, target: Target) -> Metric | None:
        return next(
            (metric for metric in self.metrics if (metric.target, metric.system) == (target, FUSION_NAME)),
            None,
        )

    def build_results(self) -> list[Result]:
        """Return a `Result` for each example that has a finite score for at least one target."""
        has_score = [
            np.isfinite(example_scores).any() for example_scores in zip(*self.scores.values(), strict=True)
        ]
        return [
            build_result(
                example.row.name,
                {"whole": dict(example.input.features)},
                "\n".join(example.input.captions),
                self.bundle,
            )
            for example in compress(self.examples, has_score)
        ]

    def to_dict(self) -> dict[str, object]:
        """Return a JSON-serializable dict with each target's fusion metrics, and the heads' under "heads"."""
        trained_on = None
        if self.is_trained_on is not None:
            names = list(compress(self.names, self.is_trained_on))
            trained_on = {"videos": names, **_group_metrics_by_target(self.trained_on_metrics)}
        return {
            "model": self.model,
            **_group_metrics_by_target(self.metrics),
            "trained_on": trained_on,
            "left_out": self.left_out,
        }

    def get_leakage_warning(self) -> str | None:
        """Return a warning if the dataset includes or may include training inputs, otherwise None."""
        if self.is_trained_on is None:
            return "This bundle does not record what it was trained on. Any such inputs raise these figures."
        if not (trained_on_count := int(self.is_trained_on.sum())):
            return None
        return (
            f"The bundle was trained on {trained_on_count:,} of these {len(self.examples):,} inputs. "
            "Their figures stand apart, and are no test: the model card has cross-validated ones."
        )

    def to_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the formatted metric rows.

        If `trained_on_metrics` is not empty, an extra first column distinguishes its rows from those of
        `metrics`.
        """
        if not self.trained_on_metrics:
            return [*METRIC_COLUMNS], [format_metric_row(metric) for metric in self.metrics]
        metrics_by_subset = {"new": self.metrics, "trained on": self.trained_on_metrics}
        rows = [
            [subset, *format_metric_row(metric)]
            for subset, metrics in metrics_by_subset.items()
            for metric in metrics
        ]
        return ["inputs", *METRIC_COLUMNS], rows

    def _repr_markdown_(self) -> str:
        return f"{render_markdown_table(*self.to_table())}\n\n{self.get_leakage_warning() or ''}"


def _group_metrics_by_target(metrics: list[Metric]) -> dict[str, object]:
    """Return each target's fusion metrics as a dict, with the other `metrics` under "heads".

    The value is None for a target that has no fusion metric.
    """
    summary: dict[str, object] = {}
    for target in TARGETS:
        metrics_by_system = {
            metric.system: {
                key: value for key, value in asdict(metric).items() if key not in ("set", "target", "system")
            }
            for metric in metrics
            if metric.target == target
        }
        summary[target] = (
            {**metrics_by_system.pop(FUSION_NAME), "heads": metrics_by_system}
            if FUSION_NAME in metrics_by_system
            else None
        )
    return summary


def read_test_set(data_path: Path, require_labels: bool = True) -> LabeledDataset:
    """Read the dataset at `data_path`, including its unlabeled rows.

    Raise `invalid_data` if `require_labels` is true and no row has a label.
    """
    rows = read_dataset(data_path, keep_unlabeled=True)
    if require_labels and not any(row.labels for row in rows):
        raise create_data_error(str(data_path), f"no video has a label. {SCORE_COMMAND_HINT}")
    if any(find_out_of_range_row(rows, target) for target in TARGETS):
        stderr.print("Labels that are not between 0 and 1 give correlations, but no MSE or coverage.")
    return LabeledDataset(
        data_path.resolve().name, data_path, rows, find_feature_file(get_dataset_directory(data_path))
    )


def evaluate_bundle(bundle: Bundle, dataset: LabeledDataset, worker: LocalWorker) -> Evaluation:
    """Score `dataset` with `bundle`, and compute separate metrics for unseen inputs and training inputs.

    Raise `invalid_data` if no label row has an input that `bundle` can score.
    """
    manifest = bundle.manifest
    loaded_examples, left_out = load_examples(
        dataset, manifest.features, manifest.reads_words, worker, bundle.files
    )
    if not loaded_examples:
        raise create_data_error(
            str(dataset.path), "no label row has the video or caption that this bundle requires."
        )
    examples = group_duplicates(loaded_examples)
    predictions = manifest.predict(get_inputs(examples))

    def compute_subset_metrics(mask: Array) -> list[Metric]:
        metrics, subset = [], list(compress(examples, mask))
        for target, prediction in predictions.items():
            is_on_scale = not find_out_of_range_row(dataset.rows, target)
            uncertainties = prediction.uncertainties[:, mask]
            metrics += compute_metrics(
                FUSION_NAME, target, subset, prediction.scores[mask], uncertainties, is_on_scale
            )
            for output, scores in prediction.head_scores.items():
                metrics += compute_metrics(
                    output.format_label(target), target, subset, scores[mask], None, is_on_scale
                )
        return metrics

    is_trained_on = None if manifest.trained_on is None else is_in_training_set(examples, manifest.trained_on)
    training_mask = np.zeros(len(examples), bool) if is_trained_on is None else is_trained_on
    scores = {target: prediction.scores for target, prediction in predictions.items()}
    return Evaluation(
        manifest.name,
        compute_subset_metrics(~training_mask),
        compute_subset_metrics(training_mask),
        left_out,
        scores,
        is_trained_on,
        examples,
        bundle,
    )
