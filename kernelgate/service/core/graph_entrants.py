"""Which variants are worth timing in a CUDA graph: those whose eager timings say that the launch could matter."""

from collections.abc import Collection, Mapping, Sequence
from statistics import geometric_mean

from kernelgate.flags.overrides import BASELINE
from kernelgate.service.core.records import Comparison, Pairing, Purpose

MOST = 2
# A single launch after a flush misjudges a short call by about this much.
SHORT_MICROSECONDS, NEAR_MISS = 100.0, 0.9
# A narrower lead may yet be lost. To time such a variant in a graph only then would take three more processes.
SAFE_LEAD = 1.15


def best(
    cases: Mapping[str, list[str]],
    timings: Mapping[Comparison, list[Pairing]],
    winning: Collection[str],
    barred: Collection[str],
    *,
    is_settled: bool,
) -> list[str]:
    """`cases` are one bucket's, by variant. `winning` are those that have won its eager calls, or still may."""

    def runs(variant: str, case: str, purpose: Purpose = Purpose.TRIAL) -> list[Pairing]:
        return timings.get(Comparison(purpose, variant, BASELINE, case), [])

    def gain(variant: str, among: Sequence[str]) -> float:
        """On the device, in the first process. It is 0 unless all of these cases were timed."""
        firsts = [found[0].speedup if (found := runs(variant, case)) else 0.0 for case in among]
        return geometric_mean(firsts) if firsts and all(firsts) else 0.0

    timed = {name: [case for case in own if runs(name, case)] for name, own in cases.items()}
    firsts = {name: [runs(name, case)[0] for case in own] for name, own in timed.items()}
    safe = [name for name in winning if is_settled or not any(map(_is_narrow, firsts[name]))]

    def may_gain(name: str) -> bool:
        if not all(run.speedup > 1 or (_is_short(run) and run.speedup >= NEAR_MISS) for run in firsts[name]):
            return False
        every = [
            run for case in timed[name] for kind in (Purpose.TRIAL, Purpose.RERUN) for run in runs(name, case, kind)
        ]
        is_ahead = all(gain(name, timed[name]) > gain(other, timed[name]) for other in safe)
        return is_ahead and any(map(_is_launch_bound, every))

    found = [name for name in cases if name not in barred and name not in safe and may_gain(name)]
    return sorted(found, key=lambda name: -gain(name, timed[name]))[:MOST]


def _is_short(run: Pairing) -> bool:
    return run.rival_microseconds < SHORT_MICROSECONDS


def _is_launch_bound(run: Pairing) -> bool:
    """Whether the launch may hide a gain, or has been seen to."""
    return _is_short(run) or run.eager_speedup < 1 < run.low or run.eager_speedup * SAFE_LEAD < run.speedup


def _is_narrow(run: Pairing) -> bool:
    return _is_launch_bound(run) and min(run.speedup, run.eager_speedup) < SAFE_LEAD
