"""Reads features from the store, and computes and stores the missing ones."""

from collections.abc import Mapping
from contextlib import closing

from memorability_core.bundles import BundleFiles
from memorability_core.feature_specs import FeatureSpec
from memorability_core.feature_store import FeatureId, build_feature_keys, group_by_scope, read_features
from memorability_core.features import Features, FeaturesByScope
from memorability_core.store import Store
from memorability_core.tasks import Task
from memorability_worker.pipeline import ExtractionPipeline, PreviewCallback, VideoOpener


class FeatureCache:
    """A read-through cache in `store` of the features that `pipeline` computes."""

    def __init__(self, store: Store, pipeline: ExtractionPipeline) -> None:
        self._store = store
        self._pipeline = pipeline
        self._precision = pipeline.settings.precision

    def has_features(self, key: str) -> bool:
        """Return whether `key` holds features in a precision that the settings accept."""
        if self._precision == "auto":
            return self._store.exists(key)
        return read_features(self._store, key, self._precision) is not None

    def load_or_extract_features(
        self, task: Task, specs: list[FeatureSpec], open_video: VideoOpener, bundle: BundleFiles | None
    ) -> FeaturesByScope:
        """Return the features of `specs` for `task`. Missing or corrupt features are computed and stored."""
        keys = build_feature_keys(task, specs)
        features_by_id = {
            feature_id: features
            for feature_id, key in keys.items()
            if (features := read_features(self._store, key, self._precision))
        }
        missing_keys = {
            feature_id: key for feature_id, key in keys.items() if feature_id not in features_by_id
        }
        features_by_id |= self._extract_and_store_features(task, missing_keys, open_video, bundle)
        return group_by_scope({feature_id: features_by_id[feature_id] for feature_id in keys})

    def extract_missing_features(
        self, task: Task, bundle: BundleFiles, open_video: VideoOpener, save_preview: PreviewCallback | None
    ) -> None:
        """Compute and store the features of `bundle` that the store lacks for `task`, for the scorer to read.

        `save_preview` receives a preview from the same decode, even if no feature is missing.
        """
        keys = build_feature_keys(task, bundle.manifest.features)
        missing_keys = {feature_id: key for feature_id, key in keys.items() if not self.has_features(key)}
        self._extract_and_store_features(task, missing_keys, open_video, bundle, save_preview)

    def _extract_and_store_features(
        self,
        task: Task,
        keys: Mapping[FeatureId, str],
        open_video: VideoOpener,
        bundle: BundleFiles | None,
        save_preview: PreviewCallback | None = None,
    ) -> dict[FeatureId, Features]:
        """Compute the features of `keys`. Store each immediately, so that a later failure keeps it."""
        features_by_id = {}
        stream = self._pipeline.extract_features(task, list(keys), open_video, bundle, save_preview)
        with closing(stream):
            for feature_id, features in stream:
                self._store.put(keys[feature_id], features.to_bytes())
                features_by_id[feature_id] = features
        return features_by_id
