"""A flag's pins and history, which a feature's page and an op's both show, and the forms that change them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Literal

from fastapi import APIRouter, Form
from fastapi.responses import Response
from pydantic import BaseModel, Field
from sqlalchemy import orm

from kernelgate.service.core.records import OpInfo
from kernelgate.service.pipeline import pins
from kernelgate.service.reports.queries import flags
from kernelgate.service.reports.queries.paging import MAX_ID
from kernelgate.service.run import Run
from kernelgate.service.store.flag_revisions import Changed
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import FlipRow
from kernelgate.service.web.pages.view import CurrentView, redirect, render
from kernelgate.service.web.pages.wording import url

router = APIRouter()


@dataclass
class Panel(flags.State):
    changes: Sequence[Sequence[FlipRow]]  # the flips of each run or action, newest first
    done: FlipRow | None  # of the action that the address names

    @property
    def done_stands(self) -> bool:
        """Whether that action is still the flag's last change."""
        last = next((flip for flips in self.changes for flip in flips if not flip.taken_back), None)
        return bool(last and self.done and last.run_id == self.done.run_id)

    @property
    def undoable(self) -> list[Sequence[FlipRow]]:
        return [flips for flips in self.changes if pins.net(flips)]


def panel(db: orm.Session, stack_id: str, name: str, done: str, *, is_feature: bool) -> Panel:
    """`done` is the run of an action. What is said of it comes from the store, as an address can be opened again."""
    state, history = flags.state(db, stack_id, name, is_feature=is_feature), FlagStore(db, stack_id).history(name)
    changes = [list(flips) for _, flips in groupby(history, lambda flip: flip.run_id)]
    acted = next((flip for flip in history if flip.action and str(flip.run_id) == done), None)
    return Panel(**vars(state), changes=changes[::-1], done=acted)


class Change(BaseModel):
    action: Literal["pin", "unpin", "rollback"]
    stack: str
    flag: str
    revision: str | None = None
    value: str = ""
    bucket: str = ""
    only_this_stack: bool = False
    flip: int | None = Field(default=None, ge=1, le=MAX_ID)
    who: str = ""
    why: str = ""


@router.post("/flags")
def change(view: CurrentView, form: Annotated[Change, Form()]) -> Response:
    subject = pins.subject(view.workspace.db, form.stack, form.flag)
    page = "ops" if isinstance(subject, OpInfo) else "features"
    try:
        done = _act(Run(view.workspace), form, view.actor(form.who))[0].run_id
    except Changed as changed:
        if changed.done_by is None:
            address = url(page, subject.name, stack=form.stack)
            return render("flag_changed.html", 409, message=str(changed), address=address)
        done = changed.done_by  # a double click, or a form that was sent again
    return redirect(url(page, subject.name, stack=form.stack, done=done))


def _act(run: Run, form: Change, who: str) -> list[FlipRow]:
    action = pins.Action(run, form.stack, form.flag, form.bucket or None, who, form.why, revision=form.revision)
    match form.action:
        case "pin":
            return action.pin(form.value, only_this_stack=form.only_this_stack)
        case "unpin":
            return action.unpin()
        case "rollback":
            return action.rollback(form.flip)
