"""The command that is left running."""

import contextlib
import gc
import os
import threading
import time
from typing import Annotated

import typer

from kernelgate.cli import terminal
from kernelgate.cli.options import FindLinks, Offline, Python, Watchlist
from kernelgate.cli.registry import command
from kernelgate.service.config import variables

_STACK_SECONDS = 5

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs KERNELGATE_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="NUMBER", help="0 picks a free one.")]


@command(order=170)
def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    python: Python = None,
    find_links: FindLinks = None,
    offline: Offline = False,
    watchlist: Watchlist = None,
) -> None:
    """Run the schedules, and serve the dashboard, the REST API and OFREP."""
    from kernelgate.service.web import server

    token = variables.token()
    os.environ.pop("KERNELGATE_TOKEN", None)  # the candidate releases that are tried would inherit it
    listener = server.listen(host, port, token)  # before the slow imports, so that a refusal comes at once

    from kernelgate.service.scheduler.service import Service
    from kernelgate.service.web import app
    from kernelgate.service.workspace import Options

    options = Options(python, (), find_links or (), offline)
    with listener, contextlib.closing(Service(watchlist, options)) as service:
        application = app.create_app(service, token)

        def ready() -> None:
            gc.freeze()  # what the imports made is never garbage, and searching it would hold up requests
            gc.set_threshold(20_000)  # so that each search is short
            service.start()
            threading.Thread(target=app.warm_up, args=(service,), daemon=True).start()
            # Requests queue meanwhile, so that a restart doesn't leave the first of them with no stack to answer for.
            deadline = time.monotonic() + _STACK_SECONDS
            while not service.own_stacks and time.monotonic() < deadline:
                time.sleep(0.02)
            terminal.line(f"Listening on {server.address_of(listener)}", stderr=True)

        server.serve(application, listener, ready)
