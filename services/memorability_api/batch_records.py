"""What the store keeps about a batch. Its items are split by their videos, so that an upload reads few.

batches/ID.json       the batch; written last, and deleted first
batches/ID/items/N    about a hundred of its items
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from memorability_core.errors import ErrorCode, ErrorInfo, MemorabilityError
from memorability_core.jobs.records import Job
from memorability_core.store import Store
from memorability_core.versioning import VersionedRecord

SHARD_ITEMS = 100


class BatchJob(BaseModel, frozen=True):
    job: Job
    place: int = 0
    refusal: ErrorInfo | None = None
    is_ready: bool = False  # It needed no upload, so an order starts it.
    is_held: bool = False  # Its video came with the batch, and is kept for it even before it starts.


class Shard(VersionedRecord, frozen=True):
    batch_jobs: list[BatchJob]


class Batch(VersionedRecord, frozen=True):
    id: str
    model: str
    model_id: str
    total: int
    refused: int
    shards: int
    owner: str | None = None
    metadata: dict[str, Any] = {}
    calls_back: bool = False

    def shard_key(self, sha256_or_id: str) -> str:
        return f"{items_folder(self.id)}/{int(sha256_or_id[-8:], 16) % self.shards}"

    def shard_of(self, job: Job) -> str:
        return self.shard_key(job.task.sha256 or job.id)

    @property
    def shard_keys(self) -> list[str]:
        return [f"{items_folder(self.id)}/{number}" for number in range(self.shards)]


def batch_key(batch_id: str) -> str:
    return f"batches/{batch_id}.json"


def items_folder(batch_id: str) -> str:
    return f"batches/{batch_id}/items"


def no_batch() -> MemorabilityError:
    return MemorabilityError(ErrorCode.NOT_FOUND, "There is no batch with this id; it may have been deleted.")


def describe(batch_id: str, batch_jobs: Sequence[BatchJob], **fields: Any) -> Batch:
    first, total = batch_jobs[0].job, len(batch_jobs)
    return Batch(
        id=batch_id,
        model=first.model,
        model_id=first.model_id,
        total=total,
        refused=sum(bool(each.refusal) for each in batch_jobs),
        shards=math.ceil(total / SHARD_ITEMS),
        **fields,
    )


def write_shards(store: Store, batch: Batch, batch_jobs: Sequence[BatchJob]) -> None:
    shards: dict[str, list[BatchJob]] = {key: [] for key in batch.shard_keys}
    for each in batch_jobs:
        shards[batch.shard_of(each.job)].append(each)
    store.map_reads(lambda key: store.put(key, Shard(batch_jobs=shards[key]).to_bytes()), shards)


def read_shard(store: Store, key: str) -> list[BatchJob]:
    if (shard := store.read_record(key, Shard)) is None:
        raise no_batch()
    return shard.batch_jobs


def read_items(store: Store, batch: Batch) -> list[BatchJob]:
    """All of them, in the order given."""
    shards = store.map_reads(lambda key: read_shard(store, key), batch.shard_keys)
    return sorted((each for shard in shards for each in shard), key=lambda each: each.place)


def change_shard(store: Store, key: str, change: Callable[[BatchJob], BatchJob]) -> None:
    """The caller holds the batch's lock."""
    if (shard := store.try_read_record(key, Shard)) and (
        changed := [*map(change, shard.batch_jobs)]
    ) != shard.batch_jobs:
        store.put(key, Shard(batch_jobs=changed).to_bytes())
