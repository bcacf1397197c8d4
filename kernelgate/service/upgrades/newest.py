"""What `check` does about new releases: it tries each source's newest, once."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kernelgate.service import compiling
from kernelgate.service.errors import Unfinished
from kernelgate.service.report import Entry
from kernelgate.service.sources import versions
from kernelgate.service.stacks import specs
from kernelgate.service.stacks.runtime import is_core
from kernelgate.service.store import releases, sources
from kernelgate.service.store.schema import ReleaseRow, now
from kernelgate.service.target import Target
from kernelgate.service.upgrades import download
from kernelgate.service.upgrades.attempt import DEFERRED, FAILED, TRIED, Attempt


def try_each(
    installed: Sequence[Target],
    op_names: Sequence[str],
    *,
    again: bool,
    full: bool,
    only: Sequence[str] | None = None,
    retry: Sequence[str] = (),
) -> None:
    session = installed[0].session
    for source, spec, location in _due(installed[0], only):
        attempt = Attempt(installed, spec.label, op_names, _mark(location))
        about = {"source": source, "package": spec.package, "version": str(spec.version), "candidate": spec.label}
        if not again and _is_settled(attempt, retry=source in retry):
            continue
        if spec.package == "torch" and not full:
            session.report.candidates.append(about | _defer(attempt, spec))
        elif session.options.offline and "://" in location:
            session.report.skip(f"trying {spec.label}", "--offline")
        else:
            session.report.candidates.append(about | _make(attempt, [spec]))


def try_together(installed: Sequence[Target]) -> None:
    """The newest stable release of everything, as one candidate. A failure that may pass is raised."""
    session, chosen = installed[0].session, dict[str, tuple[specs.Spec, str]]()
    for _, spec, location in sorted(
        _due(installed[0], None, stable=True), key=lambda due: Version(str(due[1].version))
    ):
        if session.options.offline and "://" in location:
            session.report.skip(f"trying {spec.label}", "--offline")
        else:
            chosen[spec.package] = spec, _mark(location)
    candidates = [sorted(chosen)] if chosen else []
    # torch pins its own Triton and CUDA libraries, so the newest of each may not install beside it.
    if "torch" in chosen and any(is_core(package) for package in chosen.keys() - {"torch"}):
        candidates.append([package for package in sorted(chosen) if package == "torch" or not is_core(package)])
    for packages in candidates:
        wanted = [chosen[package][0] for package in packages]
        label, marks = " ".join(spec.label for spec in wanted), "".join(chosen[package][1] for package in packages)
        entry = {"source": None, "candidate": label} | _make(Attempt(installed, label, (), marks), wanted)
        session.report.candidates.append(entry)
        if entry.get("retry"):
            raise Unfinished(entry["reason"])
        if entry["status"] == TRIED:
            return


def _make(attempt: Attempt, wanted: Sequence[specs.Spec]) -> Entry:
    session = attempt.installed[0].session
    try:
        return {"status": TRIED, **attempt.make(session.candidates.over(session.installed, wanted))}
    except Unfinished as error:
        recorded = attempt.earlier()
        return {"status": FAILED, "reason": str(error), "retry": bool(recorded and recorded.retry_after)}


def _is_settled(attempt: Attempt, *, retry: bool) -> bool:
    if (earlier := attempt.earlier()) is None or earlier.status == DEFERRED:
        return False
    return not earlier.retry_after or (earlier.retry_after > now() and not (retry and earlier.status == FAILED))


def _mark(location: str) -> str:
    return specs.stamp(Path(location)) if "://" not in location and Path(location).exists() else ""


def _due(target: Target, only: Sequence[str] | None, *, stable: bool = False) -> Iterator[tuple[str, specs.Spec, str]]:
    session, seen = target.session, set()
    for name, row in sources.rows(session.db, session.watchlist.sources).items():
        if only is not None and name not in only:
            continue
        source, package = session.watchlist.sources[name], session.watchlist.package_of(name)
        usable = [r for r in releases.of(session.db, row) if r.wheel and not r.yanked and not r.withdrawn]
        usable = [r for r in usable if r.channel == "stable" or not stable]
        aged = [r for r in usable if not source.min_age or now() - (r.published or r.first_seen) >= source.min_age]
        # As for pip, a release candidate counts only where there is nothing else.
        newest = next((release for release in aged if release.channel != "pre"), aged[0] if aged else None)
        if source.try_ and newest and (package, newest.version) not in seen and _is_wanted(target, package, newest):
            seen.add((package, newest.version))
            yield name, specs.pin(package, newest.version), (newest.wheel or {})["location"]


def _is_wanted(target: Target, package: str, release: ReleaseRow) -> bool:
    environment = target.session.installed.environment
    compile_only = not target.stack.gpu and environment.role(package) in compiling.TOOLCHAINS.values()
    if (installed := environment.version_of(package)) is None:
        return compile_only  # a machine with no GPU needn't have a compiler to ask it about other GPUs
    if is_core(package) and package not in target.stack.description and not compiling.toolchains_of([package]):
        return False  # NCCL, where there is no GPU
    try:
        old, new = versions.order(installed, now())[:2], versions.order(release.version, now())[:2]
    except InvalidVersion:
        return True
    # Commit builds of one version have no order, so the source's newest is taken to be the newer.
    return new > old or (new == old and not old[1] and Version(release.version) != Version(installed))


def _defer(attempt: Attempt, spec: specs.Spec) -> Entry:
    earlier = attempt.earlier()
    if earlier and earlier.status == DEFERRED and earlier.details["bytes"]:
        size = earlier.details["bytes"]
    elif size := download.size(attempt.installed[0].session, spec):
        attempt.record(DEFERRED, "", {"bytes": size})
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
    how_much = f"at least {amount} to download" if size else "of a size that its index doesn't give"
    why = f"it takes a full environment, {how_much}; `kernelgate check --full` builds it"
    return {"status": DEFERRED, "reason": why, "bytes": size or None}
