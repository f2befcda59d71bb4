"""/play: all that a participant can reach. It needs no key, and gives each their own sequence only."""

import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from memorability_api.context import Context, Id, Service
from memorability_api.json_bodies import read_json, read_small
from memorability_api.openapi import gives, takes
from memorability_api.roster import Roster, is_portable, not_enrolled
from memorability_api.studies import clip_key
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.jobs.records import now
from memorability_study.http_bodies import PARTICIPANT_PATTERN, AnswerBody, PlayView
from memorability_study.participation import Participation
from memorability_study.records import Answer

router = APIRouter(prefix="/play/{study_id}", tags=["participants"])
CLIPS_AHEAD = 3
Number = Annotated[int, Path(ge=0, lt=1000, description="The trial's, from 0, through both sessions.")]


@dataclass(frozen=True)
class Visit:
    service: Context
    study_id: str
    participant_id: str
    secret: str

    @cached_property
    def roster(self) -> Roster:
        return self.service.roster(self.service.studies.get(self.study_id))

    def view(self) -> PlayView:
        roster = self.roster
        study, one = roster.study, roster.find(self.participant_id, self.secret)
        controls = self.service.studies.controls(study)
        told = PlayView(
            stage="closed",
            consent=study.options.consent,
            clip_seconds=study.game.clip_seconds,
            gap_seconds=study.game.gap_seconds,
            minutes=study.game.session_minutes,
            second_session_hours=study.second_session_hours,
        )
        if one is None:
            if controls.closed_at or self.service.studies.unprepared(study):
                return told
            is_full = len(roster.keys()) >= controls.max_participants
            return told.model_copy(update={"stage": "full" if is_full else "new"})
        stage, finished = one.get_stage(now()), one.finished_session_count
        codes = study.options.completion[:finished]
        own = {
            "stage": "closed" if controls.closed_at and stage != "done" else stage,
            "sessions_finished": finished,
            "start": one.current_session_range.start,
            "next": one.next_trial_index,
            "end": one.current_session_range.stop,
            "window": one.second_session_window,
            "completion": codes[-1] if codes else None,
            "is_portable": is_portable(self.participant_id),
        }
        return told.model_copy(update=own)

    def enrol(self) -> PlayView:
        if self.view().stage == "closed":
            raise _not_open()
        roster = self.roster
        limit = self.service.studies.controls(roster.study).max_participants
        roster.enrol(self.participant_id, self.secret, limit)
        return self.view()

    def participation(self) -> Participation:
        if (one := self.roster.find(self.participant_id, self.secret)) is None:
            raise not_enrolled()
        return one

    def check_turn(self, one: Participation, number: int, ahead: int) -> None:
        if self.service.studies.controls(one.study).closed_at:
            raise _not_open()
        if (
            one.get_stage(now()) != "playing"
            or number not in one.current_session_range
            or not 0 <= number - one.next_trial_index < ahead
        ):
            raise MemorabilityError(ErrorCode.OUT_OF_TURN, "It is not this trial's turn. Reload the page.")

    def answer(self, number: int, answer: Answer) -> None:
        if number >= (one := self.participation()).next_trial_index:
            self.check_turn(one, number, 1)
            self.roster.record(one, answer)


def _not_open() -> MemorabilityError:
    return MemorabilityError(ErrorCode.STUDY_NOT_OPEN, "The study is not open.")


async def _visit(
    service: Service,
    study_id: Id,
    x_participant: Annotated[str, Header(pattern=PARTICIPANT_PATTERN)],
    x_secret: Annotated[
        str, Header(min_length=16, max_length=64, description="Random, kept by the browser.")
    ],
) -> Visit:
    return Visit(service, study_id, x_participant, x_secret)


Visitor = Annotated[Visit, Depends(_visit)]


@router.get("/participant")
def get_participant(visit: Visitor) -> PlayView:
    """Where this participant stands."""
    return visit.view()


@router.put("/participant", dependencies=[Depends(read_small)])
def enrol(visit: Visitor) -> PlayView:
    """Consent, and get a sequence. Safe to repeat."""
    return visit.enrol()


@router.get("/clips/{number}", **gives("video/mp4"))
def get_clip(visit: Visitor, number: Number) -> Response:
    """The clip of one of the next three trials."""
    one = visit.participation()
    visit.check_turn(one, number, CLIPS_AHEAD)
    if (data := visit.service.store.get(clip_key(one.study, one.get_clip(number)))) is None:
        raise _not_open()
    # An MP4 box that players skip, so that a repeat has neither the size nor the hash of its first showing.
    padding = secrets.token_bytes(16 + secrets.randbelow(1024 + len(data) // 10))
    return Response(data + (8 + len(padding)).to_bytes(4) + b"free" + padding, media_type="video/mp4")


@router.put("/answers/{number}", status_code=204, openapi_extra=takes(AnswerBody))
async def put_answer(visit: Visitor, request: Request, number: Number) -> None:
    """Answer the next trial. It is stored before this returns, and a second answer changes nothing."""
    await run_in_threadpool(visit.answer, number, (await read_json(request, AnswerBody)).answer)
