"""A pin to `baseline` or `off` holds on every stack with one model of GPU or CPU, until it is lifted."""

import json
import warnings

import pytest
from databases import _either, _postgres  # noqa: F401 (fixtures)
from released.machine import example_machine
from released.observed import TORCH
from serving import stored
from sqlalchemy import select
from staged import LARGE, OP, SMALL, STACK, Stack, own_id

import kernelgate
from kernelgate.flags import active, file, lookup, paths
from kernelgate.flags.packages import Installed
from kernelgate.flags.stack import identify
from kernelgate.service.core.errors import Conflict
from kernelgate.service.pipeline import pins
from kernelgate.service.reports.alerts import of_flags
from kernelgate.service.reports.queries import flags
from kernelgate.service.store import database, export, thinning
from kernelgate.service.store.flags import Mirror
from kernelgate.service.store.schema import FlipRow, RunRow, StackRow, now

FAST = {SMALL: "fast", LARGE: "fast"}
OPS = """
    import torch, kernelgate

    @kernelgate.op(cases=[{}], inputs=lambda device: ())
    def work():
        return 100

    work.variant("fast")(lambda: 10)
"""
LOOK = """
    import warnings, kernelgate, mine
    from kernelgate.flags import lookup

    warnings.simplefilter("ignore")
    print(kernelgate.enabled("mine.work"), lookup.refused("t.old", None))
"""


def checked(stack, name, candidate=None, **description):
    other = Stack(stack.run, name, candidate)
    if description:
        other.db.get(StackRow, name).description = description
    other.check()
    return other


def pin(stack, flag, value, bucket=None, **how):
    return pins.Action(stack.run, stack.name, flag, bucket, "tester", "it hangs").pin(value, **how)


def unpin(stack, flag, bucket=None):
    return pins.Action(stack.run, stack.name, flag, bucket, "tester", "mended").unpin()


def looked_up():
    kernelgate.reload()
    return lookup.stacks_at("cpu")[0][0].found.entry["flags"]


@pytest.fixture
def stack(tmp_path):
    with Stack.opened(tmp_path) as opened:
        opened.check()
        yield opened


@pytest.fixture
def before_upgrade(stack, no_gpu):
    """Another stack with this machine's CPU. This process's own has never been checked."""
    return checked(stack, "old", cpu=identify(None, Installed()).description["cpu"])


@pytest.mark.slow
def test_it_holds_before_any_check_and_through_upgrades(tmp_path):
    def pin_command(*words, code=0):
        return machine.ask("flags", *words, "--why", "it hangs", code=code)

    with example_machine(tmp_path, TORCH) as machine:
        machine.write("mine.py", OPS)
        machine.watch("features: {t.old: {symbol: triton.old}}\nops: [mine]")
        assert pin_command("pin", "t.old", "off")["pins"][0]["model"] == "Example CPU (x86_64)"
        assert machine.in_venv(LOOK) == "False True\n"
        machine.ask("check", "--offline")
        assert machine.in_venv(LOOK) == "True True\n"

        pin_command("pin", "work", "baseline")
        machine.publish("helper", "1.0", "")
        assert not machine.ask("try", "helper==1.0")["regression"]
        [prepared] = (stack for stack in machine.ask("flags") if "+" in stack["stack"])
        assert prepared["flags"]["mine.work"] == {}
        machine.install("helper==1.0")
        assert machine.in_venv(LOOK) == "False True\n"

        machine.publish("triton", "2.0", "def old(): ...")
        machine.install("triton==2.0")
        assert machine.in_venv(LOOK) == "False True\n"
        pin_command("unpin", "t.old")
        assert machine.in_venv(LOOK) == "False False\n"
        machine.ask("check", "--offline")
        assert machine.in_venv(LOOK) == "False False\n"
        [entry] = machine.ask("explain", "work")
        assert (entry["value"], entry["by_evidence"], entry["pins"][0]["applies"]) == ({}, {"all": "fast"}, True)
        pin_command("unpin", "work")
        assert machine.in_venv(LOOK) == "True False\n"


def test_it_reaches_the_models_stacks_present_and_future_and_any_of_them_lifts_it(either, tmp_path):
    with Stack.opened(tmp_path) as stack:
        stack.check()
        candidate, foreign = checked(stack, "s2", "triton==9"), checked(stack, "s3", gpu="A100")
        assert {flip.stack_id for flip in pin(stack, "op", "baseline")} == {STACK}
        later = checked(stack, "s4")
        assert [one.published() for one in (stack, candidate, later, foreign)] == [{}, {}, {}, FAST]
        assert [flip.action for flip in candidate.flags.history(OP)] == [None, None, "pin", "pin"]
        assert "it was pinned to baseline" in later.flags.history(OP)[-1].reason
        assert flags.everywhere(stack.db, ["s4"])[OP] == {}
        assert [(row.stack, row.model) for row in flags.pins(stack.db, stack="s4").items] == [(STACK, "H200")]
        assert flags.pins(stack.db, stack="s3").items == []
        unpin(later, "op")
        assert [one.published() for one in (stack, candidate, later)] == [FAST] * 3
        assert file.parse(export.document(stack.db)).pins == {}


def test_a_narrowed_pin_a_variant_and_a_rollback_stay_with_their_stack(stack):
    other, overlay = checked(stack, "s2"), checked(stack, f"{STACK}+0123abcd", "helper==2")
    pin(stack, "op", "slow")
    assert (other.published(), overlay.published()) == (FAST, FAST)
    pin(stack, "op", "baseline", SMALL, only_this_stack=True)
    assert (other.published(), overlay.published()) == (FAST, {LARGE: "fast"})  # a package leaves the stack the same
    pins.Action(stack.run, STACK, "op", None, "tester", "undo").rollback(stack.flags.history(OP)[0].id)
    assert (stack.published(), other.published()) == ({}, FAST)
    assert not paths.pins_file(stack.workspace.home).exists()


def test_it_beats_a_variants_pin_and_says_so(stack, monkeypatch):
    other, said = checked(stack, "s2"), []
    monkeypatch.setattr(stack.run.progress, "say", said.append)
    pin(stack, "op", "baseline", SMALL)
    pin(other, "op", "slow")
    assert other.published() == {LARGE: "slow"}
    assert "at baseline in small on every stack with H200. It beats any other pin" in said[-1]
    with pytest.raises(Conflict, match="a safety pin holds it at baseline on every stack with H200"):
        pin(other, "op", "slow", SMALL)
    pin(stack, "op", "baseline")
    assert other.published() == {} and "a safety pin" in other.lapsed()[0]
    unpin(stack, "op")
    assert said[-1] == "The safety pin of mine.op is lifted on every stack with H200."
    assert (stack.published(), other.published(), other.lapsed()) == (FAST, {SMALL: "slow", LARGE: "slow"}, [])
    pin(stack, "tma", False)
    with pytest.raises(Conflict, match="a safety pin"):
        pin(other, "tma", True)


def test_a_rollback_lifts_it_only_by_undoing_the_action_that_made_it(stack):
    def rollback(flip=None, bucket=None):
        return pins.Action(stack.run, STACK, "op", bucket, "tester", "undo").rollback(flip)

    other = checked(stack, "s2")
    pin(stack, "op", "baseline")
    with pytest.raises(Conflict, match="a safety pin"):
        rollback(bucket=SMALL)
    assert (stack.published(), other.published()) == ({}, {})
    rollback()
    assert (stack.published(), other.published(), other.flags.pins()) == (FAST, FAST, [])

    unpin(stack, "op")
    stack.check(winner=None)
    pins.Action(other.run, "s2", "op", None, "another", "it is wrong").pin("baseline")
    with pytest.raises(Conflict, match="a safety pin"):
        rollback()


@pytest.mark.parametrize("read", ["own", "exported", "pulled elsewhere", "pulled here"])
def test_a_stack_that_was_never_checked_sees_it(before_upgrade, tmp_path, monkeypatch, read):
    home, without = before_upgrade.workspace.home, export.document(before_upgrade.db)
    pin(before_upgrade, "tma", False)
    shipped = export.document(before_upgrade.db, [STACK])
    if read == "exported":
        paths.write_atomically(tmp_path / "flags.json", shipped)
        monkeypatch.setenv("KERNELGATE_FLAGS", str(tmp_path / "flags.json"))
    elif read == "pulled elsewhere":
        paths.write_atomically(paths.pulled_file(tmp_path / "elsewhere"), shipped)
        monkeypatch.setenv("KERNELGATE_HOME", str(tmp_path / "elsewhere"))
    elif read == "pulled here":
        paths.write_atomically(paths.pulled_file(home), without)
    assert looked_up() == {"tma": False}
    assert active.why_off("tma", "cpu") == active.Off("tma is pinned off: it hangs")
    assert active.why_off("fp4", "cpu").unchecked


def test_a_damaged_pins_file_is_named_and_the_next_command_mends_it(before_upgrade, home):
    pin(before_upgrade, "tma", False)
    paths.pins_file(home).write_text(json.dumps({"format": 1, "stacks": {}, "pins": {"any": {"off": ["tma"]}}}))
    kernelgate.reload()
    with pytest.warns(UserWarning, match=r"pins\.json can't be used"):
        assert not kernelgate.enabled("tma")
    with database.connect(home):
        assert looked_up() == {"tma": False}


@pytest.mark.parametrize("lifting", [False, True])
def test_what_a_killed_command_committed_is_published_when_the_state_is_next_opened(stack, home, monkeypatch, lifting):
    def die(path, content):
        raise KeyboardInterrupt

    other = checked(stack, "s2")
    if lifting:
        pin(stack, "op", "baseline")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(paths, "write_atomically", die)
        unpin(stack, "op") if lifting else pin(stack, "op", "baseline")
    with database.connect(home):
        assert [stack.published(), other.published()] == [FAST if lifting else {}] * 2


def test_another_database_leaves_the_folders_pins_alone(before_upgrade, home, tmp_path, monkeypatch):
    pin(before_upgrade, "tma", False)
    monkeypatch.setenv("KERNELGATE_DATABASE_URL", f"sqlite:///{tmp_path}/other.db")
    with database.connect(home):
        assert looked_up() == {"tma": False}


def test_a_replica_follows_it(postgres, tmp_path):
    with Stack.opened(tmp_path) as stack:
        stack.check()
        checked(stack, "s2")
        mirror = Mirror(replica := tmp_path / "replica")
        for act, value, models in (
            (lambda: pin(stack, "op", "baseline"), {}, ["H200"]),
            (lambda: unpin(stack, "op"), FAST, []),
        ):
            act()
            mirror.refresh(stack.db)
            assert file.read(paths.flags_file(replica, "s2"))["s2"]["flags"][OP] == value
            assert list(file.parse(paths.pins_file(replica).read_bytes()).pins) == models


def test_it_is_one_alert_and_keeps_no_candidate_from_pruning(stack):
    checked(stack, "s2", "triton==9")
    run = stack.db.get(RunRow, pin(stack, "op", "baseline")[0].run_id)
    flips = stack.db.scalars(select(FlipRow).filter_by(run_id=run.id).order_by(FlipRow.id)).all()
    [notice] = of_flags.flipped(stack.db, run, flips)
    assert "tester pinned mine.op" in notice.title and "It holds on every stack with H200" in notice.text
    assert {stack_id for stack_id, *_ in thinning._in_use(stack.db, now())} == {STACK}


def test_under_an_exported_file_it_says_that_it_has_no_effect_here(stack, project):
    def run(*words):
        done = project.run("flags", *words, KERNELGATE_FLAGS="flags.json", COLUMNS="400")
        return " ".join(f"{done.stdout} {done.stderr}".split())

    run("export", "--output", "flags.json")
    said = run("pin", "op", "baseline", "--stack", STACK, "--why", "it hangs")
    assert "no effect here" in said and "KERNELGATE_FLAGS" in said and "applies" not in said
    run("export", "--output", "flags.json")
    assert "no effect here" not in run()


def test_a_feature_with_no_answer_is_told_from_one_that_is_off(stack, no_gpu):
    own = Stack(stack.run, own_id())
    own.check(tma="unknown", reason="no memory", winner=None)
    export.keep_reasons(own.db, own.workspace.home, own.name)
    assert looked_up() == {"fp4": False, OP: {}} and own.published("tma") is False
    assert active.why_off("tma", "cpu") == active.Off("tma is unknown: no memory")
    pin(own, "tma", False, only_this_stack=True)
    assert looked_up()["tma"] is False
    unpin(own, "tma")
    own.check(tma="wrong", winner=None)
    own.evidence.retire()
    own.flags.publish(own.workspace.home)
    with warnings.catch_warnings(action="error"):
        assert looked_up()["tma"] is False


def test_the_migration_widens_pins_and_not_rollbacks(either, tmp_path, home):
    with Stack.opened(tmp_path) as stack:
        stack.check()
        other = checked(stack, "s2")
        pins.Action(stack.run, STACK, "op", None, "tester", "it hangs").rollback()
        pin(stack, "op", "baseline", SMALL, only_this_stack=True)
        pins.Action(stack.run, STACK, "tma", None, "tester", "it hangs").rollback()
        pin(stack, "fp4", False, only_this_stack=True)
        pin(other, "op", "slow")
    for table, column in (("pins", "model"), ("flags", "earlier"), ("notices", "about"), ("deliveries", "reached")):
        stored(home, f"ALTER TABLE {table} DROP COLUMN {column}")
    for table in ("tuning_runs", "tunings"):
        stored(home, f"DROP TABLE {table}")
    stored(home, "UPDATE alembic_version SET version_num = '0006'")

    with database.connect(home):
        assert file.parse(paths.pins_file(home).read_bytes()).pins == {
            "H200": {"baseline": {OP: [SMALL]}, "off": {"fp4": "pinned off: it hangs"}}
        }
        assert file.read(paths.flags_file(home, "s2"))["s2"]["flags"] == {
            OP: {LARGE: "slow"},
            "tma": True,
            "fp4": False,
        }
