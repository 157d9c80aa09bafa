"""The server's and the engine's numbers, for Prometheus."""

from collections.abc import Iterator

import prometheus_client as prometheus
from fastapi import Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from regraft.server.service import Service

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
# Fields of `engine.stats`.
_TOTALS = {
    "prompt_tokens": "Prompt tokens of requests that have ended",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "New tokens",
    "proposed_tokens": "Tokens that speculation proposed",
    "accepted_tokens": "Proposed tokens that were right",
    "preemptions": "Times that a request gave up its cache",
    "steps": "Forward passes",
}


class Metrics(Collector):
    """It has a registry of its own, so that a process can have several servers."""

    def __init__(self, service: Service) -> None:
        self._service, self._registry = service, prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "regraft_requests", "HTTP requests that have ended", ["route", "status"], registry=self._registry
        )
        self._seconds = prometheus.Histogram(
            "regraft_request_seconds", "Their durations", ["route"], registry=self._registry, buckets=_BUCKETS
        )
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._service.engine.stats
        yield GaugeMetricFamily("regraft_open_requests", "HTTP requests that run or wait", self._service.queued)
        yield GaugeMetricFamily("regraft_pages_in_use", "Pages of the cache that requests hold", stats.pages_in_use)
        yield CounterMetricFamily("regraft_step_seconds", "Time spent in steps", stats.seconds)
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"regraft_{name}", meaning, getattr(stats, name))

    def response(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
