"""Named API keys. The store contains only the hash of each key, in `keys/NAME.json`."""

import re
import secrets
from datetime import datetime

from pydantic import Field

from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.hashing import hash_text
from memorability_core.jobs.records import now
from memorability_core.settings import Settings
from memorability_core.store import Store
from memorability_core.versioning import VersionedRecord

_KEY_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")


class NamedKey(VersionedRecord, frozen=True):
    """The stored record of a named API key. `digest` is the hash of the secret."""

    name: str
    digest: str  # A fast hash is sufficient, because a key has 192 random bits.
    created_at: datetime = Field(default_factory=now)
    revoked_at: datetime | None = None


def _get_store_key(name: str) -> str:
    return f"keys/{name}.json"


def _normalize_key_name(name: str) -> str:
    """Return `name` stripped and in lowercase. Raise `invalid_request` if it is not a valid key name."""
    if not _KEY_NAME_PATTERN.fullmatch(name := name.strip().lower()):
        raise create_invalid_request_error(
            "A key name must have 1 to 40 letters, digits, - and _, and start with a letter or digit."
        )
    return name


class ApiKeyRepository:
    """The named API keys in a store, with methods to create, look up and revoke them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._has_any_key = False

    def has_any_key(self) -> bool:
        """Return whether any named key has been created.

        Revoked keys count, so that revoking the last key does not enable anonymous access.
        """
        self._has_any_key = self._has_any_key or bool(self._store.list_first_names("keys", 1))
        return self._has_any_key

    def list_keys(self) -> list[NamedKey]:
        """Return all readable key records, including revoked ones, sorted by filename."""
        return self._store.read_records("keys", NamedKey)

    def get_active_key(self, name: str) -> NamedKey | None:
        """Return the key `name`, or None if it is missing, unreadable or revoked."""
        if not _KEY_NAME_PATTERN.fullmatch(name):
            return None
        key = self._store.try_read_record(_get_store_key(name), NamedKey)
        return key if key and not key.revoked_at else None

    def authenticate_secret(self, secret: str) -> NamedKey | None:
        """Return the active key that matches `secret`, or None."""
        key = self.get_active_key(secret.partition(".")[0])
        return key if key and secrets.compare_digest(key.digest, hash_text("key", secret)) else None

    def create_key(self, name: str) -> tuple[str, bool]:
        """Create the key `name`, and return its secret and whether it replaces a revoked key.

        A replacement has access to the revoked key's jobs. Raise `invalid_request` if `name` is invalid or
        active.
        """
        secret = f"{(name := _normalize_key_name(name))}.{secrets.token_hex(24)}"
        data = NamedKey(name=name, digest=hash_text("key", secret)).to_bytes()
        if self._store.put_if_absent(_get_store_key(name), data):
            return secret, False
        if self.get_active_key(name):
            raise create_invalid_request_error(
                f"There is a key named {name}. Choose another name, or revoke that key to replace it."
            )
        self._store.put(_get_store_key(name), data)
        return secret, True

    def revoke_key(self, name: str) -> None:
        """Revoke the key `name`, which may also be its secret. Raise `not_found` if there is no such key."""
        name = _normalize_key_name(name.partition(".")[0])
        if not self._store.exists(_get_store_key(name)):
            raise MemorabilityError(ErrorCode.NOT_FOUND, f"There is no key named {name}. See `keys list`.")
        if key := self.get_active_key(name):
            self._store.put(_get_store_key(name), key.model_copy(update={"revoked_at": now()}).to_bytes())


def is_anonymous_access_allowed(settings: Settings, keys: ApiKeyRepository) -> bool:
    """Return whether a request without an API key may submit jobs and access them by id."""
    return not (settings.api_key or settings.is_exposed or keys.has_any_key())
