"""The store, on SQLite and on PostgreSQL."""

import contextlib
import math
import os
import random
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from databases import VARIABLE, _either, created  # noqa: F401 (fixtures)
from serving import stored
from sqlalchemy import inspect, select
from staged import LARGE, OP, SMALL, STACK, Stack

from kernelgate.flags.record_file import MOST_CALLS, Entry
from kernelgate.service.config.watchlist import Source
from kernelgate.service.core.errors import BadInput, Unfinished
from kernelgate.service.pipeline import pins
from kernelgate.service.reports.queries import op_page, runs, verdicts
from kernelgate.service.store import database, locks, nodes, recorded_calls, releases, sources
from kernelgate.service.store.schema import AttemptRow, Base, RunRow, TimingRow
from kernelgate.service.upstream.sources.versions import Listing, Post, Sighting, group

ODD = "a NUL \0, half a pair \ud83d, a whole one 😀, NaN and \\u0000 as words, 100% of :these ?"
MENDED = ODD.replace("\0", "�").replace("\ud83d", "�")


@pytest.fixture(params=["sqlite", "postgres"])
def empty(request, home, monkeypatch):
    home.mkdir()
    with created() if request.param == "postgres" else contextlib.nullcontext("") as url:
        monkeypatch.setenv(VARIABLE, url)
        yield url


def tables(home):
    engine = database._engine(home)
    try:
        return inspect(engine).get_table_names()
    finally:
        engine.dispose()


def test_the_migrations_build_exactly_the_schema(empty, home):
    with database.connect(home) as db:
        assert compare_metadata(MigrationContext.configure(db.connection()), Base.metadata) == []


def test_a_migration_that_fails_leaves_nothing_half_made(empty, home):
    stored(home, "create table timings (x text)")
    with pytest.raises(Unfinished, match="already exists"), database.connect(home):
        pass
    assert tables(home) == ["timings"]


def test_processes_that_find_it_empty_together_all_go_on(empty, project):
    program = """if True:
        import sys, alembic.command
        from kernelgate.flags import paths
        from kernelgate.service.store import database
        print(flush=True)
        while not __import__("os").path.exists("go"):
            __import__("time").sleep(0.005)
        database.open_engine(paths.home())
    """
    homes = [project.folder / f"machine{n}" if empty else project.home for n in range(3)]
    started = [project.start(sys.executable, "-c", program, KERNELGATE_HOME=str(h), **{VARIABLE: empty}) for h in homes]
    for process in started:
        process.stdout.readline()
    project.write("go", "")
    assert [(process.communicate()[1], process.returncode) for process in started] == [("", 0)] * 3
    assert len(stored(project.home, "SELECT * FROM alembic_version")) == 1


def test_a_newer_database_is_refused_untouched(either, home):
    with database.connect(home):
        stored(home, "update alembic_version set version_num = '9999'")
        stored(home, "drop table rate_limits")

    def state():
        files = [path.read_bytes() for path in home.glob("*.db")]
        return files, tables(home), stored(home, "select * from alembic_version")

    before = state()
    with pytest.raises(Unfinished, match="newer kernelgate"), database.connect(home):
        pass
    assert state() == before


def test_a_file_that_is_not_a_database(home):
    home.mkdir()
    (home / "kernelgate.db").write_text("not a database, but long enough to be read as one")
    with pytest.raises(Unfinished, match=r"kernelgate\.db can't be used"), database.connect(home):
        pass


def test_the_database_url(home, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, f"sqlite:///{tmp_path}/other.db")
    with database.connect(home), contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as db:
        assert db.execute("select count(*) from runs").fetchall() == [(0,)]
    for url in ("me:hunter2 nonsense", "mysql://me:hunter2@127.0.0.1/db", "sqlite://me:hunter2", "password=hunter2"):
        monkeypatch.setenv(VARIABLE, url)
        with pytest.raises(BadInput, match=VARIABLE) as caught, database.connect(home):
            pass
        assert "hunter2" not in str(caught.value)


def test_any_text_can_be_stored_and_looked_for(either, home):
    with database.connect(home) as db:
        db.add(RunRow(command=ODD, python="", error=ODD))
        db.commit()
    with database.connect(home) as db:
        assert [run.error for run in runs.page(db, command=ODD).items] == [MENDED]
        assert runs.page(db, command="\0").total == 0


def test_any_json_can_be_stored_and_have_keys_picked_out_of_it(either, tmp_path):
    details = {ODD: [ODD], "nan": math.nan, "limits": [math.inf, -math.inf, 1e308, 0.0, 10**30], "flops": 10**12}
    with Stack.opened(tmp_path) as stack, stack.run.recorded("check"):
        db, run, about = stack.db, stack.run.id, {"status": "tried", "reason": ""}
        attempt = {"candidate": "a==1", "against": STACK, "ops": [], "wheel": ""}
        picked = {"answer": "wait", "regression": True, "complete": False, "changed": {}, "left_out": []}
        db.add(AttemptRow(run_id=run, details=details | picked, **about, **attempt))
        names = dict.fromkeys(("name", "version", "purpose", "variant", "rival", "case", "output"), "")
        db.add(TimingRow(stack_id=STACK, run_id=run, details=details, **about, **names))
        db.commit()
        assert [(v.regression, v.complete) for v in verdicts.page(db).items] == [(True, False)]
        assert op_page.work_of(db, [1]) == {1: {"flops": 1e12}}
        read = db.scalar(select(TimingRow.details))
    assert math.isnan(read["nan"]) and read["limits"] == details["limits"]
    assert read.get(ODD) == [ODD] or read[MENDED] == [MENDED]


def test_a_time_comes_back_as_the_same_moment(either, home):
    moment = datetime(2026, 3, 29, 2, 30, 0, 1, timezone(timedelta(hours=-7)))
    with database.connect(home) as db:
        db.add(RunRow(command="check", python="", started=moment))
        db.commit()
        assert db.scalars(select(RunRow.started).where(RunRow.started >= moment)).all() == [moment]


def test_an_upstreams_endless_names_stop_no_poll(either, home):
    endless = random.Random(0).randbytes(5000).hex()  # it mustn't compress
    posts = [Post(key=endless + end, title=end, text="", url=None, published=None) for end in "ab"]
    listing = Listing(group(Sighting(version, None) for version in ("1.0", f"1.1.{int(endless[:3000], 16)}")))
    with database.connect(home) as db:
        source = sources.add(db, "a", Source(kind="folder", path="wheels", package="a"))
        assert [len(sources.record_posts(db, source, posts)) for _ in range(2)] == [2, 0]
        assert [release.version for _, release in releases.record(db, source, listing, [])] == ["1.0"]
        db.commit()


def test_a_pin_survives_a_check_lapses_with_its_variant_and_can_be_rolled_back(either, tmp_path):
    with Stack.opened(tmp_path) as stack:
        stack.check()
        pins.Action(stack.run, STACK, OP, SMALL, "ops", "it is steadier").pin("slow")
        stack.check()
        assert stack.published() == {SMALL: "slow", LARGE: "fast"}
        pins.Action(stack.run, STACK, OP, None, "ops", "it wasn't").rollback()
        assert stack.published() == {SMALL: "fast", LARGE: "fast"}
        stack.check(winner=None, wrong="fast")
        assert stack.published() == {} and "failed its check" in stack.lapsed()[0]


def test_recorded_calls_are_summed_and_nodes_come_and_go(either, home):
    call = random.Random(0).randbytes(5000).hex()
    with database.connect(home) as db:
        for _ in range(2):
            recorded_calls.add(
                db, [Entry(op=OP, device="cpu", bucket=call, call=call, problem="", calls=MOST_CALLS // 2)]
            )
        assert [row.calls for row in recorded_calls.waiting(db, OP)] == [MOST_CALLS]
        for stacks in ("aab", "bbc"):
            nodes.record(db, "here", [nodes.Sighting(f"n{at}", stack, "", 1) for at, stack in enumerate(stacks)])
        assert nodes.stack_ids(db, "here") == ["b", "c"]


def test_holders_of_a_lock_take_turns(either, home):
    engine, inside = database.open_engine(home), threading.Lock()

    def alone(_):
        with locks.exclusive(engine, home, "run"):
            found = inside.acquire(blocking=False)
            with pytest.raises(locks.Taken), locks.at_once(engine, home, "run"):
                pass
            with locks.at_once(engine, home, "poll"):
                inside.release()
        return found

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(alone, range(20)))
    engine.dispose()


def test_a_lock_is_free_once_its_process_is_killed(either, project):
    program = """if True:
        from kernelgate.flags import paths
        from kernelgate.service.store import database, locks
        with locks.exclusive(database.open_engine(paths.home()), paths.home(), "run"):
            print(flush=True), __import__("time").sleep(600)
    """
    other, said = project.start(sys.executable, "-c", program, **{VARIABLE: os.environ.get(VARIABLE, "")}), []

    @contextlib.contextmanager
    def waiting(why):
        said.append(why)
        other.kill()
        yield

    try:
        other.stdout.readline()
        with database.connect(project.home) as db, locks.exclusive(db.get_bind(), project.home, "run", waiting):
            assert len(said) == 1 and said[0].startswith("Waiting for another run")
    finally:
        other.kill()
        other.communicate()
