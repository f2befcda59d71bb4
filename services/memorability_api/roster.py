"""A study's participants and their answers in the store. Nothing here needs Redis.

studies/ID/participants/KEY   one participant, with their sequence
studies/ID/answers/KEY/NNN    their answers up to trial NNN

Each is written once, and only if absent. So the first answer to a trial stands, whichever API took it.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from random import Random

from memorability_api.studies import study_key
from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError, UnreadableRecordError
from memorability_core.hashing import hash_text
from memorability_core.jobs.records import now
from memorability_core.store import Store
from memorability_study.participation import Participation, ViewerContribution, count_viewers
from memorability_study.records import Answer, AnswerHistory, Participant, Study
from memorability_study.sequences import generate_sequence

PORTABLE_ID_LENGTH = 20  # An id this long cannot be guessed. Prolific's have 24 characters.
RECOUNT_SECONDS = 5
_READ_AT_ONCE = 8


def _key(participant_id: str) -> str:
    """Some file systems ignore letter case."""
    return hash_text("participant", participant_id)[:32]


def is_portable(participant_id: str) -> bool:
    return len(participant_id) >= PORTABLE_ID_LENGTH


def not_enrolled() -> MemorabilityError:
    return MemorabilityError(ErrorCode.NOT_FOUND, "This participant is not in the study, or was deleted.")


class Roster:
    def __init__(self, store: Store, study: Study) -> None:
        self.study = study
        self._store = store
        self._folder = f"studies/{study.id}"
        self._enrolling = threading.Lock()
        self._shares: dict[str, ViewerContribution] = {}
        self._recount_at = 0.0

    def keys(self) -> list[str]:
        return self._store.list_names(f"{self._folder}/participants")

    def _participant_key(self, key: str) -> str:
        return f"{self._folder}/participants/{key}"

    def _answers_key(self, key: str, number: int) -> str:
        return f"{self._folder}/answers/{key}/{number:03}"

    def _read(self, key: str) -> Participation | None:
        if (participant := self._store.read_record(self._participant_key(key), Participant)) is None:
            return None
        numbers = self._store.list_names(f"{self._folder}/answers/{key}")
        answers = (
            self._store.read_record(self._answers_key(key, int(numbers[-1])), AnswerHistory)
            if numbers
            else None
        )
        return Participation(self.study, participant, answers or AnswerHistory())

    def _read_all(self, keys: list[str]) -> Iterator[Participation]:
        """One whose record cannot be read is left out, and the log names the file."""

        def read(key: str) -> Participation | None:
            with suppress(UnreadableRecordError):
                return self._read(key)
            return None

        with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
            for start in range(0, len(keys), 8 * _READ_AT_ONCE):
                yield from filter(None, threads.map(read, keys[start : start + 8 * _READ_AT_ONCE]))

    def everyone(self) -> Iterator[Participation]:
        return self._read_all(self.keys())

    def find(self, participant_id: str, secret: str) -> Participation | None:
        """An id short enough to guess opens only in the browser that enrolled it, which has the secret."""
        found = self._read(_key(participant_id))
        if not found or is_portable(participant_id):
            return found
        if not secrets.compare_digest(found.participant.secret_hash, hash_text("secret", secret)):
            raise MemorabilityError(
                ErrorCode.FORBIDDEN,
                "This participant id is in use. Open the link in the browser where you began.",
            )
        return found

    def _viewers(self, keys: list[str], at: datetime) -> Array:
        """Each target's viewers in each session, with those promised by people who may yet answer."""
        self._shares = {key: self._shares[key] for key in keys if key in self._shares}
        is_due = time.monotonic() >= self._recount_at

        def is_stale(key: str) -> bool:
            if (share := self._shares.get(key)) is None:
                return True
            return (
                is_due
                and not share.is_final
                and self._store.exists(self._answers_key(key, share.answer_count))
            )

        for one in self._read_all([key for key in keys if is_stale(key)]):
            self._shares[_key(one.participant.id)] = one.compute_viewer_contribution()
        if is_due:
            self._recount_at = time.monotonic() + RECOUNT_SECONDS
        return count_viewers(self.study, self._shares.values(), at)

    def enrol(self, participant_id: str, secret: str, limit: int) -> None:
        """One at a time, so that those who start at once get different targets."""
        with self._enrolling:
            if _key(participant_id) in (keys := self.keys()):
                return
            if len(keys) >= limit:
                raise MemorabilityError(
                    ErrorCode.STUDY_FULL, "The study has all the participants that it takes."
                )
            study, chance = self.study, Random(f"{self.study.seed} {participant_id}")
            participant = Participant(
                id=participant_id,
                secret_hash=hash_text("secret", secret),
                enrolled_at=now(),
                sequence=generate_sequence(study.game, study.clips, self._viewers(keys, now()), chance),
            )
            key = self._participant_key(_key(participant_id))
            self._create(key, participant.to_bytes(), study_key(study.id))

    def record(self, one: Participation, answer: Answer) -> None:
        """The answer to their next trial. It is on disk when this returns."""
        key, seconds = _key(one.participant.id), (now() - one.participant.enrolled_at).total_seconds()
        answers = AnswerHistory(
            given=[*one.answers.given, answer], seconds=[*one.answers.seconds, int(10 * seconds) / 10]
        )
        self._create(
            self._answers_key(key, one.next_trial_index), answers.to_bytes(), self._participant_key(key)
        )

    def _create(self, key: str, data: bytes, parent_key: str) -> None:
        """Leaves nothing behind a parent that was deleted meanwhile."""
        self._store.put_if_absent(key, data)
        if not self._store.exists(parent_key):
            self._store.delete(key)
            raise not_enrolled()

    def delete(self, participant_id: str) -> None:
        key = _key(participant_id)
        if not self._store.exists(self._participant_key(key)):
            raise not_enrolled()
        self._store.delete_tree(f"{self._folder}/answers/{key}")
        self._store.delete(self._participant_key(key))
        self._store.delete_tree(f"{self._folder}/answers/{key}")  # One that was in flight.
        with self._enrolling:
            self._shares.pop(key, None)
