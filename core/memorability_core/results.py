"""The result types that the Python API, the CLI and the HTTP API return."""

from typing import Literal

from pydantic import BaseModel, Field

from memorability_core.errors import ErrorInfo

Target = Literal["short_term", "long_term"]
TARGETS: tuple[Target, ...] = ("short_term", "long_term")
# Containers and results round timestamps to a millisecond, so timestamps this close are treated as equal.
TIMESTAMP_TOLERANCE_SECONDS = 0.002


def format_target(target: Target) -> str:
    """Return `target` as display text, such as "short-term"."""
    return target.replace("_", "-")


class Notice(BaseModel, frozen=True):
    """A warning about a result: a stable `code`, and a `message` for the user."""

    code: str
    message: str


class Contribution(BaseModel, frozen=True):
    """The output of one head. The final score is the sum of `score * weight` over all heads."""

    name: str
    score: float
    weight: float


class Detail(BaseModel, frozen=True):
    """The uncertainty, percentile and per-head contributions of the score for one target."""

    interval: tuple[float, float] | None = Field(
        description="The 80% prediction interval of the measured score."
    )
    percentile: float | None = Field(
        description="Percentage of the reference set that scores lower. Null if unfamiliar or with no margin."
    )
    reference: str | None = Field(description="The set that the percentile refers to.")
    margin: float | None = Field(
        description="The minimum score difference that ranks two videos. Null if no difference is reliable."
    )
    heads: list[Contribution]


def _is_none(value: object) -> bool:
    return value is None


class Frame(BaseModel, frozen=True):
    """The scores of one sampled frame, whose timestamp is `seconds`."""

    seconds: float
    short_term: float | None
    long_term: float | None
    unfamiliar: bool


class Window(BaseModel, frozen=True):
    """The scores of one interval of a timeline. They are null if the window is blank.

    A window stored in format 1 has no `shot`, `clear_seconds` or `frames`.
    """

    start_seconds: float
    end_seconds: float
    short_term: float | None
    long_term: float | None
    unfamiliar: bool = Field(False, description="Out of distribution, such as a logo or a title card.")
    shot: int | None = Field(None, exclude_if=_is_none, description="The zero-based index of its shot.")
    clear_seconds: tuple[float, float] | None = Field(
        None,
        exclude_if=_is_none,
        description="The window's longest interval with no blank frame, flash, fade or dissolve.",
    )
    frames: list[Frame] | None = Field(
        None, exclude_if=_is_none, description="The sampled frames that are not blank, scored individually."
    )
    thumbnail: str = Field(description="A JPEG, as a data URI.")


class Heatmap(BaseModel, frozen=True):
    """The decrease in each score when a grid cell and its neighbors are occluded in the frame at `seconds`.

    Rows are ordered from top to bottom. The maps are null for a blank frame.
    """

    seconds: float
    short_term: list[list[float]] | None
    long_term: list[list[float]] | None
    frame: str = Field(description="A JPEG, as a data URI.")


class Moment(BaseModel, frozen=True):
    """A time interval within one shot, with its mean score. For a single frame, the start equals the end."""

    start_seconds: float
    end_seconds: float
    score: float


class Highlight(BaseModel, frozen=True):
    """The highest-scoring frame or excerpts of a video.

    Attributes
    ----------
    target : {"short_term", "long_term"}
        The score that the moments were selected by.

    moments : list of Moment
        The selected intervals in chronological order, each with `start_seconds`, `end_seconds` and
        `score`. A frame is a single moment whose start equals its end.
    """

    target: Target
    moments: list[Moment] = Field(description="In chronological order.")


class Result(BaseModel, frozen=True):
    """The predicted memorability of one input: a video or still image, a caption, or both.

    Attributes
    ----------
    video : str
        The name of the input.

    short_term : float or None
        The predicted fraction of viewers who recognize the input minutes later. None if the input is
        blank, or the model does not predict this target.

    long_term : float or None
        The same prediction for one to three days later.

    detail : dict of str to Detail
        The 80% interval, percentile, margin and per-head scores of each target that has a score.

    unfamiliar : bool
        Whether the input is blank or outside the training distribution, so that scores are unreliable.

    warnings : list of Notice
        Problems that did not prevent scoring, each with a `code` and a `message`.

    duration_seconds : float or None
        The duration of the video. None if no frames were decoded, as for a caption alone.

    sampled_seconds : list of float
        The timestamps of the sampled frames, in ascending order.

    model : str
        The name of the model.

    model_id : str
        The content hash that identifies the model's bundle.

    timeline : list of Window or None
        The scores of each time window, if requested.

    heatmap : Heatmap or None
        The occlusion heat map of one frame, if requested.

    highlight : Highlight or None
        The selected moments, if this is the result of a highlight job.
    """

    video: str
    short_term: float | None = Field(
        description="Predicted fraction of viewers who recognize the video minutes later. "
        "Null if the input is blank, or the model does not predict this target."
    )
    long_term: float | None = Field(description="As `short_term`, but one to three days later.")
    detail: dict[Target, Detail]
    unfamiliar: bool = Field(description="The input is blank, or outside the model's training distribution.")
    warnings: list[Notice]
    duration_seconds: float | None
    sampled_seconds: list[float] = Field([], description="The timestamps of the sampled frames.")
    model: str
    model_id: str
    timeline: list[Window] | None = Field(None, exclude_if=_is_none)
    heatmap: Heatmap | None = Field(None, exclude_if=_is_none)
    highlight: Highlight | None = Field(None, exclude_if=_is_none)

    def get_margin(self, target: Target) -> float | None:
        """Return the minimum reliable score difference for `target`, or None if there is none."""
        return self.detail[target].margin if target in self.detail else None

    def drop_explanations(self) -> "Result":
        """Return a copy without `timeline` and `heatmap`, which contain images."""
        return self.model_copy(update={"timeline": None, "heatmap": None})


class Failure(BaseModel, frozen=True):
    """The outcome of an input that could not be processed.

    Attributes
    ----------
    video : str
        The name of the input.

    error : ErrorInfo
        The stable error `code`, and a `message` that explains the cause.
    """

    video: str
    error: ErrorInfo

    def drop_explanations(self) -> "Failure":
        """Return this failure unchanged, so that callers can treat it like a `Result`."""
        return self
