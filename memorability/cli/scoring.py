"""The `score` and `submit` commands."""

__lazy_modules__ = ["memorability.client.batches", "memorability.client.jobs"]

from pathlib import Path
from typing import Annotated

import typer

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import (
    DEFAULT_SERVICE_URL,
    EXTRACTION_SETTINGS,
    SCORE_PATHS_OPTION,
    CaptionsOption,
    InputPathsArgument,
    JsonOption,
    ModelOption,
    ScorePathsOption,
    UrlOption,
    add_setting_options,
)
from memorability.cli.output import exit_on_failure, print_errors_and_warnings, print_results
from memorability.cli.pipes import is_stdout_broken
from memorability.client.batches import run_batch
from memorability.client.jobs import Client
from memorability.local.output_files import (
    validate_output_paths,
    validate_run_file_names,
    write_scores,
    write_text,
)
from memorability.local.session import Session
from memorability_api.report import render_report
from memorability_core.bundles import BundleFiles
from memorability_core.errors import create_invalid_request_error
from memorability_core.export import format_timelines_csv
from memorability_core.files.inputs import collect_inputs
from memorability_core.progress_bar import show_progress_bar
from memorability_core.settings import Settings
from memorability_core.tasks import MAX_HEATMAP_SECONDS
from memorability_scorer.bundle import load_bundle
from memorability_worker.local import LocalWorker

commands = StrictTyper()
TimelineOption = Annotated[bool, typer.Option("--timeline", help="Also score windows of a few seconds.")]
TimelinePathOption = Annotated[Path | None, typer.Option(help="Write the timelines as CSV.")]


@commands.command("score")
@add_setting_options(*EXTRACTION_SETTINGS)
def score_inputs(
    settings: Settings,
    paths: InputPathsArgument = None,
    caption: Annotated[str | None, typer.Option(help="One sentence that describes the video.")] = None,
    captions: CaptionsOption = None,
    model: ModelOption = None,
    timeline: TimelineOption = False,
    heatmap: Annotated[
        float | None,
        typer.Option(min=0, max=MAX_HEATMAP_SECONDS, help="Compute a heat map at this time, in seconds."),
    ] = None,
    json: JsonOption = False,
    out: ScorePathsOption = None,
    timeline_out: TimelinePathOption = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report, with timelines.")] = None,
    embed_videos: Annotated[
        bool, typer.Option("--embed-videos", help="Embed the videos in the report, up to 50 MB.")
    ] = False,
) -> None:
    """Score videos, images, captions or a feature file in this process."""
    bundle = load_bundle(BundleFiles.from_name_or_path(model or settings.model[0]))
    inputs = collect_inputs(paths or [], caption, captions, bundle.manifest.features)
    input_paths = [captions, *bundle.files.paths, *(local_input.path for local_input in inputs)]
    validate_output_paths(input_paths, out or [], report, timeline_out)
    validate_run_file_names(out or [], (local_input.name for local_input in inputs))
    has_frames = paths and bundle.files.uses_frames and not inputs[0].supplied_features
    timeline = timeline or bool(timeline_out or (report and has_frames))
    if embed_videos and not report:
        raise create_invalid_request_error("--embed-videos requires --report.")
    outcomes = []
    scored_hashes: dict[Path, str] = {}

    def read_scored_video(path: Path, max_bytes: int) -> bytes | None:
        return worker.read_video_for_player(path, scored_hashes[path], max_bytes)

    with LocalWorker(settings, record_hash=scored_hashes.__setitem__) as worker:
        with show_progress_bar("Scoring", len(inputs)) as update_progress:
            for outcome in Session(worker).score_inputs(inputs, bundle, timeline, heatmap):
                outcomes.append(outcome)
                if json:
                    print(outcome.model_dump_json(ensure_ascii=True), flush=True)
                if is_stdout_broken() and not (out or timeline_out or report):
                    break
                update_progress(1)
        if not json:
            print_results(outcomes)
        for path in out or []:
            write_scores(path, outcomes)
        if timeline_out:
            write_text(timeline_out, format_timelines_csv(outcomes))
        if report:
            read_video = read_scored_video if embed_videos else None
            write_text(report, render_report(outcomes, inputs, bundle.files, read_video))
    exit_on_failure(outcomes)


@commands.command("submit")
@add_setting_options("api_key")
def submit_batch(
    settings: Settings,
    out: Annotated[list[Path], SCORE_PATHS_OPTION],
    paths: InputPathsArgument = None,
    url: UrlOption = DEFAULT_SERVICE_URL,
    captions: CaptionsOption = None,
    model: Annotated[str | None, typer.Option(help="Name or ID of a bundle that the service serves.")] = None,
    timeline: TimelineOption = False,
    timeline_out: TimelinePathOption = None,
) -> None:
    """Submit a batch to a service, wait for it and write the scores. Repeat the command to resume."""
    inputs = collect_inputs(paths or [], captions_file=captions)
    validate_output_paths([captions, *(local_input.path for local_input in inputs)], out, None, timeline_out)
    validate_run_file_names(out, (local_input.name for local_input in inputs))
    resume_state_path = out[0].with_name(f".{out[0].name}.batch")
    with Client(url, settings.api_key) as client:
        _, outcomes = run_batch(
            client, inputs, resume_state_path, model=model, timeline=timeline or bool(timeline_out)
        )
    print_errors_and_warnings(outcomes)
    for path in out:
        write_scores(path, outcomes)
    if timeline_out:
        write_text(timeline_out, format_timelines_csv(outcomes))
    resume_state_path.unlink(missing_ok=True)
    exit_on_failure(outcomes)
