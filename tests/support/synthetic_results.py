"""Factories for results with synthetic scores, for tests that need no model."""

from memorability_core.results import Detail, Frame, Result, Window


def create_result(video="a.mp4", score=0.8, margin=0.1, **fields):
    """Return a `Result` with the short-term `score` and `margin`. `fields` override the other defaults."""
    detail = Detail(interval=None, percentile=None, reference=None, margin=margin, heads=[])
    default_fields = {
        "short_term": score,
        "long_term": None,
        "detail": {} if score is None else {"short_term": detail},
    }
    default_fields |= {
        "unfamiliar": False,
        "warnings": [],
        "duration_seconds": 1,
        "model": "m",
        "model_id": "1",
    }
    return Result(video=video, **default_fields | fields)


def create_window(start_seconds, end_seconds, score, shot_index, unfamiliar=False, unfamiliar_frame=False):
    """Return a `Window` with the short-term `score` and one central frame, or no frame if `score` is None.

    `unfamiliar` marks both the window and its frame as out of distribution, and `unfamiliar_frame` only the
    frame.
    """
    scores = {"short_term": score, "long_term": None}
    frame = Frame(
        seconds=(start_seconds + end_seconds) / 2, unfamiliar=unfamiliar or unfamiliar_frame, **scores
    )
    frame_fields = (
        {"clear_seconds": (start_seconds, end_seconds), "frames": [frame]}
        if score is not None
        else {"frames": []}
    )
    bounds = {"start_seconds": start_seconds, "end_seconds": end_seconds}
    return Window(shot=shot_index, unfamiliar=unfamiliar, thumbnail="", **bounds, **scores, **frame_fields)


def create_timeline_result(*windows, **fields):
    """Return a `Result` whose timeline is `windows` and whose duration is the end of the last window."""
    return create_result(timeline=list(windows), duration_seconds=windows[-1].end_seconds, **fields)
