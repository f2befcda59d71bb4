"""The scorer service, which consumes jobs from the `score` queues and stores their results."""

from functools import lru_cache

from memorability_core.bundles import BundleFiles
from memorability_core.feature_store import load_features
from memorability_core.jobs.consumer import Consumer, exit_now
from memorability_core.jobs.records import Job, Outcome, Stage
from memorability_core.jobs.starting import open_ledger
from memorability_core.settings import Settings
from memorability_scorer.bundle import Bundle, load_bundle
from memorability_scorer.scoring import build_result

THREAD_COUNT = 4  # The threads spend most of their time blocked on store I/O.


def run_scorer(settings: Settings) -> None:
    """Consume scoring jobs with the queues and store in `settings` until shutdown, then exit the process."""
    ledger = open_ledger(settings)
    store = ledger.store

    @lru_cache(8)
    def load_stored_bundle(model_id: str) -> Bundle:
        return load_bundle(BundleFiles.from_store(store, model_id))

    def handle_job(job: Job) -> Stage | None:
        """Store the result of `job` and return None, or return "extract" if its features are missing."""
        if (result := ledger.shared_result(job)) is None:
            bundle = load_stored_bundle(job.model_id)
            if (features_by_scope := load_features(store, job.task, bundle.manifest.features)) is None:
                return "extract"
            result = build_result(job.video, features_by_scope, job.task.caption, bundle)
        ledger.finish(job, Outcome(status="done", result=result))
        return None

    exit_now(Consumer("score", ledger, handle_job, THREAD_COUNT, settings).run())
