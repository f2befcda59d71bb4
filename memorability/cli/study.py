"""The `study` commands, which measure memorability with human participants."""

__lazy_modules__ = [
    "memorability.cli.study_output",
    "memorability.client.studies",
    "memorability_study.http_bodies",
    "memorability_study.collection",
    "memorability_study.labels",
]

import sys
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import DEFAULT_SERVICE_URL, JsonOption, UrlOption, add_setting_options
from memorability.cli.study_output import print_label_quality, print_plan, print_report
from memorability.client.studies import StudyClient
from memorability.local.output_files import TABLE_SUFFIXES, validate_output_path, write_text
from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.files.outputs import write_output
from memorability_core.files.tables import read_text
from memorability_core.progress_bar import stderr
from memorability_core.settings import Settings
from memorability_study.collection import collect_clips
from memorability_study.http_bodies import StudyChange
from memorability_study.labels import compute_labels, format_labels_csv
from memorability_study.records import MAX_PARTICIPANTS, Options
from memorability_study.reliability import DEFAULT_TARGET_RELIABILITY
from memorability_study.trials import AttentionChecks, parse_trials

commands = StrictTyper(
    help="Measure memorability with human participants in a memory game.", no_args_is_help=True
)
_DEFAULT_OPTIONS = Options()
StudyArgument = Annotated[str, typer.Argument(help="The study's ID or URL.")]
OptionalStudyArgument = Annotated[
    str | None, typer.Argument(help="The study's ID or URL. Optional if the service has only one study.")
]


def _create_study_option(field_name: str) -> Any:
    """Return a Typer option whose help text is the description of the `Options` field `field_name`."""
    return typer.Option(help=Options.model_fields[field_name].description)


def _create_client(settings: Settings, url: str) -> StudyClient:
    return StudyClient(url, settings.api_key)


def _parse_study_options(**option_values: Any) -> Options:
    """Validate `option_values`, omitting None. Raise an error that names the first invalid flag."""
    try:
        return Options(**{name: value for name, value in option_values.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        flag = str(first_error["loc"][0]).replace("_", "-") if first_error["loc"] else "latest-hours"
        message = first_error["msg"].removeprefix("Value error, ")
        raise create_invalid_request_error(f"--{flag}: {message}.") from error


@commands.command("create")
@add_setting_options("api_key", "cache_dir")
def create_study(
    settings: Settings,
    targets: Annotated[list[Path], typer.Argument(help="Directories of the videos or images to measure.")],
    fillers: Annotated[
        list[Path] | None,
        typer.Option(help="A directory of filler clips, which are not measured. Repeatable."),
    ] = None,
    groups: Annotated[
        Path | None,
        typer.Option(help="A CSV of `video,group`. A participant sees at most one version per group."),
    ] = None,
    consent: Annotated[Path | None, typer.Option(help="A text file that participants must agree to.")] = None,
    completion: Annotated[list[str] | None, _create_study_option("completion")] = None,
    viewers: Annotated[int, _create_study_option("viewers")] = _DEFAULT_OPTIONS.viewers,
    sessions: Annotated[int, _create_study_option("sessions")] = _DEFAULT_OPTIONS.sessions,
    seconds: Annotated[float | None, _create_study_option("seconds")] = None,
    gap_seconds: Annotated[float, _create_study_option("gap_seconds")] = _DEFAULT_OPTIONS.gap_seconds,
    earliest_hours: Annotated[
        float, _create_study_option("earliest_hours")
    ] = _DEFAULT_OPTIONS.earliest_hours,
    latest_hours: Annotated[float, _create_study_option("latest_hours")] = _DEFAULT_OPTIONS.latest_hours,
    max_participants: Annotated[int | None, _create_study_option("max_participants")] = None,
    public_url: Annotated[str | None, _create_study_option("public_url")] = None,
    name: Annotated[str | None, _create_study_option("name")] = None,
    seed: Annotated[int | None, _create_study_option("seed")] = None,
    model: Annotated[
        str | None, typer.Option(help="The served bundle to compare with the measured scores.")
    ] = None,
    url: UrlOption = DEFAULT_SERVICE_URL,
    json: JsonOption = False,
) -> None:
    """Upload clips to a service, create a study and print its URL. Repeat the command to resume."""
    options = _parse_study_options(
        name=name or targets[0].resolve().name.encode(errors="replace").decode()[:200] or None,
        viewers=viewers,
        sessions=sessions,
        seconds=seconds,
        gap_seconds=gap_seconds,
        earliest_hours=earliest_hours,
        latest_hours=latest_hours,
        consent=consent and "\n".join(read_text(consent).strip().splitlines()),
        completion=completion,
        max_participants=max_participants,
        public_url=public_url,
        seed=seed,
    )
    collection = collect_clips(targets, fillers or [], groups)
    settings.cache_dir.mkdir(parents=True, exist_ok=True)
    with _create_client(settings, url) as client:
        study = client.create_study(collection, options, model, settings.cache_dir / "study.batch")
    if json:
        print(dumps(study.model_dump(mode="json") | {"link": client.get_participant_url(study)}))
    else:
        print_plan(study, client.get_participant_url(study))


@commands.command("status")
@add_setting_options("api_key")
def print_study_status(
    settings: Settings,
    study: OptionalStudyArgument = None,
    url: UrlOption = DEFAULT_SERVICE_URL,
    json: JsonOption = False,
) -> None:
    """Print a study's progress, reliability, agreement with the model, and version comparisons."""
    with _create_client(settings, url) as client:
        report = client.get_report(client.resolve_study_id(study))
    if json:
        print(report.model_dump_json(ensure_ascii=True))
    else:
        print_report(
            report, client.get_participant_url(report.study), f"{client.url}/studies#{report.study.id}"
        )


@commands.command("export")
@add_setting_options("api_key")
def export_trials(
    settings: Settings,
    study: OptionalStudyArgument = None,
    out: Annotated[Path | None, typer.Option(help="Output .csv file. Defaults to stdout.")] = None,
    url: UrlOption = DEFAULT_SERVICE_URL,
) -> None:
    """Export a study's trials as CSV, with one row per answered trial that is not void."""
    if out:
        validate_output_path(out, TABLE_SUFFIXES, [])
    with _create_client(settings, url) as client:
        trials_csv = client.download_trials(client.resolve_study_id(study))
    if out:
        write_output(out, trials_csv)
        stderr.print(f"Wrote {out}")
    else:
        sys.stdout.buffer.write(trials_csv)


@commands.command("labels")
def write_labels_from_trials(
    trials: Annotated[Path, typer.Argument(help="A CSV file with the columns that `study export` writes.")],
    out: Annotated[
        Path, typer.Option(help="Output .csv label file, for `train` and `evaluate` to read with the videos.")
    ],
    min_vigilance: Annotated[
        float, typer.Option(min=0, max=1, help="Exclude sessions with a lower hit rate on vigilance repeats.")
    ] = AttentionChecks.min_vigilance,
    max_false_alarms: Annotated[
        float, typer.Option(min=0, max=1, help="Exclude sessions with a higher false alarm rate.")
    ] = AttentionChecks.max_false_alarms,
    reliability: Annotated[
        float,
        typer.Option(min=0.1, max=0.99, help="Estimate the additional viewers needed for this reliability."),
    ] = DEFAULT_TARGET_RELIABILITY,
    json: JsonOption = False,
) -> None:
    """Compute each video's scores from a trials file, and print their reliability."""
    validate_output_path(out, TABLE_SUFFIXES, [trials])
    checks = AttentionChecks(min_vigilance, max_false_alarms)
    sessions, groups = parse_trials(read_text(trials), trials.name)
    video_labels = compute_labels(sessions, checks, reliability)
    if json:
        print(video_labels.model_dump_json(ensure_ascii=True))
    else:
        print_label_quality(video_labels, checks)
    if not video_labels.reliability:
        raise MemorabilityError(
            ErrorCode.INVALID_DATA,
            f"{trials.name}: no session that passed the quality checks contains a target repeat.",
        )
    write_text(out, format_labels_csv(video_labels, groups))


def _update_study(
    settings: Settings, url: str, id_or_link: str, is_closed: bool, max_participants: int | None = None
) -> None:
    """Open or close a study, set `max_participants` unless it is None, and print the resulting state."""
    with _create_client(settings, url) as client:
        updated_study = client.update_study(
            client.resolve_study_id(id_or_link),
            StudyChange(closed=is_closed, max_participants=max_participants),
        )
    stderr.print(
        f"The study is {updated_study.status}. Its limit is {updated_study.max_participants} participants."
    )


@commands.command("close")
@add_setting_options("api_key")
def close_study(settings: Settings, study: StudyArgument, url: UrlOption = DEFAULT_SERVICE_URL) -> None:
    """Stop accepting participants and answers. Existing answers are retained."""
    _update_study(settings, url, study, is_closed=True)


@commands.command("open")
@add_setting_options("api_key")
def open_study(
    settings: Settings,
    study: StudyArgument,
    max_participants: Annotated[
        int | None, typer.Option(min=1, max=MAX_PARTICIPANTS, help="The new maximum number of participants.")
    ] = None,
    url: UrlOption = DEFAULT_SERVICE_URL,
) -> None:
    """Reopen a closed study, or change its participant limit."""
    _update_study(settings, url, study, is_closed=False, max_participants=max_participants)


@commands.command("delete")
@add_setting_options("api_key")
def delete_study_or_participant(
    settings: Settings,
    study: StudyArgument,
    participant: Annotated[
        str | None, typer.Option(help="Delete only the participant with this ID, and their answers.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the whole study without confirmation.")] = False,
    url: UrlOption = DEFAULT_SERVICE_URL,
) -> None:
    """Delete one participant, or the whole study with its clips and answers."""
    with _create_client(settings, url) as client:
        study_view = client.get_study(client.resolve_study_id(study))
        if participant is not None:
            client.delete_participant(study_view.id, participant)
        elif yes or typer.confirm(
            f"Delete {study_view.name!r} and every answer, for good?", abort=True, err=True
        ):
            client.delete_study(study_view.id)
    stderr.print("Deleted.")
