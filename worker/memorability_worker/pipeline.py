"""Computes features from a video or caption. It neither reads nor writes the store."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import chain

import numpy as np

from memorability_core.bundles import BundleFiles
from memorability_core.cpu_count import CPU_COUNT
from memorability_core.feature_store import FeatureId
from memorability_core.features import Features, FeatureScope
from memorability_core.files.input_file import InputFile
from memorability_core.job_progress import track_stage
from memorability_core.settings import Settings
from memorability_core.tasks import Task
from memorability_worker.explanations import (
    create_heatmap_sampling,
    extract_heatmap,
    extract_timeline,
    get_window_samplings,
)
from memorability_worker.extraction import run_and_validate_extractor, run_extractors
from memorability_worker.extractors.base import Extractor
from memorability_worker.extractors.cache import ExtractorCache
from memorability_worker.media.processes.scheduler import DecoderScheduler
from memorability_worker.previews import Preview, create_preview_sampling, pop_preview
from memorability_worker.progress_ranges import estimate_progress_ranges
from memorability_worker.runtimes.devices import CPU

VideoOpener = Callable[[], AbstractContextManager[InputFile]]
PreviewCallback = Callable[[InputFile, Preview], None]


class ExtractionPipeline:
    """Passes the frames from a `DecoderScheduler` to the extractors of an `ExtractorCache`.

    It is thread-safe. Concurrent calls overlap decoding with inference and fill the inference batches.
    `record_time` receives a stage name and its duration in seconds.
    """

    def __init__(
        self, settings: Settings, record_time: Callable[[str, float], None] = lambda stage, seconds: None
    ) -> None:
        self.settings = settings
        self.extractors = ExtractorCache(settings, record_time)
        self.decoders = DecoderScheduler(settings, record_time)

    @property
    def concurrency(self) -> int:
        """The number of inputs to process at once: the setting, or a default for the device."""
        if self.settings.concurrency:
            return self.settings.concurrency
        return 3 if self.extractors.runtime.device == CPU else min(CPU_COUNT + 2, 32)

    def extract_features(
        self,
        task: Task,
        feature_ids: Sequence[FeatureId],
        open_video: VideoOpener,
        bundle: BundleFiles | None = None,
        save_preview: PreviewCallback | None = None,
    ) -> Generator[tuple[FeatureId, Features]]:
        """Yield each of `feature_ids` with its features for `task`, as soon as they are computed.

        `open_video` is called only if frames are needed. `bundle` supplies fine-tuned networks.
        `save_preview` receives a preview from the same decode.
        """
        video_feature_ids: dict[FeatureScope, dict[Extractor, FeatureId]] = {}
        with self.decoders.track_active_job():
            for scope, spec in feature_ids:
                extractor = self.extractors.get_by_spec(spec, bundle)
                if spec.modality == "caption":
                    features = Features(run_and_validate_extractor(extractor, str(task.caption).splitlines()))
                    yield (scope, spec), _finalize_features(features, extractor)
                else:
                    video_feature_ids.setdefault(scope, {})[extractor] = scope, spec
            if not video_feature_ids and not save_preview:
                return
            extractors = {
                scope: list(ids_by_extractor) for scope, ids_by_extractor in video_feature_ids.items()
            }
            with open_video() as video:
                for scope, features_by_name in self.extract_scopes(
                    video, extractors, task.heatmap_seconds or 0.0, save_preview
                ):
                    video.check_unchanged()
                    for extractor, feature_id in video_feature_ids.get(scope, {}).items():
                        yield feature_id, _finalize_features(features_by_name[extractor.name], extractor)

    def extract_scopes(
        self,
        video: InputFile,
        extractors: Mapping[FeatureScope, Sequence[Extractor]],
        heatmap_seconds: float = 0.0,
        save_preview: PreviewCallback | None = None,
    ) -> Iterator[tuple[FeatureScope, dict[str, Features]]]:
        """Yield each scope of `extractors` with the features of `video` by extractor name.

        The timeline, the whole video and the preview share one decode. The heat map needs another, of the
        frame at `heatmap_seconds`.
        """
        media_file = self.decoders.create_media_file(video)
        for extractor in chain(*extractors.values()):
            extractor.preload_network()
        video_extractors = extractors.get("whole", [])
        timeline_extractors, heatmap_extractors = extractors.get("timeline"), extractors.get("heatmap")
        samplings = [extractor.sampling for extractor in video_extractors]
        samplings += [create_preview_sampling(samplings)] if save_preview else []
        progress_ranges = estimate_progress_ranges(
            bool(samplings), bool(timeline_extractors), bool(heatmap_extractors)
        )
        sampled_frames = None
        if timeline_extractors:
            stream = self.decoders.stream_timeline(
                media_file, get_window_samplings(timeline_extractors), samplings
            )
            with closing(stream), track_stage(*progress_ranges.decoding, "decoding"):
                features, sampled_frames = extract_timeline(stream, timeline_extractors)
            yield "timeline", features
        elif samplings:
            with track_stage(*progress_ranges.decoding, "decoding"):
                sampled_frames = self.decoders.decode_samples(media_file, samplings)
        if sampled_frames:
            if save_preview:
                save_preview(video, pop_preview(sampled_frames))
            with track_stage(*progress_ranges.inference):
                features = run_extractors(sampled_frames, video_extractors)
            yield "whole", features
        if heatmap_extractors:
            sampled_frames = self.decoders.decode_samples(
                media_file, [create_heatmap_sampling(heatmap_seconds)]
            )
            with track_stage(*progress_ranges.heatmap):
                features = extract_heatmap(sampled_frames, heatmap_seconds, heatmap_extractors)
            yield "heatmap", features

    def close(self) -> None:
        self.decoders.close()


def _finalize_features(features: Features, extractor: Extractor) -> Features:
    """Return a copy of `features` that records the precision of `extractor`.

    The arrays are C-contiguous copies, as those read from the store are, so both give identical scores even
    if the extractor reuses its buffers.
    """
    parts = {name: np.array(rows, order="C") for name, rows in features.parts.items()}
    precision = extractor.get_lowest_precision()
    return Features(parts, features.description.model_copy(update={"precision": precision}))
