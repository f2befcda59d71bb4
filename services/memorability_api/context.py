"""What the routes share."""

import time
from functools import lru_cache, partial
from typing import Annotated

from fastapi import Depends, Path, Request
from redis import RedisError

from memorability_api.batch_orders import BatchOrders
from memorability_api.batches import Batches
from memorability_api.callbacks import Courier
from memorability_api.library import Library
from memorability_api.roster import Roster
from memorability_api.studies import Studies
from memorability_api.upgrading import upgrade
from memorability_api.waiters import Waiters
from memorability_core.bundles import BundleFiles
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.jobs.records import ID_PATTERN
from memorability_core.jobs.starting import open_ledger
from memorability_core.settings import Settings
from memorability_study.records import Study


class Context:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ledger = open_ledger(settings)
        self.store, self.broker = self.ledger.store, self.ledger.broker
        self.batches = Batches(self.ledger)
        self.batch_orders = BatchOrders(self.ledger, self.batches, settings)
        self.studies = Studies(self.ledger, self.batches)
        self.library = Library(self.ledger)
        self.waiters = Waiters()
        self.courier = Courier(self.ledger, self.batches, settings) if settings.webhook_url else None
        self.stored_bundle = lru_cache(64)(partial(BundleFiles.from_store, self.store))
        self._rosters: dict[str, Roster] = {}
        self._count_pending = lru_cache(1)(lambda period: len(self.store.list_names("pending")))
        self.bundles = {bundle.id: bundle for bundle in map(BundleFiles.from_name_or_path, settings.model)}
        for bundle in self.bundles.values():
            bundle.copy_to_store(self.store)
        upgrade(self.ledger, self.batches)

    def bundle(self, name: str | None, model_id: str | None) -> BundleFiles:
        """The first that fits. An id may be given as the name, too."""
        for bundle in self.bundles.values():
            if name in (None, bundle.manifest.name, bundle.id) and model_id in (None, bundle.id):
                return bundle
        served = ", ".join(f"{bundle.manifest.name} ({bundle.id})" for bundle in self.bundles.values())
        raise MemorabilityError(ErrorCode.UNKNOWN_MODEL, f"The models served here, with their ids: {served}.")

    def roster(self, study: Study) -> Roster:
        return self._rosters.setdefault(study.id, Roster(self.store, study))

    def check_room(self, owner: str | None, bulk: bool, starting: int = 0) -> None:
        """Each key's single jobs and batches are counted apart, so that nobody can shut another out."""
        queues, limit = self.broker.queues, self.settings.max_queue_depth
        try:
            lanes = [lane for lane in queues.lanes() if (lane.owner, bool(lane.group)) == (owner or "", bulk)]
            depth = sum(queues.depths(lanes))
        except RedisError:
            depth = self._count_pending(time.monotonic() // 5)
        if depth + starting >= limit:
            raise MemorabilityError(
                ErrorCode.QUEUE_FULL,
                f"The limit of {limit:,} waiting jobs is reached (MEMORABILITY_MAX_QUEUE_DEPTH). "
                "Try again after Retry-After.",
            )


async def _context(request: Request) -> Context:
    return request.app.state.context


Service = Annotated[Context, Depends(_context)]
Id = Annotated[str, Path(pattern=ID_PATTERN)]
