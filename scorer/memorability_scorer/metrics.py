"""Evaluation metrics, in the format that manifests and `evaluate` record."""

from dataclasses import dataclass

from memorability_core.results import Target


@dataclass(frozen=True)
class Metric:
    """The accuracy of one `system`, such as the fusion or a head, on one dataset and target.

    `videos` is the video count. `interval` is the 95% bootstrap interval of `spearman` over videos, and
    `coverage` is the fraction of labels within their 80% prediction intervals. `coverage` and `mse` are None
    if labels and scores have different scales.
    """

    set: str
    target: Target
    system: str
    videos: int
    spearman: float | None
    interval: tuple[float, float] | None
    pearson: float | None
    mse: float | None
    coverage: float | None = None
    # Fraction of correctly ordered pairs among those whose scores differ by about one margin.
    right_at_margin: float | None = None


@dataclass(frozen=True)
class SpearmanDifference:
    """The Spearman correlation of the system `first` minus that of `second`, on the same videos.

    `videos` is the video count, and `interval` is the paired 95% confidence interval.
    """

    set: str
    target: Target
    first: str
    second: str
    videos: int
    difference: float | None
    interval: tuple[float, float] | None
