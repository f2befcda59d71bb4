"""The extractor registry. Classes are imported on first use, and plugins add more through entry points."""

__lazy_modules__ = ["memorability_worker.extractors.base", "memorability_worker.extractors.source_hash"]

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_worker.extractors.base import Extractor
from memorability_worker.extractors.source_hash import hash_source

# Maps (name, revision) to "module:Class". A change of sampling or preprocessing needs a new revision. Keep
# the old entry, because users' bundles reference it.
BUILT_IN_EXTRACTORS = {
    ("siglip2", 1): "siglip2:Siglip2Extractor",
    ("siglip2_text", 1): "siglip2:Siglip2TextExtractor",
    ("siglip2_fast", 1): "siglip2:Siglip2FastExtractor",
    ("siglip", 1): "siglip:SiglipExtractor",
    ("siglip_text", 1): "siglip:SiglipTextExtractor",
    ("siglip_fast", 1): "siglip:SiglipFastExtractor",
    ("xclip", 1): "xclip:XClipExtractor",
    ("xclip_text", 1): "xclip:XClipTextExtractor",
    ("i3d", 1): "i3d:I3dExtractor",
    ("i3d_r50", 1): "i3d_r50:I3dR50Extractor",
    ("tsn", 1): "tsn:TsnExtractor",
    ("c3d", 1): "c3d:C3dExtractor",
    ("resnet101", 1): "resnet101:ResNet101Extractor",
    ("aesthetic", 1): "aesthetic:AestheticExtractor",
    ("frames_second4", 1): "key_frames:Second4KeyFrameExtractor",
    ("frames_second5", 1): "key_frames:Second5KeyFrameExtractor",
    ("frames_second6", 1): "key_frames:Second6KeyFrameExtractor",
    ("frames_every2s", 1): "key_frames:Every2SecondsKeyFrameExtractor",
}
ENTRY_POINT_GROUP = "memorability.extractors"


def list_built_in_extractor_names() -> list[str]:
    return list(dict.fromkeys(name for name, _ in BUILT_IN_EXTRACTORS))


def _find_plugin_entry_points() -> dict[tuple[str, int], EntryPoint]:
    """Return plugin entry points by extractor name and revision.

    An entry point is named NAME for revision 1, or NAME@N for revision N.
    """
    matches = (
        (re.fullmatch(r"(.+?)(?:@(\d+))?", entry_point.name), entry_point)
        for entry_point in entry_points(group=ENTRY_POINT_GROUP)
    )
    return {(match[1], int(match[2] or 1)): entry_point for match, entry_point in matches if match}


def list_extractor_names() -> list[str]:
    """Return the names of all registered extractors, built-in ones first."""
    names = [*list_built_in_extractor_names(), *(name for name, _ in _find_plugin_entry_points())]
    return list(dict.fromkeys(names))


def _get_entry_points_by_revision(name: str) -> dict[int, EntryPoint]:
    """Return the entry points of the extractor `name` by revision, or raise `MemorabilityError` if unknown.

    A plugin cannot override a built-in extractor.
    """
    built_in_entry_points = {
        key: EntryPoint(name, f"{__name__}.{class_path}", ENTRY_POINT_GROUP)
        for key, class_path in BUILT_IN_EXTRACTORS.items()
    }
    is_built_in = name in list_built_in_extractor_names()
    candidates = built_in_entry_points if is_built_in else _find_plugin_entry_points()
    if revisions := {
        revision: entry_point
        for (entry_name, revision), entry_point in candidates.items()
        if entry_name == name
    }:
        return revisions
    raise MemorabilityError(
        ErrorCode.FEATURE_MISMATCH,
        f"There is no extractor {name!r}. Install the package that adds it, name a backbone as OWNER/MODEL, "
        f"or choose from: {', '.join(list_extractor_names())}.",
    )


def get_latest_revision(name: str) -> int:
    return max(_get_entry_points_by_revision(name))


def load_extractor_class(name: str, revision: int) -> type[Extractor]:
    """Import and return the class of the extractor `name` at `revision`.

    Raise `MemorabilityError` if either is not registered.
    """
    if revision not in (revisions := _get_entry_points_by_revision(name)):
        raise MemorabilityError(
            ErrorCode.FEATURE_MISMATCH,
            f"The bundle needs revision {revision} of {name}, but the latest installed revision is "
            f"{max(revisions)}. Upgrade memorability, or the package that adds it.",
        )
    return revisions[revision].load()


@cache
def _hash_loaded_class(entry_point: EntryPoint, loaded_class: type) -> str:
    """Return the source hash of `entry_point`.

    The result is cached by `loaded_class`, because later edits to its files do not change the running code.
    """
    return hash_source(entry_point)


def get_source_hash(name: str, revision: int) -> str | None:
    """Return the source hash of the plugin extractor `name` at `revision`, or None for a built-in one."""
    if name in list_built_in_extractor_names():
        return None
    entry_point = _get_entry_points_by_revision(name)[revision]
    return _hash_loaded_class(entry_point, load_extractor_class(name, revision))
