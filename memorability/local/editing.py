"""In-process video comparison and highlight export."""

__lazy_modules__ = ["memorability_worker.highlights"]

import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from memorability.local.output_files import validate_highlight_path
from memorability.local.session import Session, get_shared_session
from memorability_core.bundles import AnyPath
from memorability_core.comparison import Comparison, compare_results, validate_video_count
from memorability_core.errors import MemorabilityError, create_invalid_request_error
from memorability_core.extras import require_extra
from memorability_core.files.inputs import collect_inputs
from memorability_core.files.outputs import replace_output
from memorability_core.highlights import (
    DEFAULT_HIGHLIGHT_SECONDS,
    EDIT_LIST_FORMATS,
    HighlightFormat,
    HighlightOptions,
)
from memorability_core.progress_bar import show_progress_bar
from memorability_core.results import Failure, Highlight, Target
from memorability_worker.highlights import write_highlight


def run_comparison(
    session: Session, paths: Sequence[Path], captions_path: Path | None, model: AnyPath | None
) -> Comparison:
    """Score the inputs at `paths` with `model` and compare them. Failed inputs are included as `Failure`."""
    bundle = session.load_bundle(model)
    inputs = collect_inputs(paths, captions_file=captions_path, specs=bundle.manifest.features)
    validate_video_count(len(inputs))
    outcomes = []
    with show_progress_bar("Scoring", len(inputs)) as update_progress:
        for outcome in session.score_inputs(inputs, bundle):
            outcomes.append(outcome)
            update_progress(1)
    return compare_results(outcomes)


def compare(
    *videos: AnyPath | Sequence[AnyPath], captions: AnyPath | None = None, model: AnyPath | None = None
) -> Comparison:
    """Score videos in this process and rank them by predicted memorability.

    Parameters
    ----------
    *videos : path-like or sequence of path-like
        Video files, image files and directories, as separate arguments or as a list. They must expand to
        between 2 and 200 inputs.
    captions : path-like, optional
        File of ``name<TAB>caption`` lines, or a CSV file with a header.
    model : path-like, optional
        ``"default"``, ``"fast"`` or a bundle directory. Defaults to the first entry of the `model` setting.

    Returns
    -------
    Comparison
        `ranking` lists the names for each target, highest score first. `pairs` holds the probability that
        one video of each pair is remembered better than the other, and `results` holds the scores.

    Raises
    ------
    MemorabilityError
        If the number of inputs is out of range, or any input cannot be scored.

    Examples
    --------
    >>> import memorability
    >>> comparison = memorability.compare("cut-a.mp4", "cut-b.mp4")
    >>> ranking = comparison.ranking["short_term"]
    """
    paths = [
        Path(path)
        for argument in videos
        for path in ([argument] if isinstance(argument, str | os.PathLike) else argument)
    ]
    comparison = run_comparison(get_shared_session(), paths, Path(captions) if captions else None, model)
    for outcome in comparison.results:
        if isinstance(outcome, Failure):
            raise MemorabilityError(outcome.error.code, f"{outcome.video}: {outcome.error.message}")
    return comparison


def parse_highlight_options(output_path: Path, seconds: float, target: str | None) -> HighlightOptions:
    """Validate `seconds` and `target`, and infer the highlight format from the suffix of `output_path`."""
    output_format = output_path.suffix.lower().replace("jpeg", "jpg")[1:]
    if output_format not in get_args(HighlightFormat):
        raise create_invalid_request_error(
            f"Invalid output path {output_path}: "
            f"the name must end in .{', .'.join(get_args(HighlightFormat))}."
        )
    try:
        return HighlightOptions.model_validate(
            {"format": output_format, "seconds": seconds, "target": target}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        raise create_invalid_request_error(
            f"{first_error['loc'][0]}: {first_error['msg']}, got {first_error['input']!r}."
        ) from error


def run_highlight(
    session: Session, video_path: Path, output_path: Path, options: HighlightOptions, model: AnyPath | None
) -> Highlight:
    """Score the timeline of `video_path`, write its highlight to `output_path` and return the moments."""
    if video_path.is_dir():
        raise create_invalid_request_error(
            f"The video path {video_path} is a directory. Specify one video file."
        )
    validate_highlight_path(output_path, video_path)
    if options.format in EDIT_LIST_FORMATS:
        require_extra("edit-lists")
    (local_input,), bundle = collect_inputs([video_path]), session.load_bundle(model)
    with session.worker.open_file(video_path) as file:
        timeline_result = session.score_file(local_input, file, bundle, timeline=True)
        with replace_output(output_path) as temporary_path:
            video_url = video_path.resolve().as_uri()
            result = write_highlight(
                session.worker.pipeline.decoders, file, timeline_result, options, temporary_path, video_url
            )
            file.check_unchanged()
    assert result.highlight
    return result.highlight


def highlight(
    video: AnyPath,
    out: AnyPath,
    seconds: float = DEFAULT_HIGHLIGHT_SECONDS,
    *,
    target: Target | None = None,
    model: AnyPath | None = None,
) -> Highlight:
    """Write the highest-scoring frame or moments of a video to a file.

    Moments are ranked independently, without regard to their order or narrative.

    Parameters
    ----------
    video : path-like
        The source video file.
    out : path-like
        The output file. Its suffix selects the best frame (.jpg, .png), a video of the best moments (.mp4)
        or an edit list of those moments (.otio, .edl). A non-empty file is overwritten only if it is an
        earlier highlight.
    seconds : float, default=10.0
        Total duration of the moments, from 0.5 to 300. The output is shorter if too little is usable.
    target : {"short_term", "long_term"}, optional
        The score to rank by. Defaults to ``"short_term"`` if the model predicts it.
    model : path-like, optional
        ``"default"``, ``"fast"`` or a bundle directory. Defaults to the first entry of the `model` setting.

    Returns
    -------
    Highlight
        The target and the selected moments, in chronological order.

    Raises
    ------
    MemorabilityError
        If an argument is invalid, `video` cannot be scored, or `out` cannot be written.

    Examples
    --------
    >>> import memorability
    >>> highlight = memorability.highlight("clip.mp4", "best.mp4", seconds=6)
    >>> start_times = [moment.start_seconds for moment in highlight.moments]
    """
    options = parse_highlight_options(Path(out), seconds, target)
    return run_highlight(get_shared_session(), Path(video), Path(out), options, model)
