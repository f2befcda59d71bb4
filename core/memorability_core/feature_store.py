"""The store keys of features, and the functions that read and delete them."""

import logging
from collections.abc import Mapping

from safetensors import SafetensorError

from memorability_core.feature_specs import FeatureSpec
from memorability_core.features import Features, FeaturesByScope, FeatureScope
from memorability_core.settings import Precision
from memorability_core.store import Store
from memorability_core.tasks import Task

FeatureId = tuple[FeatureScope, FeatureSpec]
log = logging.getLogger(__name__)
# Increment this when a decoder change alters the frames of any file. It is part of every video feature key.
# It is not stored in bundles, because bundles from earlier releases also need the corrected frames.
DECODING_REVISION = 2


def build_feature_keys(task: Task, specs: list[FeatureSpec]) -> dict[FeatureId, str]:
    """Return the store key, by scope and spec, of each feature in `specs` that scoring `task` reads."""
    suffixes: dict[FeatureScope, str] = {"whole": ""}
    if task.timeline:
        suffixes["timeline"] = "@timeline3"
    if task.heatmap_seconds is not None:
        suffixes["heatmap"] = f"@heatmap1-{task.heatmap_seconds:.3f}"
    keys: dict[FeatureId, str] = {}
    for spec in specs:
        stem = f"{spec.name.replace('/', '--')}@{spec.version}"
        if spec.modality == "caption" and task.caption:
            keys["whole", spec] = f"features/{task.caption_hash}/{stem}.safetensors"
        elif spec.modality == "video" and task.sha256:
            for scope, suffix in suffixes.items():
                keys[scope, spec] = (
                    f"features/{task.video_hash}/{stem}@decoding{DECODING_REVISION}{suffix}.safetensors"
                )
    return keys


def read_features(store: Store, key: str, precision: Precision = "auto") -> Features | None:
    """Return the features at `key`, or None if they are missing, corrupt or not computed in `precision`.

    A corrupt object is deleted from `store`.
    """
    if (data := store.get(key)) is None:
        return None
    try:
        features = Features.from_bytes(data)
    except (ValueError, LookupError, TypeError, SafetensorError):
        log.warning("The store's %s is damaged, and will be computed again.", key)
        store.delete(key)
        return None
    return features if precision in ("auto", features.description.precision) else None


def group_by_scope(features_by_id: Mapping[FeatureId, Features]) -> FeaturesByScope:
    """Group `features_by_id` by scope and then by feature name. The scope "whole" is always present."""
    features_by_scope: FeaturesByScope = {"whole": {}}
    for (scope, spec), features in features_by_id.items():
        features_by_scope.setdefault(scope, {})[spec.name] = features
    return features_by_scope


def load_features(store: Store, task: Task, specs: list[FeatureSpec]) -> FeaturesByScope | None:
    """Return the features of `specs` for `task`, or None if any is missing from `store` or corrupt."""
    features_by_id = {}
    for feature_id, key in build_feature_keys(task, specs).items():
        if (features := read_features(store, key)) is None:
            return None
        features_by_id[feature_id] = features
    return group_by_scope(features_by_id)


def pin_features(store: Store, task: Task) -> None:
    """Mark the features of `task` to be retained when the service deletes the last job that uses them."""
    for input_hash in task.input_hashes:
        if not store.exists(f"features/{input_hash}/keep"):
            store.put(f"features/{input_hash}/keep", b"")


def delete_features(store: Store, input_hash: str) -> None:
    """Delete the features of `input_hash` from `store`, unless `pin_features` marked them.

    Timeline and heat map features are always deleted, because they contain images of the video.
    """
    names = store.list_names(f"features/{input_hash}")
    for name in names:
        if "keep" not in names or "@timeline" in name or "@heatmap" in name:
            store.delete(f"features/{input_hash}/{name}")
