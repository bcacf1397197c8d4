"""Gathering the evidence that `decide` asks for, and setting ops' flags from its answer."""

from collections.abc import Collection, Iterable, Sequence

from kernelgate.flags import call_text, graphs
from kernelgate.protocol import CheckTask, TimeTask
from kernelgate.service.core.contests import Decision, Standing, judge
from kernelgate.service.core.decide import autocast_casts, decide, rejection
from kernelgate.service.core.pairing import summarise
from kernelgate.service.core.records import (
    IN_GRAPH,
    RERUNS,
    TRIALS,
    Check,
    Comparison,
    Evidence,
    OpInfo,
    Pairing,
    Purpose,
    Result,
    Timing,
)
from kernelgate.service.core.report import Entry
from kernelgate.service.pipeline import checking, live_mismatches, recorded_cases, size_limits
from kernelgate.service.pipeline.target import JobOptions, Target, flip_entry
from kernelgate.service.store.flags import Flag
from kernelgate.service.store.schema import CheckRow
from kernelgate.status import FAILURES, Status


class Trials:
    def __init__(self, target: Target, ops: Sequence[OpInfo]) -> None:
        self.target, self.ops = target, {op.name: op for op in ops}
        self._report = target.report
        self._unanswerable: set[tuple[str, object]] = set()  # asked once in this run; the next run asks again
        self._checked: dict[str, tuple[Check, ...]] = {}  # read once for all rounds of timings, which add none

    def decisions(self) -> dict[str, Decision]:
        return {name: decide(op, self.evidence(name), self.target.flags.choices(op)) for name, op in self.ops.items()}

    def evidence(self, name: str) -> Evidence:
        return self.target.evidence.of(self.ops[name], self.target.required_by([self.ops[name]]), self._checks(name))

    def settle(self) -> None:
        """Gather all that the decisions need."""
        with self.target.runtime.starting_ahead():
            self._settle()

    def _settle(self) -> None:
        live_mismatches.bar(self.target, self.ops.values())
        self.check_correctness()  # which shows the buckets that have cases already
        off = {name: decision.off for name, decision in self.decisions().items()}
        # An op's calls wait for a stack where some variant of it can run.
        recorded_cases.adopt(self.target, [op for op in self.ops.values() if len(off[op.name]) < len(op.variants)])
        self.check_correctness()
        self._checked = {name: self._checks(name) for name in self.ops}
        try:
            self.time_contenders()
            while self.rerun():  # a flip that is taken back leaves the bucket to the runner-up
                self.time_contenders()
        finally:
            self._checked = {}
        self.check_largest()

    def _checks(self, name: str) -> tuple[Check, ...]:
        return self._checked.get(name) or self.target.evidence.checks(self.ops[name])

    def check_correctness(self) -> None:
        decisions = self.decisions()
        for name, decision in decisions.items():
            for variant in sorted(decision.off.keys() - decision.failed):
                self._report.skip(f"{name}:{variant}", decision.off[variant])
        tasks = [
            recorded_cases.check_task(self.target, self.ops[name], variant, case, group=f"{name} {variant}")
            for name, decision in decisions.items()
            for variant, case in decision.checks_wanted
            if (name, (variant, case)) not in self._unanswerable
        ]
        for task, result in checking.run(self.target, tasks, self.flags()):
            op = self.ops[task["op"]]
            self._unanswerable.add((op.name, (task["variant"], task["case"])))
            if result.astray:
                recorded_cases.drop(
                    self.target, op, task["case"], f"it was in the bucket {task['bucket']}; {result.reason}"
                )
                continue
            self.target.evidence.add_check(self.target.run.id, op, task["variant"], task["case"], result)
            self._note(op, task["variant"], task["case"], "check", result)

    def check_largest(self) -> None:
        """Take the variants that will run further up their buckets than checks that share a GPU can go."""
        rankings = {name: decision.rankings for name, decision in self.decisions().items()}

        def still_wanted(name: str) -> list[tuple[str, str]]:
            return [(check.variant, check.case) for check in size_limits.wanted(self.evidence(name), rankings[name])]

        wanted = {name: still_wanted(name) for name in rankings}
        tasks = [
            CheckTask(kind="check", reach=True, op=name, variant=variant, case=case)
            for name, checks in wanted.items()
            for variant, case in checks
        ]

        def is_moot(task: CheckTask) -> bool:
            return (task["variant"], task["case"]) not in wanted[task["op"]]

        job: JobOptions = {"modules": self.target.modules, "flags": self.flags()}
        for task, result in self.target.execute("Checking the largest sizes", tasks, moot=is_moot, **job):
            op, variant, case = self.ops[task["op"]], task["variant"], task["case"]
            if result.status != Status.RIGHT:
                self._report.skip(f"{op.name}:{variant} on larger sizes than it was checked on", result.reason)
            if result.status != Status.UNKNOWN or result.avoid:
                rows = self.target.evidence.rows(CheckRow, op)
                before = next(row for row in reversed(rows) if (row.variant, row.case) == (variant, case))
                details = before.details | {"sizes": size_limits.extended(before.details["sizes"], result)}
                again = Result(status=Status.RIGHT, bucket=before.bucket, details=details)
                self.target.evidence.add_check(self.target.run.id, op, variant, case, again)
                wanted[op.name] = still_wanted(op.name)

    def time_contenders(self) -> None:
        """Each round is a fresh process, and takes only those that are still in the running."""
        rounds = 0
        while wanted := self._wanted(self.decisions(), TRIALS):
            rounds += 1
            self.time(f"Timing, process {rounds}", wanted)

    def rerun(self) -> bool:
        """Benchmark the flips to be through the public function. Says whether there were any.

        Only that fresh process sees the new flags, so no program ever runs on a flip that is then taken back.
        """
        decisions = self.decisions()
        if wanted := self._wanted(decisions, RERUNS):
            staged = [self._flag(name, decision, proposed=True) for name, decision in decisions.items()]
            self.time("Rerunning benchmarks", wanted, staged)
        return bool(wanted)

    def flip(self) -> None:
        for name, decision in self.decisions().items():
            was = next((flag.value for flag in self.target.flags.all() if flag.name == name), {})
            flag = self._flag(name, decision)
            assert isinstance(was, dict) and isinstance(flag.value, dict)
            reasons = {bucket: _why(decision, bucket, variant) for bucket, variant in (was | flag.value).items()}
            self.target.set_flag(flag, reasons)
            for variant in sorted(decision.failed & set(was.values())):
                self._report.regressions.append(
                    f"{name}'s variant {variant} was on, and is now {decision.off[variant]}"
                )
        self.target.flags.publish(self.target.workspace.home)

    def time(
        self, stage: str, wanted: Sequence[tuple[str, Comparison]], staged: Sequence[Flag] = ()
    ) -> list[tuple[OpInfo, Timing, Result]]:
        checks = {name: self._checks(name) for name in dict(wanted)}
        buckets = {name: {c.case: c.bucket for c in found if c.bucket} for name, found in checks.items()}
        # These go last, since torch.compile may give every later Triton kernel in the process another ptxas.
        compiling = {(name, c.variant) for name, found in checks.items() for c in found if c.torch_compile}

        def place(item: tuple[str, Comparison]) -> tuple[bool, bool]:
            """A graph's rerun comes before anything else can have launched its variant."""
            name, of = item
            return any((name, side) in compiling for side in (of.variant, of.rival)), of.purpose != Purpose.GRAPH_RERUN

        tasks = [
            TimeTask(
                kind="time",
                op=name,
                variant=of.variant,
                rival=of.rival,
                case=of.case,
                purpose=of.purpose,
                public=of.purpose in RERUNS,
                captured=of.purpose in IN_GRAPH,
                group=f"{name} {of.variant}{graphs.SUFFIX if of.purpose in IN_GRAPH else ''}",
            )
            for name, of in sorted(wanted, key=place)
        ]
        timings, lost = [], set()
        staged = [*{flag.name: flag for flag in (*self._flags_of_called(checks), *staged)}.values()]

        def match(task: TimeTask) -> tuple[object, ...]:
            return task["op"], task["variant"], task["rival"], task["captured"], buckets[task["op"]][task["case"]]

        job: JobOptions = {"modules": self.target.modules, "flags": self.flags(staged)}
        for task, result in self.target.execute(stage, tasks, moot=lambda task: match(task) in lost, **job):
            op = self.ops[task["op"]]
            of = Comparison(Purpose(task["purpose"]), task["variant"], task["rival"], task["case"])
            if result.status == Status.UNKNOWN:
                self._unanswerable.add((op.name, of))
            if task["captured"] and result.status in FAILURES:  # which says nothing of its eager calls
                why = f"its CUDA graph gave `{result.status}`: {result.reason}"
                result = result.model_copy(update={"status": Status.UNSUPPORTED, "reason": why})
            if of.purpose in RERUNS and result.status == Status.DONE:  # first, to be committed with its timing
                pairing = summarise(result.details["blocks"], result.details["eager_blocks"])
                bucket = buckets[op.name][of.case]
                self._record_rerun(op, of, graphs.entry(bucket) if task["captured"] else bucket, pairing)
            timing = self.target.evidence.add_timing(self.target.run.id, op, of, result)
            if of.purpose in TRIALS or not timing.pairing:
                kind, speedup = (
                    "graph" if task["captured"] else "time",
                    timing.pairing.speedup if timing.pairing else None,
                )
                self._note(op, of.variant, of.case, kind, result, speedup)
            is_behind = of.purpose in TRIALS and timing.pairing and judge([timing.pairing]).standing == Standing.LOST
            if is_behind or result.status in (Status.UNSUPPORTED, Status.DECLINED):
                lost.add(match(task))  # one case loses the bucket, so its others needn't be timed
            timings.append((op, timing, result))
        return timings

    def flags(self, staged: Sequence[Flag] = ()) -> bytes:
        """What lookups read in a job: the features as the evidence has them, whatever has been published."""
        features = self.target.required_by(list(self.ops.values()))
        on = self.target.evidence.features_on(features)
        return self.target.flags.document([*(Flag.of_feature(f, f.name in on) for f in features), *staged])

    def winners(self) -> list[Flag]:
        """The flags that `flip` would set."""
        return [self._flag(name, decision) for name, decision in self.decisions().items()]

    def _flag(self, name: str, decision: Decision, *, proposed: bool = False) -> Flag:
        evidence = self.evidence(name)
        return Flag.of_op(
            self.ops[name],
            decision.rankings | decision.proposed if proposed else decision.rankings,
            decision.failed,
            limits=size_limits.limits(evidence, decision.off),
            first_order=sorted({check.variant for check in evidence.checks if check.first_order}),
            autocast=autocast_casts(evidence),
        )

    def _calls(self, name: str) -> set[str]:
        return {other for check in self._checks(name) for other in check.calls}

    def _flags_of_called(self, names: Iterable[str]) -> list[Flag]:
        """An op that calls another is timed as a program would run it: with that one's flag."""
        if not (called := {other for name in names for other in self._calls(name)}):
            return []
        stored = [flag for flag in self.target.flags.all() if flag.name in called - self.ops.keys()]
        return [*stored, *(self._flag(name, one) for name, one in self.decisions().items() if name in called)]

    def _wanted(self, decisions: dict[str, Decision], purposes: Collection[Purpose]) -> list[tuple[str, Comparison]]:
        """An op waits until those that it calls are settled. Ops that only wait for each other go together."""
        wanted = [(name, of) for name, decision in decisions.items() for of in decision.timings_wanted]
        wanted = [item for item in dict.fromkeys(wanted) if item not in self._unanswerable]
        unsettled = {name for name, _ in wanted}
        ready = {name for name in unsettled if not self._calls(name) & unsettled} or unsettled
        return [(name, of) for name, of in wanted if name in ready and of.purpose in purposes]

    def _note(
        self, op: OpInfo, variant: str, case: str, kind: str, result: Result, speedup: float | None = None
    ) -> None:
        if result.details.get("unusable") or (call_text.is_recorded(case) and result.status == Status.UNKNOWN):
            self._report.skip(f"{op.name} on {case}", result.reason)
        elif result.faulty:
            self._report.error(f"{op.name} can't be trialled on {case}: {result.reason}", op=op.name)
        elif result.status == Status.UNKNOWN:
            self._report.skip(f"{op.name}:{variant}", result.reason)
        else:
            about: Entry = {
                "stack": self.target.stack.id,
                "op": op.name,
                "variant": variant,
                "case": case,
                "kind": kind,
            }
            about["reproduce"] = self._reproduce(op, variant, case, result) if result.status in FAILURES else None
            self._report.trials.append(about | {"status": result.status, "reason": result.reason, "speedup": speedup})

    def _reproduce(self, op: OpInfo, variant: str, case: str, result: Result) -> str:
        return checking.command(self.target.workspace, *rejection(op.name, variant, case, result.reason).words)

    def _record_rerun(self, op: OpInfo, of: Comparison, bucket: str, pairing: Pairing) -> None:
        target = self.target
        verdict = judge([pairing], Purpose.RERUN)
        self._report.benchmarks.append(
            {"stack": target.stack.id, "op": op.name, "case": of.case, "bucket": bucket, "variant": of.variant}
            | {"before": of.rival, "before_microseconds": pairing.rival_microseconds}
            | {
                "microseconds": pairing.microseconds,
                "speedup": pairing.speedup,
                "low": pairing.low,
                "high": pairing.high,
                "held": verdict.standing == Standing.WON,
            }
        )
        if verdict.standing == Standing.LOST:
            why = f"taken back: through the public function on {of.case}, {verdict.why}"
            flip = target.flags.note(target.run.id, op.name, bucket, of.rival, of.variant, why, taken_back=True)
            self._report.flips.append(flip_entry(flip))


def _why(decision: Decision, bucket: str, variant: str) -> str:
    why = decision.off.get(variant) or decision.reasons.get(bucket, {}).get(variant)
    return f"{variant}: {why or 'this version of the op has no evidence for it here'}"
