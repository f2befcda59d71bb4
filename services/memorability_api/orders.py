"""Work on a batch that may outlast its request. An order is stored until some API has carried it out."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Literal
from weakref import WeakValueDictionary

from pydantic import Field
from redis import RedisError

from memorability_core.jobs.chores import survive
from memorability_core.jobs.ledger import Ledger
from memorability_core.jobs.records import new_id
from memorability_core.versioning import VersionedRecord

LEAD_SECONDS = 10


class Order(VersionedRecord, frozen=True):
    id: str = Field(default_factory=new_id)
    action: Literal["start", "cancel", "delete"]
    batch_id: str
    owner: str | None
    jobs: int = 0  # That it will start.

    @property
    def key(self) -> str:
        return f"orders/{self.id}"


class Orders:
    """`carry_out` says whether the order is finished with. It must be safe to repeat."""

    def __init__(self, ledger: Ledger, carry_out: Callable[[Order], bool]) -> None:
        self._store, self._broker = ledger.store, ledger.broker
        self._carry_out = carry_out
        self._under_way: dict[str, threading.Thread] = {}
        self._batch_locks: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def open(self) -> list[Order]:
        """Oldest first."""
        return self._store.read_records("orders", Order)

    def keep(self, order: Order) -> None:
        """Says that this process is at work on it."""
        with suppress(RedisError):
            self._broker.leads(order.key, LEAD_SECONDS)

    def write(self, order: Order) -> None:
        self.keep(order)
        self._store.put(order.key, order.to_bytes())

    def begin(self, order: Order) -> threading.Thread:
        def run(batch_lock: threading.Semaphore) -> None:
            def attempt() -> None:
                if self._carry_out(order):
                    self._store.delete(order.key)

            with batch_lock:
                survive(attempt)
            with self._lock:
                del self._under_way[order.id]

        with self._lock:
            if order.id not in self._under_way:
                batch_lock = self._batch_locks.setdefault(order.batch_id, threading.Semaphore())
                self._under_way[order.id] = threading.Thread(target=run, args=(batch_lock,), daemon=True)
                self._under_way[order.id].start()
            return self._under_way[order.id]

    def resume(self) -> None:
        """Takes up the orders that failed, or whose API died."""
        for order in self.open():
            if self._broker.leads(order.key, LEAD_SECONDS):
                self.begin(order)
