"""What every service answers over HTTP: /healthz, /readyz and /metrics."""

from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import InfoMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from paceline.bus.heartbeats import HeartbeatSender
from paceline.service import spans
from paceline.service.metrics import Gauge


class Probes(Collector):
    def __init__(
        self, job_id: str, heartbeats: HeartbeatSender, gauges: Callable[[], Iterator[Gauge]]
    ) -> None:
        self._job_id, self._heartbeats, self._gauges = job_id, heartbeats, gauges
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get("/metrics", self._metrics)
        return app

    def collect(self) -> Iterator[Metric]:
        beat = self._heartbeats.heartbeat
        identity = {"job_id": self._job_id, "service": beat.service, "member": beat.member}
        yield InfoMetricFamily("paceline_member", "Who this process is.", identity)
        work = SummaryMetricFamily(
            "paceline_span_seconds", "Time spent in each kind of work.", labels=["span"]
        )
        for name, total in spans.totals().items():
            work.add_metric([name], total.times, total.seconds)
        yield work
        families: dict[str, Metric] = {}
        for gauge in self._gauges():
            name = f"paceline_{gauge.name}"
            kind = "counter" if name.endswith("_total") else "gauge"
            family = families.setdefault(name, Metric(name.removesuffix("_total"), gauge.meaning, kind))
            family.add_sample(name, dict(gauge.labels), gauge.value)
        yield from families.values()

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.json_response(self._heartbeats.heartbeat.model_dump())

    async def _readyz(self, _: web.Request) -> web.Response:
        reason = self._heartbeats.why_unready()
        return web.json_response({"ready": not reason, "reason": reason}, status=503 if reason else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )
