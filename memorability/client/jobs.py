"""The public HTTP client for scoring jobs and batches."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memorability.client.batches import run_batch
from memorability.client.transport import HttpTransport
from memorability_core.comparison import Comparison
from memorability_core.errors import MemorabilityError
from memorability_core.files.inputs import collect_inputs
from memorability_core.hashing import open_input
from memorability_core.http_bodies import BatchPage, BatchSummary, JobPage, JobSummary, JobView
from memorability_core.results import Failure, Result


class Client(HttpTransport):
    """HTTP client that scores videos on a running service, as single jobs or as batches.

    Use it as a context manager to close its connections.

    Parameters
    ----------
    url : str
        Base URL of the service. The scheme defaults to ``http``.
    api_key : str, optional
        Bearer token. Defaults to ``MEMORABILITY_API_KEY`` or, for an ``http`` URL on loopback, to the key
        that the current user's local service generated.
    retry_timeout_seconds : float, default=300
        How long to retry after connection errors and HTTP 502 to 504. HTTP 429 (queue full) resets the
        timeout. If the service has never responded, a request fails after five connection attempts.

    Raises
    ------
    MemorabilityError
        If `url` or `api_key` is malformed.

    Examples
    --------
    >>> from memorability import Client
    >>> with Client("http://127.0.0.1:8000") as client:
    ...     result = client.score("clip.mp4")
    """

    def submit(
        self,
        video: str | Path | None = None,
        caption: str | None = None,
        *,
        model: str | None = None,
        model_id: str | None = None,
        timeline: bool = False,
        heatmap: float | None = None,
        metadata: dict[str, Any] | None = None,
        idempotency_key: str | None = None,
    ) -> JobView:
        """Create a scoring job and return without waiting for its result.

        Parameters
        ----------
        video : str or Path, optional
            Video or image file to upload. Omit it to score `caption` alone.
        caption : str, optional
            One sentence that describes the video.
        model : str, optional
            Name of a bundle that the service serves. Defaults to the service's first bundle.
        model_id : str, optional
            ID of a bundle, as listed by ``/v1/models``.
        timeline : bool, default=False
            Whether to also score windows of a few seconds each.
        heatmap : float, optional
            Timestamp, in seconds, of the frame for which to compute a heat map.
        metadata : dict, optional
            JSON-serializable data that is returned unchanged with the job.
        idempotency_key : str, optional
            Pass a key if your code may repeat the call: the same key returns the same job.

        Returns
        -------
        JobView
            The job. Pass its `id` to `wait` or `job`.

        Raises
        ------
        MemorabilityError
            If `video` is unreadable, or the service rejects the request or is unreachable.

        Examples
        --------
        >>> job = client.submit("clip.mp4", timeline=True, metadata={"campaign": "spring"})
        >>> result = client.wait(job.id)
        """
        fields: dict[str, object] = {"caption": caption, "model": model, "model_id": model_id}
        fields |= {
            "timeline": timeline,
            "heatmap": heatmap,
            "metadata": json.dumps(metadata) if metadata else None,
        }
        form_parts: dict[str, Any] = {
            name: (None, str(value)) for name, value in fields.items() if value is not None
        }
        with ExitStack() as stack:
            if video is not None:
                form_parts["file"] = (Path(video).name, stack.enter_context(open_input(Path(video))))
            response_body = self._send_request(
                "POST", "/v1/jobs", idempotency_key=idempotency_key, files=form_parts
            )
        return JobView.model_validate_json(response_body)

    def job(self, job_id: str, wait_seconds: int = 0) -> JobView:
        """Return the current state of a job.

        Parameters
        ----------
        job_id : str
            ID of the job.
        wait_seconds : int, default=0
            Maximum time for which the service delays its response until the job finishes.

        Returns
        -------
        JobView
            The job, with its `result` if it succeeded or its `error` if it failed.

        Raises
        ------
        MemorabilityError
            If the job does not exist or the service is unreachable.

        Examples
        --------
        >>> status = client.job(job.id, wait_seconds=10).status
        """
        response_body = self._send_request(
            "GET", f"/v1/jobs/{job_id}", headers={"Prefer": f"wait={wait_seconds}"}
        )
        return JobView.model_validate_json(response_body)

    def wait(self, job_id: str) -> Result:
        """Block until a job finishes, with no timeout, and return its result.

        Parameters
        ----------
        job_id : str
            ID of the job.

        Returns
        -------
        Result
            The job's scores and warnings.

        Raises
        ------
        MemorabilityError
            If the job failed, was cancelled or does not exist, or the service is unreachable.

        Examples
        --------
        >>> result = client.wait(client.submit("clip.mp4").id)
        """
        if isinstance(outcome := self._poll_until_finished(job_id).get_outcome(), Failure):
            raise MemorabilityError(outcome.error.code, outcome.error.message)
        return outcome

    def _poll_until_finished(self, job_id: str) -> JobView:
        """Long-poll the job `job_id`, and return it once it has succeeded, failed or been cancelled."""
        while not (job := self.job(job_id, wait_seconds=30)).finished_at:
            pass
        return job

    def compare(self, job_ids: Sequence[str]) -> Comparison:
        """Wait for jobs to finish, and rank their videos by predicted memorability.

        Parameters
        ----------
        job_ids : sequence of str
            IDs of 2 to 200 jobs.

        Returns
        -------
        Comparison
            The ranking for each target, and the probability of each pair's order. Failed jobs are not ranked.

        Raises
        ------
        MemorabilityError
            If a job does not exist, the number of jobs is out of range, or the service is unreachable.

        Examples
        --------
        >>> jobs = [client.submit(path) for path in ("cut-a.mp4", "cut-b.mp4")]
        >>> ranking = client.compare([job.id for job in jobs]).ranking["short_term"]
        """
        body = {"jobs": [self._poll_until_finished(job_id).id for job_id in job_ids]}
        return Comparison.model_validate_json(self._send_request("POST", "/v1/compare", json=body))

    def score(self, video: str | Path | None = None, caption: str | None = None, **options: Any) -> Result:
        """Submit a job and wait for its result.

        Parameters
        ----------
        video : str or Path, optional
            Video or image file to upload. Omit it to score `caption` alone.
        caption : str, optional
            One sentence that describes the video.
        **options
            Keyword arguments of `submit`.

        Returns
        -------
        Result
            The job's scores and warnings.

        Raises
        ------
        MemorabilityError
            If `submit` or `wait` fails.

        Examples
        --------
        >>> result = client.score("clip.mp4", caption="A woman plays with a dog", timeline=True)
        """
        return self.wait(self.submit(video, caption, **options).id)

    def score_many(
        self,
        paths: Sequence[str | Path],
        captions: str | Path | None = None,
        model: str | None = None,
        *,
        model_id: str | None = None,
        timeline: bool = False,
        metadata: dict[str, Any] | None = None,
    ) -> list[Result | Failure]:
        """Score files and directories as one batch, and wait for the outcomes.

        Parameters
        ----------
        paths : sequence of str or Path
            Video files, image files and directories of them.
        captions : str or Path, optional
            File of ``name<TAB>caption`` lines, or a CSV file with a header.
        model : str, optional
            Name of a bundle that the service serves. Defaults to the service's first bundle.
        model_id : str, optional
            ID of a bundle, as listed by ``/v1/models``.
        timeline : bool, default=False
            Whether to also score windows of a few seconds each.
        metadata : dict, optional
            JSON-serializable data that is returned unchanged with the batch.

        Returns
        -------
        list of Result or Failure
            One outcome per input. An input that fails yields a `Failure` and does not abort the batch.

        Raises
        ------
        MemorabilityError
            If there is no input, `captions` is invalid, or the service rejects the batch or is unreachable.

        Examples
        --------
        >>> outcomes = client.score_many(["test-set"], captions="captions.tsv")
        """
        inputs = collect_inputs(
            [Path(path) for path in paths], captions_file=Path(captions) if captions else None
        )
        return run_batch(
            self, inputs, model=model, model_id=model_id, timeline=timeline, metadata=metadata or {}
        )[1]

    def _iter_pages[P: (JobPage, BatchPage)](
        self, path: str, page_type: type[P], filters: dict[str, str]
    ) -> Iterator[P]:
        """Yield each page of the list endpoint `path`, following the `next` cursor."""
        yield (page := page_type.model_validate_json(self._send_request("GET", path, params=filters)))
        while page.next:
            response_body = self._send_request("GET", path, params=filters | {"before": page.next})
            yield (page := page_type.model_validate_json(response_body))

    def jobs(self, **filters: str) -> Iterator[JobSummary]:
        """Iterate over the jobs that the API key can access, newest first.

        Parameters
        ----------
        **filters : str
            Any of `status`, `batch_id`, `model`, `model_id` and ``metadata="NAME:VALUE"``.

        Returns
        -------
        iterator of JobSummary
            The matching jobs, without their results. Pages are requested lazily.

        Raises
        ------
        MemorabilityError
            During iteration, if the service rejects the request or is unreachable.

        Examples
        --------
        >>> failed_job_ids = [job.id for job in client.jobs(status="failed")]
        """
        return (job for page in self._iter_pages("/v1/jobs", JobPage, filters) for job in page.jobs)

    def batches(self, **filters: str) -> Iterator[BatchSummary]:
        """Iterate over the batches that the API key can access, newest first.

        Parameters
        ----------
        **filters : str
            Any of `status`, `model`, `model_id` and ``metadata="NAME:VALUE"``.

        Returns
        -------
        iterator of BatchSummary
            The matching batches. Pages are requested lazily.

        Raises
        ------
        MemorabilityError
            During iteration, if the service rejects the request or is unreachable.

        Examples
        --------
        >>> running_batch_ids = [batch.id for batch in client.batches(status="running")]
        """
        return (
            batch for page in self._iter_pages("/v1/batches", BatchPage, filters) for batch in page.batches
        )

    def cancel(self, job_id: str) -> JobView:
        """Cancel a queued or running job.

        Parameters
        ----------
        job_id : str
            ID of the job.

        Returns
        -------
        JobView
            The job's state after the request.

        Raises
        ------
        MemorabilityError
            If the job does not exist or the service is unreachable.

        Examples
        --------
        >>> job = client.cancel(client.submit("clip.mp4").id)
        """
        return JobView.model_validate_json(self._send_request("POST", f"/v1/jobs/{job_id}/cancel"))

    def delete(self, job_id: str) -> None:
        """Delete a job and its follow-up jobs, and its video and features unless they are in use elsewhere.

        Parameters
        ----------
        job_id : str
            ID of the job.

        Raises
        ------
        MemorabilityError
            If the service rejects the request or is unreachable.

        Examples
        --------
        >>> client.delete(job.id)
        """
        self._send_request("DELETE", f"/v1/jobs/{job_id}")
