"""Runs and schedules, and the forms that start and cancel a run."""

from typing import Annotated

from fastapi import APIRouter, Form
from fastapi.responses import Response

from kernelgate.service.core.errors import Conflict
from kernelgate.service.pipeline.pins import ACTIONS
from kernelgate.service.reports.queries import runs, verdicts, workloads
from kernelgate.service.reports.queries.paging import Window
from kernelgate.service.scheduler.requests import RunRequest
from kernelgate.service.web.deps import Id
from kernelgate.service.web.pages.view import CurrentView, Offset, redirect
from kernelgate.service.web.pages.wording import url

router = APIRouter()

_RUNS, _LINES, _CHANGES = 20, 500, 200  # to a page
_DETAILED = 4  # verdicts whose reasons a run's page gives; each is read whole

Field = Annotated[str, Form()]


@router.get("/runs")
def all_runs(view: CurrentView, offset: Offset = 0) -> Response:
    page = runs.page(view.workspace.db, Window(_RUNS, offset))
    tried = runs.tried(view.workspace.db, [run.id for run in page.items])
    schedules = view.service.schedules(view.workspace)
    return view.render("runs.html", window=view.pager(page), tried=tried, schedules=schedules, actions=ACTIONS)


@router.get("/runs/{number}")
def run(view: CurrentView, number: Id, offset: Offset | None = None) -> Response:
    db = view.workspace.db
    found = runs.one(db, number)
    log = runs.logs(db, number, Window(_LINES, offset or 0))
    if offset is None and log.total > _LINES:
        log = runs.logs(db, number, Window(_LINES, log.total - _LINES))
    tried = runs.tried(db, [number])[number]
    listed = [*tried.regressed, *tried.others]
    return view.render(
        "run.html",
        run=found,
        is_active=found.status in runs.ACTIVE,
        window=view.pager(log),
        tried=tried,
        verdicts=listed,
        detailed=verdicts.whole(db, [one.id for one in listed[:_DETAILED]]),
        changes=runs.changes(db, number),
        tunings=workloads.of_run(db, number),
        most=_CHANGES,
    )


@router.post("/runs")
def start(view: CurrentView, request: Annotated[RunRequest, Form()]) -> Response:
    return redirect(url("runs", view.service.submit(view.workspace, request, view.who, "from the dashboard").id))


@router.post("/runs/{number}/cancel")
def cancel(view: CurrentView, number: Id, who: Field = "", why: Field = "") -> Response:
    try:
        view.service.cancel(view.workspace, number, view.actor(who), why)
    except Conflict:
        if runs.one(view.workspace.db, number).status != "cancelled":  # else it was a double click, or a colleague
            raise
    return redirect(url("runs", number))
