"""Diagnostic checks of the device, models, Redis and store, for the `doctor` command."""

__lazy_modules__ = [
    "av",
    "memorability.operations.supervisor",
    "memorability_core.jobs.broker",
    "memorability_worker.extractors.base",
    "memorability_worker.extractors.cache",
    "memorability_worker.runtimes.devices",
    "torch",
]

import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import av
import torch

from memorability.operations.supervisor import find_redis_executable
from memorability_core.bundles import BundleFiles
from memorability_core.cpu_count import CPU_COUNT
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.extras import create_missing_extra_error
from memorability_core.jobs.broker import Broker
from memorability_core.settings import Settings
from memorability_core.store import open_store
from memorability_scorer.bundle import load_bundle
from memorability_worker.extractors.base import NetworkExtractor
from memorability_worker.extractors.cache import ExtractorCache
from memorability_worker.runtimes.devices import CPU, detect_gpus, format_gpu_problems, select_device


@dataclass(frozen=True)
class CheckResult:
    """Result of the diagnostic check named `check`. `detail` is its status or its error message."""

    check: str
    ok: bool
    detail: str


def describe_device(settings: Settings) -> str:
    """Return a one-line description of the selected compute device and the library versions.

    Raise `MemorabilityError` if `settings.device` is "auto" and GPUs are present but none is usable.
    """
    if settings.device == "auto" and not (gpus := detect_gpus("auto")).usable_devices and gpus.problems:
        raise MemorabilityError(ErrorCode.UNAVAILABLE, format_gpu_problems(gpus))
    if (device := select_device(settings.device)) == CPU:
        from memorability_worker.runtimes.openvino_runner import (
            OPENVINO_VERSION,
            get_cpu_name,
            list_reduced_precisions,
        )

        precisions = ", ".join(["fp32", *list_reduced_precisions()])
        detail = f"{get_cpu_name()}, with {precisions}; OpenVINO {OPENVINO_VERSION}"
    else:
        name = torch.cuda.get_device_name(device) if device.startswith("cuda") else "Apple GPU"
        detail = f"{name}; torch {torch.__version__}"
    return f"{device}: {detail}; {CPU_COUNT} core(s); FFmpeg {av.ffmpeg_version_info}"


def _check_model(model_name: str, get_extractor_cache: Callable[[], ExtractorCache]) -> str:
    """Load `model_name`, warm up its extractors unless weights are missing, and return a status."""
    bundle, extractor_cache = load_bundle(BundleFiles.from_name_or_path(model_name)), get_extractor_cache()
    extractors = [extractor_cache.get_by_spec(spec, bundle.files) for spec in bundle.manifest.features]
    if missing_weights := {
        extractor.weights_name
        for extractor in extractors
        if isinstance(extractor, NetworkExtractor) and extractor.is_missing_weights()
    }:
        pull_command = f"`memorability weights pull {' '.join(sorted(missing_weights))}`"
        return f"not run: weights will download on first use, or now with {pull_command}"
    run_descriptions = [
        f"{feature_name} ran in {runtime_description}"
        for feature_name, runtime_description in extractor_cache.warm_up_extractors(bundle.files).items()
    ]
    return "; ".join(run_descriptions) or "needs no extractor"


def _check_redis(settings: Settings) -> str:
    """Check the configured Redis server, or locate the executable if there is none, and return a status."""
    if settings.redis_url is None:
        return f"`serve` will start {find_redis_executable()}"
    (broker := Broker(settings)).link.check()
    worker_count, scorer_count = broker.queues.workers("extract"), broker.queues.workers("score")
    return f"answers; {worker_count} worker(s) and {scorer_count} scorer(s) are ready"


def _check_store(settings: Settings) -> str:
    """Check that the store is writable and supports conditional writes, and return a status."""
    store, key = open_store(settings), f"doctor/{secrets.token_hex(8)}"
    store.check_health()
    has_conditional_writes = store.put_if_absent(key, b"1") and not store.put_if_absent(key, b"2")
    store.delete(key)
    if not has_conditional_writes:
        raise MemorabilityError(
            ErrorCode.UNAVAILABLE, "The store ignores conditional writes. Use a server that supports them."
        )
    free_bytes = shutil.disk_usage(settings.data_dir).free
    return (
        f"{settings.store_url or settings.data_dir} is writable; "
        f"{free_bytes / 1e9:.0f} GB free in the data directory"
    )


def run_diagnostics(settings: Settings) -> Iterator[CheckResult]:
    """Run every diagnostic check for `settings`, and yield one `CheckResult` per check."""
    get_extractor_cache = cache(lambda: ExtractorCache(settings))
    checks: dict[str, Callable[[], str]] = {
        "device": partial(describe_device, settings),
        **{f"model {name}": partial(_check_model, name, get_extractor_cache) for name in settings.model},
        "redis": partial(_check_redis, settings),
        "store": partial(_check_store, settings),
    }
    for check_name, run_check in checks.items():
        try:
            yield CheckResult(check_name, True, run_check())
        except ModuleNotFoundError as error:
            yield CheckResult(check_name, False, create_missing_extra_error(error.name, "cpu").message)
        except (MemorabilityError, RuntimeError) as error:  # torch and OpenVINO raise RuntimeError.
            yield CheckResult(check_name, False, str(error))
