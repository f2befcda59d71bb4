"""The `memorability` command. Heavy libraries are imported lazily, by the commands that need them."""

import sys
from typing import Annotated

import typer

from memorability.cli import editing, keys, research, scoring, service, study
from memorability_core.errors import MemorabilityError
from memorability_core.extras import create_missing_extra_error
from memorability_core.progress_bar import stderr
from memorability_core.release import VERSION

app = typer.Typer(
    help="Predict the short-term (minutes) and long-term (days) memorability of videos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (scoring.commands, editing.commands, service.commands, research.commands):
    app.add_typer(commands)
app.add_typer(study.commands, name="study")
app.add_typer(keys.commands, name="keys")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"memorability {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def run_command(arguments: list[str]) -> None:
    """Run the command line `arguments`. Always raise `SystemExit`, with status 1 after a reported error."""
    try:
        try:
            app(arguments, prog_name="memorability")
        except ModuleNotFoundError as error:
            raise create_missing_extra_error(error.name, "all") from error
    except MemorabilityError as error:
        stderr.print(f"Error ({error.code}): {error.message}")
        sys.exit(1)
    except OSError as error:
        stderr.print(f"Error: {error}")
        sys.exit(1)
