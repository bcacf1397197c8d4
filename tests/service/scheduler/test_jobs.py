"""The schedules' jobs, on a real APScheduler."""

import queue
import time
from datetime import UTC, datetime, timedelta

import pytest
from apscheduler.schedulers import base
from serving import until

from kernelgate.service.scheduler.jobs import Scheduler, ScheduleTrigger
from kernelgate.service.store.schema import now

DAY = timedelta(days=1)


@pytest.fixture
def scheduler():
    fired = queue.Queue()
    scheduler = Scheduler(lambda: fired.put(now()))
    scheduler.fired = fired
    scheduler.start()
    yield scheduler
    scheduler.stop()


def times(scheduler):
    return {job.id: job.next_run_time for job in scheduler.get_jobs()}


@pytest.mark.parametrize(
    ("every", "zone", "expected"),
    [
        ("0 0 * * 0", "UTC", ["03-07 00:00", "03-14 00:00"]),  # Sundays
        ("0 0 * * 7", "UTC", ["03-07 00:00", "03-14 00:00"]),
        ("0 0 2 * 5", "UTC", ["03-02 00:00", "03-05 00:00"]),  # the 2nd, or a Friday
        ("30 2 28,29 * *", "Europe/Berlin", ["03-28 01:00", "03-29 00:30"]),  # the clocks skip the first
    ],
)
def test_a_trigger_means_what_cron_means(every, zone, expected):
    start = datetime(2027, 3, 1, 12, tzinfo=UTC)
    trigger = ScheduleTrigger(every, zone, start)
    first = trigger.get_next_fire_time(None, start)
    assert [f"{time:%m-%d %H:%M}" for time in (first, trigger.get_next_fire_time(first, first))] == expected


def test_a_job_fires_by_itself_when_its_time_comes(scheduler):
    soon = now() + timedelta(seconds=0.2)
    scheduler.set_jobs({"a": ScheduleTrigger(None, "UTC", now(), soon)})
    assert scheduler.fired.get(timeout=30) >= soon


def test_ten_years_of_missed_times_fire_once_and_again_only_if_nothing_ran(scheduler):
    missed = {"a": ScheduleTrigger("hourly", "UTC", now() - 3650 * DAY)}
    for count in (1, 2):
        scheduler.set_jobs(missed)
        until(lambda: times(scheduler)["a"] > now())
        assert scheduler.fired.qsize() == count


def test_jobs_follow_their_schedules(scheduler):
    last = datetime(2100, 1, 1, tzinfo=UTC)
    daily, yearly, on_a_change = (ScheduleTrigger(every, "UTC", last) for every in ("daily", "yearly", None))
    scheduler.set_jobs({"edited": yearly, "gone": daily, "stack": on_a_change})
    assert times(scheduler) == {"edited": last + 365 * DAY, "gone": last + DAY}
    scheduler.set_jobs({"edited": daily, "new": yearly})
    assert times(scheduler) == {"edited": last + DAY, "new": last + 365 * DAY}


def test_it_does_not_sleep_through_a_jump_forward(scheduler, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + 2 * DAY

    scheduler.set_jobs({"a": ScheduleTrigger(None, "UTC", now(), now() + DAY)})
    time.sleep(0.1)  # for it to fall asleep
    monkeypatch.setattr(base, "datetime", Later)
    assert scheduler.fired.empty()
    scheduler.wakeup()
    assert scheduler.fired.get(timeout=30)


def test_neither_the_commands_nor_a_runs_process_import_apscheduler(project):
    program = "import sys, kernelgate.cli.main, kernelgate.service.scheduler.run_process; print(*sys.modules)"
    imported = project.python(program).stdout.split()
    assert "kernelgate.service.pipeline.check" in imported and "apscheduler" not in imported
