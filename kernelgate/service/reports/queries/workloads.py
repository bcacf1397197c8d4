"""What each of the user's programs gains from kernelgate, and how it fares from release to release."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field
from sqlalchemy import orm

from kernelgate.flags.overrides import BASELINE
from kernelgate.protocol import LAYERS
from kernelgate.service.core.errors import NotFound, suggest
from kernelgate.service.reports.queries import flags, paging, workload_index
from kernelgate.service.reports.queries.paging import FIRST, Page, Window
from kernelgate.service.reports.queries.stacks import Stack
from kernelgate.service.reports.queries.workload_index import Brief, Comparison, Tuned
from kernelgate.service.workspace import Workspace


class Workload(BaseModel):
    id: str = Field(description="Its name, or `~` and a digest of a command that was typed.")
    name: str | None
    command: str = Field(description="The watchlist's, or else the last that was run.")
    declared: bool = Field(description="Whether the watchlist has it now.")
    stack: str | None = Field(description="By default the service's own, unless only another has results.")
    stacks: list[str] = Field(description="All that have results.")


class Gain(Brief):
    in_force: bool = Field(description="Whether it was faster, and the model's flag, with pins, has all that it kept.")


class WholeGain(Tuned):
    in_force: bool


class WorkloadSummary(Workload):
    tunings: list[Gain] = Field(description="One for each model, from the stack's last tuning that finished any.")
    problem: Brief | None = Field(description="The stack's very last tuning, if it is unfinished or timed no model.")
    comparison: Comparison | None = Field(description="The latest.")


class WorkloadDetail(Workload):
    tunings: list[WholeGain] = Field(description="As in the list, but whole.")
    problem: Tuned | None
    history: list[Brief] = Field(description="The same two for each stack with this device, oldest release first.")
    comparisons: list[Comparison] = Field(description="The latest with each candidate, newest first.")


class _Stored(NamedTuple):
    workload: Workload
    tunings: dict[str, list[Brief]]  # by stack, oldest first
    comparisons: list[Comparison]  # that have this workload's stack on either side, oldest first


def page(
    workspace: Workspace, known: Sequence[Stack], window: Window = FIRST, *, stack: str | None = None
) -> Page[WorkloadSummary]:
    """The declared ones, and then the others, the last run first. `known` is `stacks.every`."""
    found = paging.of_list(list(_stored(workspace, known, stack).values()), window)
    return paging.of_part([_summary(workspace.db, one) for one in found.items], found.total, window)


def one(
    workspace: Workspace, known: Sequence[Stack], workload: str, stack: str | None = None, model: str | None = None
) -> WorkloadDetail:
    """`model` is a flag to have among the tunings, though the program may no longer call that model."""
    db, every = workspace.db, _stored(workspace, known, stack)
    if workload not in every:
        raise NotFound(f"no workload is named {workload!r}; {suggest(workload, every)}")
    found = every[workload]
    tunings = found.tunings.get(found.workload.stack or "", [])
    models, problem = _latest(tunings)
    if model and all(one.model != model for one in models):
        earlier = {one.model: one for one in tunings if one.model}
        if model not in earlier:
            raise NotFound(f"it has no model with the flag {model!r} on this stack; {suggest(model, earlier)}")
        models.append(earlier[model])
    return WorkloadDetail(
        **dict(found.workload),
        tunings=[
            WholeGain(**dict(workload_index.tuning(db, one.id)), in_force=_is_in_force(db, one)) for one in models
        ],
        problem=workload_index.tuning(db, problem.id) if problem else None,
        history=list(_history(found, known)),
        comparisons=found.comparisons[::-1],
    )


def of_model(db: orm.Session, flag: str, stack: str) -> Brief | None:
    """The last tuning of the model with this flag, on this stack if it has any."""
    found = (one for tunings in workload_index.tunings(db).values() for one in tunings if one.model == flag)
    return max(found, key=lambda one: (one.stack == stack, one.id), default=None)


def of_run(db: orm.Session, run: int) -> list[Brief]:
    return [one for tunings in workload_index.tunings(db).values() for one in tunings if one.run == run]


def _stored(workspace: Workspace, known: Sequence[Stack], stack: str | None) -> dict[str, _Stored]:
    tunings, comparisons = workload_index.tunings(workspace.db), workload_index.comparisons(workspace.db)
    last: dict[str, Brief | Comparison] = {key: some[-1] for key, some in comparisons.items()}
    last |= {key: some[-1] for key, some in tunings.items() if key not in last or some[-1].at > last[key].at}
    declared = {
        workload_index.id_of(name, one.run): (name, one.run) for name, one in workspace.watchlist.workloads.items()
    }
    others = sorted(last.keys() - declared.keys(), key=lambda key: (last[key].at, key), reverse=True)
    found = {}
    for key, (name, command) in (declared | {key: (last[key].workload, last[key].command) for key in others}).items():
        by_stack, compared = defaultdict(list), comparisons.get(key, [])
        for one in tunings.get(key, ()):
            by_stack[one.stack].append(one)
        with_results = {*by_stack, *(one.stack for one in compared)}
        having = [one for one in known if one.id in with_results]
        chosen = stack or _default(having or known, by_stack)
        workload = Workload(
            id=key,
            name=name,
            command=command,
            declared=key in declared,
            stack=chosen,
            stacks=[one.id for one in having],
        )
        here = [one for one in compared if chosen in (one.stack, one.candidate_stack)]
        found[key] = _Stored(workload, dict(by_stack), here)
    return found


def _default(among: Sequence[Stack], tuned: Container[str]) -> str | None:
    def rank(one: Stack) -> tuple[bool, ...]:
        return one.own, not one.candidate, one.id in tuned, "gpu" in one.description

    return max(among, key=rank).id if among else None


def _summary(db: orm.Session, stored: _Stored) -> WorkloadSummary:
    models, problem = _latest(stored.tunings.get(stored.workload.stack or "", []))
    gains = [Gain(**dict(one), in_force=_is_in_force(db, one)) for one in models]
    comparison = next(reversed(stored.comparisons), None)
    return WorkloadSummary(**dict(stored.workload), tunings=gains, problem=problem, comparison=comparison)


def _history(stored: _Stored, known: Sequence[Stack]) -> Iterator[Brief]:
    hardware = [one.hardware for one in known if one.id == stored.workload.stack]
    alike = [one for one in known if one.id in stored.tunings and one.hardware in hardware]
    for stack in sorted(alike, key=lambda one: (_versions(one), bool(one.candidate), stored.tunings[one.id][0].id)):
        models, problem = _latest(stored.tunings[stack.id])
        yield from models
        if problem and problem not in models:
            yield problem


def _latest(tunings: Sequence[Brief]) -> tuple[list[Brief], Brief | None]:
    """Of one stack's. One that came to nothing doesn't hide the figures before it, whose flags are still on."""
    if not tunings:
        return [], None
    finished = [one for one in tunings if one.model and one.outcome != "unfinished"]
    models = [one for one in tunings if one.run == (finished or tunings)[-1].run and one.model]
    return models, None if tunings[-1] in finished[-1:] else tunings[-1]


def _is_in_force(db: orm.Session, tuning: Brief) -> bool:
    if tuning.outcome != "faster" or not tuning.model:
        return False
    flag = flags.state(db, tuning.stack, tuning.model, is_feature=False)
    is_off = any(pin.value == BASELINE and pin.bucket is None and not pin.lapsed for pin in flag.pins)
    choices = {LAYERS: "on"} | (flag.value if isinstance(flag.value, dict) else {})
    return not is_off and tuning.kept.items() <= choices.items()


def _versions(stack: Stack) -> list[Version]:
    try:
        return [Version(stack.description.get(name, "0")) for name in ("torch", "triton")]
    except InvalidVersion:
        return []
