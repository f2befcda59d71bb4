"""Formats metrics and differences as table rows for the terminal, model card, HTML report and notebooks."""

import re
from collections.abc import Iterable, Sequence

from memorability_core.results import format_target
from memorability_scorer.metrics import Metric, SpearmanDifference

METRIC_COLUMNS = (
    "target",
    "system",
    "videos",
    "Spearman ρ (95% interval)",
    "Pearson",
    "MSE",
    "80% interval covers",
    "a margin's lead is right",
)
DIFFERENCE_COLUMNS = ("target", "first", "second", "videos", "difference in ρ (95% interval)", "better")


def format_estimate(estimate: float | None, interval: tuple[float, float] | None, sign: str = "") -> str:
    """Format `estimate` with its `interval`, if any. `sign` is a format specification's sign option."""
    if estimate is None:
        return "undefined"
    return f"{estimate:{sign}.3f}" + (
        f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else ""
    )


def format_metric_row(metric: Metric) -> list[str]:
    """Return the formatted cells of `metric`, in the order of `METRIC_COLUMNS`."""
    return [
        format_target(metric.target),
        metric.system,
        f"{metric.videos:,}",
        format_estimate(metric.spearman, metric.interval),
        "" if metric.pearson is None else f"{metric.pearson:.3f}",
        "" if metric.mse is None else f"{metric.mse:.4f}",
        *(
            "" if fraction is None else f"{fraction:.1%}"
            for fraction in (metric.coverage, metric.right_at_margin)
        ),
    ]


def get_significant_sign(difference: SpearmanDifference) -> int:
    """Return 1 if the interval of `difference` is above zero, -1 if it is below zero, and otherwise 0."""
    low, high = difference.interval or (0, 0)
    return (low > 0) - (high < 0)


def format_difference_row(difference: SpearmanDifference) -> list[str]:
    """Return the formatted cells of `difference`, in the order of `DIFFERENCE_COLUMNS`."""
    return [
        format_target(difference.target),
        difference.first,
        difference.second,
        f"{difference.videos:,}",
        format_estimate(difference.difference, difference.interval, "+"),
        {1: difference.first, -1: difference.second, 0: "too close to call"}[
            get_significant_sign(difference)
        ],
    ]


def escape_markdown(text: str) -> str:
    """Collapse whitespace and escape Markdown syntax in `text`, such as a recipe or directory name."""
    return re.sub(r"[\\|<\[*`]", r"\\\g<0>", " ".join(text.split()))


def render_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(escape_markdown, row))} |" for row in [header, ["---"] * len(header), *rows]
    )
