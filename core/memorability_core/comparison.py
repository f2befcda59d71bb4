"""Pairwise comparison and ranking of results, using the error margin calibrated during training."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from pydantic import BaseModel, Field

from memorability_core.errors import create_invalid_request_error
from memorability_core.results import TARGETS, Failure, Result, Target

MAX_COMPARED_VIDEOS = 200  # The pair count is quadratic in the video count.
PairDecision = Literal[
    "first", "second", "too_close", "cannot_rank", "unfamiliar", "no_score", "different_models"
]


class Pair(BaseModel, frozen=True):
    """The comparison of two videos on one target. `headline` and `reason` are text for display."""

    first: str
    second: str
    target: Target
    chance: float | None = Field(
        description="Probability that `first` measures higher. Null if the model cannot estimate it."
    )
    call: PairDecision = Field(
        description="The video that measures higher with probability 0.75 or more, or why neither is chosen."
    )
    headline: str
    reason: str


class Comparison(BaseModel, frozen=True):
    """The ranking and pairwise comparisons of two or more videos.

    Attributes
    ----------
    ranking : dict of str to list of str
        For `"short_term"` and `"long_term"`, the video names by descending score. A video is listed only
        if one of its pairs has a `chance`. The lists are empty if the videos used different models.

    pairs : list of Pair
        One item for each pair of videos and each target. `chance` is the probability that `first`
        measures higher than `second`, and `call` is the decision.

    results : list of Result or Failure
        The outcome of each video in input order, without timelines or heat maps. A repeated name gets a
        suffix such as `(2)`.
    """

    ranking: dict[Target, list[str]] = Field(
        description="Video names by descending score. Only videos in a pair with a `chance` are ranked."
    )
    pairs: list[Pair]
    results: list[Result | Failure] = Field(description="In input order, without timelines or heat maps.")


def compute_win_probability(score_difference: float, margin: float) -> float:
    """Return the probability that a video predicted `score_difference` higher also measures higher.

    This is the logistic curve that training fits to held-out pairs. It is 0.75 at a difference of `margin`.
    """
    return (1 + math.tanh(math.log(3) * score_difference / margin / 2)) / 2


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage clipped to 1-99%, as no test set can confirm 0% or 100%."""
    return f"{min(max(probability, 0.01), 0.99):.0%}"


def validate_video_count(video_count: int) -> None:
    """Raise `invalid_request` unless `video_count` is from 2 to `MAX_COMPARED_VIDEOS`."""
    if not 2 <= video_count <= MAX_COMPARED_VIDEOS:
        raise create_invalid_request_error(
            f"A comparison takes from 2 to {MAX_COMPARED_VIDEOS} different videos, not {video_count:,}."
        )


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Return `names` with a numeric suffix on each repetition, such as `name (2)` for the second."""
    original_names, last_suffixes, unique_names = set(names), dict[str, int](), []
    for name in names:
        last_suffixes[name] = suffix = last_suffixes.get(name, 0) + 1
        while suffix > 1 and f"{name} ({suffix})" in original_names:
            last_suffixes[name] = suffix = suffix + 1
        unique_names.append(name if suffix == 1 else f"{name} ({suffix})")
    return unique_names


def _compare_pair(
    first: Result | Failure, second: Result | Failure, target: Target
) -> tuple[float | None, PairDecision, str, str]:
    """Return the `chance`, `call`, `headline` and `reason` of the `Pair` for `first` and `second`."""
    if isinstance(first, Failure) or isinstance(second, Failure):
        failure = first if isinstance(first, Failure) else second
        return None, "no_score", "No call", f"{failure.video} was not scored."
    if first.model_id != second.model_id:
        reason = f"{first.video} and {second.video} were scored by different models. Score both with one."
        return None, "different_models", "Not comparable", reason
    if blank_names := [result.video for result in (first, second) if not result.detail]:
        return None, "no_score", "No call", f"{blank_names[0]} is blank, so it has no score."
    margins = [margin for result in (first, second) if (margin := result.get_margin(target))]
    if len(margins) < 2:
        has_target = target in first.detail and target in second.detail
        cause = "No lead of any size proved reliable in its tests" if has_target else "It never learned it"
        return None, "cannot_rank", "This model cannot rank this", f"{cause}, for input of this kind."
    if unfamiliar_names := [result.video for result in (first, second) if result.unfamiliar]:
        reason = f"{unfamiliar_names[0]} is unlike the model's training data, so its score is a guess."
        return None, "unfamiliar", "No reliable call", reason
    score_difference = getattr(first, target) - getattr(second, target)
    probability = compute_win_probability(score_difference, max(margins))
    higher, lower = (first, second) if score_difference >= 0 else (second, first)
    reason = f"{higher.video} leads {lower.video} by {100 * abs(score_difference):.1f} points. "
    reason += (
        f"Its chance of winning a test on people is {format_probability(max(probability, 1 - probability))}."
    )
    if abs(score_difference) < max(margins):
        return round(probability, 4), "too_close", "Too close to call", reason
    headline = f"{higher.video} is likely remembered better"
    return round(probability, 4), "first" if score_difference > 0 else "second", headline, reason


def compare_results(outcomes: Sequence[Result | Failure]) -> Comparison:
    """Compare each pair of `outcomes` on both targets, and rank them."""
    validate_video_count(len(outcomes))
    unique_names = make_names_unique([outcome.video for outcome in outcomes])
    renamed_outcomes = [
        outcome.drop_explanations().model_copy(update={"video": name})
        for outcome, name in zip(outcomes, unique_names, strict=True)
    ]
    pairs = [
        Pair(
            first=first.video,
            second=second.video,
            target=target,
            chance=chance,
            call=call,
            headline=headline,
            reason=reason,
        )
        for first, second in combinations(renamed_outcomes, 2)
        for target in TARGETS
        for chance, call, headline, reason in [_compare_pair(first, second, target)]
    ]
    return Comparison(
        ranking={target: _rank_videos(renamed_outcomes, pairs, target) for target in TARGETS},
        pairs=pairs,
        results=renamed_outcomes,
    )


def _rank_videos(outcomes: Sequence[Result | Failure], pairs: list[Pair], target: Target) -> list[str]:
    """Return the names of the videos that are comparable on `target`, by descending score."""
    if any(pair.call == "different_models" for pair in pairs):
        return []
    comparable_names = {
        name
        for pair in pairs
        if pair.target == target and pair.chance is not None
        for name in (pair.first, pair.second)
    }
    ranked_outcomes = sorted(
        (outcome for outcome in outcomes if outcome.video in comparable_names),
        key=lambda outcome: -getattr(outcome, target),
    )
    return [outcome.video for outcome in ranked_outcomes]
