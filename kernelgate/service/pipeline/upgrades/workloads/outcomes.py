"""Whether a workload still works: its exit status, and each test's outcome. Nothing here runs anything."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kernelgate.service.core import markup, sequential
from kernelgate.service.core.report import Entry
from kernelgate.service.core.workload_runs import FAILING, Runs, WorkloadRun
from kernelgate.service.pipeline.upgrades.verdict import REGRESSIONS, Finding, Kind

MAX_TESTS_LISTED = 50  # of each kind
_PATIENCE = 12  # pairs, for what fails only now and then
_NAMED_VARIABLES = 40
_ABSENT = "absent"

# Each finding, or None for one that needs more runs.
Found = Iterator[Finding | None]


def compare(runs: Runs) -> Found:
    if stranger := next((run.stranger for run in runs.after if run.stranger), ""):
        why = f"it runs the Python in {stranger}, and not the candidate's; call python or pytest by name alone"
        yield Finding("unanswered", None, aspect="exit", reason=why)
    elif not any(run.worked for run in runs.before):
        yield _never_worked(runs)
    else:
        tests = list(_tests(runs))
        yield from _shortened(tests)
        if not any(finding and finding.kind in REGRESSIONS for finding in tests):
            yield _exit(runs)
            yield from _unreached(runs)


def state(run: WorkloadRun, finding: Finding) -> bool | None:
    """True if one run is as the candidate's were, False if it is as the installed stack's, and else None."""
    if run.stranger:
        return None
    if finding.test is None:
        return run.worked if finding.kind == "fixed" else not (run.worked and run.ending in ("exit 0", finding.before))
    if (outcome := run.tests.get(finding.test, _ABSENT)) == _ABSENT and (run.stopped or not run.worked):
        return None
    if finding.kind == "lost":
        return outcome != "passed"
    return (outcome in FAILING) == (finding.kind == "broken")


def tests_compared(runs: Runs) -> int:
    ran = [
        {t for run in side for t, outcome in run.tests.items() if outcome in ("passed", *FAILING)}
        for side in (runs.before, runs.after)
    ]
    return len(ran[0] & ran[1])


def _never_worked(runs: Runs) -> Finding | None:
    before, after = runs.pairs[-1]
    if any(run.worked for run in runs.after):
        if len(runs.pairs) < runs.least:
            return None
        if all(run.worked for run in runs.after):
            return Finding("fixed", None, aspect="exit", before=before.ending, after=after.ending, output=before.output)
    elif len(runs.pairs) < runs.least - 1 and before.code is not None:
        return None  # it may be bad luck
    if before.code is None:
        why = "it ran out of time on the installed stack; raise its `seconds`, or limits.workload_seconds"
    else:
        what = "no test passes on either stack" if before.code == 0 else "it fails on both stacks"
        why = f"{what}: {_cause(before)}{_withheld(before)}"
    about: Entry = {"before": before.ending, "after": after.ending, "output": before.output}
    return Finding("unanswered", None, aspect="exit", reason=why, withheld=before.withheld, **about)


def _withheld(run: WorkloadRun) -> str:
    if not (names := sorted(run.withheld, key=lambda name: name not in run.output)):
        return ""
    listed = markup.some(names, _NAMED_VARIABLES)
    return f"; it didn't get {listed}: name any that it needs in the watchlist's pass_env"


def _cause(run: WorkloadRun) -> str:
    reasons = Counter(reason for reason, _ in run.reports.values())
    return reasons.most_common(1)[0][0] if reasons else _telling_line(run) or run.ending


def _telling_line(run: WorkloadRun) -> str:
    """The last that names an error, or else the very last."""
    lines = run.output.strip().splitlines()
    errors = [line for line in lines if re.search(r"(error|exception)\w*:", line, re.IGNORECASE)]
    return "".join((errors or lines)[-1:]).strip()[:300]


def _exit(runs: Runs) -> Finding | None:
    usual = Counter(run.ending for run in runs.before)
    failed = [run for run in runs.after if not run.worked or (run.code != 0 and run.ending not in usual)]
    failed = failed if all(run.worked for run in runs.before) else []
    shown, before = (failed or runs.after)[-1], usual.most_common(1)[0][0]
    finding = Finding("same", None, aspect="exit", before=before, after=shown.ending)
    if failed:
        finding.reason = (
            f"it ran out of time, after {shown.seconds:.0f} s" if shown.code is None else _telling_line(shown)
        )
        finding.output = shown.output
        return _blamed(finding, "broken", len(failed), runs)
    if not any(run.worked for run in runs.after):
        if len(runs.pairs) < runs.least:
            return None
        finding.kind, finding.output = "unanswered", shown.output
        finding.reason = f"it never worked on the candidate, and not always on the installed stack: {_cause(shown)}"
    elif len(usual) > 1:
        finding.reason = "it varies on the installed stack"
    elif shown.pytest:
        counts = Counter(runs.before[-1].tests.values())
        finding.reason = "on the installed stack: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common())
    return finding


def _blamed(finding: Finding, kind: Kind, failures: int, runs: Runs) -> Finding | None:
    """For what never happened on the installed stack."""
    pairs = len(runs.pairs)
    to_blame = sequential.fails_anew(failures, pairs, least=runs.least)
    if to_blame is None and not runs.last and pairs < _PATIENCE:
        return None
    finding.kind = "unanswered" if to_blame is None else kind if to_blame else "same"
    if failures < pairs:
        finding.reason = f"in {failures} of {pairs} runs, and in none on the installed stack: {finding.reason}"
    return finding


def _tests(runs: Runs) -> Found:
    """A test that has ever failed on the installed stack can only be fixed."""
    names = dict.fromkeys(test for pair in runs.pairs for run in pair for test in run.tests)
    known = {test for run in runs.before for test in run.tests}
    # A test's parameters may hold a version or an address, so that it has another id on each stack.
    renamed = {_function(test) for test in names if test not in known}
    failing = {_function(test) for run in runs.before for test, outcome in run.tests.items() if outcome in FAILING}
    old_is_whole = not any(run.stopped for run in runs.before)
    new_is_whole = all(run.worked and not run.stopped for run in runs.after)
    for test in names:
        old, new = ([run.tests.get(test, _ABSENT) for run in side] for side in (runs.before, runs.after))
        failed = [run for run, outcome in zip(runs.after, new, strict=True) if outcome in FAILING]
        if any(outcome in FAILING for outcome in old):
            if "passed" not in old and set(new) == {"passed"}:
                yield _test("fixed", test, old[-1], runs.after[-1]) if len(runs.pairs) >= runs.least else None
        elif failed:
            is_new = old_is_whole and failing.isdisjoint((_function(test), _file(test)))
            if test in known or test == _file(test) or is_new:
                finding = _test("broken", test, next((o for o in old if o != _ABSENT), _ABSENT), failed[-1])
                yield _blamed(finding, "broken", len(failed), runs)
        elif set(old) == {"passed"} and "passed" not in new:
            is_gone = new_is_whole and _function(test) not in renamed
            if _ABSENT not in new or is_gone or all(run.tests.get(_file(test)) == "skipped" for run in runs.after):
                yield _blamed(_test("lost", test, "passed", runs.after[-1]), "lost", len(new), runs)
        elif set(new) == {"passed"} and set(old) <= {"skipped", "xfailed"}:
            yield _test("gained", test, old[-1], runs.after[-1]) if len(runs.pairs) >= runs.least else None


def _test(kind: Kind, test: str, before: str, run: WorkloadRun) -> Finding:
    after = run.tests.get(test, _ABSENT)
    reason, report = run.reports.get(test) or run.reports.get(_file(test)) or ("", "")
    output = (report or run.output) if after in FAILING else None
    return Finding(kind, None, aspect="test", test=test, before=before, after=after, reason=reason, output=output)


def _unreached(runs: Runs) -> Found:
    """As with `pytest -x` and a test that already fails."""
    for side, where in ((runs.before, "the installed stack"), (runs.after, "the candidate")):
        if all(run.stopped for run in side):
            stop = next((test for test, outcome in reversed(side[-1].tests.items()) if outcome in FAILING), "a test")
            why = f"pytest stops at {stop} on {where}, so the tests after it weren't compared; deselect it, or drop -x"
            finding = Finding("unanswered", None, aspect="test", reason=why, output=side[-1].output)
            yield finding if len(runs.pairs) >= min(runs.least, 3) else None
            return


def _shortened(findings: Sequence[Finding | None]) -> Found:
    counts = Counter[Kind]()
    for finding in findings:
        counts.update([finding.kind] if finding else [])
        if not finding or counts[finding.kind] <= MAX_TESTS_LISTED:
            yield finding
    for kind, count in counts.items():
        if count > MAX_TESTS_LISTED:
            yield Finding(kind, None, aspect="test", reason=f"and {count - MAX_TESTS_LISTED:,} more")


def _function(test: str) -> str:
    return test.partition("[")[0]


def _file(test: str) -> str:
    """An error or a skip in collecting a file is noted under this name."""
    return test.partition("::")[0]
