"""The object store, which is the authoritative storage for videos, features, jobs and results."""

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.settings import Settings, check_platform
from memorability_core.store.base import Store
from memorability_core.store.filesystem import FileSystemStore

__all__ = ["FileSystemStore", "Store", "open_store"]


def open_store(settings: Settings) -> Store:
    """Return an S3 store if `settings.store_url` is set, or else a store in `settings.data_dir`."""
    check_platform()
    if settings.store_url is None:
        return FileSystemStore(settings.data_dir)
    if not settings.store_url.startswith("s3://"):
        raise MemorabilityError(
            ErrorCode.INVALID_SETTING, "MEMORABILITY_STORE_URL must be s3://bucket/prefix."
        )
    from memorability_core.store.s3 import S3Store

    return S3Store(settings.store_url, settings.data_dir)
