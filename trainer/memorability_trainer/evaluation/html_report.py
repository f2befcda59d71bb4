"""Renders an `Evaluation` or a `PairedEvaluation` as a self-contained HTML report with plots."""

import base64
import io
from collections.abc import Sequence
from html import escape

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memorability_core.results import Target, format_target
from memorability_trainer.data.examples import get_labels
from memorability_trainer.evaluation.comparison import PairedEvaluation
from memorability_trainer.evaluation.evaluator import Evaluation
from memorability_trainer.metrics.tables import METRIC_COLUMNS, format_metric_row

_STYLESHEET = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem}"
    "img{max-width:100%}table{border-collapse:collapse}"
    "td,th{padding:.3rem .7rem;border-bottom:1px solid #ddd;text-align:left}"
)


def _render_target_plots(evaluation: Evaluation, target: Target) -> str:
    """Return HTML for `target`: a scatter plot of unseen inputs, and each system's ρ with its interval."""
    figure = Figure((11, 4), layout="constrained")
    scatter_axes, interval_axes = figure.subplots(1, 2)
    unseen_selector = slice(None) if evaluation.is_trained_on is None else ~evaluation.is_trained_on
    scatter_axes.scatter(
        evaluation.scores[target][unseen_selector],
        get_labels(evaluation.examples, target)[unseen_selector],
        s=10,
        alpha=0.4,
        linewidths=0,
    )
    scatter_axes.set(xlabel="predicted", ylabel="measured")
    rows = [
        (metric.system, metric.spearman, metric.interval)
        for metric in evaluation.metrics
        if metric.target == target
    ]
    _draw_intervals(interval_axes, rows, "Spearman ρ")
    figure_html = _render_figure(figure, "Predicted against measured, and ρ by head")
    return f"<h3>{format_target(target)}</h3>{figure_html}"


def _draw_intervals(
    axes: Axes, rows: Sequence[tuple[str, float | None, tuple[float, float] | None]], metric_name: str
) -> None:
    """Plot each (name, estimate, interval) in `rows` as a point on a horizontal line in `axes`."""
    for row_index, (_, estimate, interval) in enumerate(rows):
        axes.plot(interval or [], [row_index] * len(interval or []), color="C0")
        axes.plot(estimate or 0, row_index, "o", color="C0")
    axes.set_yticks(range(len(rows)), [name for name, *_ in rows], parse_math=False)
    axes.axvline(0, color="grey", linewidth=0.5)
    axes.set(xlabel=f"{metric_name}, with its 95% interval", ylim=(len(rows) - 0.3, -0.7))


def _render_figure(figure: Figure, alt_text: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return (
        f'<img alt="{alt_text}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    )


def _render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def render_row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return (
        f"<table>{render_row(header, 'th')}{''.join(render_row(row, 'td') for row in rows)}</table>"
        if rows
        else ""
    )


def _render_bundle_section(evaluation: Evaluation) -> str:
    metrics_table, trained_on_table = (
        _render_table(METRIC_COLUMNS, [format_metric_row(metric) for metric in metrics])
        for metrics in (evaluation.metrics, evaluation.trained_on_metrics)
    )
    plots = "".join(
        _render_target_plots(evaluation, target)
        for target in dict.fromkeys(metric.target for metric in evaluation.metrics)
    )
    excluded_items = "".join(f"<li>{escape(line)}</li>" for line in evaluation.left_out)
    return (
        f"<h2>{escape(evaluation.model)}</h2>"
        f"<p>{escape(evaluation.get_leakage_warning() or '')}</p>{metrics_table}{plots}"
        f"{trained_on_table and f'<h3>Inputs that it was trained on</h3>{trained_on_table}'}"
        f"{excluded_items and f'<h3>Left out</h3><ul>{excluded_items}</ul>'}"
    )


def _render_differences_section(paired_evaluation: PairedEvaluation) -> str:
    rows = [
        (
            f"{difference.first} less {difference.second}, {format_target(difference.target)}",
            difference.difference,
            difference.interval,
        )
        for difference in paired_evaluation.differences
    ]
    figure = Figure((11, 1 + 0.35 * len(rows)), layout="constrained")
    _draw_intervals(figure.subplots(), rows, "Paired difference in Spearman ρ")
    plot = _render_figure(figure, "The differences and their intervals") if rows else ""
    return (
        f"<h2>Paired differences</h2><p>{escape(paired_evaluation.get_leakage_warning() or '')}</p>"
        f"{_render_table(*paired_evaluation.to_table())}{plot}"
    )


def render_evaluation(result: Evaluation | PairedEvaluation) -> str:
    """Return the HTML report of `result`, with its plots embedded as PNG data URLs."""
    evaluations, differences_section = (
        (result.evaluations, _render_differences_section(result))
        if isinstance(result, PairedEvaluation)
        else ([result], "")
    )
    title = escape(f"Evaluation of {', '.join(evaluation.model for evaluation in evaluations)}")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLESHEET}</style>"
        f"<h1>{title}</h1>{differences_section}{''.join(map(_render_bundle_section, evaluations))}</html>"
    )
