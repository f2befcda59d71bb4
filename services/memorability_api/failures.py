"""Every HTTP error as the same `error` object."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.http_bodies import ErrorView

MOST_MISTAKES_READ = 1000  # Pydantic gives the first only with all the others.
_STATUS: dict[str, int] = {
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.LOST_VIDEO: 404,
    ErrorCode.METHOD_NOT_ALLOWED: 405,
    ErrorCode.STUDY_NOT_OPEN: 409,
    ErrorCode.STUDY_FULL: 409,
    ErrorCode.OUT_OF_TURN: 409,
    ErrorCode.CANCELLED: 409,
    ErrorCode.NOT_FINISHED: 409,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.OUT_OF_RANGE: 416,
    ErrorCode.IDEMPOTENCY_KEY_REUSED: 422,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.NEWER_FORMAT: 500,
    ErrorCode.DAMAGED_RECORD: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.STORAGE_FULL: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10"}, 503: {"Retry-After": "5"}}
RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorView, "description": "The request was refused."},
    "5XX": {"model": ErrorView, "description": "The store is full or out of reach."},
}


def error_response(error: MemorabilityError, headers: dict[str, str] | None = None) -> JSONResponse:
    status = _STATUS.get(error.code, 400)
    return JSONResponse(ErrorView(error=error.info).model_dump(), status, headers or _HEADERS.get(status))


def from_validation(error: ValidationError | RequestValidationError) -> MemorabilityError:
    if isinstance(error, ValidationError) and error.error_count() > MOST_MISTAKES_READ:
        return create_invalid_request_error(
            f"The body has {error.error_count():,} mistakes. See /docs for its fields."
        )
    first = error.errors()[0]
    if first["loc"][:1] == ("path",):
        return MemorabilityError(ErrorCode.NOT_FOUND, "There is nothing with this id.")
    place = ".".join(map(str, first["loc"]))[:100].encode(errors="replace").decode()
    return create_invalid_request_error(f"{place or 'The body'}: {first['msg'].rstrip('.')}.")


def _translate(error: Exception) -> MemorabilityError:
    match error:
        case MemorabilityError():
            return error
        case RequestValidationError():
            return from_validation(error)
        case HTTPException(status_code=404):
            return MemorabilityError(ErrorCode.NOT_FOUND, "There is no such address. See /docs.")
        case HTTPException(status_code=405):
            return MemorabilityError(
                ErrorCode.METHOD_NOT_ALLOWED, "This address does not take that method. See /docs."
            )
        case HTTPException() | ClientDisconnect():
            return create_invalid_request_error("The request is malformed or was cut off.")
        case RedisError():
            return MemorabilityError(
                ErrorCode.UNAVAILABLE, "Redis does not answer, or refuses to work. See /readyz."
            )
    return MemorabilityError(ErrorCode.INTERNAL, "The fault is the service's; its log has the cause.")


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        failure = _translate(error)
        request.app.state.refusals[failure.code] += 1
        return error_response(failure, getattr(error, "headers", None))

    for kind in (
        MemorabilityError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        RedisError,
        Exception,
    ):
        app.add_exception_handler(kind, handle)
