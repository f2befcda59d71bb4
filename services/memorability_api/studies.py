"""A study's life in the store. It owns its clips, so no job's deletion or expiry touches them.

studies/ID.json                  the study
studies/ID/controls.json         whether it is closed, and its limit, once the owner has changed either
studies/ID/clips/SHA256          a silent copy, which a worker makes
studies/ID/participants, answers see `roster`
"""

from contextlib import suppress
from functools import lru_cache
from itertools import compress

from memorability_api.batch_records import Batch
from memorability_api.batches import Batches
from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.jobs.ledger import Ledger, job_key, pending_key
from memorability_core.jobs.records import Job, created_at, derived_id, now
from memorability_core.tasks import StudyClipSpec, Task
from memorability_study.http_bodies import StudyChange, StudyRequest, StudyStatus, StudyView
from memorability_study.planning import plan_study
from memorability_study.records import MAX_PARTICIPANTS, Clip, Study, StudyControls

ENROLLED_FOR_EACH_NEEDED = 3


def study_key(study_id: str) -> str:
    return f"studies/{study_id}.json"


def clip_key(study: Study, clip: Clip) -> str:
    return f"studies/{study.id}/clips/{clip.sha256}"


def no_study() -> MemorabilityError:
    return MemorabilityError(ErrorCode.NOT_FOUND, "There is no study with this id; it may have been deleted.")


def _preparation(study: Study, clip: Clip) -> Job:
    playable = StudyClipSpec(key=clip_key(study, clip), seconds=study.game.clip_seconds)
    task = Task(sha256=clip.sha256, playable=playable, owner=study.owner)
    return Job(id=derived_id(study.id, clip.sha256), video=clip.video, task=task, model="", model_id="")


class Studies:
    def __init__(self, ledger: Ledger, batches: Batches) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._batches = batches
        self._read = lru_cache(16)(self._read_anew)

    def _read_anew(self, study_id: str) -> Study:
        if (study := self._store.read_record(study_key(study_id), Study)) is None:
            raise no_study()
        return study

    def ids(self) -> list[str]:
        return [name.removesuffix(".json") for name in self._store.list_names("studies")]

    def get(self, study_id: str) -> Study:
        if not self._store.exists(study_key(study_id)):
            raise no_study()
        return self._read(study_id)

    def create(self, request: StudyRequest, batch: Batch) -> Study:
        """The same request gives the same study, and queues whatever an interrupted one did not."""
        if self._batches.view(batch).status != "done":
            raise create_invalid_request_error(
                "The batch has not finished. Wait for it, or cancel what is left."
            )
        outcomes = [(each, outcome.drop_explanations()) for each, outcome in self._batches.outcomes(batch)]
        scored = [(each.job.task.sha256 or "", outcome) for each, outcome in outcomes if outcome.video]
        if any(not each.refusal and each.job.video and not each.job.task.sha256 for each, _ in outcomes):
            raise create_invalid_request_error("Every item of a study's batch needs a video or a still.")
        study = plan_study(derived_id(batch.id, request.model_dump_json()), request, scored, batch.model)
        study = study.model_copy(update={"owner": batch.owner})
        self._store.put_if_absent(study_key(study.id), study.to_bytes())
        self._store.map_writes(self._ledger.submit, [_preparation(study, c) for c in self.unprepared(study)])
        return study

    def unprepared(self, study: Study) -> list[Clip]:
        ready = set(self._store.list_names(f"studies/{study.id}/clips"))
        return [clip for clip in study.clips if clip.sha256 not in ready]

    def controls(self, study: Study) -> StudyControls:
        limit = study.options.max_participants or ENROLLED_FOR_EACH_NEEDED * study.participants_needed
        changed = self._store.read_record(f"studies/{study.id}/controls.json", StudyControls)
        return changed or StudyControls(max_participants=min(limit, MAX_PARTICIPANTS))

    def change(self, study: Study, change: StudyChange) -> None:
        before = self.controls(study)
        closed = bool(before.closed_at) if change.closed is None else change.closed
        if before.closed_at and not closed and self.unprepared(study):
            raise MemorabilityError(ErrorCode.STUDY_NOT_OPEN, "The study lacks its clips. Create a new one.")
        after = StudyControls(
            max_participants=change.max_participants or before.max_participants,
            closed_at=(before.closed_at or now()) if closed else None,
        )
        self._store.put(f"studies/{study.id}/controls.json", after.to_bytes())

    def _problem(self, study: Study, unprepared: list[Clip]) -> str | None:
        """Why a copy will never come. A job that ends well is deleted, and any other stays."""
        pending = set(self._store.list_names("pending"))
        for clip in unprepared:
            job_id = _preparation(study, clip).id
            if job_id not in pending and not self._store.exists(clip_key(study, clip)):
                outcome = self._ledger.outcome(job_id)
                why = (
                    outcome.error.message
                    if outcome and outcome.error
                    else "Its job was cancelled or deleted."
                )
                return f"{clip.video} could not be prepared. {why} Delete the study, and create it again."
        return None

    def view(self, study: Study) -> StudyView:
        controls, unprepared, options, game = (
            self.controls(study),
            self.unprepared(study),
            study.options,
            study.game,
        )
        problem = self._problem(study, unprepared) if unprepared and not controls.closed_at else None
        status: StudyStatus = "failed" if problem else "preparing" if unprepared else "open"
        targets = sum(clip.is_target for clip in study.clips)
        return StudyView(
            id=study.id,
            name=options.name,
            created_at=created_at(study.id),
            status="closed" if controls.closed_at else status,
            problem=problem,
            public_url=options.public_url,
            targets=targets,
            fillers=len(study.clips) - targets,
            prepared=len(study.clips) - len(unprepared),
            clip_seconds=game.clip_seconds,
            trials=game.trial_counts,
            minutes=game.session_minutes,
            lags=game.lag_bounds,
            second_session_hours=study.second_session_hours,
            viewers=options.viewers,
            participants_needed=study.participants_needed,
            max_participants=controls.max_participants,
            notes=study.notes,
        )

    def delete_clips(self, study: Study) -> None:
        """With the jobs that would make more, and their hold on the uploads."""
        jobs, exists = [_preparation(study, clip) for clip in study.clips], self._store.exists
        found = self._store.map_reads(
            lambda job: exists(job_key(job.id)) or exists(pending_key(job.id)), jobs
        )
        if left := list(compress(jobs, found)):
            self._ledger.delete(*left)
        self._store.delete_tree(f"studies/{study.id}/clips")

    def delete(self, study: Study) -> None:
        """The record goes late, so that a deletion that was cut short can be asked for again."""
        with suppress(MemorabilityError):  # Deleting is how a full store is mended.
            self.change(study, StudyChange(closed=True))
        self.delete_clips(study)
        self._store.delete_tree(f"studies/{study.id}")
        self._store.delete(study_key(study.id))
        self._store.delete_tree(f"studies/{study.id}")  # What requests in flight wrote meanwhile.
