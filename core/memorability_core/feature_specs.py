"""The name and version that identify a feature."""

from typing import Literal

from pydantic import BaseModel, Field

Modality = Literal["video", "caption"]
MODALITIES: tuple[Modality, ...] = ("video", "caption")
# Version strings of features that are read from files and have no extractor.
ORGANIZER_FEATURE_VERSION, USER_FEATURE_VERSION = "organisers", "own"
_UNANCHORED_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}"
NAME_PATTERN = f"^{_UNANCHORED_NAME_PATTERN}$"
# A backbone's name is its Hugging Face Hub id.
FEATURE_PATTERN = f"^({_UNANCHORED_NAME_PATTERN}/)?{_UNANCHORED_NAME_PATTERN}$"


class FeatureSpec(BaseModel, frozen=True):
    """The identity of a feature. `version` identifies the weights, frame sampling and preprocessing.

    Runtimes whose outputs agree at a cosine similarity of 0.999 have the same version.
    """

    name: str = Field(pattern=FEATURE_PATTERN)
    version: str = Field(pattern=NAME_PATTERN)
    modality: Modality = "video"
    key_frames: str | None = Field(
        None, description="For a fine-tuned network in the bundle, the feature that supplies its frames."
    )

    @property
    def revision(self) -> int:
        """The revision of the extractor's code: the integer prefix of `version`, or 0 if it has none."""
        prefix = self.version.partition("+")[0].partition("-")[0]
        return int(prefix) if prefix.isdigit() else 0


def is_backbone(feature: str) -> bool:
    """Return whether the feature name `feature` is a Hugging Face Hub model id."""
    return "/" in feature
