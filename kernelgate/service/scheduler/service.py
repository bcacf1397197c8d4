"""The running service: it starts and stops the scheduler and the background loops, and is what the web layer asks."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kernelgate.flags import paths
from kernelgate.service import scratch
from kernelgate.service.config import interpreter
from kernelgate.service.config.watchlist import Loaded
from kernelgate.service.reports.alerts import dispatch
from kernelgate.service.scheduler import requests, runner, schedules
from kernelgate.service.scheduler.background import Guarded, Loop
from kernelgate.service.scheduler.changes import StackWatch, WatchlistWatch
from kernelgate.service.scheduler.jobs import Scheduler
from kernelgate.service.scheduler.leadership import Leadership
from kernelgate.service.scheduler.requests import RunRequest
from kernelgate.service.scheduler.schedules import Schedule
from kernelgate.service.store import database, export, locks, run_queue, runs
from kernelgate.service.store.clock import ClockWatch
from kernelgate.service.store.flags import Mirror
from kernelgate.service.store.schema import RunRow
from kernelgate.service.workspace import Options, Workspace

_WATCH_SECONDS, _ALERT_SECONDS = 1, 3
_CATCH_UP_SECONDS = 600


class Service:
    """Of those on one database, one leads: it fires schedules, runs the queue and sends alerts. The rest serve
    requests, and one of them takes over when it ends.
    """

    def __init__(self, watchlist: Path | None = None, options: Options | None = None) -> None:
        self.home, self.options = paths.home(), options or Options()
        self._watchlist, self._stack, self._clock = WatchlistWatch(watchlist), StackWatch(), ClockWatch()
        if self.options.python is not None:
            interpreter.choose(self.options.python, self.loaded)  # unlike the watchlist, it can't be mended later
        with contextlib.ExitStack() as held:
            self._engine = database.open_engine(self.home)
            held.callback(self._engine.dispose)
            # Not in the state folder, which may be full or read-only, and must still be answered for.
            self._scratch = held.enter_context(scratch.folder())
            self._held = held.pop_all()
        self._leadership, self._mirror = Leadership(self._engine, self.home), Mirror(self.home)
        self._reload_watchlist, self._try_to_lead = Guarded(self._watchlist.look), Guarded(self._leadership.try_to_take)
        self._scheduler = Scheduler(Guarded(self._queue_due))
        self._stopping = threading.Event()
        self._loops: list[Loop] = []  # the runner's is the first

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
        loops = self._loops
        return not loops or (self._scheduler.is_alive and all(loop.is_alive() for loop in loops))

    @property
    def leads(self) -> bool:
        return self._leadership.held

    @property
    def own_stacks(self) -> list[str]:
        """The ids of this machine's installed stacks, GPUs first. Empty until they have been looked at."""
        return self._stack.ids

    @own_stacks.setter
    def own_stacks(self, ids: list[str]) -> None:
        self._stack.ids = ids

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Workspace]:
        with database.session_on(self._engine) as db:
            yield Workspace(self.home, db, self.loaded, self._scratch, self.options)

    def schedules(self, workspace: Workspace) -> list[Schedule]:
        return schedules.listed(workspace, self._stack.mark)

    def submit(self, workspace: Workspace, request: RunRequest, who: str, why: str) -> RunRow:
        """An identical request that is still queued is given back, and not doubled."""
        row = run_queue.submit(workspace.db, self.home, requests.checked(workspace, request).model_dump(), who, why)
        self._wake_runner()
        return row

    def cancel(self, workspace: Workspace, run_id: int, who: str, why: str) -> RunRow:
        return runs.cancel(workspace.db, run_id, who, why)

    def start(self) -> None:
        if self._loops:
            return
        self._stopping.clear()
        self._try_to_lead()
        self._scheduler.start(paused=True)
        pauses = {self._run_next: _WATCH_SECONDS, self._watch: _WATCH_SECONDS, self._send_alerts: _ALERT_SECONDS}
        if locks.is_shared(self._engine):
            pauses[self._mirror_flags] = _WATCH_SECONDS
        self._loops = [Loop(step, seconds, self._stopping) for step, seconds in pauses.items()]
        for loop in self._loops:
            loop.start()

    def stop(self) -> None:
        """A run in hand is interrupted, and the next service to start resumes it."""
        self._stopping.set()
        for loop in self._loops:
            loop.wake()
        for loop in self._loops:
            loop.join()
        self._loops = []
        self._scheduler.stop()
        dispatch.wait_for_senders()
        self._leadership.release()

    def close(self) -> None:
        self.stop()
        self._held.close()

    @property
    def _may_run(self) -> bool:
        # What a run finds while packages are being replaced would be held against the stack that it began on.
        return self.leads and not self._stopping.is_set() and not self._stack.changing

    def _watch(self) -> None:
        """Looks for changes to the watchlist, the leader, the stack and the clock, and keeps the jobs in step."""
        self._reload_watchlist()
        self._try_to_lead()
        with self.workspace() as workspace:
            self._stack.look(workspace)
            if self.leads and not self._stopping.is_set():
                self._clock.look(workspace.db)
                runs.notice_deaths(workspace.db, self.home)
            triggers = schedules.triggers(workspace, self._stack.mark) if self._may_run else None
        if triggers is None:
            self._scheduler.pause()
        else:
            self._scheduler.set_jobs(triggers)
            self._scheduler.resume()
            # APScheduler works out how long to sleep from the time of day, and would sleep through a jump.
            self._scheduler.wakeup()

    def _queue_due(self) -> None:
        with self.workspace() as workspace:
            if self._may_run and schedules.queue_due(workspace, self._stack.mark):
                self._wake_runner()

    def _wake_runner(self) -> None:
        if loops := self._loops:
            loops[0].wake()

    def _run_next(self) -> bool:
        lock = self._leadership.lock  # if it is lost and taken again, another replica may have led in between

        def must_stop() -> bool:
            return not (self._may_run and lock and lock.is_locked)

        with self.workspace() as workspace:
            return not must_stop() and runner.run_next(workspace, must_stop)

    def _send_alerts(self) -> None:
        if self.leads:
            with self.workspace() as workspace:
                # After downtime, a source would be called stale just before it is polled.
                waited = time.monotonic() - self._leadership.since_monotonic > _CATCH_UP_SECONDS
                dispatch.tick(workspace, collect=waited or not schedules.is_behind(workspace, self._leadership.since))

    def _mirror_flags(self) -> None:
        """Brings this replica's flags files up to date with the shared database."""
        if not self._leadership.outdated:
            with self.workspace() as workspace:
                for stack_id in self._mirror.refresh(workspace.db):
                    export.keep_reasons(workspace.db, self.home, stack_id)
