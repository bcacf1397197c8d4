"""The promotion rule: who wins one bucket on its timings, for eager calls and for those in a CUDA graph."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import geometric_mean, median
from typing import ClassVar, NamedTuple

from kernelgate.flags import graphs
from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core import graph_entrants
from kernelgate.service.core.pairing import gain_text
from kernelgate.service.core.records import (
    RERUNS,
    Comparison,
    Pairing,
    Purpose,
    Timing,
)
from kernelgate.status import Status

MARGIN = 1.02
PROCESSES = 3
# The rerun is one more draw from the same noise. Held to the full margin, it would undo half of the true 2% gains.
RERUN_MARGIN = 1.01
HOPELESS = 0.7  # with the launch cost, in any one process: too far behind to be the host's noise
# A winner and its fallback. The rest of a long ladder is timed in one process, unless one of these drops out.
FINALISTS = 2


class Standing(Enum):
    WON = auto()
    LOST = auto()
    OPEN = auto()


class Verdict(NamedTuple):
    standing: Standing
    why: str
    speedup: float = 1.0
    wanted: tuple[Comparison, ...] = ()  # what is still open


@dataclass
class Decision:
    # For each bucket with a winner: that variant, then the others that beat the baseline.
    # Captured calls have a name and a ranking of their own where they get something else.
    rankings: dict[str, list[str]] = field(default_factory=dict)
    # The same for the buckets that flip if their reruns bear it out.
    proposed: dict[str, list[str]] = field(default_factory=dict)
    off: dict[str, str] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)
    reasons: dict[str, dict[str, str]] = field(default_factory=dict)
    checks_wanted: list[tuple[str, str]] = field(default_factory=list)
    timings_wanted: list[Comparison] = field(default_factory=list)


def judge(processes: Sequence[Pairing], purpose: Purpose = Purpose.TRIAL) -> Verdict:
    """One comparison on one case, from what each fresh process measured."""
    margin, needed = (RERUN_MARGIN, 1) if purpose in RERUNS else (MARGIN, PROCESSES)
    if processes and (worst := min(run.speedup for run in processes)) < margin:
        return Verdict(Standing.LOST, f"{worst:.3f}×, and {margin}× is needed")
    if processes and (low := min(run.low for run in processes)) <= 1:
        return Verdict(Standing.LOST, f"a gain within the noise (the interval reaches down to {low:.3f}×)")
    if processes and (run := min(processes, key=lambda run: run.eager_speedup)).eager_speedup < HOPELESS:
        return _lost_to_the_launch(run.speedup, run.eager_speedup)
    if len(processes) < needed and sum(run.eager_speedup < 1 for run in processes) <= needed // 2:
        return Verdict(Standing.OPEN, f"timed in {len(processes)} of {needed} processes")
    speedup, eager = median(run.speedup for run in processes), median(run.eager_speedup for run in processes)
    if eager < 1:
        return _lost_to_the_launch(speedup, eager)
    return Verdict(Standing.WON, f"{speedup:.2f}×", speedup)


def _lost_to_the_launch(speedup: float, eager: float) -> Verdict:
    return Verdict(Standing.LOST, f"{speedup:.2f}× on the device, but {eager:.3f}× with the launch cost")


@dataclass
class _Contest:
    """The choice for one bucket. `cases` holds, for each variant, the bucket's cases that it is right on."""

    decision: Decision
    timings: Mapping[Comparison, list[Pairing]]
    bucket: str
    cases: Mapping[str, list[str]]
    compiling: Collection[str]  # these call torch.compile, which costs each fresh process many seconds

    trial: ClassVar[Purpose]
    rerun: ClassVar[Purpose]

    def _promote(self, leader: str, choice: str, ranking: list[str]) -> str:
        """The leader, once it has beaten the choice in a trial and a rerun. Until then, the choice."""
        reasons, duel = self.decision.reasons[self.bucket], self._match(self.trial, leader, choice)
        if duel.standing != Standing.WON:
            reasons[leader] = duel.why
            self.decision.timings_wanted += duel.wanted
        elif (rerun := self._match(self.rerun, leader, choice)).standing == Standing.WON:
            return leader
        else:
            self.decision.timings_wanted += rerun.wanted
            reasons[leader] += "; not yet rerun through the public function"
            self.decision.proposed[self.bucket] = ranking
        return choice

    def _match(self, purpose: Purpose, variant: str, rival: str) -> Verdict:
        """A variant wins only by winning on each case in the bucket that both sides accept."""
        cases = [case for case in self.cases[variant] if rival == BASELINE or case in self.cases[rival]]
        comparisons = [Comparison(purpose, variant, rival, case) for case in cases]
        verdicts = {of: judge(self.timings.get(of, []), purpose) for of in comparisons}
        if not verdicts:
            return Verdict(Standing.LOST, f"it shares no case with {rival}")
        for standing in (Standing.LOST, Standing.OPEN):
            if found := [of for of, verdict in verdicts.items() if verdict.standing == standing]:
                why = f"against {rival} on {found[0].case}: {verdicts[found[0]].why}"
                return Verdict(standing, why, wanted=tuple(found) if standing == Standing.OPEN else ())
        speedup = geometric_mean(verdict.speedup for verdict in verdicts.values())
        return Verdict(Standing.WON, f"{speedup:.2f}× {rival}, over {PROCESSES} fresh processes", speedup)

    def _gain(self, variant: str) -> str | None:
        """From the rerun that bore its flip out, on the case where it gained least, as a check's summary has it."""
        reruns = {
            of: runs[-1]
            for of, runs in self.timings.items()
            if of.purpose == self.rerun and of.variant == variant and of.case in self.cases[variant] and runs
        }
        if not reruns:
            return None
        rival = list(reruns)[-1].rival
        of, run = min((item for item in reruns.items() if item[0].rival == rival), key=lambda item: item[1].speedup)
        figures = gain_text(run.speedup, run.low, run.high, run.rival_microseconds, run.microseconds)
        return f"{figures} against {rival} on {of.case}"

    def _taken_back(self, variant: str) -> Verdict | None:
        for of, processes in self.timings.items():
            if of.purpose == self.rerun and of.variant == variant and of.case in self.cases[variant]:
                verdict = judge(processes, self.rerun)
                if verdict.standing == Standing.LOST:
                    return Verdict(Standing.LOST, f"taken back: through the public function, {verdict.why}")
        return None


class EagerContest(_Contest):
    trial, rerun = Purpose.TRIAL, Purpose.RERUN

    def settle(self, incumbent: str | None) -> list[str]:
        """Gives the variants that have qualified or still may."""
        reasons = self.decision.reasons[self.bucket] = {}
        verdicts = {name: self._taken_back(name) or self._match(Purpose.TRIAL, name, BASELINE) for name in self.cases}
        speedups, open_still = {}, []
        for variant, verdict in verdicts.items():
            reasons[variant] = verdict.why
            if verdict.standing == Standing.WON:
                speedups[variant] = verdict.speedup
            elif verdict.wanted and variant != incumbent and (ahead := self._ahead_of(variant, verdicts)):
                reasons[variant] = f"not timed further, since it is behind {' and '.join(ahead)}"
            else:
                self.decision.timings_wanted += verdict.wanted
                open_still += [variant] if verdict.wanted else []
        qualified = sorted(speedups, key=lambda variant: -speedups[variant])
        choice = incumbent if incumbent in qualified else BASELINE
        if qualified and qualified[0] != choice:
            choice = self._promote(qualified[0], choice, qualified)
        if choice != BASELINE:
            reasons[choice] = self._gain(choice) or reasons[choice]
            self.decision.rankings[self.bucket] = [choice, *(other for other in qualified if other != choice)]
        return qualified + open_still

    def _ahead_of(self, variant: str, verdicts: Mapping[str, Verdict]) -> list[str]:
        """The finalists, if this variant isn't among them. Only those count that take all the cases that it takes."""
        cases = self.cases[variant]
        if not all(self.timings.get(Comparison(Purpose.TRIAL, variant, BASELINE, case)) for case in cases):
            return []
        bests = {
            name: self._best(name, cases)
            for name, verdict in verdicts.items()
            if verdict.standing != Standing.LOST and set(cases) <= set(self.cases[name])
        }
        ahead = [name for name in sorted(bests, key=lambda name: -bests[name]) if bests[name] or name == variant]
        del ahead[ahead.index(variant) :]
        finalists = [*ahead[:1], *(name for name in ahead[1:] if name not in self.compiling)][:FINALISTS]
        return finalists if len(finalists) == FINALISTS or variant in self.compiling else []

    def _best(self, variant: str, cases: Sequence[str]) -> float:
        """More evidence can only raise it, so a finalist stays one. A run lost to the launch cost doesn't count."""
        runs = [self.timings.get(Comparison(Purpose.TRIAL, variant, BASELINE, case), []) for case in cases]
        bests = [max((run.speedup for run in each if run.eager_speedup >= 1), default=0.0) for each in runs]
        return geometric_mean(bests) if all(bests) else 0.0


@dataclass
class GraphContest(_Contest):
    """The choice for a bucket's captured calls. To take them, a variant beats the baseline and the eager choice.

    It runs beside the eager contest, so until that is settled its rivals are all who may win there.
    """

    refusals: Sequence[Timing]  # of all the op's buckets

    trial, rerun = Purpose.GRAPH_TRIAL, Purpose.GRAPH_RERUN

    def settle(self, incumbent: str | None, winning: list[str]) -> None:
        bucket, decision = graphs.bucket_of(self.bucket), self.decision
        eager = decision.proposed.get(bucket) or decision.rankings.get(bucket, [])
        reasons = self._refused()
        unable = {name for name in winning if self._is_refused_when_warm(name)}
        # A variant that compiles would do so inside the capture, as a program's warm-up doesn't run it.
        barred = {*reasons, *self.compiling}
        rivals = [name for name in eager or winning if name not in unable]
        is_settled = bool(eager) and bucket not in decision.proposed
        speedups = {}
        for name in graph_entrants.best(self.cases, self.timings, rivals, barred, is_settled=is_settled):
            shared = [one for one in rivals if one != name and set(self.cases[one]) & set(self.cases[name])]
            verdict = self._taken_back(name) or self._against(
                name, [] if name in rivals else shared[: 1 if eager else 2]
            )
            reasons[name] = verdict.why
            decision.timings_wanted += verdict.wanted
            if verdict.standing == Standing.WON and name not in rivals:
                speedups[name] = verdict.speedup, shared[0] if shared and eager else BASELINE
        if reasons:
            decision.reasons[self.bucket] = reasons
        choice = incumbent if incumbent in speedups else None
        if speedups and (leader := max(speedups, key=lambda name: speedups[name][0])) != choice:
            choice = leader if self._promote(leader, choice or speedups[leader][1], [leader]) == leader else choice
        if choice:
            reasons[choice] = self._gain(choice) or reasons[choice]
            decision.rankings[self.bucket] = [choice]
        elif (running := decision.rankings.get(bucket)) and running[0] in unable:
            reasons[BASELINE] = f"{running[0]} can't be captured"
            decision.rankings[self.bucket] = [BASELINE]

    def _against(self, variant: str, rivals: Sequence[str]) -> Verdict:
        verdicts = [self._match(self.trial, variant, rival) for rival in (BASELINE, *rivals)]
        if lost := [verdict for verdict in verdicts if verdict.standing == Standing.LOST]:
            return lost[0]
        if waiting := [verdict for verdict in verdicts if verdict.standing == Standing.OPEN]:
            return waiting[0]._replace(wanted=tuple(of for verdict in waiting for of in verdict.wanted))
        return verdicts[0]

    def _refused(self) -> dict[str, str]:
        """Why each is out. A failed rerun counts in every bucket, as only one of them can be a first launch."""
        found = {}
        for timing in self.refusals:
            of, side = timing.of, _refuser(timing)
            for name, cases in self.cases.items():
                if (side in (name, BASELINE) and of.case in cases) or (side, of.purpose) == (name, self.rerun):
                    found[name] = f"on {of.case}, {timing.reason}"
        return found

    def _is_refused_when_warm(self, variant: str) -> bool:
        """Whether it can't be captured here even after a warm-up of its own, which an eager winner gets."""
        mine = (timing.of for timing in self.refusals if _refuser(timing) == variant)
        return any(of.purpose == self.trial and of.case in self.cases[variant] for of in mine)


def _refuser(timing: Timing) -> str:
    return timing.of.variant if timing.status == Status.UNSUPPORTED else timing.of.rival
