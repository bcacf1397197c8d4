"""Whether a model's new flags make it faster, by the promotion rule, and leave the whole program well."""

import math
from collections.abc import Sequence
from statistics import median

from kernelgate.protocol import LAYERS, Plan
from kernelgate.service.core import metrics
from kernelgate.service.core.contests import Standing, judge
from kernelgate.service.core.pairing import Blocks, pooled, summarise
from kernelgate.service.core.records import Pairing
from kernelgate.service.core.tunings import Tuning
from kernelgate.service.core.workload_runs import Runs
from kernelgate.service.pipeline.tuning.program import Program, Ran
from kernelgate.service.store.flags import Flag

# The program's own steps are timed in different processes, so one pair of runs may differ by this much for nothing.
_SLOWER, _PAIRS = 1.05, 3


class NoGain(Exception):
    """Its message is the reason."""


class Harmful(NoGain):
    """The program fails, slows down or prints other numbers."""


class Proof:
    """Each fresh process times the model's step on both sides, and then goes on as the program, on one of them."""

    def __init__(self, program: Program, plan: Plan, staged: Sequence[Flag], result: Tuning) -> None:
        self._program, self._plan, self._staged, self._result = program, plan, staged, result
        self._pairings: list[Pairing] = []
        self._startups: list[float] = []

    def make(self, searched: Blocks) -> None:
        """Raises NoGain. `searched` are the blocks from the process that chose the flags."""
        result = self._result
        self._add(searched)
        for pair in range(_PAIRS):
            steps = {side: self._steps(goes_on_with=side) for side in ((True, False) if pair % 2 else (False, True))}
            result.before_program_microseconds, result.program_microseconds = steps[False], steps[True]
            if (slowdown := steps[True] / steps[False]) <= _SLOWER:
                break
        else:
            raise Harmful(f"the repeated step is faster, but the program's own steps take {slowdown:.2f}× as long")
        self._require_metrics()
        assert result.before_microseconds and result.microseconds
        result.startup_seconds = median(self._startups)
        saved = (result.before_microseconds - result.microseconds) / 1e6
        result.repaid_after_steps = math.ceil(result.startup_seconds / saved)

    def _add(self, blocks: Blocks) -> None:
        result = self._result
        self._pairings.append(summarise(blocks, blocks))
        figures = pooled(self._pairings)
        result.before_microseconds, result.microseconds = figures.rival_microseconds, figures.microseconds
        result.speedup, result.low, result.high = figures.speedup, figures.low, figures.high
        if (verdict := judge(self._pairings)).standing == Standing.LOST:
            raise NoGain(f"the model's step isn't faster: {verdict.why}")

    def _steps(self, *, goes_on_with: bool) -> float:
        """The microseconds from one of the program's steps to the next, or of its only one."""
        stage = f"Timing the model again, then running the program {'with' if goes_on_with else 'without'} the result"
        ran = self._program.run(stage, self._plan | Plan(goes_on_with=goes_on_with), self._staged)
        is_short = len(ran.found.get("steps", ())) < self._plan["steps"] - self._plan["at"]
        if ran.failed or is_short or "problem" in ran.found:
            is_ours = goes_on_with and "blocks" in ran.found and ran.failed
            raise (Harmful if is_ours else NoGain)(went_wrong(ran, "with the new flags" if is_ours else "when timed"))
        kept = {one.choice: one.option for one in self._result.tried if one.kept and one.choice != LAYERS}
        if not kept.items() <= ran.found["choices"].items():
            raise NoGain("the model's flag doesn't take effect in a fresh process, as when its source keeps changing")
        self._startups.append(ran.found["startup_seconds"])
        self._add(ran.found["blocks"])
        steps = ran.found["steps"]
        periods = [step["period"] for step in steps if "period" in step]
        return 1e6 * median(periods[1:] or periods or [steps[0]["seconds"]])

    def _require_metrics(self) -> None:
        """The last value that it prints counts, so these runs go to their end."""
        program, runs = self._program, Runs()
        wanted = dict(program.workload.spec.metrics)
        while wanted:
            before = program.run("Running the whole program without", None, ())
            after = program.run("Running the whole program with", Plan(as_run=True), self._staged)
            if before.failed:
                raise NoGain(went_wrong(before, "in a whole run, so its metrics can't be compared"))
            if after.failed:
                raise Harmful(went_wrong(after, "with the new flags"))
            runs.pairs.append((before.run, after.run))
            for name, metric in list(wanted.items()):
                old, new = (
                    [metrics.number(run.metrics.get(name, "")) for run in side] for side in (runs.before, runs.after)
                )
                if not all(map(math.isfinite, old)):
                    raise NoGain(f"the pattern of the metric {name} finds no number, so it can't be compared")
                if not all(map(math.isfinite, new)):
                    raise Harmful(f"with the new flags, the metric {name} is no number")
                kind, why = metrics.drift(list(zip(old, new, strict=True)), metric.tolerance, metric.better, runs)
                if kind == "same":
                    del wanted[name]
                elif kind or runs.last:
                    raise (Harmful if kind else NoGain)(f"the metric {name} doesn't hold: {why}")


def went_wrong(ran: Ran, when: str) -> str:
    if problem := ran.found.get("problem"):
        return problem
    if not ran.failed:
        return "the program ended sooner than in its first run, as when it resumes from a checkpoint"
    last = ran.run.output.strip().rpartition("\n")[2][:300]
    return f"the program ends with {ran.run.ending} {when}" + (f": {last}" if last else "")
