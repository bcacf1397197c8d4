"""The first release between two where a feature, a variant's answer, a speed or a workload changed."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from packaging.version import Version

from kernelgate.service.core.errors import BadInput, Unfinished
from kernelgate.service.core.report import Entry
from kernelgate.service.execution.host import Host, Machine
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.pipeline import compiling, probing, survey
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.upgrades import compare, differences, reproduce
from kernelgate.service.pipeline.upgrades.verdict import CHANGES, REGRESSIONS, Finding
from kernelgate.service.pipeline.upgrades.workloads import comparison
from kernelgate.service.pipeline.workload_choice import Chosen
from kernelgate.service.upstream import specs
from kernelgate.service.upstream.specs import Spec
from kernelgate.service.workspace import Workspace
from kernelgate.status import Status


def bisect(
    host: Host,
    old: str,
    new: str,
    feature: str | None,
    op: str | None,
    arch: str | None,
    workload: Chosen | None = None,
) -> Entry:
    first, last = _ends(old, new)
    with host.run.recorded("bisect"):
        between = _between(host.workspace, first, last)
        answers = host.each(lambda machine: _bisect(machine, first, between, last, feature, op, arch, workload))
    # On a fleet, it is that of the most common stack where anything changed.
    return next((answer for answer in answers if answer["change"]), answers[0])


def _bisect(
    machine: Machine,
    first: Spec,
    between: list[str],
    last: Spec,
    feature: str | None,
    op: str | None,
    arch: str | None,
    workload: Chosen | None,
) -> Entry:
    with _candidate(machine, first) as start, machine.about(start):
        # An op's evidence is stored, and the installed stack's is always gathered with the user's own variables.
        origin = start if not op or start.changed else machine.installed
        before = [] if arch else survey.targets(machine, origin, [feature] if feature else [])
        with _candidate(machine, last) as end, machine.about(end):
            if workload:
                findings = _workload_changes(before, end, workload)
            elif feature:
                findings = _feature_change(machine, before, start, end, feature, arch)
            else:
                findings = _op_change(before, end, op or "")
        answer: Entry = {"package": first.package, "old": str(first.version), "new": str(last.version)}
        if not findings:
            nothing: Entry = {"untested": [], "skipped": [], "steps": []}
            return answer | {"change": None, "first": None, "last_unchanged": None, **nothing}
        changes = {str(last.version): findings[0]}

        def changed(version: str) -> bool:
            """Tests may have broken in several releases, and it is the earliest that is wanted."""
            with _candidate(machine, specs.pin(first.package, version)) as runtime:
                shown = dict(reproduce.shows(machine, before, runtime, findings))
            if seen := [finding for finding in findings if shown.get(finding)]:
                changes[version] = seen[0]
            elif False not in shown.values():
                raise Unfinished(f"{findings[0].subject} gave no answer there")
            return bool(seen)

        found = search([str(first.version), *between, str(last.version)], changed)
        finding = changes[found["first"]]
        return answer | {"change": finding.entry() | {"kind": finding.kind}, **found}


def search(versions: list[str], changed: Callable[[str], bool]) -> Entry:
    """The first version is known to be unchanged and the last to be changed. One that raises Unfinished is skipped."""
    left, steps, skipped = list(versions), [], {}
    while len(left) > 2:
        middle = len(left) // 2
        try:
            steps.append({"version": left[middle], "changed": changed(left[middle])})
        except Unfinished as error:
            skipped[left.pop(middle)] = str(error)
        else:
            left = left[: middle + 1] if steps[-1]["changed"] else left[middle:]
    return {
        "first": left[1],
        "last_unchanged": left[0],
        # The change may have come in any of these.
        "untested": versions[versions.index(left[0]) + 1 : versions.index(left[1])],
        "skipped": [{"version": version, "reason": reason} for version, reason in skipped.items()],
        "steps": steps,
    }


def _ends(old: str, new: str) -> tuple[Spec, Spec]:
    first = specs.parse(old)
    last = specs.parse(f"{first.package}=={new}" if new.strip()[:1].isdigit() and not new.endswith(".whl") else new)
    if first.package != last.package or not (first.version and last.version) or first.file or last.file:
        raise BadInput("give two releases of one package, as in: triton==3.4.0 triton==3.9.0")
    return first, last


def _between(workspace: Workspace, first: Spec, last: Spec) -> list[str]:
    """Stable releases, and those of either end's channel."""
    ends = [first.version or Version("0"), last.version or Version("0")]
    listed = workspace.locator.releases(first.package, ends)
    known = [Version(release.version) for release in listed]
    start, stop = (known.index(end if end in known else Version(end.public)) for end in ends)
    if start >= stop:
        raise BadInput(f"{first.label} isn't older than {last.label}; give the older release first")
    channels = {"stable", listed[start].channel, listed[stop].channel}
    return [r.version for r in listed[start + 1 : stop] if r.channel in channels and not r.yanked]


def _candidate(machine: Machine, spec: Spec) -> AbstractContextManager[Runtime]:
    return machine.candidates.over(machine.installed, [*specs.parse_all(machine.workspace.options.specs), spec])


def _feature_change(
    machine: Machine, before: Sequence[Target], start: Runtime, end: Runtime, name: str, arch: str | None
) -> list[Finding]:
    if "*" in name:
        raise BadInput(f"bisect follows one feature, and {name!r} is a pattern")
    pairs: list[tuple[str | None, Entry, Entry]] = []
    if arch:
        [old], [new] = (compiling.ask(machine, runtime, [name], [arch]) for runtime in (start, end))
        pairs.append((None, old, new))
    for target in before:
        old, new = (_answer(side, name) for side in (target, survey.counterpart(target, end, [name])))
        pairs.append((target.stack.id, old, new))
    for _, *sides in pairs:
        for runtime, side in zip((start, end), sides, strict=True):
            if side["status"] == Status.UNKNOWN:
                hint = "; --arch compiles it instead" if side["reason"] == "no GPU" else ""
                raise Unfinished(f"{name} is unknown with {runtime.label}: {side['reason']}{hint}")
    return [differences.feature(*pair) for pair in pairs if pair[1]["status"] != pair[2]["status"]][:1]


def _answer(target: Target, name: str) -> Entry:
    if target.unusable and target.stack.gpu:
        raise Unfinished(f"with {target.runtime.label}, {target.unusable}")
    [(_, result)] = probing.run(target, probing.named(target, [name]))
    return {"feature": name, "status": result.status, "reason": result.reason}


def _op_change(before: Sequence[Target], end: Runtime, name: str) -> list[Finding]:
    """What stopped working, if anything did; otherwise the largest change in speed."""
    verdict = compare.on_devices(before, end, [name])
    changes = [finding for finding in verdict.of(*CHANGES) if finding.op or finding.library]
    if not changes and verdict.untimed:
        raise Unfinished(next(finding.reason for finding in verdict.of("unanswered") if finding.op))
    # One variant that is slower than another on every release says nothing about when.
    alike = [finding for finding in changes if finding.speedup is None or finding.before == finding.after]
    chosen = alike or verdict.of("lost", "gained") or changes
    return [max(chosen, key=lambda one: abs(math.log(one.speedup)) if one.speedup else math.inf)] if chosen else []


def _workload_changes(before: Sequence[Target], end: Runtime, workload: Chosen) -> list[Finding]:
    """Its regressions, if it has any; otherwise what got better."""
    sides = ((comparison.on(old, old.runtime), comparison.on(old, end)) for old in before)
    findings = [finding for pair in sides for finding in comparison.compare(*pair, workload)[0]]
    changes = [f for f in findings if f.kind in REGRESSIONS] or [f for f in findings if f.kind in CHANGES]
    if not changes and (unanswered := [finding for finding in findings if finding.kind == "unanswered"]):
        raise Unfinished(f"{unanswered[0].subject} can't be followed: {unanswered[0].reason}")
    return changes
