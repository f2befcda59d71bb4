"""Selection of the highest-scoring frame or excerpts from a video's timeline."""

from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.results import (
    TARGETS,
    TIMESTAMP_TOLERANCE_SECONDS,
    Highlight,
    Moment,
    Result,
    Target,
    Window,
    format_target,
)

HighlightFormat = Literal["jpg", "png", "mp4", "otio", "edl"]
FRAME_FORMATS = ("jpg", "png")
EDIT_LIST_FORMATS = ("otio", "edl")
MIN_HIGHLIGHT_SECONDS, DEFAULT_HIGHLIGHT_SECONDS, MAX_HIGHLIGHT_SECONDS = 0.5, 10.0, 300.0
HIGHLIGHT_DISCLAIMER = (
    "A highlight ranks moments by how well each is recognised. It does not judge order or story."
)
SHOT_BOUNDARY_BONUS = 0.01  # Added to a candidate's score for each of its ends that is on a shot boundary.


class HighlightOptions(BaseModel, frozen=True, extra="forbid"):
    """The output format, maximum total duration in `seconds`, and target of a highlight."""

    format: HighlightFormat = Field(
        description="jpg or png: the best frame. mp4, otio or edl: the best excerpts."
    )
    seconds: float = Field(DEFAULT_HIGHLIGHT_SECONDS, ge=MIN_HIGHLIGHT_SECONDS, le=MAX_HIGHLIGHT_SECONDS)
    target: Target | None = Field(None, description="By default short_term, if the model has it.")


class _WindowGroup(NamedTuple):
    """Consecutive windows of one shot with similar scores.

    `edges` has the window boundaries in seconds, so it has one more item than `scores`. `shot_bounds` has the
    start and end of the shot's usable part, in seconds.
    """

    shot: int | None
    edges: list[float]
    scores: list[float]
    shot_bounds: tuple[float, float]

    def can_append_window(self, shot: int | None, start_seconds: float, score: float, margin: float) -> bool:
        """Return whether a window is in this shot, adjacent, and within `margin` of the last score."""
        is_adjacent = shot == self.shot and start_seconds - self.edges[-1] < TIMESTAMP_TOLERANCE_SECONDS
        return is_adjacent and abs(score - self.scores[-1]) <= margin

    def select_best_moment(self, duration_seconds: float) -> Moment:
        """Return the highest-scoring interval of `duration_seconds`, or the whole group if it is shorter."""
        edges, (shot_start, shot_end) = np.array(self.edges), self.shot_bounds
        duration_seconds = min(duration_seconds, edges[-1] - edges[0])
        cumulative_scores = [0, *accumulate(np.diff(edges) * self.scores)]
        latest_start = edges[-1] - duration_seconds
        starts = np.clip(np.concatenate([edges, edges - duration_seconds]), edges[0], latest_start)
        ends = starts + duration_seconds
        score_sums = np.interp(ends, edges, cumulative_scores) - np.interp(starts, edges, cumulative_scores)
        mean_scores = score_sums / duration_seconds
        is_at_shot_start = starts < shot_start + TIMESTAMP_TOLERANCE_SECONDS
        is_at_shot_end = ends > shot_end - TIMESTAMP_TOLERANCE_SECONDS
        boundary_counts = np.sum([is_at_shot_start, is_at_shot_end], axis=0)
        best_index = np.argmax(mean_scores + SHOT_BOUNDARY_BONUS * boundary_counts)
        start, end = round(starts[best_index], 3), round(ends[best_index], 3)
        score = round(mean_scores[best_index], 6)
        return Moment(start_seconds=start, end_seconds=end, score=score)


def _get_usable_interval(window: Window, target: Target) -> tuple[float, float] | None:
    """Return `window.clear_seconds`, or None if the window has no frames or no score for `target`.

    Also return None if the window or any of its sampled frames is out of distribution.
    """
    is_unreliable = window.unfamiliar or not window.frames or any(frame.unfamiliar for frame in window.frames)
    return None if is_unreliable or getattr(window, target) is None else window.clear_seconds


def _group_windows(windows: list[Window], target: Target, margin: float) -> list[_WindowGroup]:
    """Group the usable, adjacent `windows` of each shot whose consecutive scores are within `margin`."""
    clear_intervals = [(window, interval) for window in windows if (interval := window.clear_seconds)]
    shot_starts = {window.shot: interval[0] for window, interval in reversed(clear_intervals)}
    shot_ends = {window.shot: interval[1] for window, interval in clear_intervals}
    groups: list[_WindowGroup] = []
    for window in windows:
        if (interval := _get_usable_interval(window, target)) is None:
            continue
        shot, score = window.shot, getattr(window, target)
        if not (groups and groups[-1].can_append_window(shot, interval[0], score, margin)):
            groups.append(_WindowGroup(shot, [interval[0]], [], (shot_starts[shot], shot_ends[shot])))
        groups[-1].edges.append(interval[1])
        groups[-1].scores.append(score)
    return groups


def _select_best_moments(
    windows: list[Window], target: Target, margin: float, total_seconds: float
) -> list[Moment]:
    """Select window groups by descending score up to `total_seconds`, and return them in time order.

    Only the last group selected is trimmed. Groups shorter than `MIN_HIGHLIGHT_SECONDS` are omitted, unless
    all are that short.
    """
    groups = _group_windows(windows, target, margin)
    groups = [
        group
        for group in groups
        if group.edges[-1] - group.edges[0] >= MIN_HIGHLIGHT_SECONDS - TIMESTAMP_TOLERANCE_SECONDS
    ] or groups
    moments, remaining_seconds = [], total_seconds
    for group in sorted(groups, key=lambda group: -group.select_best_moment(total_seconds).score):
        if remaining_seconds < MIN_HIGHLIGHT_SECONDS:
            break
        moments.append(moment := group.select_best_moment(remaining_seconds))
        remaining_seconds -= moment.end_seconds - moment.start_seconds
    return sorted(moments, key=lambda moment: moment.start_seconds)


def _select_best_frame(windows: list[Window], target: Target) -> list[Moment]:
    """Return a list of the highest-scoring usable frame in `windows`, or an empty list if there is none."""
    candidates = [
        Moment(start_seconds=seconds, end_seconds=seconds, score=getattr(frame, target))
        for window in windows
        if not window.unfamiliar and (interval := window.clear_seconds)
        for frame in window.frames or []
        if not frame.unfamiliar and getattr(frame, target) is not None
        # A frame's timestamp can be earlier than the start of its window.
        if interval[0]
        <= (seconds := max(frame.seconds, window.start_seconds))
        < max(interval[1], TIMESTAMP_TOLERANCE_SECONDS)
    ]
    return [max(candidates, key=lambda moment: moment.score)] if candidates else []


def choose_highlight(result: Result, options: HighlightOptions) -> Highlight:
    """Return the best frame or excerpts of `result.timeline`, depending on `options.format`.

    Raise `invalid_request` if `result` has no timeline with shots, and `no_highlight` if no moment qualifies.
    """
    windows = result.timeline
    if not windows or windows[0].shot is None:
        raise create_invalid_request_error(
            "A highlight needs a timeline. Score the video again with the `timeline` option."
        )
    target = options.target or next(
        (candidate_target for candidate_target in TARGETS if candidate_target in result.detail), TARGETS[0]
    )
    if result.detail and target not in result.detail:
        raise MemorabilityError(ErrorCode.NO_HIGHLIGHT, f"This model has no {format_target(target)} score.")
    if options.format in FRAME_FORMATS:
        moments = _select_best_frame(windows, target)
    elif not result.duration_seconds:
        raise MemorabilityError(
            ErrorCode.NO_HIGHLIGHT,
            f"A still image has no duration, so `format` must be jpg or png, not {options.format}.",
        )
    else:
        moments = _select_best_moments(windows, target, result.get_margin(target) or 1, options.seconds)
    if not moments:
        raise MemorabilityError(
            ErrorCode.NO_HIGHLIGHT,
            "Every timeline window is blank, or unlike the model's training data, "
            "so no moment can be called the best.",
        )
    return Highlight(target=target, moments=moments)
