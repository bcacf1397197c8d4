"""The contest for captured calls, through the real loop and store, on a stack that answers from a script."""

import dataclasses

import pytest
from scripted import BUCKET, Stack, scripted_host

from kernelgate.cli import summary
from kernelgate.service.core.errors import Conflict
from kernelgate.service.pipeline import check, pins
from kernelgate.service.reports import explain
from kernelgate.service.reports.queries import op_page, ops
from kernelgate.service.store.flags import FlagStore
from kernelgate.trials import replays

OP, STACK, CAPTURED = "mine.op", "s1-1.0", f"{BUCKET} (captured)"
SLOW_HOST = {"baseline": (10, 10, 10), "deep": (5, 20, 5)}
LONG = {"baseline": (500, 500, 500)}
BOTH = SLOW_HOST | {"light": (8, 8, 8)}


@dataclasses.dataclass
class Timed(Stack):
    """`times` are each side's on the device, with the launch cost, and in a graph, where it may be a status."""

    times: dict = dataclasses.field(default_factory=dict)
    public: dict = dataclasses.field(default_factory=dict)  # the same, through the public function
    details: dict = dataclasses.field(default_factory=lambda: {"on_gpu": True})
    asked: list = dataclasses.field(default_factory=list)

    def answer(self, task, packages):
        self.ops = {OP: dict.fromkeys(self.times, 1.0)}
        if task["kind"] == "check":
            return {"status": "right", "bucket": BUCKET, "details": self.details}
        if task["kind"] != "time":
            return super().answer(task, packages)
        self.asked.append((task["purpose"], task["variant"], task["rival"]))
        a, b = self.times[task["rival"]], (self.times | (self.public if task["public"] else {}))[task["variant"]]

        def blocks(at):
            return [{"order": "ABBA", "microseconds": [a[at], b[at], b[at], a[at]]}] * 12

        if not task["captured"]:
            return {"details": {"blocks": blocks(0), "eager_blocks": blocks(1)}}
        if isinstance(a[2], str) or isinstance(b[2], str):
            return {"status": "declined" if isinstance(a[2], str) else b[2], "reason": "it waits for the GPU"}
        return {"details": {"blocks": blocks(2), "eager_blocks": blocks(2)}}


def checked(folder, stack):
    """The flag, and the stages that timed anything."""
    stages = []
    with scripted_host(folder, lambda _: stack) as host:
        host.run.progress.begin = lambda stage, _: stages.append(stage)
        check.check(host)
        summary.check(host.run.report)
        assert host.run.report.exit_code() == 0
        flag = FlagStore(host.workspace.db, STACK).values()[OP]
    return flag, [stage for stage in stages if stage.startswith(("Timing", "Rerunning"))]


@pytest.mark.parametrize(
    ("stack", "flag"),
    [
        (Timed(times=SLOW_HOST), {CAPTURED: "deep"}),
        (Timed(times=BOTH), {BUCKET: "light", CAPTURED: "deep"}),
        (Timed(times=BOTH | {"deep": (5, 20, 7.9)}), {BUCKET: "light"}),
        (Timed(times=SLOW_HOST | {"deep": (10.5, 11, 9)}), {CAPTURED: "deep"}),
        (Timed(times=SLOW_HOST | {"deep": (5, 20, 9.9)}), {}),
        (Timed(times=SLOW_HOST, public={"deep": (5, 20, 10)}), {}),
        (Timed(times=LONG | {"deep": (99, 480, 99)}, public={"deep": (99, 600, 99)}), {CAPTURED: "deep"}),
        (Timed(times=SLOW_HOST | {"deep": (5, 20, "unsupported")}), {}),
        (Timed(times=SLOW_HOST, public={"deep": (5, 20, "unsupported")}), {}),
        (Timed(times=SLOW_HOST | {"baseline": (10, 10, "unsupported")}), {}),
        (Timed(times=BOTH | {"light": (8, 8, "unsupported")}), {BUCKET: "light", CAPTURED: "deep"}),
        (Timed(times=SLOW_HOST | {"deep": (9, 9, "crashed")}), {BUCKET: "deep", CAPTURED: "baseline"}),
    ],
    ids=[
        "lost to the launch",
        "ahead of the eager winner",
        "level with the eager winner",
        "a near miss",
        "no gain in a graph",
        "taken back",
        "taken back eagerly",
        "it can't be captured",
        "nor after an eager warm-up",
        "the baseline can't be",
        "the eager winner can't be",
        "a crash in a graph bars no eager call",
    ],
)
def test_captured_calls_are_settled_in_one_more_process_and_for_good(tmp_path, stack, flag):
    found, stages = checked(tmp_path, stack)
    assert found == flag and len(stages) <= 6 - (not stack.public)
    assert checked(tmp_path, stack) == (flag, [])


@pytest.mark.parametrize(
    "stack",
    [
        Timed(times=SLOW_HOST, details={}),
        Timed(times=SLOW_HOST, details={"on_gpu": True, "torch_compile": True}),
        Timed(times=SLOW_HOST | {"light": (4, 8, 4)}),
        Timed(times=SLOW_HOST | {"deep": (12, 12, 5)}),
        Timed(times=LONG | {"deep": (505, 505, 400)}),
    ],
    ids=["a CPU", "it compiles", "the eager winner is as fast", "far behind", "a long call"],
)
def test_nothing_is_timed_in_a_graph_where_the_launch_cannot_matter(tmp_path, stack):
    checked(tmp_path, stack)
    assert {purpose for purpose, *_ in stack.asked} <= {"trial", "rerun"}


def test_only_the_best_two_enter_and_the_winner_has_three_processes_and_a_rerun(tmp_path):
    stack = Timed(times=SLOW_HOST | {"second": (6, 20, 4), "third": (7, 20, 1)})
    assert checked(tmp_path, stack)[0] == {CAPTURED: "second"}
    trials = [("graph_trial", name, "baseline") for name in ("deep", "second")]
    assert [task for task in stack.asked if "graph" in task[0]] == [*trials * 3, ("graph_rerun", "second", "baseline")]


@pytest.fixture
def host(tmp_path):
    checked(tmp_path, stack := Timed(times=BOTH))
    with scripted_host(tmp_path, lambda _: stack) as host:
        yield host


def value(host):
    return FlagStore(host.workspace.db, STACK).entry()["flags"][OP]


@pytest.mark.parametrize(
    ("pinned", "bucket", "flag"),
    [
        ("baseline", None, {}),
        ("baseline", BUCKET, {}),
        ("light", None, {BUCKET: "light"}),
        ("light", BUCKET, {BUCKET: "light"}),
        ("baseline", CAPTURED, {BUCKET: "light", CAPTURED: "baseline"}),
        ("light", CAPTURED, {BUCKET: "light"}),
    ],
)
def test_a_pin_holds_captured_calls_until_it_is_lifted(host, pinned, bucket, flag):
    flips = pins.Action(host.run, STACK, OP, bucket, "me", "testing").pin(pinned)
    assert value(host) == flag
    assert (CAPTURED, "deep", pinned) in [(flip.bucket, flip.old, flip.new) for flip in flips]
    pins.Action(host.run, STACK, OP, None, "me", "undone").rollback()
    assert value(host) == {BUCKET: "light", CAPTURED: "deep"}


def test_a_buckets_pin_replaces_that_of_its_captured_calls_and_a_safety_pin_beats_one(host):
    pins.Action(host.run, STACK, OP, CAPTURED, "me", "testing").pin("deep")
    pins.Action(host.run, STACK, OP, BUCKET, "me", "testing").pin("light")
    assert value(host) == {BUCKET: "light"}
    pins.Action(host.run, STACK, OP, BUCKET, "me", "testing").pin("baseline")
    with pytest.raises(Conflict, match="a safety pin holds it"):
        pins.Action(host.run, STACK, OP, CAPTURED, "me", "testing").pin("deep")
    with pytest.raises(Conflict, match="pinned for the whole bucket"):
        pins.Action(host.run, STACK, OP, CAPTURED, "me", "testing").unpin()
    pins.Action(host.run, STACK, OP, BUCKET, "me", "testing").unpin()
    assert value(host) == {BUCKET: "light", CAPTURED: "deep"}


def test_reports_count_a_bucket_once_and_keep_graph_timings_apart(capsys, host):
    closing = capsys.readouterr().out
    assert "1 bucket flipped" in closing and "1 bucket (captured)" in closing
    [entry] = explain.explain(host, OP)
    assert {row["bucket"]: row["choice"] for row in entry["buckets"]} == {BUCKET: "light", CAPTURED: "deep"}
    standing = op_page.standing(host.workspace.db, STACK, ops.state(host.workspace.db, STACK, OP))
    assert (standing.wins(), standing.wins("deep"), standing.bucket_count) == (1, 1, 1)
    assert standing.cases[0].speeds["deep"].eager_speedup == 0.5


@pytest.mark.parametrize(
    ("megabytes", "writes", "expected"),
    [(32, False, (4, 4)), (40, False, (3, 6)), (2, False, (32, 32)), (1, False, (1, 32)), (400, True, (2, 2))],
)
def test_a_graphs_operands_exceed_the_cache_where_they_can(megabytes, writes, expected):
    assert replays.plan(megabytes << 20, 50 << 20, writes) == expected
