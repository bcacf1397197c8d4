"""Pins and rollbacks: first through the real loop and real lookups, then each rule on a store that is set by hand."""

import getpass
import threading

import pytest
from staged import LARGE, OP, SMALL, STACK, Stack

from kernelgate.cli.commands import flags as flag_commands
from kernelgate.flags import paths
from kernelgate.service.core.errors import BadInput, Conflict, NotFound
from kernelgate.service.core.records import StackInfo
from kernelgate.service.pipeline import pins
from kernelgate.service.reports import explain
from kernelgate.service.run import Run
from kernelgate.service.store.schema import FlipRow, RunRow
from kernelgate.service.workspace import open_workspace

OPS = """
    import torch

    import kernelgate

    @kernelgate.op(cases=[{"rows": 64}], inputs=lambda device, rows: (torch.randn(rows, 256, device=device),))
    def center(x):
        return torch.stack([row - row.mean() for row in x])

    center.variant("fast", requires=["has.mean"])(lambda x: x - x.mean(-1, keepdim=True))
    center.variant("slow")(lambda x: [center.baseline(x) for _ in range(3)][0])
"""
BUCKET = "x=cpu:float32[64x256]"


@pytest.mark.slow
def test_a_pin_survives_checks_until_an_edit_makes_its_variant_wrong(project):
    def chosen():
        return project.python("import mine, torch; print(mine.center.chosen(torch.ones(64, 256)))").stdout.strip()

    project.write("mine.py", OPS)
    project.write("watchlist.yaml", "features: {has.mean: {symbol: torch.mean}}\nops: [mine]")
    assert "run `kernelgate check`" in project.run("flags", "pin", "center", "slow", "--why", "x", code=2).stderr
    project.run("check")
    done = project.json("flags", "pin", "center", "slow", "--why", "fast changes the loss")
    assert (done["flag"], done["value"]) == ("mine.center", {BUCKET: "slow"})
    assert (done["pins"][0]["who"], done["pins"][0]["why"]) == (getpass.getuser(), "fast changes the loss")
    assert project.json("check")["flips"] == []
    assert chosen() == "slow"
    [entry] = project.json("explain", "center")
    assert (entry["value"], entry["by_evidence"]) == ({BUCKET: "slow"}, {BUCKET: "fast"})

    project.write("mine.py", OPS.replace("range(3)][0]", "range(3)][0] + 1"))
    project.run("check")
    assert chosen() == "fast"
    assert "doesn't apply: it failed its check (wrong on rows=64" in project.run("flags").stdout
    refused = project.run("flags", "rollback", "center", "--why", "x", code=2)
    assert "can't be held at slow" in refused.stderr


@pytest.fixture
def stack(tmp_path):
    with Stack.opened(tmp_path) as opened:
        opened.check()
        yield opened


def pin(stack, flag, value, bucket=None):
    return pins.Action(stack.run, STACK, flag, bucket, "tester", "to see").pin(value, only_this_stack=True)


def unpin(stack, flag, bucket=None):
    return pins.Action(stack.run, STACK, flag, bucket, "tester", "seen").unpin()


def rollback(stack, flag, flip=None):
    return pins.Action(stack.run, STACK, flag, None, "tester", "undo").rollback(flip)


def test_the_commands(stack, project):
    def flags(*args, **options):
        return project.run("flags", *args, "--stack", STACK, **options)

    first = project.json("flags", "history", "op", "--stack", STACK)[0]["id"]
    assert "pin by on call: too new" in flags("pin", "op", "slow", "--why", "too new", "--who", "on call").stdout
    flags("rollback", "op", "--before", str(first), "--bucket", LARGE, "--why", "still bad")
    assert stack.published() == {SMALL: "slow"}
    flags("unpin", "op", "--why", "mended")
    assert stack.published() == {SMALL: "fast", LARGE: "fast"}
    history = project.json("flags", "history", "op", "--bucket", LARGE, "--stack", STACK)
    assert [(flip["action"], flip["new"]) for flip in history] == [
        (None, "fast"),
        ("pin", "slow"),
        ("rollback", "baseline"),
        ("unpin", "fast"),
    ]
    assert "options go after" in flags("--python", "other", "pin", "op", "slow", "--why", "x", code=2).stderr


def test_a_fleet_with_several_stacks_and_no_gpu_is_asked_which(monkeypatch):
    found = [StackInfo(id=f"s1-{cpu}", description={"cpu": cpu}) for cpu in ("Xeon", "Epyc")]
    monkeypatch.setattr(explain, "own_stacks", lambda _: found)
    with pytest.raises(BadInput, match=r"choose s1-Xeon \(Xeon\) or s1-Epyc \(Epyc\) with --stack"):
        flag_commands._stack(None, None)


def test_a_pin_is_recorded_with_a_run_of_its_own(stack):
    [flip] = pin(stack, "op", "slow", SMALL)
    assert (flip.old, flip.new, flip.action, flip.who, flip.reason) == ("fast", "slow", "pin", "tester", "to see")
    run = stack.db.get(RunRow, flip.run_id)
    assert (run.command, run.status, run.who) == ("pin", "done", "tester") and run.finished
    assert stack.published() == {SMALL: "slow", LARGE: "fast"}


def test_trials_see_no_pins(stack):
    before = stack.flags.document()
    pin(stack, "op", "baseline")
    pin(stack, "tma", "off")
    assert stack.flags.document() == before
    assert (stack.published(), stack.published("tma")) == ({}, False)


def test_a_pin_for_all_replaces_the_others_and_a_later_one_for_a_bucket_beats_it(stack):
    pin(stack, "op", "slow", SMALL)
    pin(stack, "op", "baseline")
    assert stack.published() == {}
    pin(stack, "op", "slow", LARGE)
    assert stack.published() == {LARGE: "slow"}
    with pytest.raises(Conflict, match="pinned for all buckets"):
        unpin(stack, "op", SMALL)
    unpin(stack, "op", LARGE)
    assert stack.published() == {}


def test_a_variant_pinned_for_all_runs_only_where_it_was_checked(stack):
    pin(stack, "op", "narrow")
    assert stack.published() == {SMALL: "narrow", LARGE: "fast"}


@pytest.mark.parametrize(
    ("flag", "value", "bucket", "error", "words"),
    [
        ("op", "wrong", SMALL, Conflict, "failed its check"),  # it is wrong only in the other bucket
        ("op", "narrow", LARGE, Conflict, "hasn't been checked right in that bucket"),
        ("op", "future", None, Conflict, "it needs fp4"),
        ("fp4", True, None, Conflict, "its probe says emulated"),
        ("op", "fsat", None, BadInput, "did you mean 'fast'"),
        ("op", True, None, BadInput, "no variant 'on'"),
        ("op", "baseline", "smal", BadInput, "did you mean 'small'"),
        ("tma", "fast", None, BadInput, "on or off"),
        ("tma", False, SMALL, BadInput, "only an op has buckets"),
        ("tmaa", False, None, NotFound, "did you mean 'tma'"),
    ],
)
def test_what_cannot_be_pinned_changes_nothing(stack, flag, value, bucket, error, words):
    pin(stack, "op", "slow")
    before = stack.flags.in_force(), stack.db.query(FlipRow).count(), stack.db.query(RunRow).count()
    with pytest.raises(error, match=words):
        pin(stack, flag, value, bucket)
    assert (stack.flags.in_force(), stack.db.query(FlipRow).count(), stack.db.query(RunRow).count()) == before


def test_other_bad_requests(stack):
    with pytest.raises(NotFound, match="no stack"):
        pins.Action(stack.run, "../other", "tma", None, "tester", "x").pin(False)
    with pytest.raises(BadInput, match="say why"):
        pins.Action(stack.run, STACK, "tma", None, "tester", " \0").pin(False)
    with pytest.raises(Conflict, match="isn't pinned"):
        unpin(stack, "op")
    with pytest.raises(Conflict, match="never changed"):
        rollback(stack, "fp4")
    with pytest.raises(NotFound, match="no flip"):
        rollback(stack, "op", stack.flags.history("tma")[0].id)


def test_a_feature_pinned_off_takes_its_variants_with_it(stack):
    pin(stack, "op", "fast", SMALL)
    flips = pin(stack, "tma", False)
    assert [(flip.flag, flip.new) for flip in flips] == [("tma", False), (OP, "baseline"), (OP, "baseline")]
    assert (stack.published(), stack.lapsed()) == ({}, ["it needs tma"])
    unpin(stack, "tma")
    assert (stack.published(), stack.lapsed()) == ({SMALL: "fast", LARGE: "fast"}, [])


def test_a_pin_lapses_with_its_feature_and_comes_back_with_it(stack):
    pin(stack, "tma", True)
    pin(stack, "op", "fast")
    stack.check(tma="crashed", winner=None)
    assert (stack.published(), stack.published("tma"), len(stack.lapsed())) == ({}, False, 2)
    stack.check(winner=None)
    assert (stack.published(), stack.lapsed()) == ({SMALL: "fast", LARGE: "fast"}, [])


def test_a_pin_stands_while_evidence_is_gathered_anew_and_lapses_if_none_comes(stack):
    pin(stack, "op", "slow")
    stack.evidence.retire()
    stack.flags.publish(stack.workspace.home)
    assert stack.published() == {SMALL: "slow", LARGE: "slow"}
    with stack.run.recorded("check"):
        stack.decide(None)
    assert stack.published() == {} and "hasn't been checked" in stack.lapsed()[0]


def test_an_edit_suspends_a_pin_until_the_op_is_checked(stack):
    pin(stack, "op", "slow")
    stack.edit()
    stack.flags.publish(stack.workspace.home)
    assert "slow" not in stack.published().values() and "this version" in stack.lapsed()[0]
    with pytest.raises(Conflict, match="this version"):
        pin(stack, "op", "fast")
    stack.check()
    assert (stack.published(), stack.lapsed()) == ({SMALL: "slow", LARGE: "slow"}, [])


def test_a_rollback_undoes_the_whole_of_the_last_run_and_holds(stack):
    stack.check(winner="slow")
    stack.check(winner="slow")
    rollback(stack, "op")
    stack.check(winner="narrow")
    assert stack.published() == {SMALL: "fast", LARGE: "fast"}
    assert "not in force" in stack.flags.history(OP)[-1].reason
    rollback(stack, "op")  # the flips that the pin held back changed nothing, so this undoes the rollback
    assert stack.published() == {SMALL: "slow", LARGE: "slow"}
    rollback(stack, "op", stack.flags.history(OP)[0].id)
    assert stack.published() == {}
    with pytest.raises(Conflict, match="already"):
        rollback(stack, "op", stack.flags.history(OP)[0].id)


def test_a_rollback_cannot_bring_back_what_the_evidence_took_away(stack):
    stack.check(tma="wrong", winner=None)
    for flag in ("tma", "op"):
        with pytest.raises(Conflict, match="can't be held"):
            rollback(stack, flag)
    assert stack.flags.pins() == []


def test_a_slow_publisher_cannot_put_older_flags_over_a_pin(stack, monkeypatch):
    def pin_elsewhere():
        with open_workspace(stack.workspace.loaded.path) as workspace:
            pins.Action(Run(workspace), STACK, "op", None, "tester", "now").pin("baseline")

    other, write = threading.Thread(target=pin_elsewhere), paths.write_atomically

    def write_late(path, content):
        if other.ident is None:
            other.start()
            other.join(1)  # it gets ahead here, unless it is made to wait
        write(path, content)

    monkeypatch.setattr(paths, "write_atomically", write_late)
    with stack.run.recorded("check"):
        stack.decide("slow")
    other.join()
    assert stack.published() == {}
