"""In-process feature extraction from local files, without a job queue."""

__lazy_modules__ = [
    "memorability_worker.media.encoding.remux",
    "memorability_worker.feature_cache",
    "memorability_worker.pipeline",
]

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from memorability_core.bundles import BundleFiles
from memorability_core.errors import (
    ErrorCode,
    MemorabilityError,
    create_empty_file_error,
    create_too_large_error,
)
from memorability_core.extras import require_extra
from memorability_core.feature_specs import FeatureSpec
from memorability_core.feature_store import pin_features
from memorability_core.features import Features, FeaturesByScope
from memorability_core.files.input_file import InputFile
from memorability_core.files.inputs import LocalInput
from memorability_core.results import Failure
from memorability_core.settings import Settings
from memorability_core.store import open_store
from memorability_core.tasks import Task
from memorability_worker.feature_cache import FeatureCache
from memorability_worker.media.encoding.remux import remux_from_zero
from memorability_worker.pipeline import ExtractionPipeline

# Configuration and environment errors, which would fail every input.
_FATAL_ERROR_CODES = (
    ErrorCode.WEIGHTS_MISSING,
    ErrorCode.WEIGHTS_INVALID,
    ErrorCode.FEATURE_MISMATCH,
    ErrorCode.INVALID_SETTING,
    ErrorCode.INVALID_BUNDLE,
    ErrorCode.STORAGE_FULL,
    ErrorCode.UNAVAILABLE,
)


@dataclass(frozen=True)
class ExtractionResult:
    """The features of one input, by feature name."""

    sha256: str | None  # The hash of the input file, or None if the input has no file.
    features: dict[str, Features]


class LocalWorker:
    """An in-process worker that reuses loaded models and stored features across inputs.

    `record_time` receives a stage name and its duration in seconds. `record_hash` receives the path and
    SHA-256 of each input file as it is opened.
    """

    def __init__(
        self,
        settings: Settings,
        record_time: Callable[[str, float], None] = lambda stage, seconds: None,
        record_hash: Callable[[Path, str], None] = lambda path, sha256: None,
    ) -> None:
        self._record_hash = record_hash
        self.store = open_store(settings)
        require_extra("cpu")
        self.settings = settings
        self.pipeline = ExtractionPipeline(settings, record_time)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pipeline.close()

    @contextmanager
    def open_file(self, path: Path) -> Iterator[InputFile]:
        """Open and hash `path`, and yield the file. Raise `MemorabilityError` if it is empty or too large.

        If the block raises `MemorabilityError` and the file has changed, report the change instead.
        """
        with InputFile(path) as file:
            if not file.size:
                raise create_empty_file_error()
            if file.size > self.settings.max_upload_bytes:
                raise create_too_large_error(self.settings.max_upload_bytes)
            self._record_hash(path, file.sha256)
            try:
                yield file
            except MemorabilityError:
                file.check_unchanged()
                raise

    def open_input(self, local_input: LocalInput) -> AbstractContextManager[InputFile | None]:
        """Return a context manager that opens the file of `local_input`, or yields None if it has no path."""
        return self.open_file(local_input.path) if local_input.path else nullcontext()

    def get_features(
        self,
        local_input: LocalInput,
        file: InputFile | None,
        task: Task,
        specs: list[FeatureSpec],
        bundle: BundleFiles | None,
    ) -> FeaturesByScope:
        """Return the features of `specs` for `task`, by scope.

        Precomputed features in `local_input` take precedence, then stored ones. The rest are extracted from
        `file` or the caption. Raise `MemorabilityError` if a precomputed video feature is missing for this
        input.
        """

        def open_video() -> AbstractContextManager[InputFile]:
            assert file  # A task with no file has no video features.
            return nullcontext(file)

        for spec in specs:
            if spec.modality == "video" and local_input.supplied_features.get(spec.name, True) is None:
                raise MemorabilityError(
                    ErrorCode.MISSING_INPUT, f"The feature file has no {spec.name} features for this input."
                )
        specs = [spec for spec in specs if spec.name not in local_input.supplied_features]
        feature_cache = FeatureCache(self.store, self.pipeline)
        features_by_scope = feature_cache.load_or_extract_features(task, specs, open_video, bundle)
        features_by_scope["whole"] |= {
            name: features for name, features in local_input.supplied_features.items() if features
        }
        return features_by_scope

    def extract_inputs(
        self, inputs: Sequence[LocalInput], specs: list[FeatureSpec], bundle: BundleFiles | None = None
    ) -> Iterator[ExtractionResult | Failure]:
        """Yield the features of `specs`, or a `Failure`, for each of `inputs` in order.

        The stored features are pinned, so that the service does not delete them with its jobs.
        """

        def extract_input(local_input: LocalInput) -> ExtractionResult:
            with self.open_input(local_input) as file:
                task = Task(sha256=file.sha256 if file else None, caption=local_input.caption)
                features = self.get_features(local_input, file, task, specs, bundle)["whole"]
            if features.keys() - local_input.supplied_features.keys():
                pin_features(self.store, task)
            return ExtractionResult(task.sha256, features)

        return self.map_inputs(inputs, extract_input)

    def read_video_for_player(self, path: Path, sha256: str, max_bytes: int) -> bytes | None:
        """Return the bytes of the video at `path`, remuxed if necessary so that its first frame is at time 0.

        Return None if the file exceeds `max_bytes`, or if its hash differs from `sha256`.
        """
        with InputFile(path) as video, self.store.create_temporary_file() as remuxed_path:
            if video.size > max_bytes or video.sha256 != sha256:
                return None
            is_remuxed = self.pipeline.decoders.run_in_decoder(
                remux_from_zero, video, remuxed_path.absolute()
            )
            video_bytes = remuxed_path.read_bytes() if is_remuxed else video.open().read()
            video.check_unchanged()
            return video_bytes

    def map_inputs[T](
        self, inputs: Sequence[LocalInput], process_input: Callable[[LocalInput], T]
    ) -> Iterator[T | Failure]:
        """Apply `process_input` to `inputs` concurrently, and yield the results in input order.

        A `MemorabilityError` becomes a `Failure`, unless its code is in `_FATAL_ERROR_CODES`.
        """

        def try_process_input(local_input: LocalInput) -> T | Failure:
            try:
                return process_input(local_input)
            except MemorabilityError as error:
                if error.code in _FATAL_ERROR_CODES:
                    raise
                return Failure(video=local_input.name, error=error.info)

        concurrency = self.pipeline.concurrency if len(inputs) > 1 else 1
        executor = ThreadPoolExecutor(concurrency)
        pending_futures: deque[Future[T | Failure]] = deque()
        try:
            for local_input in inputs:
                pending_futures.append(executor.submit(try_process_input, local_input))
                if len(pending_futures) > 8 * concurrency:
                    yield pending_futures.popleft().result()
            while pending_futures:
                yield pending_futures.popleft().result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
