"""The OpenAPI document, in the shape that generators of clients need: every body and method has a name."""

from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, WithJsonSchema
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
BINARY = {"type": "string", "format": "binary"}
FormFile = Annotated[bytes, WithJsonSchema(BINARY)]
_bodies: dict[type[BaseModel], None] = {}


def takes(body: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    """Describes a body that the route reads by itself."""
    _bodies[body] = None
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def gives(media_type: str, *statuses: int) -> dict[str, Any]:
    """Describes an answer that is not JSON. Generators know only one type for bytes, so that is named too."""
    text = {media_type: {"schema": {"type": "string"}}}
    binary = {each: {"schema": BINARY} for each in (media_type, "application/octet-stream")}
    content = text if media_type.startswith("text/") else binary
    return {
        "response_class": Response,
        "responses": {status: {"content": content} for status in (200, *statuses)},
    }


def add_bodies(app: FastAPI) -> None:
    _, found = models_json_schema([(body, "validation") for body in _bodies], ref_template=_REFERENCE)
    schemas = app.openapi()["components"]["schemas"]
    schemas |= found["$defs"] | schemas
