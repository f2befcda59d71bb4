"""The worker role: consumes the `extract` queues, stores features and forwards jobs to the scorer."""

import logging
import threading
from contextlib import suppress
from functools import lru_cache, partial
from urllib.parse import quote

from redis import RedisError

from memorability_core.bundles import BundleFiles
from memorability_core.extras import can_install_extras, install_extra, is_extra_installed
from memorability_core.feature_store import build_feature_keys
from memorability_core.files.input_file import InputFile
from memorability_core.highlights import HighlightOptions
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.capabilities import PUBLISH_INTERVAL_SECONDS, EditListStatus
from memorability_core.jobs.chores import repeat
from memorability_core.jobs.consumer import Consumer, TwinAtWork, exit_now
from memorability_core.jobs.ledger import aligned_key, highlight_key, thumbnail_key
from memorability_core.jobs.records import Job, Outcome, Stage
from memorability_core.jobs.starting import open_ledger
from memorability_core.settings import Settings
from memorability_core.tasks import StudyClipSpec
from memorability_worker.feature_cache import FeatureCache
from memorability_worker.highlights import write_highlight
from memorability_worker.media.encoding.remux import remux_from_zero
from memorability_worker.media.encoding.study_clip import write_study_clip
from memorability_worker.pipeline import ExtractionPipeline
from memorability_worker.previews import Preview
from memorability_worker.stored_videos import open_stored_video

log = logging.getLogger(__name__)


def _start_edit_list_installation(broker: Broker) -> None:
    """Install the extra `edit-lists` in the background, and periodically publish its status for the API."""
    install_thread = threading.Thread(target=install_extra, args=("edit-lists",), daemon=True)
    install_thread.start()

    def publish_status() -> None:
        status: EditListStatus = (
            "installing" if can_install_extras() and install_thread.is_alive() else "unavailable"
        )
        with suppress(RedisError):
            broker.capabilities.publish_edit_lists(
                "available" if is_extra_installed("edit-lists") else status
            )

    repeat(publish_status, PUBLISH_INTERVAL_SECONDS)


def run_worker(settings: Settings) -> None:
    """Load the models in `settings`, process `extract` jobs until shutdown, and then exit the process."""
    ledger = open_ledger(settings)
    store, pipeline = ledger.store, ExtractionPipeline(settings, ledger.broker.counters.record_time)
    feature_cache = FeatureCache(store, pipeline)
    load_stored_bundle = lru_cache(16)(partial(BundleFiles.from_store, store))
    log.info("Loading models on %s.", pipeline.extractors.runtime.device)
    for model_name in settings.model:
        descriptions = pipeline.extractors.warm_up_extractors(BundleFiles.from_name_or_path(model_name))
        for feature_name, runtime_description in descriptions.items():
            log.info("%s: %s runs in %s.", model_name, feature_name, runtime_description)
    store.delete_stale_temporary_files()
    _start_edit_list_installation(ledger.broker)

    def create_study_clip(job: Job, study_clip: StudyClipSpec) -> None:
        """Encode and store `study_clip`, then delete `job`, which has no other output."""
        with open_stored_video(store, job.task) as video, store.create_temporary_file() as temporary_path:
            pipeline.decoders.run_in_decoder(
                write_study_clip, video, study_clip.seconds, temporary_path.absolute()
            )
            store.put_file(study_clip.key, temporary_path)
        if not ledger.job(job.id):  # The study was deleted during encoding.
            store.delete(study_clip.key)
        ledger.delete(job)

    def create_highlight(job: Job, options: HighlightOptions) -> None:
        parent_outcome = ledger.outcome(job.parent_id or "")
        if parent_outcome is None or parent_outcome.result is None:  # The parent job was deleted.
            return ledger.delete(job)
        with open_stored_video(store, job.task) as video, store.create_temporary_file() as temporary_path:
            result = write_highlight(
                pipeline.decoders, video, parent_outcome.result, options, temporary_path, quote(job.video)
            )
            store.put_file(highlight_key(job), temporary_path)
        return ledger.finish(job, Outcome(status="done", result=result))

    def store_preview(job: Job, video: InputFile, preview: Preview) -> None:
        if preview.has_start_offset:
            with store.create_temporary_file() as temporary_path:
                if pipeline.decoders.run_in_decoder(remux_from_zero, video, temporary_path.absolute()):
                    store.put_file(aligned_key(job.task.video_hash), temporary_path)
        # Store the thumbnail last: its presence marks the whole preview as complete.
        store.put(thumbnail_key(job.task.video_hash), preview.thumbnail)

    def claim_frame_extraction(job: Job, bundle: BundleFiles) -> None:
        """Claim the frame features of `job`, so that jobs that differ only in caption decode the video once.

        Raise `TwinAtWork` if another job holds the claim and the features are not yet stored.
        """
        captionless_job = job.model_copy(update={"task": job.task.model_copy(update={"caption": None})})
        keys = build_feature_keys(captionless_job.task, bundle.manifest.features).values()
        claim_holder = ledger.broker.queues.claim(captionless_job.work, job)
        if claim_holder and not all(feature_cache.has_features(key) for key in keys):
            raise TwinAtWork(claim_holder)

    def extract_job_features(job: Job) -> None:
        bundle, save_preview = load_stored_bundle(job.model_id), None
        if job.task.sha256 and bundle.uses_frames:
            claim_frame_extraction(job, bundle)
            save_preview = (
                None if store.exists(thumbnail_key(job.task.video_hash)) else partial(store_preview, job)
            )
        open_video = partial(open_stored_video, store, job.task)
        feature_cache.extract_missing_features(job.task, bundle, open_video, save_preview)

    def handle_job(job: Job) -> Stage | None:
        if job.task.playable:
            create_study_clip(job, job.task.playable)
        elif job.task.highlight:
            create_highlight(job, job.task.highlight)
        else:
            extract_job_features(job)
            return "score"
        return None

    exit_status = Consumer("extract", ledger, handle_job, pipeline.concurrency, settings).run()
    pipeline.close()
    exit_now(exit_status)
