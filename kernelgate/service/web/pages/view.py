"""What every page has: its frame, its template, its stacks, its pager, and a page for when it fails."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

import jinja2
from fastapi import Depends, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse

import kernelgate
from kernelgate.service.pipeline.upgrades import verdict_text
from kernelgate.service.reports.queries import ops, paging, releases, runs, stacks, workload_index
from kernelgate.service.reports.queries.paging import MAX_ID, Page, Window
from kernelgate.service.reports.queries.releases import Listed
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import pinning
from kernelgate.service.store.memo import Memo
from kernelgate.service.store.schema import now
from kernelgate.service.web import safety
from kernelgate.service.web.deps import CurrentService
from kernelgate.service.web.pages import charts, schedule_words, stack_names, tables, wording
from kernelgate.service.web.pages.stack_names import Named
from kernelgate.service.workspace import Workspace

_HERE = Path(__file__).parent
_SECTIONS = ("Workloads", "Features", "Ops", "Releases", "Benchmarks", "Stacks", "Runs", "Events")
_FILTERS = """address as_typed badge breakable day duration gained micro minute of outcome percent quoted rate
    second size times together"""
_named: Memo[dict[str, Named]] = Memo()

Offset = Annotated[int, Query(ge=0, le=MAX_ID)]


class Pager(NamedTuple):
    items: list[Any]
    start: int
    end: int
    total: int
    previous: str | None
    next: str | None


@dataclass
class View:
    request: Request
    service: Service
    workspace: Workspace

    def __post_init__(self) -> None:
        # Read before all else, so that a page that says no run is active has the last run's results.
        self.active = runs.active(self.workspace.db)
        self.ended = runs.last_ended(self.workspace.db)

    @property
    def is_starting(self) -> bool:
        """Whether the service is about to queue its first check."""
        return self.service.leads and not (self.active or self.ended)

    @property
    def is_checking(self) -> bool:
        return self.is_starting or bool(self.active and self.active.command == "check")

    @functools.cached_property
    def last_check(self) -> runs.Run | None:
        """The last that has ended, however it did."""
        return runs.last(self.workspace.db, "check", runs.ENDED)

    @property
    def path(self) -> str:
        return str(self.request.scope["path"])

    @property
    def who(self) -> str:
        return str(self.request.state.who)

    @property
    def signed_in(self) -> bool:
        return safety.needs_token(self.request)

    @functools.cached_property
    def stacks(self) -> dict[str, Named]:
        """This machine's first, and candidates last."""
        db, own = self.workspace.db, self.service.own_stacks
        known = stacks.every(db, own)
        return _named.get(db, None, (known, bool(own)), lambda: stack_names.name_all(known, own))

    @functools.cached_property
    def releases(self) -> dict[str, list[Listed]]:
        return releases.listed(self.workspace)

    def stack(self, stack_id: str | None) -> Named | None:
        if stack_id:
            return self.stacks[stacks.known(self.workspace.db, stack_id)]
        with_gpu = (stack for stack in self.stacks.values() if stack.has_gpu and not stack.candidate)
        return next(with_gpu, None) or next(iter(self.stacks.values()), None)

    def actor(self, given: str) -> str:
        """Nobody who has signed in can give another name."""
        return self.who if self.signed_in else given

    def pager(self, page: Page[Any]) -> Pager:
        def at(offset: int) -> str:
            address = self.request.url.remove_query_params("evidence").include_query_params(offset=offset)
            return f"{quote(self.path)}?{address.query}"

        end = page.offset + len(page.items)
        previous = at(max(0, min(page.offset, page.total) - page.limit)) if page.offset else None
        return Pager(page.items, page.offset, end, page.total, previous, at(end) if end < page.total else None)

    def paged(self, found: Sequence[Any], limit: int, offset: int) -> Pager:
        return self.pager(paging.of_list(found, Window(limit, offset)))

    def render(self, template: str, **context: Any) -> HTMLResponse:
        return render(template, frame=self, **context)


def _view(request: Request, service: CurrentService) -> Iterator[View]:
    with service.workspace() as workspace:  # not `CurrentWorkspace`, which would take one more turn of a thread
        yield View(request, service, workspace)


CurrentView = Annotated[View, Depends(_view, scope="function")]


def render(template: str, code: int = 200, **context: Any) -> HTMLResponse:
    text = _environment().get_template(template).render(code=code, **context)
    return HTMLResponse(text.encode(errors="replace"), code)  # JSON from an upstream can hold half a surrogate pair


def redirect(address: str) -> RedirectResponse:
    return RedirectResponse(address, 303)


def error_page(code: int, message: str, watchlist_error: str | None = None) -> HTMLResponse:
    return render("error.html", code, message=message, watchlist_error=watchlist_error)


@functools.cache
def _static(name: str) -> str:
    return f"/static/{name}?v={hashlib.sha256((_HERE / 'static' / name).read_bytes()).hexdigest()[:8]}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(wording, name) for name in _FILTERS.split()}
    environment.filters |= {"json": functools.partial(json.dumps, ensure_ascii=False), "word": pinning.word}
    environment.filters["labelled"] = tables.labelled
    environment.tests["web"] = wording.is_web
    environment.globals |= {
        "colour": charts.colour,
        "command": ops.command_line,
        "look": wording.look,
        "now": now,
        "schedule_words": schedule_words,
        "sections": [("Home", "/"), *((name, f"/{name.lower()}") for name in _SECTIONS)],
        "static": _static,
        "url": wording.url,
        "verdict_text": verdict_text,
        "version": kernelgate.__version__,
        "when": wording.when,
        "workload_id": workload_index.id_of,
    }
    return environment
