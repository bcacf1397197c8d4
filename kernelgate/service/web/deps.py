"""What routes ask FastAPI for."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from kernelgate.service.reports.queries.paging import DEFAULT_LIMIT, MAX_ID, MAX_LIMIT, Window
from kernelgate.service.scheduler.service import Service
from kernelgate.service.workspace import Workspace


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]


def _workspace(service: CurrentService) -> Iterator[Workspace]:
    with service.workspace() as workspace:
        yield workspace


async def _window(
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT, description="The most items to give.")] = DEFAULT_LIMIT,
    offset: Annotated[int, Query(ge=0, le=MAX_ID, description="How many items to pass over.")] = 0,
) -> Window:
    return Window(limit, offset)


# Closed before the reply is sent, so that a slow client holds no connection to the database.
CurrentWorkspace = Annotated[Workspace, Depends(_workspace, scope="function")]
CurrentWindow = Annotated[Window, Depends(_window)]
Id = Annotated[int, Path(ge=1, le=MAX_ID)]
