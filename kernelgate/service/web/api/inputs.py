"""What requests may hold."""

from typing import Annotated, Any

from fastapi import Depends, Query
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, StringConstraints, field_validator

from kernelgate.service.reports.queries import stacks
from kernelgate.service.reports.queries.paging import MAX_ID
from kernelgate.service.web.deps import CurrentWorkspace


async def _stack(
    workspace: CurrentWorkspace, stack: Annotated[str | None, Query(description="A stack's id.")] = None
) -> str | None:
    return None if stack is None else await run_in_threadpool(stacks.known, workspace.db, stack)


StackFilter = Annotated[str | None, Depends(_stack)]
RunFilter = Annotated[int | None, Query(ge=1, le=MAX_ID, description="A run's id.")]


class Signed(BaseModel, extra="forbid"):
    """Every change says who asks for it, and why."""

    who: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    why: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]

    @field_validator("*", mode="before")
    @classmethod
    def _storable(cls, given: Any) -> Any:
        for text in given if isinstance(given, list) else [given]:
            if isinstance(text, str) and any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in text):
                raise ValueError("it holds a NUL or half a surrogate pair")
        return given
