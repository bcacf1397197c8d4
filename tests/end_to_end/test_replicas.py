"""Replicas that share a PostgreSQL database and nothing else."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from databases import VARIABLE, Cable, _postgres, sql  # noqa: F401 (a fixture)
from helpers import Webhook
from lab import BARE_TORCH
from serving import ended, let_pass, serving, stored, until
from staged import OP, SMALL, STACK, Stack

from kernelgate.flags import file, paths
from kernelgate.service.pipeline import pins
from kernelgate.service.scheduler import definitions, schedules
from kernelgate.service.scheduler.service import Service
from kernelgate.service.store import advisory, database, locks, runs
from kernelgate.service.store import schedules as stored_schedules
from kernelgate.service.store.flags import Mirror
from kernelgate.service.workspace import open_workspace

SIGNED = {"who": "ops", "why": "a test"}
# While there is a file named hold, the probe says that it has begun, and waits.
PROBE = """
    import os, pathlib, time

    def held(device):
        if os.path.exists("hold"):
            pathlib.Path("began").write_text(str(os.getpid()))
        while os.path.exists("hold"):
            time.sleep(0.05)
        return True
"""


@pytest.fixture
def user(lab, postgres):
    lab.publish("torch", "1.0", BARE_TORCH)
    lab.install("torch")
    lab.publish("mine", "1.0")
    lab.write("mine.py", PROBE)
    lab.watch("""
        sources: {mine: {kind: index, package: mine, every: yearly, try: false}}
        features: {a.held: {run: 'mine:held'}}
        schedule: {nightly: off, stable: off, benchmark: off}
    """)
    return lab


@contextlib.contextmanager
def replica(user, name, url, **environment):
    home = user.folder / name
    with serving(user, KERNELGATE_HOME=str(home), **{VARIABLE: url}, **environment) as served:
        served.home = home
        yield served
        assert urlsplit(url).password not in served.output() and "Traceback" not in served.output(), served.output()


def leads(served):
    return "kernelgate_leader 1" in httpx.get(f"{served}/metrics", timeout=120).text


def post(served, path, **body):
    return httpx.post(f"{served}/api/v1/{path}", json=SIGNED | body, timeout=120).raise_for_status().json()


def flags(served):
    found = [file.read(path) for path in served.home.glob("flags/*.json")]
    return {name: value for stacks in found for entry in stacks.values() for name, value in entry["flags"].items()}


def stuck(user):
    """The worker's id, once the probe has begun."""
    began = user.folder / "began"
    worker = int(until(lambda: began.exists() and began.read_text()))
    began.unlink()
    return worker


def is_gone(process):
    return not Path(f"/proc/{process}").exists()


def outcomes(user, count):
    return [(run["status"], run["resumptions"]) for run in ended(user.home, count)]


def terminate_connections(url):
    mine = "datname = current_database() AND application_name = 'kernelgate'"
    assert sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {mine}")


def test_two_replicas_fire_each_schedule_once_and_one_takes_over_when_the_other_is_killed(user, postgres):
    with (
        Webhook() as hook,
        replica(user, "a", postgres, KERNELGATE_ALERTS=hook.url) as first,
        replica(user, "b", postgres, KERNELGATE_ALERTS=hook.url) as second,
    ):
        ended(user.home, 1)
        let_pass(user.home, days=400)
        found = ended(user.home, 2)
        assert [run["why"] for run in found] == ["due: source:mine, stack, watchlist", "due: source:mine"]
        assert (user.server.asked.count("mine"), leads(first), leads(second)) == (2, True, False)
        until(lambda: flags(first) == flags(second) == {"a.held": True} and list(second.home.glob("reasons/*.json")))

        until(lambda: stored(user.home, "SELECT 1 FROM destinations"))
        post(second, "flags/a.held/pin", value=False)
        until(lambda: flags(first) == {"a.held": False})
        until(lambda: sum("pinned" in json.dumps(sent) for sent in hook.posts))

        hold = user.write("hold", "")
        post(second, "runs", again=True)
        worker = stuck(user)
        with open_workspace(user.folder / "watchlist.yaml") as workspace:  # as a command on a third machine does
            runs.notice_deaths(workspace.db, workspace.home)
        assert stored(user.home, "SELECT status FROM runs ORDER BY id")[-1] == {"status": "running"}

        first.process.kill()
        stuck(user)
        until(lambda: is_gone(worker))
        hold.unlink()
        assert outcomes(user, 5) == [("done", 0)] * 3 + [("interrupted", 0), ("done", 1)]
        assert leads(second)

        polls = user.server.asked.count("mine")
        let_pass(user.home, days=400)
        later = "SELECT why FROM runs WHERE id > 5 AND status = 'done'"  # it prunes the old ones that left nothing
        assert until(lambda: stored(user.home, later)) == [{"why": "due: source:mine"}]
        assert user.server.asked.count("mine") == polls + 1
    assert sum("pinned" in json.dumps(sent) for sent in hook.posts) == 1


def test_a_leader_that_loses_its_connection_stops_its_run_and_it_is_resumed_once(user, postgres):
    hold = user.write("hold", "")
    with Cable(postgres) as cable, replica(user, "a", cable.url) as first, replica(user, "b", postgres) as second:
        worker = stuck(user)
        cable.state = "cut"
        next_worker = stuck(user)
        until(lambda: is_gone(worker) and "no longer leads" in first.output())
        assert httpx.get(f"{first}/healthz", timeout=120).status_code == 503

        cable.state = "whole"
        assert (leads(first), leads(second)) == (False, True)
        terminate_connections(postgres)  # as a restart of the server does
        stuck(user)
        until(lambda: is_gone(next_worker))
        hold.unlink()
        # A leader learns of its lost lock at its next heartbeat, and may have resumed the run in that second.
        assert outcomes(user, 3) in [[*(("interrupted", n) for n in range(last)), ("done", last)] for last in (2, 3)]
        assert leads(first) + leads(second) == 1
        until(lambda: flags(first) == flags(second) == {"a.held": True})
    assert len(stored(user.home, "SELECT * FROM probes")) == len(stored(user.home, "SELECT * FROM flips")) == 1
    assert stored(user.home, "SELECT name FROM schedules WHERE failures > 0 OR run_id IS NOT NULL") == []


def test_a_command_that_loses_its_connection_stops_and_says_so(user, postgres):
    user.write("hold", "")
    process = user.start(sys.executable, "-m", "kernelgate", "check", **{VARIABLE: postgres})
    try:
        worker = stuck(user)
        terminate_connections(postgres)
        said = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert process.returncode == 3 and "was lost" in said and "Traceback" not in said, said
    assert is_gone(worker)
    with open_workspace(user.folder / "watchlist.yaml") as workspace:
        runs.notice_deaths(workspace.db, workspace.home)
    assert outcomes(user, 1) == [("interrupted", 0)]


def test_a_check_on_a_second_machine_writes_its_file_from_the_shared_evidence(user, postgres):
    other = user.folder / "other"
    assert len(user.json("check", **{VARIABLE: postgres})["flips"]) == 1
    user.write("hold", "")  # the probe would never end now
    again = user.json("check", KERNELGATE_HOME=str(other), **{VARIABLE: postgres})
    assert (again["probes"], again["flips"]) == ([], [])
    [ours], [theirs] = (list(home.glob("flags/*")) for home in (user.home, other))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_holder_that_hears_nothing_lets_go_before_the_server_takes_its_lock_away(postgres, home, monkeypatch):
    with Cable(postgres) as cable, database.connect(home) as db:
        monkeypatch.setenv(VARIABLE, cable.url)
        with database.connect(home) as far:
            far.connection()  # so that only the lock's connection is silent
            for name, seconds in {"BEAT_SECONDS": 0.1, "ANSWER_SECONDS": 1, "LEASE_SECONDS": 5}.items():
                monkeypatch.setattr(advisory, name, seconds)
            lock = locks.take(far.get_bind(), home, "serve", (lost := threading.Event()).set)
            cable.state = "silent"
            with locks.exclusive(db.get_bind(), home, "serve"):
                assert lost.is_set() and not lock.is_locked


@pytest.mark.parametrize("first_time", [True, False])
def test_two_that_both_believe_they_lead_queue_one_run(user, postgres, monkeypatch, first_time):
    def fire(_=None):
        with open_workspace(user.folder / "watchlist.yaml") as workspace:
            return schedules.queue_due(workspace, "stack")

    if not first_time:
        fire()
        sql(postgres, "UPDATE schedules SET run_id = NULL")
        let_pass(user.home, days=400)
    before, both, read = len(stored(user.home, "SELECT * FROM runs")), threading.Barrier(2), stored_schedules.rows
    monkeypatch.setattr(stored_schedules, "rows", lambda db: (read(db), both.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        assert sum(run is not None for run in pool.map(fire, range(2))) == 1
    assert len(stored(user.home, "SELECT * FROM runs")) == before + 1


def test_a_replica_that_stalled_does_not_fire_what_another_has_since_run(user, postgres, monkeypatch):
    def run_what_is_due():
        with open_workspace(user.folder / "watchlist.yaml") as workspace:
            for row in stored_schedules.claimed_by(workspace.db, schedules.queue_due(workspace, "stack").id):
                stored_schedules.settle(row, None)
            workspace.db.commit()

    def stall(_):
        monkeypatch.setattr(definitions, "nightly_sources", lambda _: set())
        run_what_is_due()
        return set()

    run_what_is_due()
    let_pass(user.home, days=400)
    monkeypatch.setattr(definitions, "nightly_sources", stall)  # it comes between the reading and the claim
    with open_workspace(user.folder / "watchlist.yaml") as workspace:
        assert schedules.queue_due(workspace, "stack") is None
    assert len(stored(user.home, "SELECT * FROM runs")) == 2


def test_a_replica_with_another_stack_checks_it_once_on_taking_over(user, postgres):
    def fire(stack):
        with open_workspace(user.folder / "watchlist.yaml") as workspace:
            if run := schedules.queue_due(workspace, stack):
                for row in stored_schedules.claimed_by(workspace.db, run.id):
                    stored_schedules.settle(row, None)
                workspace.db.commit()
            return run and run.why

    assert [fire(stack) for stack in "aabbb"][1:] == [None, "due: stack", None, None]


def test_a_replica_steps_down_once_a_newer_release_has_migrated_the_database(user, postgres):
    with contextlib.closing(Service(user.folder / "watchlist.yaml")) as service:
        service._try_to_lead()
        assert service.leads
        sql(postgres, "UPDATE alembic_version SET version_num = '9999'")
        service._try_to_lead()
        assert not service.leads


def test_a_mirror_mends_its_files_and_leaves_alone_those_that_are_right(postgres, tmp_path):
    mirror, path = Mirror(tmp_path / "other"), paths.flags_file(tmp_path / "other", STACK)
    with Stack.opened(tmp_path) as stack:
        stack.check()
        for damage in (lambda: None, path.unlink, lambda: path.write_text("{")):
            damage()
            mirror.refresh(stack.db)
            assert path.read_bytes() == paths.flags_file(stack.workspace.home, STACK).read_bytes()
        written = path.stat()
        stack.check()
        mirror.refresh(stack.db)
        assert path.stat().st_ino == written.st_ino
        pins.Action(stack.run, STACK, OP, SMALL, "ops", "it is steadier").pin("slow")
        mirror.refresh(stack.db)
        assert file.read(path)[STACK]["flags"][OP][SMALL] == "slow"
