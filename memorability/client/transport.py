"""HTTP transport with authentication and idempotent retries, and the batch endpoints."""

import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx
from pydantic import TypeAdapter, ValidationError

from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.hashing import open_input
from memorability_core.http_bodies import BatchRequest, BatchView, ErrorView
from memorability_core.main_key import find_local_key
from memorability_core.results import Failure, Result
from memorability_core.settings import is_loopback

_OUTCOME_ADAPTER: TypeAdapter[Result | Failure] = TypeAdapter(Result | Failure)
_RETRYABLE_STATUS_CODES = (429, 502, 503, 504)


def _add_local_key(request: httpx.Request) -> httpx.Request:
    """Add the local service's API key, if any, to `request` as a bearer token.

    The key is read for every request, because the service may start or restart at any time.
    """
    if key := find_local_key(request.url.port or 80):
        request.headers["Authorization"] = f"Bearer {key}"
    return request


class HttpTransport:
    """Base class of the HTTP clients. See `Client` for the constructor parameters.

    Connection errors and HTTP 502 to 504 are retried for `retry_timeout_seconds`. HTTP 429 (queue full)
    resets that timeout.
    """

    def __init__(self, url: str, api_key: str | None = None, retry_timeout_seconds: float = 300) -> None:
        key = api_key or os.environ.get("MEMORABILITY_API_KEY")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            base_url = httpx.URL(self.url)
            is_local = base_url.scheme == "http" and is_loopback(base_url.host)
            self._http_client = httpx.Client(
                base_url=base_url,
                headers=headers,
                auth=_add_local_key if is_local and not key and not base_url.userinfo else None,
                timeout=httpx.Timeout(600, connect=10),
                trust_env=not is_local,  # HTTP_PROXY must not receive the local key.
            )
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise MemorabilityError(
                ErrorCode.INVALID_REQUEST,
                "`url` or `api_key` is malformed. Expected a valid HTTP URL and an ASCII key.",
            ) from error
        self._redacted_url = base_url.copy_with(userinfo=b"")  # For error messages.
        self._retry_timeout_seconds = retry_timeout_seconds
        self._has_received_response = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._http_client.close()

    def _send_request(
        self,
        method: str,
        path: str,
        rewind_body: Callable[[], object] = lambda: None,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> bytes:
        """Send a request with retries and return the response body, or raise `MemorabilityError`.

        `rewind_body` is called before every attempt. A POST without an `idempotency_key` gets a random one.
        `options` are passed to `httpx.Client.request`.
        """
        if method == "POST":
            options["headers"] = {"Idempotency-Key": idempotency_key or secrets.token_hex(16)}
        failure_count, retry_deadline = 0, 0.0
        while True:
            rewind_body()
            delay_seconds = min(5, 0.25 * 2**failure_count)
            try:
                response = self._http_client.request(method, path, **options)
            except httpx.TransportError as error:
                request_error = MemorabilityError(
                    ErrorCode.UNAVAILABLE,
                    f"The request to {self._redacted_url} failed ({error}). "
                    "Check that the service is running.",
                )
                # If no response was ever received, a wrong URL is more likely than a restart.
                if not self._has_received_response and failure_count >= 4:
                    raise request_error from error
            else:
                self._has_received_response = True
                if response.is_success:
                    return response.content
                request_error = self._parse_error_response(response)
                if response.status_code not in _RETRYABLE_STATUS_CODES:
                    raise request_error
                if response.status_code == 429:
                    failure_count, retry_after = 0, response.headers.get("retry-after", "")
                    delay_seconds = int(retry_after) if retry_after.isdigit() else 5
            if not failure_count:
                retry_deadline = time.monotonic() + self._retry_timeout_seconds
            if time.monotonic() >= retry_deadline:
                raise request_error
            failure_count = min(failure_count + 1, 8)
            time.sleep(delay_seconds)

    def _parse_error_response(self, response: httpx.Response) -> MemorabilityError:
        """Parse the error in `response`. If the body is not an `ErrorView`, use the status code."""
        try:
            error = ErrorView.model_validate_json(response.content).error
        except ValidationError:
            code = ErrorCode.TOO_LARGE if response.status_code == 413 else ErrorCode.UNAVAILABLE
            return MemorabilityError(
                code,
                f"{self._redacted_url} returned HTTP {response.status_code} "
                "without a memorability error body.",
            )
        return MemorabilityError(error.code, error.message)

    def create_batch(self, request: BatchRequest, idempotency_key: str | None = None) -> BatchView:
        """Create a batch of jobs. This is a low-level method; see `Client.score_many`.

        Parameters
        ----------
        request : BatchRequest
            The batch's items and scoring options.
        idempotency_key : str, optional
            Repeating the call with the same key returns the same batch.

        Returns
        -------
        BatchView
            The batch. `missing` lists the SHA-256 hashes of the videos to pass to `upload_video`.

        Raises
        ------
        MemorabilityError
            If the service rejects `request` or is unreachable.

        Examples
        --------
        >>> from memorability_core.http_bodies import BatchItem, BatchRequest
        >>> batch = client.create_batch(BatchRequest(items=[BatchItem(video="a", caption="A dog runs")]))
        """
        body = request.model_dump(exclude_defaults=True)
        return BatchView.model_validate_json(
            self._send_request("POST", "/v1/batches", idempotency_key=idempotency_key, json=body)
        )

    def get_batch(self, batch_id: str) -> BatchView:
        """Return the current state of a batch.

        Parameters
        ----------
        batch_id : str
            ID of the batch.

        Returns
        -------
        BatchView
            The batch's status, its job counts and the hashes of the videos not yet uploaded.

        Raises
        ------
        MemorabilityError
            If the batch does not exist or the service is unreachable.

        Examples
        --------
        >>> missing_hashes = client.get_batch(batch.id).missing
        """
        return BatchView.model_validate_json(self._send_request("GET", f"/v1/batches/{batch_id}"))

    def upload_video(self, batch_id: str, sha256: str, path: Path) -> None:
        """Upload one of the videos that a batch lists as `missing`.

        Parameters
        ----------
        batch_id : str
            ID of the batch.
        sha256 : str
            Hexadecimal SHA-256 hash of the file.
        path : Path
            The file to upload.

        Raises
        ------
        MemorabilityError
            If `path` is unreadable, too large or does not match `sha256`, or the service is unreachable.

        Examples
        --------
        >>> client.upload_video(batch.id, batch.missing[0], Path("clip.mp4"))
        """
        with open_input(path) as file:
            self._send_request(
                "PUT", f"/v1/batches/{batch_id}/videos/{sha256}", lambda: file.seek(0), content=file
            )

    def download_batch_results(self, batch_id: str) -> list[Result | Failure]:
        """Download the outcomes of a batch's jobs.

        Parameters
        ----------
        batch_id : str
            ID of the batch.

        Returns
        -------
        list of Result or Failure
            One outcome per batch item, in order.

        Raises
        ------
        MemorabilityError
            If the batch does not exist or the service is unreachable.

        Examples
        --------
        >>> outcomes = client.download_batch_results(batch.id)
        """
        lines = self._send_request("GET", f"/v1/batches/{batch_id}/results.jsonl").splitlines()
        return [_OUTCOME_ADAPTER.validate_json(line) for line in lines]
