"""Notices of what changed, and the alerts that carry them to people."""

from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

if TYPE_CHECKING:
    from kernelgate.service.session import Session


def tick(session: "Session") -> None:
    """Collect new notices, queue their alerts, and start the deliveries that are due. It waits for none of them."""
    from kernelgate.service.alerts import notices, outbox  # a sender, and a reader of health, need neither

    try:
        with FileLock(session.home / "alerts.lock", timeout=0):
            urls = outbox.register(session)
            notices.collect(session)
            outbox.enqueue(session.db)
            outbox.dispatch(session, urls)
    except Timeout:  # another process is doing just this
        return
