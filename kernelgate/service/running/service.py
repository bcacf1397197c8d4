"""The service's own life: the timer, the queue's runner, and sessions for those who read and ask."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import select

from kernelgate.flags import paths
from kernelgate.service import interpreter
from kernelgate.service.errors import Conflict
from kernelgate.service.report import Progress
from kernelgate.service.running import requests, runner, runs, schedules
from kernelgate.service.running.changes import StackWatch, WatchlistWatch
from kernelgate.service.running.requests import RunRequest
from kernelgate.service.running.schedules import Schedule as Schedule
from kernelgate.service.session import Options, Session
from kernelgate.service.store import database
from kernelgate.service.store.schema import RunRow, now
from kernelgate.service.watchlist import Loaded

_log = logging.getLogger("kernelgate")
_TICK_SECONDS, _ALERT_SECONDS, _TIDY_SECONDS = 1, 3, 86400
_MOST_QUEUED = 100
_CATCHING_UP = timedelta(minutes=10)


class Service:
    """Of those on one state folder, one leads: it fires schedules, runs the queue and sends alerts. The rest serve
    requests, and one of them takes over when it ends.
    """

    def __init__(self, watchlist: Path | None = None, options: Options | None = None) -> None:
        self.home, self.options = paths.home(), options or Options()
        self._watchlist, self._stack = WatchlistWatch(watchlist), StackWatch()
        if self.options.python is not None:
            interpreter.choose(self.options.python, self.loaded)  # unlike the watchlist, it can't be mended later
        self._engine = database.open_engine(self.home)
        self._scratch = self.home / "scratch"
        self._scratch.mkdir(exist_ok=True)
        self._lead = FileLock(self.home / "serve.lock", timeout=0, thread_local=False)
        self._submitting, self._stopping, self._queued = threading.Lock(), threading.Event(), threading.Event()
        self._started = now()
        self._timer: Any = None
        self._runner: threading.Thread | None = None
        self._faults: dict[str, str] = {}

    @property
    def loaded(self) -> Loaded:
        """The last good watchlist."""
        return self._watchlist.loaded

    @property
    def watchlist_error(self) -> str | None:
        return self._watchlist.error

    @property
    def is_alive(self) -> bool:
        """Whether its threads are. A service that was never started has none that could die."""
        timer, runner = self._timer, self._runner
        return runner is None or bool(runner.is_alive() and timer.running and timer._thread.is_alive())

    @property
    def own_stacks(self) -> list[str]:
        """The ids of this machine's installed stacks, GPUs first. Empty until they have been looked at."""
        return self._stack.ids

    @own_stacks.setter
    def own_stacks(self, ids: list[str]) -> None:
        self._stack.ids = ids

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        with database.session_on(self._engine) as db:
            yield Session(self.home, db, self.loaded, self._scratch, self.options, Progress())

    def schedules(self, session: Session) -> list[Schedule]:
        return schedules.listed(session, self._stack.mark)

    def submit(self, session: Session, request: RunRequest, who: str, why: str) -> RunRow:
        """An identical request that is still queued is given back, and not doubled."""
        db, wanted = session.db, requests.checked(session, request).model_dump()
        with self._submitting:
            queued = db.scalars(select(RunRow).filter_by(status=runs.QUEUED, trigger="api")).all()
            if same := next((row for row in queued if row.request == wanted), None):
                return same
            if len(queued) >= _MOST_QUEUED:
                raise Conflict(f"{len(queued)} runs are queued already; wait for them, or cancel some")
            row = RunRow(command=request.command, python="", status=runs.QUEUED, trigger="api", request=wanted)
            row.who, row.why = who, why
            db.add(row)
            db.commit()
        self._queued.set()
        return row

    def cancel(self, session: Session, run_id: int, who: str, why: str) -> RunRow:
        return runs.cancel(session.db, run_id, who, why)

    def start(self) -> None:
        from apscheduler.schedulers.background import BackgroundScheduler

        if self._timer:
            return
        self._stopping.clear()
        logging.getLogger("apscheduler").setLevel(logging.ERROR)  # it would warn of each tick that a slow one covers
        self._timer = BackgroundScheduler(timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None})
        for chore, seconds in ((self._tick, _TICK_SECONDS), (self._alert, _ALERT_SECONDS), (self._tidy, _TIDY_SECONDS)):
            self._timer.add_job(self._guarded, "interval", args=[chore], seconds=seconds, next_run_time=now())
        self._guarded(self._try_to_lead)
        self._timer.start()
        self._runner = threading.Thread(target=self._work, name="runner", daemon=True)
        self._runner.start()

    def stop(self) -> None:
        """A run in hand is interrupted, and the next service to start resumes it."""
        if not (self._timer and self._runner):
            return
        self._stopping.set()
        self._queued.set()
        self._timer.shutdown()
        self._runner.join()
        self._timer = self._runner = None
        self._lead.release(force=True)

    def close(self) -> None:
        self.stop()
        self._engine.dispose()

    def _try_to_lead(self) -> None:
        with contextlib.suppress(Timeout):
            if not self._lead.is_locked:
                self._lead.acquire()

    def _tick(self) -> None:
        self._guarded(self._watchlist.look)
        self._try_to_lead()
        with self.session() as session:
            self._stack.look(session)
            if self._lead.is_locked and not self._stopping.is_set():
                runs.notice_deaths(session.db, self.home)
                if not self._stack.changing and schedules.queue_due(session, self._stack.mark):
                    self._queued.set()

    def _alert(self) -> None:
        from kernelgate.service import alerts

        if self._lead.is_locked:
            with self.session() as session:
                # After downtime, a source would be called stale just before it is read.
                if now() > self._started + _CATCHING_UP or not schedules.is_behind(session, self._started):
                    alerts.tick(session)

    def _tidy(self) -> None:
        if self._lead.is_locked:
            with self.session() as session:
                runs.forget_empty(session.db)

    def _work(self) -> None:
        while not self._stopping.is_set():
            self._queued.clear()
            if not (self._lead.is_locked and self._guarded(self._run_next)):
                self._queued.wait(_TICK_SECONDS)

    def _run_next(self) -> bool:
        with self.session() as session:
            return not self._must_stop() and runner.run_next(session, self._must_stop)

    def _must_stop(self) -> bool:
        """What a run finds while packages are being replaced would be held against the stack that it began on."""
        return self._stopping.is_set() or self._stack.changing

    def _guarded(self, chore: Callable[[], bool | None]) -> bool | None:
        """A fault stops nothing, and one that comes with every tick is logged once."""
        name = chore.__qualname__
        try:
            result = chore()
        except Exception as error:
            if self._faults.get(name) != repr(error):
                _log.exception("%s failed, and will be tried again", name)
            self._faults[name] = repr(error)
            return None
        self._faults.pop(name, None)
        return result
