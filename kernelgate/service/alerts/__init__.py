"""Notices of what changed, and the alerts that carry them to people."""

from kernelgate.service.session import Session


def tick(session: Session) -> None:
    """Collect new notices, and deliver or retry what is queued."""
