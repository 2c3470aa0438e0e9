"""The routes of the service."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import cast

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from depthguard import __version__
from depthguard.api.guard import Guard, fitted
from depthguard.data.batch import Batch
from depthguard.errors import DepthguardError, first_line
from depthguard.monitor.store import LocalStore
from depthguard.pipeline.log import VerdictLog
from depthguard.pipeline.recorder import Recorder
from depthguard.pipeline.rows import SIGNAL, Cells, Row
from depthguard.serving import forms, protocol
from depthguard.serving.admission import Capacity, Share, check_token
from depthguard.serving.batching import CheckFailed
from depthguard.serving.callers import UrlOptions, read_query, sender_of
from depthguard.serving.checker import Checker
from depthguard.serving.decoding import decode_form, decode_tensor
from depthguard.serving.explainer import Explainer
from depthguard.serving.metrics import CountRequests, Metrics
from depthguard.serving.monitoring import MonitorQueue, Store
from depthguard.serving.settings import Settings

_HIDING_BLOCK = 100  # verdicts that the metrics take at a time, when answers leave part of them out
_SCRAPE_SECONDS = 0.02
_REQUEST_ID = "X-Request-Id"
_PLAIN_ID = re.compile(r"[!-~]{1,128}")

_log = logging.getLogger("depthguard")


def build_app(guard: Guard, settings: Settings, store: Store | None = None) -> Starlette:
    """The service as an ASGI application, ready for its first request.

    ``app.state.reload(load_guard)`` replaces its guard, and ``await app.state.is_ready()`` tries it.
    The monitor's history is in ``store``, or else in this process.
    """
    service = _Service(guard, settings, store)
    service.start()

    app = Starlette(lifespan=service.lifespan)
    app.add_route("/v2/models/{name}/infer", service.infer, ["POST"])
    app.add_route("/check", service.check, ["POST"])
    app.add_route("/v2/health/live", service.live, ["GET"])
    app.add_route("/v2/health/ready", service.ready, ["GET"])
    app.add_route("/v2/models/{name}/ready", service.model_ready, ["GET"])
    app.add_route("/v2/models/{name}/config", service.model_config, ["GET"])
    app.add_route("/v2/models/{name}", service.model_metadata, ["GET"])
    app.add_route("/v2", service.server_metadata, ["GET"])
    app.add_route("/metrics", service.metrics, ["GET"])

    app.state.reload = service.reload
    app.state.is_ready = service.is_ready
    app.add_middleware(CountRequests, metrics=service.counts)
    for kind in (HTTPException, DepthguardError, CheckFailed, Exception):
        app.add_exception_handler(kind, _error_response)

    return app


class _Service:
    """One method for each route. Its name is the route's label in the metrics."""

    def __init__(self, guard: Guard, settings: Settings, store: Store | None) -> None:
        self._settings = settings

        self._capacity = Capacity(settings)
        self._scraping = asyncio.Lock()

        self._recorder = None
        if settings.log is not None:
            log = VerdictLog(settings.log, settings.log_mb, settings.log_images_mb)
            self._recorder = Recorder(log, has_monitor=settings.monitor, originals=settings.log_originals)
        self._explainer = Explainer()

        self._monitor = None
        if settings.monitor:
            self._monitor = MonitorQueue(
                store or LocalStore(settings.history_limits, settings.history_path), settings.max_queue
            )

        self.counts = Metrics(
            checker=lambda: self.checker,
            queued=lambda: self._capacity.queued,
            dropped=self._recorder.log.dropped if self._recorder else {},
            block=_HIDING_BLOCK if settings.hides_scores else 1,
            history=self._history_counts if settings.monitor else None,
        )
        self.checker: Checker = self._checker_of(guard)

    def start(self) -> None:
        self.checker.warm_up()
        if self._recorder is not None:
            self._recorder.log.open()
            self._recorder.log.start_flushing()
        if self._monitor is not None:
            self._monitor.adopt(fitted(self.checker.guard))

    def reload(self, load_guard: Callable[[], Guard]) -> Checker | None:
        """Call this off the event loop. A request keeps the guard that it began with."""
        try:
            checker = self._checker_of(load_guard())
            checker.warm_up()
            if self._monitor is not None:
                self._monitor.adopt(fitted(checker.guard))
        except (Exception, SystemExit) as error:  # the model may be any code of the user's
            _log.error("cannot reload the guard, so the old one goes on serving: %s", first_line(error))
            self.counts.reload_failed.set(1)
            self.checker.doubt_model()
            return None

        self.checker = checker
        self.counts.reload_failed.set(0)
        return checker

    async def is_ready(self) -> bool:
        if self.checker.workers.are_broken:
            self.checker.health.saw_outage()

        return await self.checker.health.is_ready()

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self.checker.workers.close()
        if self._monitor is not None:
            await asyncio.to_thread(self._monitor.close)
        if self._recorder is not None:
            await self._explainer.finish()
            await asyncio.to_thread(self._recorder.log.close)

    async def live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, _: Request) -> Response:
        is_ready = await self.is_ready()
        return JSONResponse({"live": True, "ready": is_ready}, 200 if is_ready else 503)

    async def model_ready(self, request: Request) -> Response:
        name = self._model_name(request)

        is_ready = await self.is_ready()
        return JSONResponse({"name": name, "ready": is_ready}, 200 if is_ready else 503)

    async def server_metadata(self, request: Request) -> Response:
        check_token(request, self._settings)

        extensions = ["binary_tensor_data"]
        return JSONResponse({"name": "depthguard", "version": __version__, "extensions": extensions})

    async def model_metadata(self, request: Request) -> Response:
        check_token(request, self._settings)

        name = self._model_name(request)
        shape = self.checker.preprocessing.shape
        return JSONResponse(
            protocol.model_metadata(name, shape, self._offered(self.checker), self.checker.facts)
        )

    async def model_config(self, request: Request) -> Response:
        check_token(request, self._settings)

        name = self._model_name(request)
        shape = self.checker.preprocessing.shape
        most = self._settings.request_images
        return JSONResponse(
            protocol.model_config(name, shape, self._offered(self.checker), self.checker.facts, most)
        )

    async def metrics(self, request: Request) -> Response:
        check_token(request, self._settings)

        async with self._scraping:  # each costs milliseconds, so they take turns
            await asyncio.sleep(_SCRAPE_SECONDS)

        if self._monitor is not None and not self._settings.hides_scores:  # they would tell of a single query
            await self._monitor.recount()

        return Response(generate_latest(self.counts.registry), media_type=CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> Response:
        check_token(request, self._settings)
        name = self._model_name(request)
        json_length = request.headers.get(protocol.JSON_LENGTH)

        checker = self.checker
        query = read_query(request, checker, self._settings)
        offered = self._offered(checker) + (checker.signals if query.explain else ())

        with self._capacity.place() as share:
            body = await self._capacity.read_body(request, share)
            inference = await decode_tensor(body, json_length, offered, checker.workers)
            rows = await self._check(request, checker, inference.batch, share, query, inference.id)

        content, headers = protocol.encode(name, inference, rows)
        return Response(content, headers=headers | self._id_header(rows))

    async def check(self, request: Request) -> Response:
        check_token(request, self._settings)

        checker = self.checker
        query = read_query(request, checker, self._settings)

        with self._capacity.place() as share:
            body = await self._capacity.read_body(request, share)
            boundary = forms.boundary_of(request.headers.get("content-type", ""))
            batch = await decode_form(body, boundary, checker.workers)
            rows = await self._check(request, checker, batch, share, query)

        results = [self._result(row, query) for row in rows]
        return JSONResponse({"results": results}, headers=self._id_header(rows))

    def _checker_of(self, guard: Guard) -> Checker:
        monitor = self._monitor.observe if self._monitor else None

        return Checker(guard, self._settings, self.counts.batches.observe, monitor, self._recorder)

    def _model_name(self, request: Request) -> str:
        name = request.path_params["name"]
        if name != self._settings.name:
            raise HTTPException(404, f"there is no model {name!r}: this server has {self._settings.name!r}")

        return name

    async def _check(
        self,
        request: Request,
        checker: Checker,
        batch: Batch,
        share: Share,
        query: UrlOptions,
        given_id: str | None = None,
    ) -> list[Row]:
        """The rows to answer with. The log and the metrics keep the guard's own verdicts."""
        self._capacity.enqueue(share, len(batch))

        request_id = given_id or request.headers.get(_REQUEST_ID) or secrets.token_hex(8)
        batch = batch.as_request(request_id=request_id, **sender_of(request, self._settings))
        rows, flagged = await checker.check(batch, query.explain)

        self.counts.count_verdicts(checker, rows)
        self._explainer.add(checker, flagged)

        if self._settings.hides_scores:  # such a caller is not told a mark from a flag
            return [replace(row, flagged=True) if row.probing else row for row in rows]

        return rows if query.fpr == checker.guard.fpr else [_at_rate(row, query.fpr, checker) for row in rows]

    def _history_counts(self) -> dict[str, int]:
        return {} if self._monitor is None else self._monitor.counts

    def _id_header(self, rows: Sequence[Row]) -> dict[str, str]:
        """By which the caller can find the verdicts in the log."""
        request_id = str(rows[0].request_id)

        return {_REQUEST_ID: request_id} if self._recorder and _PLAIN_ID.fullmatch(request_id) else {}

    def _columns(self) -> tuple[str, ...]:
        """A second label would tell an attacker which way the witness leans."""
        if self._settings.hides_scores:
            return ("label", "flagged", "disputed")

        monitors = protocol.MONITOR_OUTPUTS if self._settings.monitor else ()
        return (*protocol.OUTPUTS, *monitors, *protocol.DISPUTE_OUTPUTS)

    def _offered(self, checker: Checker) -> tuple[str, ...]:
        """A tensor cannot hold a null, so what the guard cannot tell is no output."""
        guard = fitted(checker.guard)
        can_tell = {"disputed": guard.disputes_at(checker.guard.fpr), "second_label": guard.record.disputes}

        return tuple(column for column in self._columns() if can_tell.get(column, True))

    def _result(self, row: Row, query: UrlOptions) -> Cells:
        columns = ["input", *self._columns()]
        if row.class_name is not None:
            columns.append("class_name")
        if not self._settings.hides_scores:
            columns += ["confidence", *(["second_class_name"] if row.class_name is not None else [])]

        cells = row.cells(columns)
        if query.explain:
            cells["signals"] = {name: row.cell(SIGNAL + name) or 0.0 for name in row.signals}

        return cells


def _at_rate(row: Row, fpr: float, checker: Checker) -> Row:
    disputed = None
    if row.dispute_p_value is not None and fitted(checker.guard).disputes_at(fpr):
        disputed = row.dispute_p_value <= fpr

    return replace(row, flagged=cast(float, row.p_value) <= fpr, disputed=disputed)


async def _error_response(_: Request, error: Exception) -> Response:
    """Every failure has the protocol's form. What went wrong inside goes to the log only."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, DepthguardError):
        return JSONResponse({"error": str(error)}, 400)

    return JSONResponse({"error": "the request could not be checked: the server's log has the cause"}, 500)
