"""Jobs or batches by state, newest first, filed so that a page costs the same however many are stored.

lists/KIND/SCOPE/STATE/…    one small object for each. A scope is `all`, one key's, or one batch's

An entry's path is its id with every digit inverted, as stores list in rising order only. It is cut into
folders by time, as a disk can only list a whole folder.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Literal

from memorability_core.jobs.records import State
from memorability_core.store import Store
from memorability_core.versioning import VersionedRecord

_INVERT = str.maketrans("0123456789abcdef", "fedcba9876543210", "/")
ALL = "all"


class Ended(VersionedRecord, frozen=True):
    """What a list shows of an outcome, and the size by which to tell that the outcome is still that one."""

    finished_at: datetime
    outcome_bytes: int


def key_scope(owner: str | None) -> str:
    return f"key-{owner}" if owner else ALL


def batch_scope(batch_id: str) -> str:
    return f"batch-{batch_id}"


def scopes(owner: str | None, batch_id: str | None = None) -> list[str]:
    return list(dict.fromkeys([ALL, key_scope(owner), batch_scope(batch_id) if batch_id else ALL]))


def _path(any_id: str) -> str:
    name = any_id.translate(_INVERT)
    return f"{name[:5]}/{name[5:7]}/{name[7:9]}/{name[9:]}"  # 19 hours, 4 minutes and 1 second.


class Lists:
    def __init__(self, store: Store, kind: Literal["jobs", "batches"]) -> None:
        self._store = store
        self._folder = f"lists/{kind}"

    def key(self, scope: str, state: State, any_id: str) -> str:
        return f"{self._folder}/{scope}/{state}/{_path(any_id)}"

    def add(self, any_id: str, some_scopes: Iterable[str], state: State, ended: Ended | None = None) -> None:
        for scope in some_scopes:
            self._store.put(self.key(scope, state, any_id), ended.to_bytes() if ended else b"")

    def remove(self, any_id: str, some_scopes: Iterable[str], states: Sequence[State]) -> None:
        for scope in some_scopes:
            for state in states:
                self._store.delete(self.key(scope, state, any_id))

    def delete_scope(self, scope: str) -> None:
        self._store.delete_tree(f"{self._folder}/{scope}")

    def newest(
        self, scope: str, states: Sequence[State], before: str | None = None
    ) -> Iterator[tuple[str, State]]:
        """Ids with their state, read as they are needed. Of an id's two states, the later given counts."""

        def listed(state: State) -> Iterator[tuple[str, State]]:
            paths = self._store.walk_keys(f"{self._folder}/{scope}/{state}", _path(before) if before else "")
            return ((path, state) for path in chain(list(islice(paths, 1)), paths))

        # In this order: an ending is filed before `open` is removed, so that none slips between the two.
        merged = heapq.merge(*map(listed, states), key=itemgetter(0))
        for path, entries in groupby(merged, itemgetter(0)):
            yield path.translate(_INVERT), list(entries)[-1][1]
