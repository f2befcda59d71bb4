"""The extractor instances of one process, each created on first use."""

import threading
from collections.abc import Callable
from functools import cached_property

from memorability_core.bundles import BundleFiles
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.feature_specs import (
    ORGANIZER_FEATURE_VERSION,
    USER_FEATURE_VERSION,
    FeatureSpec,
    is_backbone,
)
from memorability_core.files.feature_file import FEATURE_FILENAME
from memorability_core.job_progress import suspend_stall_detection
from memorability_core.settings import Settings
from memorability_worker.extractors import get_latest_revision, get_source_hash, load_extractor_class
from memorability_worker.extractors.backbone import BackboneExtractor, resolve_backbone_spec
from memorability_worker.extractors.base import Extractor
from memorability_worker.extractors.fine_tuned import FineTunedResNetExtractor
from memorability_worker.runtimes.runtime import InferenceRuntime

# A registered extractor's name and revision, or the spec of a backbone or fine-tuned network.
_CacheKey = tuple[str, int] | FeatureSpec


class ExtractorCache:
    """A thread-safe cache of extractors that share one `InferenceRuntime`.

    `record_time` receives a stage name and its duration in seconds.
    """

    def __init__(
        self, settings: Settings, record_time: Callable[[str, float], None] = lambda stage, seconds: None
    ) -> None:
        self.settings = settings
        self._record_time = record_time
        self._extractors: dict[_CacheKey, Extractor] = {}
        self._lock = threading.RLock()

    @cached_property
    def runtime(self) -> InferenceRuntime:
        return InferenceRuntime(self.settings, self._record_time)

    def get_by_name(self, name: str, revision: int | None = None) -> Extractor:
        """Return the extractor `name` at `revision`, or at its newest revision if that is None.

        The `name` of a backbone is OWNER/MODEL, optionally followed by @ and a commit or tag.
        """
        if is_backbone(name):
            return self.get_by_spec(resolve_backbone_spec(name))
        key = name, get_latest_revision(name) if revision is None else revision

        def create_extractor() -> Extractor:
            extractor = load_extractor_class(*key)(*key, self.settings, self.runtime)
            if source_hash := get_source_hash(*key):
                version = f"{extractor.spec.version}+{source_hash}"
                extractor.spec = extractor.spec.model_copy(update={"version": version})
            return extractor

        return self._get_or_create_extractor(key, create_extractor)

    def get_by_spec(self, spec: FeatureSpec, bundle: BundleFiles | None = None) -> Extractor:
        """Return the extractor that computes exactly `spec`, or raise `feature_mismatch`.

        `bundle` supplies the weights if `spec` names a fine-tuned network.
        """
        _check_spec_is_computable(spec)
        if spec.key_frames and bundle:
            return self._get_or_create_extractor(
                spec,
                lambda: FineTunedResNetExtractor(
                    spec, bundle.read_network_weights(spec), self.settings, self.runtime
                ),
            )
        if is_backbone(spec.name):
            return self._get_or_create_extractor(
                spec, lambda: BackboneExtractor(spec, self.settings, self.runtime)
            )
        extractor = self.get_by_name(spec.name, spec.revision)
        _check_version(spec, extractor.spec)
        return extractor

    def warm_up_extractors(self, bundle: BundleFiles) -> dict[str, str]:
        """Run each extractor of `bundle` once, and return a description of its runtime by feature name."""
        return {
            spec.name: self.get_by_spec(spec, bundle).warm_up_network() for spec in bundle.manifest.features
        }

    def _get_or_create_extractor(
        self, key: _CacheKey, create_extractor: Callable[[], Extractor]
    ) -> Extractor:
        with self._lock:
            if key not in self._extractors:
                with suspend_stall_detection():
                    self._extractors[key] = create_extractor()
            return self._extractors[key]


def _check_spec_is_computable(spec: FeatureSpec) -> None:
    """Raise `feature_mismatch` if `spec` names precomputed features, which no extractor produces."""
    if spec.version == ORGANIZER_FEATURE_VERSION:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"This bundle was trained on the organisers' {spec.name} features, which the built-in extractor "
            "only approximates. Use `evaluate --out` on a directory with their feature files and a label "
            "file, whose scores may be empty. Or retrain from the videos.",
        )
    if spec.version == USER_FEATURE_VERSION:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"This bundle was trained on your own {spec.name} features, which no extractor computes. "
            f"Pass `score` a {FEATURE_FILENAME} that contains them.",
        )


def _check_version(expected: FeatureSpec, actual: FeatureSpec) -> None:
    """Raise `feature_mismatch` unless the extractor's `actual` spec satisfies the bundle's `expected` one."""
    unhashed_version, _, source_hash = actual.version.partition("+")
    if source_hash and expected.version.startswith(f"{unhashed_version}+") and actual != expected:
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"The code of the extractor {expected.name} has changed: the bundle needs {expected.version}, "
            f"but the code has version {actual.version}. Restore the code, or retrain the bundle.",
        )
    # A bundle of format 3 or earlier has no source hash.
    if expected not in (actual, actual.model_copy(update={"version": unhashed_version})):
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"The bundle needs {expected.name} features of version {expected.version}, but the configured "
            f"weights have version {actual.version}. Set MEMORABILITY_CHECKPOINT to its value at training.",
        )
