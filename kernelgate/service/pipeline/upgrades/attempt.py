"""One attempt at a candidate, from building it to the record of how it went; and the `try` command."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from kernelgate.service.config import interpreter
from kernelgate.service.core.errors import NotInstallable, Unfinished
from kernelgate.service.core.report import Entry
from kernelgate.service.execution.host import Host, Machine
from kernelgate.service.execution.stacks.cooldown import TooNew
from kernelgate.service.execution.stacks.runtime import Runtime
from kernelgate.service.pipeline import code_scan, compiling, survey, workload_choice
from kernelgate.service.pipeline.target import Target
from kernelgate.service.pipeline.upgrades import basis, blame, compare
from kernelgate.service.pipeline.upgrades.verdict import Finding, Verdict, merged
from kernelgate.service.pipeline.workload_choice import Chosen
from kernelgate.service.store import attempts, database
from kernelgate.service.store.schema import AttemptRow, now
from kernelgate.service.upstream import specs

TRIED, FAILED, DEFERRED = "tried", "failed", "deferred"
_RETRY = timedelta(days=1)  # after a failure that wasn't the release's own


@dataclass
class Attempt:
    installed: Sequence[Target]
    label: str
    op_names: Sequence[str]
    wheel: str = ""
    asked: Sequence[Chosen] = ()  # workloads
    code: Entry | None = None  # the scan of the user's source, once `make` has made it

    @property
    def workloads(self) -> Sequence[Chosen]:
        """Those that were asked for, or else all that are declared, unless it is limited to some ops."""
        return self.asked or ([] if self.op_names else workload_choice.declared(self.installed[0].workspace))

    def earlier(self) -> AttemptRow | None:
        """The last on these stacks that covered these ops, or else all the ops and workloads."""
        rows = attempts.newest_first(self.installed[0].workspace.db, **self._key())
        return next((row for row in rows if self._is_covered_by(row)), None)

    def is_outdated(self, row: AttemptRow) -> bool:
        """Whether the ops, features, code or workloads have changed since that verdict."""
        then, today = set(row.details.get("basis", ())), set(self._basis())
        is_same = today <= then if self.op_names else today == then
        return row.status == TRIED and (not is_same or code_scan.is_outdated(self.installed[0].workspace, row.details))

    def make(self, candidate: contextlib.AbstractContextManager[Runtime], wanted: Sequence[specs.Spec] = ()) -> Entry:
        """Gives the verdict. A failure is recorded, with a scan against the `wanted` releases, and raised."""
        machine = self.installed[0].machine
        try:
            with candidate as runtime:
                self.code = code_scan.of_candidate(machine, runtime, wanted)
                verdict = compare.compare(self.installed, runtime, self.op_names, self.workloads)
                blame.assign(machine, self.installed, runtime, verdict)
        except TooNew:
            raise
        except Unfinished as error:
            self.code = self.code or code_scan.of_releases(machine, wanted)
            is_lasting = isinstance(error, NotInstallable) and error.lasting
            self.record(FAILED, str(error), {"code": self.code} if self.code else {}, retry=not is_lasting)
            raise
        verdict.code = self.code
        ran = {workload.name for workload in self.workloads if workload.declared}
        verdict.left_out = [name for name in self.installed[0].workspace.watchlist.workloads if name not in ran]
        entry = verdict.entry() | {"basis": self._basis()}
        self.record(
            TRIED, "", entry, retry=(verdict.untimed or "error" in (self.code or {})) and not entry["regression"]
        )
        return entry

    def record(self, status: str, reason: str, details: Entry, *, retry: bool = False) -> None:
        is_only_put_off = status == DEFERRED and "code" not in details
        if is_only_put_off and (earlier := self.earlier()) and earlier.details.get("regression"):
            return  # an outdated `wait` stands until there is another verdict, or another scan
        run, retry_after = self.installed[0].run, now() + _RETRY if retry else None
        fields = {"ops": self._ops(), "status": status, "reason": reason, "details": details}
        database.save(run.workspace.db, AttemptRow(run_id=run.id, **self._key(), **fields, retry_after=retry_after))

    def _is_covered_by(self, row: AttemptRow) -> bool:
        if self.op_names:
            return not row.ops or set(self._ops()) <= set(row.ops)
        return not row.ops and not row.details.get("left_out")

    def _basis(self) -> list[str]:
        return basis.of(self.installed, self.op_names, [one for one in self.workloads if one.declared])

    def _key(self) -> dict[str, str]:
        against = " ".join(sorted(target.stack.id for target in self.installed))
        return {"candidate": self.label, "against": against, "wheel": self.wheel}

    def _ops(self) -> list[str]:
        return sorted(set(self.op_names))


def try_candidate(
    host: Host,
    given: Sequence[str],
    other: str | None,
    op_names: Sequence[str],
    archs: Sequence[str],
    workloads: Sequence[Chosen] = (),
) -> Entry:
    """The candidate is the installed environment with these releases, or else another interpreter, or else itself."""
    wanted = specs.parse_all(given)
    python = host.workspace.python.path if other is None else other
    if other is not None and not host.workspace.on_fleet:
        python = interpreter.executable(other, Path.cwd(), "--python")
    label = " ".join(spec.label for spec in wanted) or python

    def on(machine: Machine) -> Entry:
        candidate = machine.candidates.over(machine.installed, wanted) if wanted else machine.other(python, label)
        if archs:
            with candidate as runtime:
                verdict = _compile_only(machine, runtime, archs)
                verdict.code = code_scan.of_candidate(machine, runtime, wanted)
                return verdict.entry()
        wheel = "".join(spec.mark for spec in wanted)
        attempt = Attempt(survey.targets(machine, machine.installed), label, op_names, wheel, workloads)
        try:
            return attempt.make(candidate, wanted)
        except Unfinished as error:
            if not attempt.code or code_scan.answered(attempt.code)["answer"] != "wait":
                raise
            # A line that breaks is an answer, though nothing could be run.
            gap = Finding("unanswered", None, library="the candidate", reason=str(error))
            changed = {one["package"]: (one["from"], one["to"]) for one in attempt.code["upgrades"]}
            return Verdict(label, python, changed, findings=[gap], code=attempt.code).entry()

    with host.run.recorded("try"):
        verdict = merged(host.each(on), [error for error in host.run.report.errors if "stack" in error])
        host.run.report.candidates.append({"source": None, "status": TRIED, **verdict})
    return verdict


def _compile_only(machine: Machine, runtime: Runtime, archs: Sequence[str]) -> Verdict:
    verdict = compare.verdict_on(runtime)
    toolchains = compiling.toolchains_of([*runtime.changed, *runtime.asked]) or list(compiling.TOOLCHAINS)
    verdict.findings += compare.compiled(machine, runtime, [], archs, toolchains)
    blame.assign(machine, [], runtime, verdict)
    return verdict
