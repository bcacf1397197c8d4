"""From two stacks' evidence to findings. Nothing here runs anything."""

from collections.abc import Iterator, Sequence

from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core import pairing
from kernelgate.service.core.contests import Decision
from kernelgate.service.core.records import Evidence, OpInfo, Pairing
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.upgrades import paired_timing
from kernelgate.service.pipeline.upgrades.paired_timing import Failure, Measure
from kernelgate.service.pipeline.upgrades.verdict import Finding, Kind
from kernelgate.status import FAILURES, Status


def breakage(old: Target, new: Target) -> Iterator[Finding]:
    """What loads on the one, and not on the other."""

    def broken(library: str, reason: str) -> Finding:
        return Finding("broken", old.stack.id, library=library, reason=reason)

    if new.unusable and not old.unusable:
        yield broken("torch", new.unusable)
        return
    for library in ("triton", "nvrtc"):  # torch itself needs the rest
        if library in old.libraries.get("loaded", {}) and library not in new.libraries.get("loaded", {}):
            yield broken(library, f"it doesn't load: {new.libraries['unloadable'][library]}")
    for module in new.unimportable.keys() - old.unimportable.keys():
        yield broken(module, f"it can't be imported: {new.unimportable[module].reason}")


def unloaded(old: Target) -> Iterator[Finding]:
    """What the watchlist names and the installed stack can't load, so that it can't be compared."""
    for module, result in old.unimportable.items():
        # Our own kernels need Triton, and whoever lacks it doesn't use them.
        if not (result.status == Status.UNKNOWN and module.startswith("kernelgate.")):
            reason = f"it can't be imported on the installed stack: {result.reason}"
            yield Finding("unanswered", old.stack.id, library=module, reason=reason)
    for problem in old.catalogue.problems:
        yield Finding("unanswered", old.stack.id, library="the watchlist", reason=problem)


def feature(stack: str | None, old: Entry | None, new: Entry | None) -> Finding:
    """Each side is a probe's answer, or None if that stack doesn't list the feature."""
    about = new or old or {}
    before, after = (side["status"] if side else Status.ABSENT for side in (old, new))
    had, has = (status in (Status.SUPPORTED, Status.COMPILES) for status in (before, after))
    kind: Kind = "same" if had == has else "gained" if has else "lost"
    reason = new["reason"] if new else "it is no longer declared"
    if Status.UNKNOWN in (before, after):
        kind = "unanswered"
        reason = reason if after == Status.UNKNOWN or not old else f"as installed: {old['reason']}"
    return Finding(
        kind, stack, feature=about["feature"], arch=about.get("arch"), before=before, after=after, reason=reason
    )


def variants(stack: str, op: OpInfo, old: Evidence, new: Evidence) -> Iterator[Finding]:
    for name in (variant.name for variant in op.variants):
        (before, case_before, _), (after, case, reason) = _standing(name, old), _standing(name, new)
        kind: Kind = "same"
        if after in FAILURES and before not in FAILURES:
            kind = "wrong" if before == Status.RIGHT else "same"  # one that couldn't run before is no loss
        elif before in FAILURES and after == Status.RIGHT:
            kind, case = "fixed", case_before
        elif Status.UNKNOWN in (before, after):
            continue  # its features say why
        yield Finding(kind, stack, op=op.name, variant=name, case=case, before=before, after=after, reason=reason)


def choice(case: str, decision: Decision, evidence: Evidence) -> str:
    """What a call like this case runs, once the flags are set."""
    right = {
        check.variant: check.bucket for check in evidence.checks if (check.case, check.status) == (case, Status.RIGHT)
    }
    ranking = (variant for bucket in set(right.values()) for variant in decision.rankings.get(bucket or "", []))
    return next((variant for variant in ranking if variant in right), BASELINE)


def timing(stack: str, measure: Measure, found: Sequence[Pairing] | Failure) -> Finding:
    about: Entry = {"op": measure.op, "case": measure.case}
    if isinstance(found, Failure):
        status, reason = found.result.status, found.result.reason
        if found.on_candidate and (status in FAILURES or found.result.faulty):
            after = status if status in FAILURES else Status.CRASHED
            return Finding(
                "wrong", stack, **about, variant=measure.after, before=Status.RIGHT, after=after, reason=reason
            )
        return Finding("unanswered", stack, **about, reason=f"it couldn't be timed: {reason}")
    kinds: dict[int, Kind] = {1: "faster", 0: "same", -1: "slower"}
    middle = pairing.pooled(found)
    return Finding(
        kinds[paired_timing.direction(measure, found)],
        stack,
        **about,
        variant=measure.after,
        before=measure.before,
        after=measure.after,
        before_microseconds=middle.rival_microseconds,
        microseconds=middle.microseconds,
        speedup=middle.speedup,
        low=middle.low,
        high=middle.high,
        eager_speedup=middle.eager_speedup,
    )


def _standing(variant: str, evidence: Evidence) -> tuple[Status, str | None, str]:
    results = [(check.status, check.case, check.reason) for check in evidence.checks if check.variant == variant]
    results += [(t.status, t.of.case, t.reason) for t in evidence.timings if t.of.variant == variant]
    right = any(status == Status.RIGHT for status, _, _ in results)
    return next((r for r in results if r[0] in FAILURES), (Status.RIGHT if right else Status.UNKNOWN, None, ""))
