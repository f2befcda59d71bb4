"""The `compare` and `highlight` commands."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import (
    EXTRACTION_SETTINGS,
    CaptionsOption,
    InputPathsArgument,
    JsonOption,
    ModelOption,
    add_setting_options,
)
from memorability.cli.output import exit_on_failure, print_errors_and_warnings, print_table, stdout
from memorability.local.editing import parse_highlight_options, run_comparison, run_highlight
from memorability.local.session import Session
from memorability_core.comparison import Comparison, Pair, format_probability
from memorability_core.highlights import DEFAULT_HIGHLIGHT_SECONDS, HIGHLIGHT_DISCLAIMER
from memorability_core.progress_bar import replace_control_characters, stderr
from memorability_core.results import TARGETS, Target, format_target
from memorability_core.settings import Settings
from memorability_worker.local import LocalWorker

commands = StrictTyper()


def _format_win_probability(pair: Pair, video_name: str) -> str:
    """Format the probability that `video_name` is remembered better than the other video of `pair`."""
    assert pair.chance is not None  # Every pair of ranked videos has a probability.
    text = format_probability(pair.chance if pair.first == video_name else 1 - pair.chance)
    return f"{text}, too close to call" if pair.call == "too_close" else text


def print_ranking(comparison: Comparison, target: Target) -> None:
    """Print the headline, the ranking table and the unranked videos of `comparison` for `target`."""
    pairs = {frozenset([pair.first, pair.second]): pair for pair in comparison.pairs if pair.target == target}
    ranking = comparison.ranking[target]
    adjacent_pairs = [pairs[frozenset(adjacent_names)] for adjacent_names in pairwise(ranking)]
    headline_pair = (
        adjacent_pairs[0] if ranking else min(pairs.values(), key=lambda pair: pair.call != "cannot_rank")
    )
    _print_sentence(f"{format_target(target).capitalize()}: {headline_pair.headline}. {headline_pair.reason}")
    if not ranking:
        return
    scores = {result.video: getattr(result, target, None) for result in comparison.results}
    probability_texts = [*map(_format_win_probability, adjacent_pairs, ranking), ""]
    rows = [
        [name, f"{scores[name]:.4f}", probability_text]
        for name, probability_text in zip(ranking, probability_texts, strict=True)
    ]
    print_table(["video", "score", "chance against the next"], rows)
    if unranked_names := [name for name in scores if name not in ranking]:
        _print_sentence(f"Not ranked: {', '.join(unranked_names)}")


def _print_sentence(sentence: str) -> None:
    stdout.print(replace_control_characters(sentence), soft_wrap=True)


@commands.command("compare")
@add_setting_options(*EXTRACTION_SETTINGS)
def compare_videos(
    settings: Settings,
    paths: InputPathsArgument = None,
    captions: CaptionsOption = None,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Rank two or more videos by predicted memorability, with the probability of each order."""
    with LocalWorker(settings) as worker:
        comparison = run_comparison(Session(worker), paths or [], captions, model)
    if json:
        print(comparison.model_dump_json(ensure_ascii=True))
    else:
        for target_index, target in enumerate(TARGETS):
            stdout.line(target_index)
            print_ranking(comparison, target)
        print_errors_and_warnings(comparison.results)
    exit_on_failure(comparison.results)


@commands.command("highlight")
@add_setting_options(*EXTRACTION_SETTINGS)
def export_highlight(
    settings: Settings,
    path: Annotated[Path, typer.Argument(help="The source video file.", readable=False)],
    out: Annotated[
        Path,
        typer.Option(help="Output file: a frame (.jpg, .png), a video (.mp4) or an edit list (.otio, .edl)."),
    ],
    seconds: Annotated[
        float, typer.Option(help="Total duration of the selected moments.")
    ] = DEFAULT_HIGHLIGHT_SECONDS,
    target: Annotated[str | None, typer.Option(help="The score to rank by: short_term or long_term.")] = None,
    model: ModelOption = None,
    json: JsonOption = False,
) -> None:
    """Write a video's highest-scoring frame or moments. The ranking ignores order and narrative."""
    options = parse_highlight_options(out, seconds, target and target.replace("-", "_"))
    with LocalWorker(settings) as worker:
        selected_highlight = run_highlight(Session(worker), path, out, options, model)
    if json:
        print(selected_highlight.model_dump_json())
    else:
        rows = [
            [f"{moment.start_seconds:.3f}", f"{moment.end_seconds:.3f}", f"{moment.score:.4f}"]
            for moment in selected_highlight.moments
        ]
        print_table(["from, s", "to, s", format_target(selected_highlight.target)], rows)
    total_seconds = sum(moment.end_seconds - moment.start_seconds for moment in selected_highlight.moments)
    if 0 < total_seconds < seconds - 0.5:
        stderr.print(
            f"Only {total_seconds:.1f} s could be used. Blank, fading and unfamiliar footage is left out."
        )
    stderr.print(replace_control_characters(f"Wrote {out}. {HIGHLIGHT_DISCLAIMER}"))
