"""HTTP client for the study endpoints."""

import re
import time
from pathlib import Path

from pydantic import TypeAdapter

from memorability.client.batches import run_batch
from memorability.client.transport import HttpTransport
from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.progress_bar import replace_control_characters, show_progress_bar, stderr
from memorability_core.results import Failure
from memorability_study.collection import ClipCollection
from memorability_study.game import count_blocks
from memorability_study.http_bodies import PARTICIPANT_PATTERN, Report, StudyChange, StudyRequest, StudyView
from memorability_study.records import Options


class StudyClient(HttpTransport):
    """HTTP client for creating, monitoring, updating and deleting studies."""

    def create_study(
        self, collection: ClipCollection, options: Options, model: str | None, resume_state_path: Path
    ) -> StudyView:
        """Upload `collection`, create a study from it, and return the study once its clips are prepared.

        The clips are first scored with `model`, which yields their durations and predictions and excludes
        those that cannot be decoded. `resume_state_path` lets an interrupted call resume that batch.
        """
        # Raise before the upload if there are too few clips.
        count_blocks(collection.count_groups(), options.sessions)
        batch_id, outcomes = run_batch(self, collection.inputs, resume_state_path, model=model)
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        for failure in failures:
            message = f"Left out {failure.video} ({failure.error.code}): {failure.error.message}"
            stderr.print(replace_control_characters(message))
        if batch_id is None:
            raise create_invalid_request_error(
                f"None of the {len(collection.inputs)} target and filler files is readable."
            )
        scored_names = {outcome.video for outcome in outcomes} - {failure.video for failure in failures}
        request = StudyRequest(
            batch_id=batch_id,
            fillers=[
                local_input.name for local_input in collection.fillers if local_input.name in scored_names
            ],
            groups={name: group for name, group in collection.groups.items() if name in scored_names},
            options=options,
        )
        # Cancel the batch, which would otherwise keep waiting for the videos whose upload failed.
        self._send_request("POST", f"/v1/batches/{batch_id}/cancel")
        try:
            response_body = self._send_request("POST", "/v1/studies", json=request.model_dump())
        except MemorabilityError as error:
            if error.code == ErrorCode.INVALID_REQUEST:
                self._send_request("DELETE", f"/v1/batches/{batch_id}")
            raise
        study = self._wait_until_prepared(StudyView.model_validate_json(response_body))
        self._send_request("DELETE", f"/v1/batches/{batch_id}")
        resume_state_path.unlink(missing_ok=True)
        return study

    def _wait_until_prepared(self, study: StudyView) -> StudyView:
        """Poll `study` until its clips are prepared, and return it. Raise if preparation failed."""
        with show_progress_bar("Preparing", study.targets + study.fillers) as update_progress:
            update_progress(study.prepared)
            while study.status == "preparing":
                time.sleep(1)
                previous_count, study = study.prepared, self.get_study(study.id)
                update_progress(study.prepared - previous_count)
        if study.problem:
            raise create_invalid_request_error(
                replace_control_characters(f"{study.problem} The study ID is {study.id}.")
            )
        return study

    def resolve_study_id(self, id_or_link: str | None) -> str:
        """Return the study ID in `id_or_link`, or the ID of the service's only study if it is None."""
        if id_or_link is not None:
            if match := re.search(r"\b[0-9a-f]{46}\b", id_or_link):
                return match[0]
            raise create_invalid_request_error(
                "Expected a study ID of 46 hexadecimal digits or a URL that contains one."
            )
        studies = TypeAdapter(list[StudyView]).validate_json(self._send_request("GET", "/v1/studies"))
        if len(studies) == 1:
            return studies[0].id
        study_list_text = "".join(
            f"\n  {study.id}  {study.status}  {replace_control_characters(study.name)}" for study in studies
        )
        raise create_invalid_request_error(
            f"Specify one of these study IDs:{study_list_text}"
            if studies
            else "The service has no study yet."
        )

    def get_participant_url(self, study: StudyView) -> str:
        return f"{(study.public_url or self.url).rstrip('/')}/play/{study.id}"

    def get_study(self, study_id: str) -> StudyView:
        return StudyView.model_validate_json(self._send_request("GET", f"/v1/studies/{study_id}"))

    def get_report(self, study_id: str) -> Report:
        return Report.model_validate_json(self._send_request("GET", f"/v1/studies/{study_id}/report"))

    def download_trials(self, study_id: str) -> bytes:
        """Return the trials of the study `study_id` as CSV."""
        return self._send_request("GET", f"/v1/studies/{study_id}/trials.csv")

    def update_study(self, study_id: str, change: StudyChange) -> StudyView:
        response_body = self._send_request("PATCH", f"/v1/studies/{study_id}", json=change.model_dump())
        return StudyView.model_validate_json(response_body)

    def delete_study(self, study_id: str) -> None:
        self._send_request("DELETE", f"/v1/studies/{study_id}")

    def delete_participant(self, study_id: str, participant_id: str) -> None:
        if not re.fullmatch(PARTICIPANT_PATTERN, participant_id):
            raise create_invalid_request_error(
                f"Invalid participant ID {participant_id[:100]!r}: use only letters, digits, - and _."
            )
        self._send_request("DELETE", f"/v1/studies/{study_id}/participants/{participant_id}")
