"""A POST's `Idempotency-Key`: a retry finds what the first try made, and an upload can be taken back."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, Header, Request

from memorability_api.access import Who
from memorability_api.context import Service
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.hashing import hash_text
from memorability_core.jobs.records import new_id, now
from memorability_core.store import Store
from memorability_core.versioning import VersionedRecord

KEPT = timedelta(days=1)
MAX_KEY_CHARACTERS = 255


class Claim(VersionedRecord, frozen=True):
    """It is written before the job or batch, so that of two requests with one key only one chooses the id."""

    chosen_id: str | None = None
    request: str = ""  # A hash of what was asked.
    withdrawn: bool = False


def taken_back() -> MemorabilityError:
    return MemorabilityError(ErrorCode.CANCELLED, "This upload was taken back. Send it with another key.")


@dataclass(frozen=True)
class IdempotencyKey:
    """Each API key has its own, and requests with no API key have theirs. An empty one claims nothing."""

    store: Store
    owner: str | None
    text: str
    address: str = ""
    is_anonymous: bool = False

    @property
    def _place(self) -> str:
        kind = "anonymous idempotency" if self.is_anonymous else "idempotency"
        return f"idempotency/{hash_text(kind, f'{self.owner or str()} {self.text}')}"

    def read(self) -> Claim | None:
        return self.store.read_record(self._place, Claim) if self.text else None

    def claim(self, asked: str = "") -> str:
        """The id for what this request makes, the same on every try."""
        claim = Claim(chosen_id=(fresh := new_id()), request=hash_text("request", f"{self.address} {asked}"))
        if not self.text or self.store.put_if_absent(self._place, claim.to_bytes()):
            return fresh
        first = self.read() or claim
        if first.withdrawn:
            raise taken_back()
        if first.request != claim.request:
            raise MemorabilityError(
                ErrorCode.IDEMPOTENCY_KEY_REUSED,
                "This Idempotency-Key came with another request. Use a new one.",
            )
        return first.chosen_id or fresh

    def check_room(self, check: Callable[[], None]) -> None:
        """A retry has its place already, however full the queue is."""
        try:
            check()
        except MemorabilityError as error:
            if error.code != ErrorCode.QUEUE_FULL or not self.read():
                raise

    def withdraw(self) -> str | None:
        """Refuses the key from now on, and gives the id that it had chosen."""
        if self.store.put_if_absent(self._place, Claim(withdrawn=True).to_bytes()):
            return None
        chosen_id = (self.read() or Claim()).chosen_id
        self.store.put(self._place, Claim(chosen_id=chosen_id, withdrawn=True).to_bytes())
        return chosen_id


_HEADER = Header(
    alias="Idempotency-Key",
    max_length=MAX_KEY_CHARACTERS,
    description="Such as a UUID. For a day, a retry with the same one makes nothing new.",
)


async def _key(
    service: Service, caller: Who, request: Request, text: Annotated[str, _HEADER] = ""
) -> IdempotencyKey:
    return IdempotencyKey(service.store, caller.owner, text, request.scope["path"], caller.is_anonymous)


Once = Annotated[IdempotencyKey, Depends(_key)]


def forget_old_keys(store: Store) -> None:
    for name, written in store.get_modification_times("idempotency").items():
        if now() - written > KEPT:
            store.delete(f"idempotency/{name}")
