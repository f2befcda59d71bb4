"""Options shared by the CLI commands, and the decorator that exposes settings as options."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic import ValidationError

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.settings import Settings

STORE_SETTINGS = ("data_dir", "store_url")
EXTRACTION_SETTINGS = (
    *STORE_SETTINGS,
    "cache_dir",
    "device",
    "precision",
    "concurrency",
    "checkpoint",
    "max_upload_bytes",
    "max_duration_seconds",
    "max_pixels",
    "decode_timeout_seconds",
)
QUEUE_SETTINGS = ("redis_url", "lease_seconds", "stall_seconds", "alive_file", "log_level")
HTTP_SETTINGS = (
    "host",
    "port",
    "api_key",
    "allowed_hosts",
    "webhook_url",
    "webhook_secret",
    "max_upload_bytes",
    "max_batch_files",
    "max_queue_depth",
    "retention_days",
)

JsonOption = Annotated[bool, typer.Option("--json", help="Print machine-readable JSON.")]
CaptionsOption = Annotated[
    Path | None, typer.Option(help="A file of `name<TAB>caption` lines, or a CSV with a header.")
]
SCORE_PATHS_OPTION = typer.Option(
    help="A .csv, .tsv, .json or .jsonl, or a run file such as me19mem_team_shortterm_run1.csv. Repeatable."
)
ScorePathsOption = Annotated[list[Path] | None, SCORE_PATHS_OPTION]
ModelOption = Annotated[str | None, typer.Option(help="default, fast, or a bundle's path.")]
DEFAULT_SERVICE_URL = "http://127.0.0.1:8000"
UrlOption = Annotated[str, typer.Option(help="Base URL of the service.")]
InputPathsArgument = Annotated[
    list[Path] | None, typer.Argument(help="Videos, images or directories.", readable=False)
]


def _create_setting_parameter(setting_name: str) -> inspect.Parameter:
    """Return a keyword-only parameter that Typer exposes as the option for `setting_name`."""
    field = Settings.model_fields[setting_name]
    is_repeatable = get_origin(field.annotation) is list
    option = typer.Option(help=field.description, rich_help_panel="Settings (also MEMORABILITY_* variables)")
    annotation = Annotated[list[str] | None, option] if is_repeatable else Annotated[str | None, option]
    return inspect.Parameter(
        setting_name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def add_setting_options(*setting_names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds one option for each of `setting_names` to a command.

    The command receives the resulting `Settings` as its first argument.
    """
    setting_parameters = [_create_setting_parameter(name) for name in dict.fromkeys(setting_names)]

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_with_settings(**arguments: Any) -> None:
            overrides: dict[str, Any] = {
                parameter.name: ",".join(value) if isinstance(value, list) else value
                for parameter in setting_parameters
                if (value := arguments.pop(parameter.name))
            }
            try:
                settings = Settings(**overrides)
            except ValidationError as error:
                name, message = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
                setting_label = f"--{name.replace('_', '-')} or MEMORABILITY_{name.upper()}"
                raise MemorabilityError(
                    ErrorCode.INVALID_SETTING, f"{setting_label}: {message.removeprefix('Value error, ')}."
                ) from error
            command(settings, **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *setting_parameters]
        run_with_settings.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_with_settings

    return decorate_command
