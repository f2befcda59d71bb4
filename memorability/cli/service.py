"""The `serve`, `api`, `worker`, `scorer` and `doctor` commands."""

__lazy_modules__ = [
    "memorability.operations",
    "memorability_api.app",
    "memorability_scorer.service",
    "memorability_worker.service",
]

import dataclasses
from json import dumps

import typer

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import (
    EXTRACTION_SETTINGS,
    HTTP_SETTINGS,
    QUEUE_SETTINGS,
    STORE_SETTINGS,
    JsonOption,
    add_setting_options,
)
from memorability.cli.output import print_table
from memorability.operations import supervisor
from memorability.operations.doctor import run_diagnostics
from memorability_api.app import run_api
from memorability_core.logs import configure_logs
from memorability_core.settings import Settings
from memorability_scorer.service import run_scorer
from memorability_worker.service import run_worker

commands = StrictTyper()


@commands.command("serve")
@add_setting_options("model", *HTTP_SETTINGS, *EXTRACTION_SETTINGS, *QUEUE_SETTINGS)
def start_service(settings: Settings) -> None:
    """Run the API, a worker, a scorer and Redis on this machine."""
    configure_logs("serve", settings.log_level)
    supervisor.run_service(settings)


@commands.command("api")
@add_setting_options("model", "precision", *HTTP_SETTINGS, *STORE_SETTINGS, *QUEUE_SETTINGS)
def start_api(settings: Settings) -> None:
    """Run only the HTTP API."""
    configure_logs("api", settings.log_level)
    run_api(settings)


@commands.command("worker")
@add_setting_options("model", *EXTRACTION_SETTINGS, *QUEUE_SETTINGS)
def start_worker(settings: Settings) -> None:
    """Run only a worker, which decodes videos and extracts features."""
    configure_logs("worker", settings.log_level)
    run_worker(settings)


@commands.command("scorer")
@add_setting_options(*STORE_SETTINGS, *QUEUE_SETTINGS)
def start_scorer(settings: Settings) -> None:
    """Run only a scorer, which computes results from features."""
    configure_logs("scorer", settings.log_level)
    run_scorer(settings)


@commands.command("doctor")
@add_setting_options("model", "redis_url", "cache_dir", "device", "precision", "checkpoint", *STORE_SETTINGS)
def print_diagnostics(settings: Settings, json: JsonOption = False) -> None:
    """Check the device, models, Redis and store, and print how to fix each failure."""
    check_results = list(run_diagnostics(settings))
    if json:
        print(*(dumps(dataclasses.asdict(result)) for result in check_results), sep="\n")
    else:
        print_table(
            ["check", "", "detail"],
            [[result.check, "ok" if result.ok else "FAILS", result.detail] for result in check_results],
        )
    if not all(result.ok for result in check_results):
        raise typer.Exit(1)
