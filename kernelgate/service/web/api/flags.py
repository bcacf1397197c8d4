"""Routes that read flags, and those that pin, unpin and roll back."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, StrictBool, StrictInt

from kernelgate.service.core.errors import Conflict
from kernelgate.service.pipeline import pins
from kernelgate.service.reports.queries import flags, ops, stacks
from kernelgate.service.reports.queries.paging import MAX_ID, Page
from kernelgate.service.run import Run
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import export_cache
from kernelgate.service.store.schema import FlipRow
from kernelgate.service.web import etags
from kernelgate.service.web.api.inputs import RunFilter, Signed, StackFilter
from kernelgate.service.web.deps import CurrentService, CurrentWindow, CurrentWorkspace
from kernelgate.service.workspace import Workspace

router = APIRouter(tags=["flags"])

FullName = Annotated[str | None, Query(description="A flag's full name.")]


class FlagAction(Signed):
    stack: str | None = Field(default=None, description="It may be left out if the service has one stack of its own.")
    revision: str | None = Field(
        default=None, max_length=100, description="The flag's, as you read it. 409 if the flag has changed since."
    )


class PinAction(FlagAction):
    value: StrictBool | str = Field(description="True or false for a feature; a variant or `baseline` for an op.")
    bucket: str | None = Field(default=None, description="By default, all of an op's.")
    only_this_stack: StrictBool = Field(
        default=False, description="By default, `baseline` or false holds on every stack with this GPU or CPU model."
    )


class UnpinAction(FlagAction):
    bucket: str | None = Field(default=None, description="By default, all of the flag's pins go.")


class RollbackAction(FlagAction):
    flip: StrictInt | None = Field(
        default=None, ge=1, le=MAX_ID, description="Go back to before this flip. By default, before the last change."
    )
    bucket: str | None = Field(default=None, description="By default, all of an op's.")


class Change(BaseModel):
    flag: flags.Flag = Field(description="As it now stands.")
    flips: list[flags.Flip] = Field(description="What was recorded, with the changes to flags that depend on it.")


class FlagsFile(BaseModel):
    format: int
    stacks: dict[str, dict[str, Any]] = Field(description="By id: `description`, `flags`, `basis` and `reasons`.")
    pins: dict[str, dict[str, Any]] = Field(default={}, description="Safety pins, by model of GPU or CPU.")


@router.get("/export", response_model=FlagsFile, responses={304: {"description": "Unchanged"}})
def export_flags(
    request: Request,
    workspace: CurrentWorkspace,
    stack: Annotated[list[str] | None, Query(description="A stack's id. May be repeated. By default, all.")] = None,
) -> Response:
    """The bytes that `kernelgate flags export` writes. Send their ETag as If-None-Match to get 304."""
    found = export_cache.get(workspace.db, [stacks.known(workspace.db, one) for one in stack or ()])
    return etags.json_reply(request, found.content, found.etag)


@router.get("/flags")
def list_flags(
    service: CurrentService,
    workspace: CurrentWorkspace,
    window: CurrentWindow,
    stack: StackFilter,
    kind: flags.Kind | None = None,
) -> Page[flags.Flag]:
    """The flags in force on a stack, by name. With no stack, on each of the service's own."""
    asked = [stack] if stack else stacks.answering(workspace.db, service.own_stacks)
    return flags.page(workspace.db, asked, window, kind=kind)


@router.get("/flags/{flag}")
def get_flag(service: CurrentService, workspace: CurrentWorkspace, flag: str, stack: StackFilter) -> flags.Flag:
    return flags.one(workspace.db, _one_stack(service, workspace, stack), flag)


@router.get("/flags/{flag}/variants")
def get_variants(service: CurrentService, workspace: CurrentWorkspace, flag: str, stack: StackFilter) -> ops.Variants:
    """What the checks say of each of an op's variants, with a command that reproduces each rejection."""
    stack = _one_stack(service, workspace, stack)
    found = ops.state(workspace.db, stack, flag)
    return ops.Variants(stack=stack, flag=found.op.name, unchecked=found.op.unchecked, variants=ops.variants(found))


@router.get("/flips")
def list_flips(
    workspace: CurrentWorkspace, window: CurrentWindow, stack: StackFilter, flag: FullName = None, run: RunFilter = None
) -> Page[flags.Flip]:
    """The flags' history, newest first."""
    return flags.flips(workspace.db, window, stack=stack, flag=flag, run=run)


@router.get("/pins")
def list_pins(
    workspace: CurrentWorkspace, window: CurrentWindow, stack: StackFilter, flag: FullName = None
) -> Page[flags.Pin]:
    """Newest first."""
    return flags.pins(workspace.db, window, stack=stack, flag=flag)


@router.post("/flags/{flag}/pin")
def pin_flag(service: CurrentService, workspace: CurrentWorkspace, flag: str, body: PinAction) -> Change:
    """Hold a flag at a value, whatever later checks prefer. 409 if the evidence or a safety pin forbids it."""
    return _change(
        workspace, _action(service, workspace, flag, body).pin(body.value, only_this_stack=body.only_this_stack)
    )


@router.post("/flags/{flag}/unpin")
def unpin_flag(service: CurrentService, workspace: CurrentWorkspace, flag: str, body: UnpinAction) -> Change:
    """Give a flag back to the evidence. A safety pin is lifted from every stack that it holds on."""
    return _change(workspace, _action(service, workspace, flag, body).unpin())


@router.post("/flags/{flag}/rollback")
def roll_back_flag(service: CurrentService, workspace: CurrentWorkspace, flag: str, body: RollbackAction) -> Change:
    """Pin a flag to what it was before."""
    return _change(workspace, _action(service, workspace, flag, body).rollback(body.flip))


def _action(
    service: Service, workspace: Workspace, flag: str, body: PinAction | UnpinAction | RollbackAction
) -> pins.Action:
    stack = _one_stack(service, workspace, body.stack)
    return pins.Action(Run(workspace), stack, flag, body.bucket, body.who, body.why, revision=body.revision)


def _one_stack(service: Service, workspace: Workspace, named: str | None) -> str:
    if named is not None:
        return stacks.known(workspace.db, named)
    if len(own := stacks.answering(workspace.db, service.own_stacks)) != 1:
        raise Conflict(f"say which stack: this machine has {' and '.join(own) or 'none that has been seen yet'}")
    return own[0]


def _change(workspace: Workspace, recorded: Sequence[FlipRow]) -> Change:
    flips = [flags.Flip.model_validate(row) for row in recorded]
    return Change(flag=flags.flag(flags.after(workspace.db, recorded)), flips=flips)
