"""Notices: what changed, as the feed and the home page list it."""

from kernelgate.service.store.schema import NoticeRow

__all__ = ["NoticeRow"]
