"""What is forgotten after 90 days, and what never is."""

import os
import re
import time
from html import unescape

import pytest
from databases import _either  # noqa: F401 (a fixture)
from filled import client_of, service_on, stack_id
from lab import BARE_TORCH
from serving import let_pass, stored
from sqlalchemy import select
from staged import LARGE, OP, SMALL, STACK, Stack

from kernelgate.cli import views
from kernelgate.service.core.errors import Unfinished
from kernelgate.service.core.records import Comparison, Purpose, Result
from kernelgate.service.execution.local_host import LocalHost, environment_cache
from kernelgate.service.pipeline import pins, pruning
from kernelgate.service.pipeline.check import check
from kernelgate.service.reports import explain
from kernelgate.service.reports.queries import ops, stacks
from kernelgate.service.run import Run
from kernelgate.service.store import export, thinning
from kernelgate.service.store.flags import FlagStore
from kernelgate.service.store.schema import DeliveryRow, NoticeRow, TimingRow
from kernelgate.service.upstream import locate
from kernelgate.service.upstream.contents.cache import Entry
from kernelgate.service.workspace import Options, open_workspace

BLOCKS = [{"order": "ABBA", "microseconds": [2.0, 1.0, 1.0, 2.0]}] * 12
SAMPLES = {"blocks": BLOCKS, "eager_blocks": BLOCKS, "clocks": [], "flops": 5}


def gather(stack, label, purpose=Purpose.TRIAL, **check):
    """A check, with a timing and a crash that can be told by their reason."""
    with stack.run.recorded("check"):
        run, of = stack.run.id, Comparison(purpose, "fast", "baseline", SMALL)
        stack.evidence.add_timing(run, stack.op, of, Result(status="done", reason=label, details=SAMPLES))
        stack.evidence.add_check(run, stack.op, "wrong", SMALL, Result(status="crashed", reason=label, output="Trace"))
        stack.check(**check)


def whole(stack, days):
    """After so long and a pruning: the labels of the timings with samples, and of the crashes with output."""
    let_pass(stack.workspace.home, days=days)
    pruning.prune(stack.workspace)
    timings = stack.db.execute(select(TimingRow.reason, TimingRow.details)).all()
    assert all(details in (SAMPLES, {"flops": 5, "pruned": True}) for _, details in timings)
    crashes = stored(stack.workspace.home, "SELECT reason, output FROM checks WHERE status = 'crashed'")
    assert all(row["output"] in ("Trace", thinning.PRUNED) for row in crashes)
    sampled = {label for label, details in timings if details == SAMPLES}
    return sampled, {row["reason"] for row in crashes if row["output"] == "Trace"}


def test_only_old_bulk_that_no_flag_rests_on_goes(either, tmp_path):
    with Stack.opened(tmp_path) as stack:
        gather(stack, "old source")
        stack.edit()
        gather(stack, "retired")
        stack.evidence.retire()
        gather(stack, "in force")
        gather(stack, "bench", Purpose.BENCH)
        for name in ("candidate", "pinned"):
            gather(Stack(stack.run, name, candidate="triton==9"), name)
        pins.Action(stack.run, "pinned", OP, None, "ops", "before the upgrade").pin("slow")

        every = {"old source", "retired", "in force", "bench", "candidate", "pinned"}
        assert whole(stack, days=89) == (every, every)
        assert whole(stack, days=2) == ({"in force", "pinned"}, {"in force", "bench", "pinned"})
        gather(stack, "later")
        assert "later" in whole(stack, days=1)[0]


def test_a_flag_keeps_its_retired_evidence_until_a_check_has_finished_without_it(tmp_path):
    with Stack.opened(tmp_path) as stack:
        gather(stack, "first")
        with pytest.raises(KeyboardInterrupt), stack.run.recorded("check"):
            stack.evidence.retire()
            gather(stack, "cut short")
            raise KeyboardInterrupt
        assert whole(stack, days=100) == ({"first", "cut short"},) * 2


def test_a_rollback_reaches_as_far_and_only_logs_with_a_flip_stay(either, tmp_path):
    with Stack.opened(tmp_path) as stack:
        for winner in ("slow", "slow", "fast", "fast"):
            gather(stack, winner, winner=winner)
        let_pass(stack.workspace.home, days=100)
        with stack.run.recorded("poll"):
            pass
        whole(stack, days=1)
        logged = stored(stack.workspace.home, "SELECT DISTINCT run_id FROM logs ORDER BY 1")
        assert [row["run_id"] for row in logged] == [1, 3, 5]
        pins.Action(stack.run, STACK, OP, None, "ops", "it was better").rollback()
        assert stack.published() == {SMALL: "slow", LARGE: "slow"}


def test_decisions_explanations_pages_and_routes_are_as_before(either, home, capsys):
    def decided(workspace):
        db, found = workspace.db, []
        for stack in stacks.every(db):
            catalogue = FlagStore(db, stack.id).catalogue()
            found.append([state.decision for state in ops.states(db, stack.id, catalogue, catalogue.ops)])
        return found, export.document(db)

    def shown(client):
        found = {}
        for address in (*addresses, "/benchmarks", "/api/v1/benchmarks?limit=500"):
            reply = client.get(address)
            assert reply.status_code == 200, address
            found[address] = re.sub(r"\d+ \w+ ago|just now", "", reply.text)
        return found

    addresses = [f"/ops/kernelgate.matmul?stack={stack_id(number).replace('+', '%2B')}" for number in (0, 3)]
    with service_on(home, releases=0, samples=0) as service, client_of(service) as client:
        let_pass(home, days=100)
        with service.workspace() as workspace:
            before = decided(workspace), shown(client)
            pruning.prune(workspace)
        with service.workspace() as workspace:
            assert (decided(workspace), shown(client)) == before
            candidate = stacks.every(workspace.db)[-1]
            catalogue = FlagStore(workspace.db, candidate.id).catalogue()
            why = explain.on_stack(workspace, candidate, catalogue, "kernelgate.softmax")
        assert all(timing["details"]["pruned"] and timing["speedup"] > 1 for timing in why["timings"])
        views._op(why)
        assert "one_pass" in capsys.readouterr().out
        [last] = client.get("/api/v1/benchmarks?limit=1").json()["items"]
        assert client.get(f"/api/v1/benchmarks/{last['id']}").json()["details"]["pruned"]
        for link in {*re.findall(r'href="(/stacks/[^"#]*)', client.get("/stacks").text), "/runs/1", "/"}:
            assert client.get(unescape(link)).status_code == 200


def test_old_notices_and_alerts_go_but_for_the_newest_and_the_unsent(either, tmp_path):
    def left(days):
        let_pass(stack.workspace.home, days=days)
        pruning.prune(stack.workspace)
        notices = [int(title) for title in stack.db.scalars(select(NoticeRow.title).order_by(NoticeRow.id))]
        return notices, sorted(stack.db.scalars(select(DeliveryRow.status)))

    statuses = ["abandoned", "delivered", "dropped", "pending"]
    with Stack.opened(tmp_path) as stack:
        stack.db.add_all(
            NoticeRow(kind="flip", title=str(number), text="", to_send=number == 1) for number in range(55)
        )
        stack.db.add_all(DeliveryRow(destination="", title="", body="", severity="", status=one) for one in statuses)
        stack.db.commit()
        assert left(days=89) == ([*range(55)], statuses)
        assert left(days=2) == ([1, *range(5, 55)], ["pending"])


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize("offline", [False, True])
def test_files_go_by_their_last_use(home, tmp_path, monkeypatch, offline):
    monkeypatch.setattr(pruning, "CACHE_BYTES", 3500)
    (tmp_path / "watchlist.yaml").write_text("{}")
    entries = {days: Entry(locate.cache(home), "wheels", days) for days in (1, 80, 100, 200)}
    theirs = [home / "cache/contents/notes.txt", home / "candidates/alice/cv.txt", home / "backups/mine.db"]
    backups = [home / f"backups/kernelgate-schema-000{number}.db" for number in (4, 5)]
    for days, path in enumerate((*theirs, *backups)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
        age(path, 300 - days)
    with open_workspace(tmp_path / "watchlist.yaml", Options(offline=offline)) as workspace:
        for days, entry in entries.items():
            entry.write(bytes(1000))
            age(entry._path, days)
        built = {}
        for days in (80, 100):
            with environment_cache(workspace).take(days, "a==1", lambda _: None) as built[days]:
                age(built[days] / "kernelgate.json", days)
        pruning.prune(workspace)
    assert [days for days, entry in entries.items() if entry.read()] == [1, 80, 100][: 2 + offline]
    assert [days for days, folder in built.items() if folder.exists()] == [80, 100][: 1 + offline]
    assert [path.exists() for path in (*theirs, *backups)] == [True, True, True, False, True]


def test_a_check_ends_by_pruning_and_stops_at_a_newer_flags_file(home, lab, monkeypatch):
    lab.publish("torch", "2.9.0", BARE_TORCH)
    lab.install("torch==2.9.0")
    lab.write("mine.py", "def broken(device):\n    raise RuntimeError('a trace')")
    lab.watch("features: {a.broken: {run: 'mine:broken'}}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def outputs(again=False):
        with open_workspace(lab.folder / "watchlist.yaml", Options(offline=True)) as workspace:
            check(LocalHost(Run(workspace)), again=again)
        return [row["output"] == thinning.PRUNED for row in stored(home, "SELECT output FROM probes ORDER BY id")]

    assert outputs() == [False]
    stored(home, "UPDATE probes SET version = 'of an earlier source'")
    let_pass(home, days=100)
    assert outputs() == [True, False]

    [path] = (home / "flags").iterdir()
    path.write_text(newer := '{"format": 2}')
    with pytest.raises(Unfinished, match="from a newer kernelgate"):
        outputs(again=True)
    assert path.read_text() == newer and not stored(home, "SELECT * FROM probes WHERE retired")
