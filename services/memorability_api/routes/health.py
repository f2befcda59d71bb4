"""Liveness, readiness and Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from memorability_api.access import Who
from memorability_api.context import Service
from memorability_api.openapi import gives
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.jobs.broker import Broker
from memorability_core.jobs.counters import BUCKET_SECONDS
from memorability_core.jobs.records import STAGES

router, metrics_router = APIRouter(tags=["operations"]), APIRouter(tags=["operations"])
_ROLES = {"extract": "worker", "score": "scorer"}


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The API process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(service: Service) -> dict[str, str]:
    """A job could finish: the store and Redis take writes, and a worker and a scorer have their models."""
    try:
        service.broker.link.check()
        service.store.check_health()
    except MemorabilityError as error:
        raise MemorabilityError(ErrorCode.UNAVAILABLE, error.message) from error
    if absent := [_ROLES[stage] for stage in STAGES if not service.broker.queues.workers(stage)]:
        raise MemorabilityError(ErrorCode.UNAVAILABLE, f"No {' and no '.join(absent)} is ready yet.")
    return {"status": "ready"}


class _Metrics(Collector):
    """Workers count in Redis, so that one scrape covers every machine."""

    def __init__(self, broker: Broker, refusals: Counter[str]) -> None:
        self._broker = broker
        self._refusals = refusals

    @staticmethod
    def _family(kind: type, name: str, text: str, label: str, values: dict[str, float]) -> Metric:
        family = kind(f"memorability_{name}", text, labels=[label])
        for key, value in values.items():
            family.add_metric([str(key)], value)
        return family

    def collect(self) -> Iterator[Metric]:
        broker, family, up = self._broker, self._family, self._broker.link.is_up()
        yield GaugeMetricFamily("memorability_redis_up", "Whether Redis answers.", value=up)
        yield family(CounterMetricFamily, "refusals", "HTTP errors.", "code", dict(self._refusals))
        if not up:
            return
        depths = {f"{stage}{kind}": 0.0 for stage in STAGES for kind in ("", "-bulk")}
        for lane, depth in zip(lanes := broker.queues.lanes(), broker.queues.depths(lanes), strict=True):
            depths[f"{lane.stage}-bulk" if lane.group else lane.stage] += depth
        yield family(GaugeMetricFamily, "queue_depth", "Jobs waiting.", "queue", depths)
        alive: dict[str, float] = {_ROLES[stage]: broker.queues.workers(stage) for stage in STAGES}
        yield family(GaugeMetricFamily, "processes", "Processes that are ready.", "role", alive)
        yield family(CounterMetricFamily, "jobs", "Jobs ended.", "status", broker.counters.read("jobs"))
        yield family(
            CounterMetricFamily, "failures", "Jobs failed.", "code", broker.counters.read("failures")
        )
        times = HistogramMetricFamily("memorability_stage_seconds", "Time in each stage.", labels=["stage"])
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        for stage, seconds in broker.counters.read("seconds").items():
            counts = broker.counters.read(f"buckets:{stage}")
            totals = accumulate(counts.get(str(place), 0.0) for place in range(len(bounds)))
            times.add_metric([stage], list(zip(bounds, totals, strict=True)), seconds)
        yield times


@metrics_router.get("/metrics", **gives("text/plain"))
def metrics(service: Service, caller: Who, request: Request) -> Response:
    """Queue depth, stage times and failures by code."""
    if caller.owner:
        raise MemorabilityError(
            ErrorCode.FORBIDDEN, "The metrics count every key's jobs, so they need the main key."
        )
    registry = CollectorRegistry()
    registry.register(_Metrics(service.broker, request.app.state.refusals))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
