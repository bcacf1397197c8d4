"""What `check` does about new releases: it tries each source's newest that is old enough, once."""

from collections.abc import Sequence
from datetime import datetime

from packaging.version import Version

from kernelgate.service.config.watchlist import Watchlist
from kernelgate.service.core.errors import Unfinished
from kernelgate.service.core.report import Entry
from kernelgate.service.execution.stacks import cooldown
from kernelgate.service.execution.stacks.runtime import is_core
from kernelgate.service.pipeline import code_scan
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.upgrades import download, release_choice
from kernelgate.service.pipeline.upgrades.attempt import DEFERRED, FAILED, TRIED, Attempt
from kernelgate.service.store.schema import now
from kernelgate.service.upstream import specs


def try_each(
    installed: Sequence[Target],
    op_names: Sequence[str],
    *,
    again: bool,
    full: bool,
    only: Sequence[str] | None = None,
    retry: Sequence[str] = (),
) -> None:
    machine = installed[0].machine
    for choice in release_choice.to_try(installed[0], only):
        source, spec, location, until = choice
        attempt = Attempt(installed, spec.label, op_names, choice.mark)
        about = {"source": source, "package": spec.package, "version": str(spec.version), "candidate": spec.label}
        if (until or not again) and _is_settled(attempt, retry=source in retry):
            continue
        if until:
            machine.run.report.skip(f"trying {spec.label}", why := f"it {cooldown.waits_until(until)}")
            _wait(attempt, source, why, until)
        elif spec.package == "torch" and not full:
            machine.run.report.candidates.append(about | _defer(attempt, spec))
        elif machine.workspace.options.offline and "://" in location:
            machine.run.report.skip(f"trying {spec.label}", "--offline")
        else:
            machine.run.report.candidates.append(about | _make(attempt, [spec], [source]))


def try_together(installed: Sequence[Target]) -> None:
    """The newest stable release of everything, as one candidate. A failure that may pass is raised."""
    machine, chosen = installed[0].machine, dict[str, release_choice.Choice]()
    due = (release for release in release_choice.to_try(installed[0], None, stable=True) if not release.until)
    for choice in sorted(due, key=lambda release: Version(str(release.spec.version))):
        if machine.workspace.options.offline and "://" in choice.location:
            machine.run.report.skip(f"trying {choice.spec.label}", "--offline")
        else:
            chosen[choice.spec.package] = choice
    candidates = [sorted(chosen)] if chosen else []
    # torch pins its own Triton and CUDA libraries, so the newest of each may not install beside it.
    if "torch" in chosen and any(is_core(package) for package in chosen.keys() - {"torch"}):
        candidates.append([package for package in sorted(chosen) if package == "torch" or not is_core(package)])
    for packages in candidates:
        wanted = [chosen[package].spec for package in packages]
        label, marks = " ".join(spec.label for spec in wanted), "".join(chosen[package].mark for package in packages)
        origins = [chosen[package].source for package in packages]
        entry = {"source": None, "candidate": label} | _make(Attempt(installed, label, (), marks), wanted, origins)
        machine.run.report.candidates.append(entry)
        if entry.get("retry"):
            raise Unfinished(entry["reason"])
        if entry["status"] == TRIED:
            return


def _make(attempt: Attempt, wanted: Sequence[specs.Spec], origins: Sequence[str]) -> Entry:
    machine = attempt.installed[0].machine
    candidate = machine.candidates.over(machine.installed, wanted, _min_ages(machine.workspace.watchlist, origins))
    try:
        return {"status": TRIED, **attempt.make(candidate, wanted)}
    except cooldown.TooNew as error:
        _wait(attempt, origins[0], str(error), error.until)
        return {"status": DEFERRED, "reason": str(error), "until": error.until.isoformat(), "answer": "unfinished"}
    except Unfinished as error:
        recorded = attempt.earlier()
        entry = {"status": FAILED, "reason": str(error), "retry": bool(recorded and recorded.retry_after)}
        return entry | code_scan.answered(attempt.code)


def _min_ages(watchlist: Watchlist, origins: Sequence[str]) -> cooldown.MinAges:
    """A package has its own source's. What a candidate brings along has the candidate's, if its sources all set one."""
    given = {name: s.min_age.total_seconds() for name, s in watchlist.sources.items() if s.sets_min_age}
    given = {name: age for name, age in given.items() if watchlist.sources[name].kind == "index"}
    named = {watchlist.package_of(name) for name in origins}
    kept = [name for name in given if name in origins or watchlist.package_of(name) not in named]
    found = {watchlist.package_of(name): given[name] for name in sorted(kept, key=given.__getitem__)}
    return found | ({cooldown.OTHERS: max(given[name] for name in origins)} if set(origins) <= given.keys() else {})


def _wait(attempt: Attempt, source: str, why: str, until: datetime) -> None:
    """The record shows in `report` and the dashboard."""
    details = {"source": source, "until": until.isoformat()}
    if (earlier := attempt.earlier()) is None or not details.items() <= earlier.details.items():
        attempt.record(DEFERRED, why, details)


def _is_settled(attempt: Attempt, *, retry: bool) -> bool:
    if (earlier := attempt.earlier()) is None or earlier.status == DEFERRED or attempt.is_outdated(earlier):
        return False
    return not earlier.retry_after or (earlier.retry_after > now() and not (retry and earlier.status == FAILED))


def _defer(attempt: Attempt, spec: specs.Spec) -> Entry:
    earlier = attempt.earlier()
    if earlier and earlier.status == DEFERRED and earlier.details.get("bytes"):
        size = earlier.details["bytes"]
    elif size := download.size(attempt.installed[0].machine, spec):
        attempt.record(DEFERRED, "", {"bytes": size})
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
    how_much = f"at least {amount} to download" if size else "of a size that its index doesn't give"
    why = f"it takes a full environment, {how_much}; `kernelgate check --full` builds it"
    return {"status": DEFERRED, "reason": why, "bytes": size or None, "answer": "unfinished"}
