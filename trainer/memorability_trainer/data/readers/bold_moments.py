"""Reads the annotations.json of BOLD Moments, which has a short-term score and five captions per clip."""

from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from memorability_core.files.captions import normalize_caption
from memorability_core.files.tables import create_data_error, read_text
from memorability_trainer.data.readers.label_row import LabelRow


class _ClipAnnotation(BaseModel):
    memorability_score: float = Field(ge=0, le=1)
    text_descriptions: list[str]


def read_bold_moments(path: Path) -> list[LabelRow]:
    """Return one label row per clip in the JSON file at `path`. Raise `invalid_data` for another schema."""
    try:
        clips = TypeAdapter(dict[str, _ClipAnnotation]).validate_json(read_text(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        error_location = "/".join(map(str, first_error["loc"]))
        raise create_data_error(
            path.name, f"not BOLD Moments annotations. {error_location} {first_error['msg']}."
        ) from error
    return [
        LabelRow(
            name,
            {"short_term": clip.memorability_score},
            tuple(filter(None, map(normalize_caption, clip.text_descriptions))),
        )
        for name, clip in clips.items()
    ]
