"""In-process scoring, which calls the worker and scorer code directly, without a job queue."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from memorability_core.bundles import AnyPath, BundleFiles
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.files.captions import normalize_caption
from memorability_core.files.input_file import InputFile
from memorability_core.files.inputs import LocalInput
from memorability_core.results import Failure, Result
from memorability_core.settings import Settings
from memorability_core.tasks import Task
from memorability_scorer.bundle import Bundle, load_bundle
from memorability_scorer.scoring import build_result
from memorability_worker.local import LocalWorker


class Session:
    """In-process scoring session, in which `worker` extracts the features that a bundle scores."""

    def __init__(self, worker: LocalWorker) -> None:
        self.worker = worker

    def load_bundle(self, model: AnyPath | None) -> Bundle:
        """Load the bundle that `model` names, or the first one in the worker's settings if it is None."""
        return load_bundle(BundleFiles.from_name_or_path(model or self.worker.settings.model[0]))

    def score_input(
        self,
        local_input: LocalInput,
        bundle: Bundle,
        timeline: bool = False,
        heatmap_seconds: float | None = None,
    ) -> Result:
        """Score `local_input` with `bundle`. `heatmap_seconds` selects the frame for a heat map."""
        with self.worker.open_input(local_input) as file:
            return self.score_file(local_input, file, bundle, timeline, heatmap_seconds)

    def score_file(
        self,
        local_input: LocalInput,
        file: InputFile | None,
        bundle: Bundle,
        timeline: bool = False,
        heatmap_seconds: float | None = None,
    ) -> Result:
        """Score `local_input` like `score_input`, reading from `file`, which the caller has opened."""
        sha256 = file.sha256 if file else None
        task = Task(
            sha256=sha256, caption=local_input.caption, timeline=timeline, heatmap_seconds=heatmap_seconds
        )
        if not local_input.supplied_features:
            bundle.files.validate_task(task)
        elif timeline or heatmap_seconds is not None:
            raise MemorabilityError(
                ErrorCode.INVALID_REQUEST,
                f"`timeline` and `heatmap` require frames, but {local_input.name} is from a feature file.",
            )
        features_by_scope = self.worker.get_features(
            local_input, file, task, bundle.manifest.features, bundle.files
        )
        return build_result(local_input.name, features_by_scope, local_input.caption, bundle)

    def score_inputs(
        self,
        inputs: Sequence[LocalInput],
        bundle: Bundle,
        timeline: bool = False,
        heatmap_seconds: float | None = None,
    ) -> Iterator[Result | Failure]:
        """Yield a `Result` or a `Failure` for each of `inputs`, in order."""
        return self.worker.map_inputs(
            inputs, lambda local_input: self.score_input(local_input, bundle, timeline, heatmap_seconds)
        )


_session_lock = threading.Lock()


@lru_cache(1)
def _get_cached_session(settings_json: str) -> Session:
    return Session(LocalWorker(Settings.model_validate_json(settings_json)))


def get_shared_session() -> Session:
    """Return the process-wide session, which is recreated whenever the settings change."""
    with _session_lock:
        return _get_cached_session(Settings().model_dump_json())


def score(
    video: str | Path | None = None,
    caption: str | None = None,
    *,
    model: AnyPath | None = None,
    timeline: bool = False,
    heatmap: float | None = None,
) -> Result:
    """Predict the memorability of one video, image or caption in this process.

    The models stay loaded between calls.

    Parameters
    ----------
    video : str or Path, optional
        Video or image file. Omit it to score `caption` alone.
    caption : str, optional
        One sentence that describes the video.
    model : path-like, optional
        ``"default"``, ``"fast"`` or a bundle directory. Defaults to the first entry of the `model` setting.
    timeline : bool, default=False
        Whether to also score windows of a few seconds each.
    heatmap : float, optional
        Timestamp, in seconds, of the frame for which to compute a heat map.

    Returns
    -------
    Result
        `short_term` and `long_term` are the predicted fractions of viewers who recognize the input after
        minutes and after days. Each is None if the input is blank or the model lacks that target.

    Raises
    ------
    MemorabilityError
        If the model cannot be loaded or the input cannot be scored. Its `code` identifies the cause.

    Examples
    --------
    >>> import memorability
    >>> result = memorability.score("clip.mp4", caption="A woman plays with a dog")
    >>> scores = result.short_term, result.long_term
    """
    session = get_shared_session()
    path = None if video is None else Path(video)
    local_input = LocalInput(path.name if path else "caption", path, normalize_caption(caption))
    return session.score_input(local_input, session.load_bundle(model), timeline, heatmap)
