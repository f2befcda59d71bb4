"""The settings. Each has a MEMORABILITY_* environment variable and a CLI flag of the same name."""

import ipaddress
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_cache_path, user_data_path
from pydantic import BeforeValidator, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from memorability_core.errors import ErrorCode, MemorabilityError

WILDCARD_HOSTS = ("0.0.0.0", "::")


def check_platform() -> None:
    """Raise `invalid_setting` on native Windows, which is not supported."""
    if sys.platform == "win32":
        raise MemorabilityError(
            ErrorCode.INVALID_SETTING,
            "This needs Linux or macOS. On Windows, run it in WSL, or use `docker compose up`.",
        )


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _split_commas(value: object) -> object:
    """Split a comma-separated string into its non-empty items. Return any other `value` unchanged."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Precision = Literal["auto", "fp32"]
CommaSeparatedList = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]


class Settings(BaseSettings):
    """Validated settings, from keyword arguments or else from MEMORABILITY_* environment variables."""

    model_config = SettingsConfigDict(env_prefix="MEMORABILITY_", env_ignore_empty=True)

    data_dir: Path = Field(
        default_factory=lambda: user_data_path("memorability"),
        description="Directory for videos, features, jobs and results.",
    )
    store_url: str | None = Field(
        None,
        description="s3://bucket/prefix to use instead of the data directory. AWS_* variables configure it.",
    )
    cache_dir: Path = Field(
        default_factory=lambda: user_cache_path("memorability"),
        description="Directory for weights and compiled networks.",
    )
    redis_url: str | None = Field(
        None, repr=False, description="URL of the Redis server. If unset, `serve` starts one."
    )
    model: CommaSeparatedList = Field(
        ["default", "fast"],
        min_length=1,
        description="Bundles, by name or path. The first is used unless a request chooses another.",
    )

    host: str = Field("127.0.0.1", description="Address to listen on. Beyond loopback, a key is required.")
    port: int = Field(8000, ge=1, le=65535, description="Port to listen on.")
    api_key: str | None = Field(
        None,
        repr=False,
        description="The main API key, which has full access. If unset, one is generated.",
    )
    allowed_hosts: CommaSeparatedList = Field(
        [], description="Host names to accept besides loopback, as for a proxy."
    )
    webhook_url: str | None = Field(
        None, repr=False, description="Where to POST a callback when a job or a batch ends."
    )
    webhook_secret: str | None = Field(
        None, repr=False, description="Signs the callbacks: `whsec_` and the base64 of 24 to 64 bytes."
    )

    device: str = Field(
        "auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, mps, cuda or cuda:N."
    )
    precision: Precision = Field(
        "auto", description="auto selects the fastest precision that matches fp32 at cosine similarity 0.999."
    )
    concurrency: int | None = Field(
        None,
        ge=1,
        description="Videos per worker. By default 3 on a CPU; with a GPU, the core count + 2, at most 32.",
    )
    checkpoint: CommaSeparatedList = Field(
        [], description="NAME=PATH: local weights to use instead of the published ones."
    )

    max_upload_bytes: int = Field(2 * 1024**3, ge=1, description="Maximum size of an uploaded file.")
    max_duration_seconds: float = Field(7200, gt=0, description="Maximum video duration.")
    max_pixels: int = Field(8192 * 4320, ge=1, description="Maximum pixel count of a video frame (8K).")
    max_batch_files: int = Field(10_000, ge=1, description="Maximum item count of a batch.")
    max_queue_depth: int = Field(
        20_000,
        ge=1,
        description="Maximum queued jobs per API key. Single jobs and batches are counted separately.",
    )
    retention_days: float | None = Field(None, gt=0, description="Delete finished jobs after this time.")
    decode_timeout_seconds: float = Field(
        30, gt=0, description="A decoder that makes no progress for this long is killed."
    )
    lease_seconds: float = Field(6, ge=1, description="A job is requeued this long after its worker dies.")
    stall_seconds: float = Field(
        120, ge=1, description="A job that makes no progress for this long is requeued, and its worker exits."
    )
    alive_file: Path | None = Field(
        None, description="File that a worker or scorer touches on each heartbeat."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Minimum log level.")

    @field_validator("api_key")
    @classmethod
    def _reject_shell_substitution(cls, key: str | None) -> str | None:
        if key and re.search(r"\$\(.*\)|`.*`", key):
            raise ValueError("it contains a shell command, which a .env file does not run. Use its output")
        return key

    @field_validator("checkpoint")
    @classmethod
    def _reject_conflicting_checkpoints(cls, checkpoints: list[str]) -> list[str]:
        paths: dict[str, str] = {}
        for name, _, path in (checkpoint.partition("=") for checkpoint in checkpoints):
            if paths.setdefault(name, path) != path:
                raise ValueError(f"{name} has two paths, {paths[name]} and {path}. Specify only one")
        return checkpoints

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach the API, directly or through a proxy."""
        return not is_loopback(self.host) or bool(self.allowed_hosts)

    @property
    def weights_directory(self) -> Path:
        return self.cache_dir / "weights"
