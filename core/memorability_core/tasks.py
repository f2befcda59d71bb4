"""The inputs and options of one unit of work."""

from pydantic import BaseModel

from memorability_core.hashing import hash_caption, hash_text
from memorability_core.highlights import HighlightOptions

MAX_HEATMAP_SECONDS = 10**6  # The maximum timestamp of a heat map's frame.


class StudyClipSpec(BaseModel, frozen=True):
    """A request to encode a study clip, which has no audio: its store `key` and duration in `seconds`."""

    key: str
    seconds: float


class Task(BaseModel, frozen=True):
    """The inputs to score, and the explanations to add. `sha256` identifies the video.

    If `playable` or `highlight` is set, the task produces a study clip or a highlight instead.
    """

    sha256: str | None = None
    caption: str | None = None
    timeline: bool = False
    heatmap_seconds: float | None = None
    playable: StudyClipSpec | None = None
    highlight: HighlightOptions | None = None  # Selected from the parent job's timeline.
    owner: str | None = None  # The name of the API key that submitted the task.

    def _scope_hash_to_owner(self, input_hash: str) -> str:
        """Return `input_hash` hashed with `owner`, or unchanged if there is no owner.

        API keys share no stored objects, so that response times do not reveal what another key has submitted.
        """
        return hash_text("owned", f"{self.owner} {input_hash}") if self.owner else input_hash

    @property
    def video_hash(self) -> str | None:
        """The owner-scoped hash in the store keys of the video and its derived objects, or None."""
        return self.sha256 and self._scope_hash_to_owner(self.sha256)

    @property
    def caption_hash(self) -> str | None:
        return self.caption and self._scope_hash_to_owner(hash_caption(self.caption))

    @property
    def input_hashes(self) -> list[str]:
        return [input_hash for input_hash in (self.video_hash, self.caption_hash) if input_hash]
