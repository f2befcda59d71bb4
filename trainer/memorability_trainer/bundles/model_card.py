"""Renders the model card that training writes into a bundle."""

from memorability_core.results import format_target
from memorability_scorer.bundle import Manifest
from memorability_scorer.metrics import SpearmanDifference
from memorability_trainer.metrics.statistics import FUSION_NAME
from memorability_trainer.metrics.tables import (
    METRIC_COLUMNS,
    escape_markdown,
    format_estimate,
    format_metric_row,
    get_significant_sign,
    render_markdown_table,
)
from memorability_trainer.recipes.schema import Recipe

_METRICS_EXPLANATION = (
    "ρ says how well the scores put the inputs in people's order: 0 is chance, and 1 is perfect. The fusion "
    "is the whole model, and a head is one part of it. The 80% interval should cover 80% of the labels, and "
    "a lead of one margin should be right 75% of the time."
)
_COMPARISON_PHRASES = {1: "beats", 0: "is not clearly better or worse than", -1: "is worse than"}


def describe_gain(gain: SpearmanDifference, recipe: Recipe) -> str:
    """Return a sentence that states whether `gain` over the base bundle is statistically significant."""
    return (
        f"On {recipe.sets[gain.set].title or gain.set}, {format_target(gain.target)}, this model "
        f"{_COMPARISON_PHRASES[get_significant_sign(gain)]} {gain.second}: its cross-validated ρ differs by "
        f"{format_estimate(gain.difference, gain.interval, '+')} over {gain.videos:,} videos."
    )


def _render_weights_table(manifest: Manifest) -> str:
    rows = []
    for fusion in manifest.predictor.fusions:
        total_weight = sum(member.weight for member in fusion.members)
        rows += [
            [
                format_target(fusion.target),
                "all that it reads" if fusion.name == FUSION_NAME else fusion.name,
                member.output.format_label(fusion.target),
                f"{member.weight / total_weight:.2f}" if fusion.method == "weighted" else fusion.method,
            ]
            for member in fusion.members
        ]
    return render_markdown_table(["target", "given", "head", "weight"], rows)


def render_model_card(manifest: Manifest, recipe: Recipe) -> str:
    """Return the Markdown model card for `manifest`, with the dataset titles and notes of `recipe`."""
    metric_rows = [
        [recipe.sets[metric.set].title or metric.set, *format_metric_row(metric)]
        for metric in manifest.metrics
    ]
    feature_list = ", ".join(f"`{spec.name}` ({spec.version})" for spec in manifest.features) or "none"
    sections = [
        f"# Model card: {escape_markdown(manifest.name)}",
        manifest.description.strip(),
        "## Against the starting bundle" if manifest.gains else "",
        "\n".join(f"- {escape_markdown(describe_gain(gain, recipe))}" for gain in manifest.gains),
        recipe.notes.strip(),
        f"## Results\n\n{escape_markdown(manifest.validation)} Intervals are bootstrapped over videos.",
        _METRICS_EXPLANATION,
        render_markdown_table(["set", *METRIC_COLUMNS], metric_rows),
        f"## Heads\n\nFeatures and their versions: {feature_list}.",
        _render_weights_table(manifest),
        f"{manifest.left_out_count} labels were left out." if manifest.left_out_count else "",
        "## Data, credits and terms" if manifest.credits else "",
        "\n".join(f"- {credit}" for credit in manifest.credits),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
