"""`check --again`: the old evidence and flags stand until the new is in."""

import contextlib
import itertools
import os
import sys
from dataclasses import dataclass

import pytest
from databases import _either  # noqa: F401 (a fixture)
from scripted import BUCKET, Stack, scripted_host

from kernelgate.service.pipeline import pins
from kernelgate.service.pipeline.check import check
from kernelgate.service.reports.queries import ops, probes
from kernelgate.service.store import export, runs
from kernelgate.service.store.flags import FlagStore

pytestmark = pytest.mark.usefixtures("either")

STACK = "s1-1.0"
FIRST = {"baseline": 100, "a": 50, "b": 70}


@dataclass
class Troubled(Stack):
    trouble: object = None  # given each task; what it returns is the answer

    def answer(self, task, packages):
        return (self.trouble and self.trouble(task)) or super().answer(task, packages)


def run(folder, costs=FIRST, trouble=None, **options):
    stack = Troubled({"tma": "supported", "fp4": "absent"}, {"op": costs}, {"a": ["tma"]}, trouble=trouble)
    with scripted_host(folder, lambda _: stack) as host, contextlib.suppress(KeyboardInterrupt):
        check(host, **options)
    return host.run


def seen(folder):
    """What the matrix, the op's page and lookups have."""
    with scripted_host(folder, None) as host:
        db = host.workspace.db
        statuses = {name: answer.status for name, answer in probes.current(db)[STACK].items()}
        return statuses, ops.state(db, STACK, "op").evidence, export.document(db)


def choice(folder):
    with scripted_host(folder, None) as host:
        return FlagStore(host.workspace.db, STACK).values()["op"].get(BUCKET)


def stop_at(step):
    steps = itertools.count()

    def trouble(task):
        if task["kind"] in ("probe", "check", "time") and next(steps) == step:
            raise KeyboardInterrupt

    return trouble


def test_stopped_at_any_task_it_changes_nothing_and_finished_it_replaces_all(tmp_path):
    run(tmp_path)
    before, swapped = seen(tmp_path), FIRST | {"a": 90, "b": 20}
    for step in itertools.count():
        if run(tmp_path, swapped, stop_at(step), again=True).report.flips:
            break
        assert seen(tmp_path) == before, step
    _, evidence, _ = seen(tmp_path)
    assert step > 8 and choice(tmp_path) == "b" and len(evidence.checks) == len(before[1].checks)
    assert {round(timing.pairing.microseconds) for timing in evidence.timings} == {90, 20}


def test_a_killed_check_leaves_the_old_evidence(tmp_path, project):
    run(tmp_path)
    before = seen(tmp_path)
    program = f"""if True:
        import os, pathlib, sys
        sys.path[:0] = {sys.path!r}
        from scripted import Stack, scripted_host
        from kernelgate.service.pipeline.check import check

        class Killed(Stack):
            def answer(self, task, packages):
                return os.kill(os.getpid(), 9) if task["kind"] == "time" else super().answer(task, packages)

        stack = Killed({{"tma": "supported", "fp4": "absent"}}, {{"op": {FIRST}}}, {{"a": ["tma"]}})
        with scripted_host(pathlib.Path(), lambda _: stack) as host:
            check(host, again=True)
    """
    project.python(program, code=-9, KERNELGATE_DATABASE_URL=os.environ.get("KERNELGATE_DATABASE_URL", ""))
    assert seen(tmp_path) == before


def test_a_failure_that_it_found_before_it_was_stopped_is_not_lost(tmp_path):
    run(tmp_path)
    run(tmp_path, FIRST | {"a": "wrong"}, stop_at(4), again=True)
    assert run(tmp_path).report.regressions and choice(tmp_path) == "b"
    run(tmp_path, again=True)
    assert choice(tmp_path) == "a"


@pytest.mark.parametrize("kind", ["probe", "check", "time"])
def test_what_cannot_be_gathered_anew_keeps_its_old_evidence(tmp_path, kind):
    run(tmp_path)
    before, busy = seen(tmp_path), {"status": "unknown", "reason": "the GPU is busy"}
    report = run(tmp_path, trouble=lambda task: task["kind"] == kind and busy, again=True).report
    statuses, _, exported = seen(tmp_path)
    assert (
        (statuses, exported) == (before[0], before[2]) and not report.flips and "the old stands" in str(report.skipped)
    )


def test_a_pin_that_is_made_meanwhile_is_judged_by_the_old_evidence(tmp_path):
    def pin(task):
        if task["kind"] == "check" and task["variant"] == "a":
            with scripted_host(tmp_path, None) as host:
                pins.Action(host.run, STACK, "op", None, "on call", "NaNs").pin("b")

    run(tmp_path)
    run(tmp_path, trouble=pin, again=True)
    assert choice(tmp_path) == "b"


def test_the_run_that_resumes_it_gathers_anew_too(tmp_path):
    first = run(tmp_path)
    with scripted_host(tmp_path, None) as host:
        db = host.workspace.db
        runs.move(db, first.id, runs.DONE, status=runs.RUNNING, request={"command": "check", "again": True})
        runs.end(db, first.id, runs.INTERRUPTED)
        assert runs.get(db, first.id + 1).request["again"]
