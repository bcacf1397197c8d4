"""The list of workloads, and one workload."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response

from kernelgate.flags.overrides import BASELINE
from kernelgate.protocol import LAYERS
from kernelgate.service.reports.queries import runs, workloads
from kernelgate.service.reports.queries.paging import Window
from kernelgate.service.reports.queries.workload_index import Brief
from kernelgate.service.reports.queries.workloads import WholeGain, WorkloadDetail
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.web.pages import flags, module_names, workload_charts
from kernelgate.service.web.pages.view import CurrentView, Offset, View

router = APIRouter()

_WORKLOADS, _COMPARISONS = 25, 50  # to a page


@router.get("/workloads")
def all_workloads(view: CurrentView, offset: Offset = 0) -> Response:
    last = runs.last(view.workspace.db, "tune", (*runs.ACTIVE, *runs.ENDED))
    page = workloads.page(view.workspace, list(view.stacks.values()), Window(_WORKLOADS, offset))
    return view.render("workloads.html", window=view.pager(page), last=last)


@router.get("/workloads/{name}")
def workload(
    view: CurrentView, name: str, stack: str | None = None, model: str = "", done: str = "", offset: Offset = 0
) -> Response:
    last = runs.last(view.workspace.db, "tune", (*runs.ACTIVE, *runs.ENDED))
    asked = view.stack(stack) if stack else None
    found = workloads.one(view.workspace, list(view.stacks.values()), name, asked.id if asked else None, model)
    tuning = max(found.tunings, key=lambda one: one.model == model, default=None)
    points = _points(found, tuning)
    return view.render(
        "workload.html",
        workload=found,
        stack=view.stacks.get(found.stack or ""),
        stacks=[one for one in view.stacks.values() if one.id in (found.stack, *found.stacks)],
        last=last,
        tuning=tuning,
        points=points,
        charts=workload_charts.history(view.stacks, points, tuning),
        most=_COMPARISONS,
        offset=offset,
        **(_of_model(view, tuning, done) if tuning else {}),
    )


def _points(workload: WorkloadDetail, tuning: WholeGain | None) -> list[Brief]:
    """One for each stack: this model's, or else why it has none. A release may give the model another flag."""

    def fit(one: Brief) -> tuple[bool, ...]:
        return (one.model == tuning.model, one.label == tuning.label, not one.model) if tuning else (bool(one.model),)

    found: dict[str, Brief] = {}
    for one in workload.history:
        found[one.stack] = max(found.get(one.stack, one), one, key=fit)
    return [one for one in found.values() if not tuning or any(fit(one))]


def _of_model(view: View, tuning: WholeGain, done: str) -> Mapping[str, Any]:
    store = FlagStore(view.workspace.db, tuning.stack)
    timed = [one for one in tuning.tried if one.speedup and one.choice != LAYERS]
    return {
        "swapped": {op: [] for op in tuning.calls} | module_names.grouped(tuning.swapped),
        "skipped": module_names.grouped(tuning.skipped),
        "ops": {op.name: op for op in store.catalogue().ops},
        "pins": store.pins(),
        "flag": flags.panel(view.workspace.db, tuning.stack, tuning.model or "", done, is_feature=False),
        "options": list(dict.fromkeys([BASELINE, *(one.option for one in timed)])),
        "choices": list(dict.fromkeys(one.choice for one in timed)),
    }
