"""The library's rows: each upload with its latest result, to search, sort and rank."""

import bisect
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, Field

from memorability_api.job_views import no_job
from memorability_core.comparison import make_names_unique
from memorability_core.http_bodies import JobStatus, JobView
from memorability_core.jobs.records import Job
from memorability_core.results import TARGETS, Target

Column = Literal["added", "video", "length", "short_term", "long_term"]
_FIELDS = {"length": "duration_seconds", "short_term": "short_term", "long_term": "long_term"}


class Rank(BaseModel, frozen=True):
    place: int = Field(description="1 is the best.")
    of: int = Field(description="The different videos that the same model has scored.")


def _folded(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()


@dataclass(frozen=True, slots=True)
class Record:
    """What one job is found and sorted by."""

    id: str
    row_id: str  # The job that it revises, or itself.
    owner: str | None
    video: str
    sha256: str | None
    caption: str | None
    model: str
    model_id: str
    status: JobStatus
    words: str
    numbers: dict[str, float]  # By column.
    rankable: tuple[Target, ...]  # With no margin, an order would mean nothing.
    view_json: str  # A fraction of the memory that the objects would take.

    @classmethod
    def of(cls, job: Job, view: JobView) -> Self:
        result, task = view.result, job.task
        numbers = {column: getattr(result, field, None) for column, field in _FIELDS.items()}
        return cls(
            id=job.id,
            row_id=job.parent_id or job.id,
            owner=job.owner,
            video=job.video,
            sha256=task.sha256,
            caption=task.caption,
            model=job.model,
            model_id=job.model_id,
            status=view.status,
            words=_folded(f"{job.video} {task.caption or ''} {job.model}"),
            numbers={column: number for column, number in numbers.items() if number is not None},
            rankable=tuple(
                target for target in TARGETS if task.sha256 and result and result.get_margin(target)
            ),
            view_json=view.model_dump_json(exclude={"progress": True, "result": {"timeline", "heatmap"}}),
        )

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "running")

    def view(self) -> JobView:
        return JobView.model_validate_json(self.view_json)


def _name_order(name: str) -> list[str | int]:
    """`cut 2` comes before `cut 10`."""
    return [
        int(part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", _folded(name)))
    ]


@dataclass(frozen=True)
class Row:
    name: str
    shown: Record  # Its newest job with a result, or else its newest.
    open_jobs: list[str]


@dataclass(frozen=True)
class Listing:
    rows: dict[str, Row]  # Oldest first.

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        versions: dict[str, list[Record]] = defaultdict(list)
        for record in sorted(records, key=lambda each: each.id):
            versions[record.row_id].append(record)
        names = make_names_unique([some[0].video for some in versions.values()])
        return cls(
            {
                row_id: Row(
                    name,
                    next((each for each in reversed(some) if each.status == "done"), some[-1]),
                    [each.id for each in some if each.is_open],
                )
                for name, (row_id, some) in zip(names, versions.items(), strict=True)
            }
        )

    @cached_property
    def open(self) -> int:
        return sum(bool(row.open_jobs) for row in self.rows.values())

    @cached_property
    def models(self) -> dict[str, str]:
        """Names by id, the last used first."""
        return {each.shown.model_id: each.shown.model for each in reversed(self.rows.values())}

    @cached_property
    def _scores(self) -> dict[tuple[str, Target], list[float]]:
        """Rising. A video that was sent twice counts once."""
        scores = defaultdict(list)
        shown = (each.shown for each in self.rows.values() if each.shown.rankable)
        for record in {(r.model_id, r.sha256, r.caption): r for r in shown}.values():
            for target in record.rankable:
                scores[record.model_id, target].append(record.numbers[target])
        return {key: sorted(some) for key, some in scores.items()}

    def ranks(self, record: Record) -> dict[Target, Rank]:
        return {
            target: Rank(
                place=1 + len(scores) - bisect.bisect(scores, record.numbers[target]), of=len(scores)
            )
            for target in record.rankable
            for scores in [self._scores[record.model_id, target]]
        }

    def row(self, row_id: str) -> Row:
        if row_id not in self.rows:
            raise no_job()
        return self.rows[row_id]

    def find(self, search: str, column: Column, descending: bool) -> list[Row]:
        """Scores are sorted model by model. Rows that lack the number go last."""
        words = _folded(search).split()
        found = list(self.rows.values())
        for word in words:
            found = [each for each in found if word in each.shown.words]
        if column == "added":
            return found[::-1] if descending else found
        if column == "video":
            return sorted(found, key=lambda each: _name_order(each.shown.video), reverse=descending)
        groups = {model_id: place for place, model_id in enumerate(self.models) if column in TARGETS}

        def order(each: Row) -> tuple[bool, int, float]:
            number = each.shown.numbers.get(column)
            return (
                number is None,
                groups.get(each.shown.model_id, 0),
                (number or 0) * (-1 if descending else 1),
            )

        return sorted(found, key=order)
