"""What falls due and when; and then a service that acts on it, with real runs."""

import contextlib
import json
from datetime import timedelta

import pytest
from databases import _either  # noqa: F401 (a fixture)
from lab import BARE_TORCH
from serving import ended, let_pass, started, stored, until

from kernelgate.service.pipeline import source_health
from kernelgate.service.run import Run
from kernelgate.service.scheduler import quarterly, schedules
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import runs, sources
from kernelgate.service.store import schedules as stored_schedules
from kernelgate.service.store.schema import now
from kernelgate.service.workspace import open_workspace

WATCHLIST = """
sources:
  a: {kind: folder, package: a, path: wheels, every: yearly}
  b: {kind: folder, package: b, path: wheels, every: yearly}
  n: {kind: index, package: a, url: "http://127.0.0.1:1/nightly", every: yearly}
schedule: {nightly: off, stable: off, benchmark: off}
"""


class Clock:
    """Asks what is due, and answers for the run that would follow."""

    def __init__(self, path, home):
        self.path, self.home = path, home

    def edit(self, old, new):
        self.path.write_text(self.path.read_text().replace(old, new))

    def fire(self, failing=(), stack="one", **span):
        if span:
            let_pass(self.home, **span)
        with open_workspace(self.path) as workspace:
            if (run := schedules.queue_due(workspace, stack)) is None:
                return []
            assert schedules.queue_due(workspace, stack) is None
            served = stored_schedules.claimed_by(workspace.db, run.id)
            for row in served:
                stored_schedules.settle(row, "down" if row.name in failing else None)
            run.status = runs.DONE
            workspace.db.commit()
            return [row.name for row in served]

    def listed(self):
        with open_workspace(self.path) as workspace:
            return {schedule.name: schedule for schedule in schedules.listed(workspace, "one")}


@pytest.fixture
def clock(tmp_path, home):
    clock = Clock(tmp_path / "watchlist.yaml", home)
    clock.path.write_text(WATCHLIST)
    assert clock.fire() == ["source:a", "source:b", "source:n", "stack", "watchlist"]
    return clock


def test_all_that_was_missed_is_one_run(either, clock):
    clock.edit("{nightly: off, stable: off, benchmark: off}", "{}")
    assert clock.fire() == []
    assert clock.fire(days=400) == ["benchmark", "nightly", "source:a", "source:b", "source:n", "stable"]
    assert clock.fire() == []
    listed = clock.listed()
    assert [listed[name].cron for name in ("nightly", "stable", "benchmark")] == [
        "0 0 * * 0",
        "0 0 1 * *",
        "0 0 1 1,4,7,10 *",
    ]
    assert all(schedule.next_run > now() for schedule in listed.values() if schedule.cron)


@pytest.mark.parametrize(("name", "covered"), [("nightly", ["source:n"]), ("stable", ["source:a", "source:b"])])
def test_the_nightly_and_stable_jobs_each_take_their_own_sources(clock, name, covered):
    clock.edit(f"{name}: off", f"{name}: '* * * * *'")
    assert clock.fire(minutes=1) == sorted([name, *covered])
    assert clock.listed()["benchmark"].next_run is None


def test_a_failure_is_retried_alone_and_ever_more_slowly(clock):
    # Half a year away, since on New Year's Eve a yearly run would come before the retry.
    clock.edit("every: yearly", f'every: "0 0 1 {(now().month + 5) % 12 + 1} *"')
    clock.fire()
    assert clock.fire(["source:b"], days=400) == ["source:a", "source:b", "source:n"]
    for minutes in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 720, 720):
        failed = clock.listed()["source:b"]
        assert (failed.next_run - failed.last_failure, failed.last_error) == (timedelta(minutes=minutes), "down")
        assert clock.fire() == []
        assert "source:b" in clock.fire(["source:b"], minutes=minutes)
    assert "source:b" in clock.fire(days=1)
    assert clock.listed()["source:b"].last_error is None and clock.fire(minutes=2) == []


def test_a_change_sets_off_only_what_it_bears_on(either, clock):
    assert clock.fire(stack="two") == ["stack"]
    clock.edit("package: b", "package: c")
    assert clock.fire(stack="two") == ["source:b"]
    clock.edit("schedule:", "ops: [mine]\nschedule:")
    assert clock.fire(stack="two") == ["watchlist"]
    clock.edit("schedule:", "alerts: ['json://127.0.0.1:1']\nschedule:")
    assert clock.fire(stack="two") == []


def test_a_cancelled_run_waits_for_the_next_time(either, clock):
    let_pass(clock.home, days=400)
    with open_workspace(clock.path) as workspace:
        runs.cancel(workspace.db, schedules.queue_due(workspace, "one").id, "ops", "not now")
    assert clock.fire() == []
    assert "source:a" in clock.fire(days=400)


@pytest.mark.parametrize(("every", "stale"), [("0 3 * * *", True), ("0 3 1 1,7 *", False)])
def test_staleness_follows_a_cron_line(clock, every, stale):
    clock.edit("yearly", f"'{every}'")
    with open_workspace(clock.path) as workspace:
        sources.add(workspace.db, "a", workspace.source("a")).last_success = now() - timedelta(days=4 if stale else 100)
        assert source_health.of_sources(workspace)[0]["stale"] == stale


@pytest.fixture
def user(lab):
    for package in ("mine", "other"):
        lab.publish(package, "1.0")
    lab.publish("torch", "1.0", BARE_TORCH)
    lab.install("torch", "mine", "other")
    return lab


def flags(project):
    return {row["name"]: json.loads(row["value"]) for row in stored(project.home, "SELECT name, value FROM flags")}


def jobs(service):
    return {job.id: job.next_run_time for job in service._scheduler.get_jobs()}


def test_edits_and_upgrades_are_noticed_and_a_broken_edit_changes_nothing(user, monkeypatch):
    user.watch("features: {m.new: {symbol: mine.new}}")
    with started(user, monkeypatch) as service, started(user, monkeypatch) as standby:
        [first] = ended(user.home, 1)
        assert (first["trigger"], first["status"], flags(user)) == ("stack", "done", {"m.new": False})
        assert service.own_stacks == [row["id"] for row in stored(user.home, "SELECT id FROM stacks")]

        assert jobs(standby) == {}

        user.watch("features: {m.new: {symbl: mine.new}}")
        assert "line 2" in until(lambda: service.watchlist_error)
        user.publish("mine", "2.0", "new = 1")
        user.install("mine==2.0")
        assert [run["why"] for run in ended(user.home, 2)[1:]] == ["due: stack"]
        assert flags(user) == {"m.new": True}

        service.stop()
        user.watch("features: {m.new: {symbol: mine.new}, m.file: {symbol: mine.__file__}}")
        assert [run["why"] for run in ended(user.home, 3)[2:]] == ["due: watchlist"]
        assert standby.watchlist_error is None and flags(user)["m.file"]


@pytest.mark.slow
def test_a_workload_that_is_added_is_run_on_the_newest_release(user, monkeypatch):
    source = "sources: {mine: {kind: index, package: mine, min_age: 0}}\n"
    user.publish("mine", "2.0", "new = 1")
    user.watch(source)
    with started(user, monkeypatch):
        runs = len(ended(user.home, 1))
        user.watch(source + """workloads: {it: {run: "python -c 'import mine; exit(hasattr(mine, \\"new\\"))'"}}""")
        ended(user.home, runs + 1)
    verdicts = [json.loads(row["details"]) for row in stored(user.home, "SELECT details FROM attempts ORDER BY id")]
    assert [verdict["answer"] for verdict in verdicts] == ["unfinished", "wait"]


def test_a_source_that_is_down_is_retried_without_the_others(user, upstream, monkeypatch):
    user.watch(f"""
        sources:
          up: {{kind: index, package: mine, every: yearly}}
          down: {{kind: feed, url: "{upstream.url}/releases.atom", every: yearly}}
        schedule: {{nightly: off, stable: off, benchmark: off}}
    """)
    with started(user, monkeypatch) as service:
        ended(user.home, 1)
        with service.workspace() as workspace:
            assert [s.name for s in service.schedules(workspace) if s.last_error] == ["source:down"]
            listed = {s.name: s.next_run for s in service.schedules(workspace) if s.next_run}
        assert listed.keys() == {"source:up", "source:down"}
        until(lambda: jobs(service) == listed)
        upstream.feed("v1.0")
        asked = len(user.server.asked)
        let_pass(user.home, minutes=2)
        assert json.loads(ended(user.home, 2)[-1]["request"])["sources"] == ["down"]
        with service.workspace() as workspace:
            assert [s.name for s in service.schedules(workspace) if s.last_error] == []
        Clock(user.folder / "watchlist.yaml", user.home).edit("benchmark: off", "benchmark: '0 0 29 2 *'")
        until(lambda: (time := jobs(service).get("benchmark")) and (time.month, time.day) == (2, 29))
    assert len(user.server.asked) == asked


@pytest.mark.slow
def test_the_quarterly_job_tries_the_newest_stable_releases_together_and_reports(user, monkeypatch):
    for package in ("mine", "other", "shy", "young"):
        user.publish(package, "1.0")
        user.install(f"{package}==1.0")
        user.publish(package, "2.0", "new = 1")
    user.publish("mine", "3.0rc1")
    user.watch("""
        sources:
          mine: {kind: index, package: mine, every: yearly}
          other: {kind: index, package: other, every: yearly}
          shy: {kind: index, package: shy, every: yearly, try: false}
          young: {kind: index, package: young, every: yearly, min_age: 3d}
        features: {m.new: {symbol: mine.new}, o.new: {symbol: other.new}}
        schedule: {nightly: off, stable: off, benchmark: daily}
    """)
    user.run("poll")
    Clock(user.folder / "watchlist.yaml", user.home).fire()
    stored(user.home, "UPDATE schedules SET since = datetime(since, '-1 days') WHERE name = 'benchmark'")
    with started(user, monkeypatch):
        until(lambda: stored(user.home, "SELECT 1 FROM schedules WHERE name = 'benchmark' AND since IS NULL"))
    [row] = stored(user.home, "SELECT last_error FROM schedules WHERE name = 'benchmark'")
    assert row["last_error"] is None
    [tried] = stored(user.home, "SELECT * FROM attempts WHERE candidate LIKE '% %'")
    assert tried["candidate"] == "mine==2.0 other==2.0"
    assert [finding["subject"] for finding in json.loads(tried["details"])["gained"]] == ["m.new", "o.new"]
    html, markdown = sorted((user.home / "reports").iterdir())
    assert "`mine==2.0 other==2.0`: Upgrade: no regression in 2 features. It gains" in markdown.read_text()
    assert "<code>o.new</code>" in html.read_text()


def test_the_quarterly_table_gives_a_speedup_its_interval(project):
    case = {"stack": "s1", "op": "mine", "case": "small"}
    measured = [
        case | {"variant": "baseline", "microseconds": 30.0, "speedup": 1.0},
        case | {"variant": "fast", "microseconds": 20.0, "speedup": 1.5, "low": 1.42, "high": 1.57},
    ]
    with open_workspace(project.write("watchlist.yaml", "")) as workspace:
        quarterly._write(Run(workspace), now(), measured, [])
        [report] = workspace.home.glob("reports/*.md")
    assert "| baseline | 30.0 | 1.00× |" in report.read_text()
    assert "| fast | 20.0 | 1.50× (1.42 to 1.57) |" in report.read_text()


def test_a_fault_in_the_store_stops_no_later_run(user, monkeypatch, caplog):
    user.watch("")
    with contextlib.closing(Service(user.folder / "watchlist.yaml")):
        stored(user.home, "ALTER TABLE schedules RENAME TO elsewhere")
    with started(user, monkeypatch):
        until(lambda: "no such table: schedules" in caplog.text)
        stored(user.home, "ALTER TABLE elsewhere RENAME TO schedules")
        assert [run["status"] for run in ended(user.home, 1)] == ["done"]
