"""The web application: its routes, the guard in front of them, and what each kind of error becomes."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from sqlalchemy import exc
from starlette.exceptions import HTTPException

import kernelgate
from kernelgate.service.core.errors import BadInput, Conflict, KernelgateError, NotFound
from kernelgate.service.reports.queries import scoreboard, sources, workload_index
from kernelgate.service.scheduler.service import Service
from kernelgate.service.web import api, errors, feed, metrics, ofrep, pages, safety
from kernelgate.service.web.throttle import Throttle, TooManyGuesses

_STATUSES = {NotFound: 404, Conflict: 409, BadInput: 400, TooManyGuesses: 429, KernelgateError: 503}
_FORESEEN = (KernelgateError, HTTPException, RequestValidationError, exc.DBAPIError, exc.TimeoutError, OSError)
_log = logging.getLogger(__name__)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}] if self.state.token else []
        return document


def create_app(service: Service, token: str | None) -> FastAPI:
    app = _App(
        title="kernelgate",
        version=kernelgate.__version__,
        docs_url=None,  # both of these pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,  # it would redirect to an address that only a proxy can reach
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service, app.state.token, app.state.registry = service, token, metrics.registry_of(service)
    app.state.throttle = Throttle(token or "")
    for part in (api, ofrep, metrics, feed, pages):
        app.include_router(part.router)
    app.mount("/static", StaticFiles(directory=Path(pages.__file__).with_name("static")), "static")
    app.add_middleware(safety.Guard, token=token, throttle=app.state.throttle, refusal=_error)
    app.add_middleware(metrics.Timed, registry=app.state.registry)
    for kind in (*_FORESEEN, Exception):
        app.add_exception_handler(kind, _reply_to)
    return app


def warm_up(service: Service) -> None:
    """Work out what readers keep, so that the first visitor doesn't wait for it."""
    with contextlib.suppress(KernelgateError), service.workspace() as workspace:
        scoreboard.rows(workspace)
        sources.every(workspace)
        workload_index.comparisons(workspace.db)


async def _reply_to(request: Request, error: Exception) -> Response:
    status, message, headers = 500, "kernelgate has failed; its log has the cause", safety.HEADERS
    if isinstance(error, KernelgateError):
        status, message = next(code for kind, code in _STATUSES.items() if isinstance(error, kind)), str(error)
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        if status == 404 and message == "Not Found":
            message = "there is nothing at this address"
    elif isinstance(error, RequestValidationError):
        status, message = 400, "; ".join(map(_problem, error.errors()[:10]))
    elif isinstance(error, exc.SQLAlchemyError):
        _log.error("The database can't be used: %s", getattr(error, "orig", error))
        status, message = 503, "the database can't be used; the service's log has the cause"
    elif isinstance(error, OSError):
        _log.error("A file can't be used: %s", error)
        status, message = 503, "one of the service's files can't be used; its log has the cause"
    broken = request.app.state.service.watchlist_error if getattr(request.state, "who", None) else None
    return _error(request.scope["path"], status, message, headers, getattr(error, "ofrep_code", None), broken)


def _error(
    path: str,
    status: int,
    message: str,
    headers: Mapping[str, str],
    code: str | None = None,
    watchlist_error: str | None = None,
) -> Response:
    if errors.is_page(path):
        response = pages.error_page(status, message, watchlist_error)
        response.headers.update(headers)
        return response
    return errors.reply(path, status, message, headers, code)


def _problem(error: dict[str, Any]) -> str:
    if error["type"] == "json_invalid" or (error["loc"] == ("body",) and error["type"] != "value_error"):
        return "the body must be a JSON object, sent as application/json"
    text = "unknown key" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {text}"
