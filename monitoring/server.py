"""Adds metrics and health to the HTTP application of `haloq serve`."""

from collections import Counter

from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from haloq.monitoring.backlog import BacklogMetrics
from haloq.monitoring.families import Metrics, counter
from haloq.monitoring.routes import PATHS, PROBE_PATHS, Routes


class MonitoredServer(Collector):
    """Stands in front of the application, so probes need no API key. /metrics passes its guard."""

    def __init__(self, app: Starlette, redis_url: str) -> None:
        self._app = app
        self._responses = Counter(dict.fromkeys(["2xx", "4xx", "5xx"], 0))
        self._backlog = BacklogMetrics(redis_url)
        self._backlog.sample()
        self._backlog.start()
        self._routes = Routes([self, self._backlog], self._why_unhealthy, self._why_unready)
        app.add_route("/metrics", self._answer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses[f"{message['status'] // 100}xx"] += 1
            await send(message)

        path = scope.get("path")
        if scope["type"] == "http" and path in PROBE_PATHS:
            await (await self._answer(Request(scope)))(scope, receive, send)
        else:
            await self._app(scope, receive, send if path in PATHS else count_and_send)

    def collect(self) -> Metrics:
        yield counter(
            "haloq_http_responses_total", "Of the API, live calls included.", self._responses, "status"
        )

    async def _answer(self, request: Request) -> Response:
        reply = self._routes.answer(request.scope["path"])
        return Response(reply.body, reply.status, media_type=reply.content_type)

    def _why_unhealthy(self) -> str | None:
        return "the server's readings of the queue have stopped" if self._backlog.stale else None

    def _why_unready(self) -> str | None:
        # The reason names an address, and anyone may ask.
        return self._why_unhealthy() or (self._backlog.problem and "Redis cannot be used")
