"""Multipart forms, whose files stream into the store's scratch space."""

import io
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any
from urllib.parse import unquote

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from memorability_api.failures import from_validation
from memorability_api.uploads import Upload, chunks
from memorability_core.errors import (
    ErrorCode,
    MemorabilityError,
    create_invalid_request_error,
    create_too_large_error,
)
from memorability_core.http_bodies import MAX_NAME_CHARACTERS, UserMetadata
from memorability_core.store import Store

MAX_TEXT_BYTES = 16 * 1024**2  # A batch's list of items, or its captions.
MAX_FIELD_BYTES = 256 * 1024
FORM_OVERHEAD_BYTES = 64 * 1024
_METADATA: TypeAdapter[dict[str, Any]] = TypeAdapter(UserMetadata)


class FormOptions(BaseModel):
    """The fields that the forms of a job and of a batch share."""

    model: str | None = Field(None, description="A name from /v1/models.")
    model_id: str | None = Field(None, description="An id from /v1/models.")
    timeline: bool = Field(False, description="Also score windows of a few seconds.")
    metadata: str | None = Field(None, description="A JSON object of your own, which comes back unchanged.")

    def read_metadata(self) -> dict[str, Any]:
        try:
            return _METADATA.validate_json(self.metadata or "{}")
        except ValidationError as error:
            raise create_invalid_request_error(f"metadata: {error.errors()[0]['msg'].rstrip('.')}.") from None


def too_many_items(most: int) -> MemorabilityError:
    return MemorabilityError(
        ErrorCode.TOO_LARGE, f"A batch takes at most {most:,} items (MEMORABILITY_MAX_BATCH_FILES). Split it."
    )


@asynccontextmanager
async def scratch_space() -> AsyncIterator[ExitStack]:
    """Thousands of files may have to be removed at its end, so that is done off the event loop."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        await run_in_threadpool(stack.close)


class MultipartForm:
    """A multipart form. Parts named `file` go to scratch files, which last until `scratch` closes."""

    def __init__(self, store: Store, scratch: ExitStack, limit_bytes: int, most_files: int) -> None:
        self.files: list[Upload] = []
        self._fields: dict[str, io.BytesIO] = {}
        self._store, self._scratch = store, scratch
        self._limit_bytes, self._most_files = limit_bytes, most_files
        self._headers = bytearray()
        self._part: Upload | io.BytesIO = io.BytesIO()
        self._part_name = ""
        self._known: tuple[str, ...] = ()
        self._complete = False

    async def read(self, request: Request, fields: type[BaseModel]) -> None:
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise create_invalid_request_error("Send multipart/form-data, as in `curl -F file=@clip.mp4`.")
        self._known = tuple(name for name in fields.model_fields if name != "file")
        try:
            parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_begin": lambda: self._headers.extend(b"\n"),
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
            limit = self._limit_bytes
            together = MemorabilityError(
                ErrorCode.TOO_LARGE,
                f"A form's files take at most {limit:,} bytes together (MEMORABILITY_MAX_UPLOAD_BYTES). "
                "List them as JSON, and PUT each.",
            )
            refusal = together if self._most_files > 1 else create_too_large_error(limit)
            async for chunk in chunks(request, limit + FORM_OVERHEAD_BYTES, refusal):
                await run_in_threadpool(parser.write, chunk)
        except FormParserError as error:
            raise create_invalid_request_error("The multipart body is malformed.") from error
        if not self._complete:
            raise create_invalid_request_error("The upload was cut off. Send it again.")

    def options[M: BaseModel](self, fields: type[M]) -> M:
        """An empty field counts as none."""
        texts = {}
        for name, field in self._fields.items():
            try:
                texts[name] = field.getvalue().decode()
            except UnicodeDecodeError:
                raise create_invalid_request_error(f"The field `{name}` is not UTF-8 text.") from None
        try:
            return fields.model_validate({name: text for name, text in texts.items() if text})
        except ValidationError as error:
            raise from_validation(error) from error

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > FORM_OVERHEAD_BYTES:
            raise create_invalid_request_error("A part's headers are too long.")

    def _on_part(self) -> None:
        marker = b"content-disposition"
        lines = [
            line[len(marker) :]
            for line in bytes(self._headers).split(b"\n")
            if line.lower().startswith(marker)
        ]
        self._headers.clear()
        options = parse_options_header(lines[0] if lines else b"")[1]
        name = options.get(b"name", b"").decode(errors="replace")
        if name == "file":
            if len(self.files) == self._most_files:
                one = MemorabilityError(ErrorCode.TOO_LARGE, "A job takes one file. Use a batch for more.")
                raise too_many_items(self._most_files) if "captions" in self._known else one
            # Browsers and curl escape these three in a file's name, and nothing else.
            escaped = options.get(b"filename", b"").decode(errors="replace")
            filename = re.sub("%(22|0D|0A)", lambda found: unquote(found[0]), escaped)[:MAX_NAME_CHARACTERS]
            self._part = Upload(
                filename or "upload", self._scratch.enter_context(self._store.create_temporary_file())
            )
            self.files.append(self._part)
        elif name in self._known and name not in self._fields:
            self._part = self._fields[name] = io.BytesIO()
            self._part_name = name
        else:
            raise create_invalid_request_error(
                f"Unknown or repeated field {name[:50]!r}. The fields: file, {', '.join(self._known)}."
            )

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if isinstance(self._part, Upload):
            self._part.write(data[start:end], self._limit_bytes)
            return
        limit = MAX_TEXT_BYTES if self._part_name == "captions" else MAX_FIELD_BYTES
        if self._part.write(data[start:end]) and self._part.tell() > limit:
            raise MemorabilityError(
                ErrorCode.TOO_LARGE, f"The field `{self._part_name}` takes at most {limit:,} bytes."
            )

    def _on_end(self) -> None:
        self._complete = True
