"""The schedules as APScheduler's jobs. The jobs live in memory, and are rebuilt from the watchlist and the store."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from apscheduler.executors.debug import DebugExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from kernelgate.service.config import cron


@dataclass(frozen=True)
class ScheduleTrigger(BaseTrigger):  # type: ignore[misc]
    """Fires by a cron line, read by cronsim: APScheduler's own cron trigger gives weekdays another meaning.

    The first time is counted from the last run, and later ones from the present. So however many times were missed,
    they are made up for once.
    """

    every: str | None
    timezone: str
    last_run: datetime
    extra: datetime | None = None  # one more time: for a retry, or because what the schedule is about has changed

    @property
    def first(self) -> datetime | None:
        return min(filter(None, (self._after(self.last_run), self.extra)), default=None)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime | None:
        return self.first if previous_fire_time is None else self._after(max(previous_fire_time, now))

    def _after(self, moment: datetime) -> datetime | None:
        return next(cron.times(self.every, self.timezone, moment), None) if self.every else None


class Scheduler(BackgroundScheduler):  # type: ignore[misc]
    """Has a job for each schedule, which calls `fire`."""

    def __init__(self, fire: Callable[[], object]) -> None:
        # Firing only queues a run, so jobs are called one by one in the scheduler's own thread, however late they are.
        super().__init__(timezone=UTC, executors={"default": DebugExecutor()})
        self._fire = fire

    @property
    def is_alive(self) -> bool:
        return bool(self.running and self._thread and self._thread.is_alive())

    def set_jobs(self, triggers: Mapping[str, ScheduleTrigger]) -> None:
        """Adds, replaces and removes jobs to match. One that fired with no run to show for it is set to fire again."""
        jobs = {job.id: job for job in self.get_jobs()}
        for name, trigger in triggers.items():
            if (first := trigger.first) is None:
                continue
            job = jobs.pop(name, None)
            if job is None or (job.trigger, job.next_run_time) != (trigger, first):
                self.add_job(self._fire, trigger, id=name, name=name, misfire_grace_time=None, replace_existing=True)
        for job in jobs.values():
            with contextlib.suppress(JobLookupError):  # it has just fired for the last time
                job.remove()

    def stop(self) -> None:
        if self.running:
            self.remove_all_jobs()  # waits for a job in hand, whose removal would fail once the scheduler has stopped
            self.shutdown()
