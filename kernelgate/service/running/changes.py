"""Noticing that the watchlist or the installed stack has changed. Each look costs a few `stat` calls, as a rule."""

import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path

from kernelgate.service import survey, watchlist
from kernelgate.service.errors import BadInput, KernelgateError
from kernelgate.service.running import journal, schedules
from kernelgate.service.session import Session

_log = logging.getLogger("kernelgate")
_SURVEY_SECONDS = 900  # a new driver or GPU changes none of the environment's files
_BROKEN_SECONDS = 30  # the cure may lie in another file


class _Files:
    """A change counts once it has stood for two looks, since an editor or an installer may be halfway through."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self._paths = list(paths)
        self._taken = self._last = self._stamps()
        self._at = time.monotonic()

    def is_due(self, seconds: float) -> bool:
        before, self._last = self._last, self._stamps()
        return self._last == before and (self._last != self._taken or time.monotonic() - self._at > seconds)

    @property
    def changing(self) -> bool:
        return self._last != self._taken

    def _stamps(self) -> list[object]:
        return [_stamp(Path(path)) for path in self._paths]


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class WatchlistWatch:
    def __init__(self, given: Path | None) -> None:
        self.loaded = watchlist.find(given)
        self.error: str | None = None
        self._file = _Files([self.loaded.path])

    def look(self) -> None:
        if not self._file.is_due(_BROKEN_SECONDS if self.error else _SURVEY_SECONDS):
            return
        self._file = _Files([self.loaded.path])
        try:
            self.loaded, self.error = self.loaded._replace(watchlist=watchlist.load(self.loaded.path)), None
        except BadInput as error:
            before, self.error = self.error, journal.storable(str(error))
            if self.error != before:
                _log.warning("The last good watchlist stays in use: %s", self.error)


class StackWatch:
    def __init__(self) -> None:
        self.ids: list[str] = []
        self.mark = ""
        self._folders: list[str] = []
        self._files: _Files | None = None
        self._python: str | None = None
        self._broken = False

    @property
    def changing(self) -> bool:
        return bool(self._files and self._files.changing)

    def look(self, session: Session) -> None:
        due = not self._files or self._files.is_due(_BROKEN_SECONDS if self._broken else _SURVEY_SECONDS)
        if not due and session.watchlist.python == self._python:
            return
        self._python, self._files = session.watchlist.python, _Files(self._folders)
        try:
            environment = session.installed.environment
            folders = [*environment.folders, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
            if folders != self._folders:
                self._folders, self._files = folders, _Files(folders)
            self.ids = [stack.id for stack in survey.stacks(session, session.installed)]
            self.mark, self._broken = schedules.mark_of([self.ids, environment.packages]), False
        except KernelgateError:
            self.mark, self._broken = "broken", True  # the check that this sets off shows why
