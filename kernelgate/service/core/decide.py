"""An op's evidence goes in; out come its flag, the reasons, and the evidence that is still wanted."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kernelgate.flags import graphs
from kernelgate.flags.stress_kinds import KINDS
from kernelgate.service.core.contests import Decision, EagerContest, GraphContest
from kernelgate.service.core.records import (
    IN_GRAPH,
    CaseInfo,
    Comparison,
    Evidence,
    OpInfo,
    Pairing,
    VariantInfo,
)
from kernelgate.status import FAILURES, Status

# A recorded call may hang the baseline or fill the GPU every time, and each check would wait for it.
RECORDED_TRIES = 3
_REFUSALS = (Status.UNSUPPORTED, Status.DECLINED)


class Rejection(NamedTuple):
    kind: str | None  # of the stress case that failed; None for the op's own case
    words: tuple[str, ...]  # the arguments of the command that reproduces it


def decide(op: OpInfo, evidence: Evidence, current: Mapping[str, str]) -> Decision:
    """`current` is the op's flag as it stands, if it was set for this version of the op."""
    decision = Decision()
    for variant in op.variants:
        if failure := _failure(variant.name, evidence):
            decision.failed.add(variant.name)
        if why := failure or _unavailable(op, variant, evidence) or _uncheckable(op, variant, evidence):
            decision.off[variant.name] = why

    checks = {(check.variant, check.case): check for check in evidence.checks if check.status != Status.UNKNOWN}
    tries = Counter((check.variant, check.case) for check in evidence.checks)
    entrants: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in (variant.name for variant in op.variants if variant.name not in decision.off):
        for case in all_cases(op, evidence):
            if (check := checks.get((name, case.label))) is None:
                if case.label not in evidence.recorded or tries[name, case.label] < RECORDED_TRIES:
                    decision.checks_wanted.append((name, case.label))
            elif case.timed and check.status == Status.RIGHT and check.bucket is not None:
                entrants[check.bucket][name].append(case.label)

    timings: dict[Comparison, list[Pairing]] = defaultdict(list)
    for timing in evidence.timings:
        if timing.pairing:
            timings[timing.of].append(timing.pairing)
    compiling = {check.variant for check in evidence.checks if check.torch_compile}
    on_gpu = {check.bucket for check in evidence.checks if check.on_gpu}
    refusals = [t for t in evidence.timings if t.of.purpose in IN_GRAPH and t.status in _REFUSALS]
    for bucket, cases in entrants.items():
        winning = EagerContest(decision, timings, bucket, cases, compiling).settle(current.get(bucket))
        if bucket in on_gpu:
            contest = GraphContest(decision, timings, graphs.entry(bucket), cases, compiling, refusals)
            contest.settle(current.get(contest.bucket), winning)
    for check in checks.values():
        if check.unidentified and check.bucket is not None and check.variant not in decision.off:
            decision.reasons.setdefault(check.bucket, {}).setdefault(check.variant, check.reason)
    return decision


def all_cases(op: OpInfo, evidence: Evidence) -> list[CaseInfo]:
    return [*op.cases, *(CaseInfo(label=call) for call in evidence.recorded)]


def autocast_casts(evidence: Evidence) -> dict[str, dict[str, list[str]]]:
    """By bucket and autocast's dtype, the casts on which all the checks that looked agree."""
    found: dict[str, dict[str, list[str]]] = {}
    for check in evidence.checks:
        if check.bucket is not None and (seen := check.autocast) is not None:
            known = found.get(check.bucket, seen)
            found[check.bucket] = {name: [c for c in known[name] if c in seen[name]] for name in known if name in seen}
    return found


def rejection(op: str, variant: str, case: str, reason: str) -> Rejection:
    """The kind is read from the reason, which is all that is left of a process that crashed or hung."""
    kind = next((kind for kind in KINDS if f"(stress case `{kind}`, " in reason), None)
    return Rejection(kind, ("stress", op, "--variant", variant, "--case", case, *(("--kind", kind) if kind else ())))


def _failure(variant: str, evidence: Evidence) -> str | None:
    results = [(check.case, check.status, check.reason) for check in evidence.checks if check.variant == variant]
    results += [
        (timing.of.case, timing.status, timing.reason) for timing in evidence.timings if timing.of.variant == variant
    ]
    return next((f"{status} on {case}: {reason}" for case, status, reason in results if status in FAILURES), None)


def _unavailable(op: OpInfo, variant: VariantInfo, evidence: Evidence) -> str | None:
    if op.lacks_gpu:
        return "no GPU"
    if off := [feature for feature in variant.requires if feature not in evidence.features_on]:
        return f"it needs {', '.join(off)}"
    if variant.missing:
        return f"it needs the package {', '.join(variant.missing)}"
    return None


def _uncheckable(op: OpInfo, variant: VariantInfo, evidence: Evidence) -> str | None:
    if op.unverifiable:
        return f"it can't be checked: {op.unverifiable}"
    reasons = {
        check.case: check.reason for check in evidence.checks if check.variant == variant.name and check.unidentified
    }
    return next(iter(reasons.values())) if reasons.keys() >= {case.label for case in op.cases} and reasons else None
