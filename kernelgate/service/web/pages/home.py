"""The home page."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fastapi import APIRouter
from fastapi.responses import Response

from kernelgate.flags import graphs
from kernelgate.flags.file import FlagValue
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.reports.queries import notices, overview, probes, releases, runs, sources, workloads
from kernelgate.service.reports.queries.paging import Window
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.web.pages import home_upgrades
from kernelgate.service.web.pages.view import CurrentView

router = APIRouter()

_NEWS, _WORKLOADS = Window(limit=7), Window(limit=4)


@router.get("/")
def home(view: CurrentView, stack: str | None = None) -> Response:
    workspace, db, chosen = view.workspace, view.workspace.db, view.stack(stack)
    watched = sources.every(workspace)
    problems = list(overview.service_problems(db, view.service.watchlist_error, watched))
    about = {}
    if chosen:
        answers = probes.current(db).get(chosen.id, {})
        problems += overview.stack_problems(db, chosen, answers)
        store = FlagStore(db, chosen.id)
        ops = [op.name for op in store.catalogue().ops]
        about = {
            **home_upgrades.context(view, chosen, answers),
            "counts": Counter(answer.status for answer in answers.values()),
            "winners": _winners(store.values(), ops),
            "op_count": len(ops),
            "pins": store.pins(),
            "workloads": workloads.page(workspace, list(view.stacks.values()), _WORKLOADS, stack=chosen.id),
        }
    coming = [schedule for schedule in view.service.schedules(workspace) if schedule.next_run]
    return view.render(
        "home.html",
        stack=chosen,
        stacks=[one for one in view.stacks.values() if not one.candidate or one is chosen],
        sources=watched,
        problems=problems,
        notices=notices.page(db, _NEWS).items,
        releases=releases.page(workspace, _NEWS, channel="stable").items,
        last=runs.last(db, "check", ["done"]),
        next=min(coming, key=lambda schedule: schedule.next_run or 0, default=None),
        **about,
    )


def _winners(values: Mapping[str, FlagValue], ops: Sequence[str]) -> dict[str, list[str]]:
    """For each op that runs a variant, the winner of each such bucket: of its captured calls, if it has no other."""

    def winners(flag: Mapping[str, str]) -> list[str]:
        own = (one for name, one in flag.items() if not (graphs.is_entry(name) and graphs.bucket_of(name) in flag))
        return [one for one in own if one != BASELINE]

    found = {name: winners(value) for name, value in values.items() if name in ops and isinstance(value, dict)}
    return {name: won for name, won in found.items() if won}
