"""What every role does first."""

import logging

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.ledger import Ledger
from memorability_core.settings import Settings
from memorability_core.store import open_store

log = logging.getLogger(__name__)


def open_ledger(settings: Settings) -> Ledger:
    """Raises why the store or Redis cannot serve, unless that may pass while the role runs.

    Redis may start later, and a full store is mended by deleting through the API.
    """
    store, broker = open_store(settings), Broker(settings)
    for check, passing in (
        (broker.link.check, ErrorCode.UNAVAILABLE),
        (store.check_health, ErrorCode.STORAGE_FULL),
    ):
        try:
            check()
        except MemorabilityError as error:
            if error.code != passing:
                raise
            log.warning("%s", error)
    return Ledger(store, broker)
