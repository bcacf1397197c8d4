"""Timing the same work on two stacks. Both processes stay alive and take turns, in ABBA blocks, so drift cancels."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgate.protocol import SampleTask, Task
from kernelgate.service.core import pairing
from kernelgate.service.core.contests import PROCESSES
from kernelgate.service.core.records import Pairing, Result
from kernelgate.service.pipeline.target import Target
from kernelgate.status import Status

# One process differs from the next by more than two kernels in one process do, and most of all on the host's side.
OP_MARGIN, STACK_MARGIN = 1.05, 1.10
_LEAST_MICROSECONDS = 1.0  # the same 6 µs kernel differs by 0.3 µs between two processes
_BLOCKS, _SLOW_BLOCKS = 6, 2

Ask = Callable[[Task], Result]


class Side(NamedTuple):
    target: Target
    flags: bytes


@dataclass(frozen=True)
class Measure:
    op: str
    case: str
    before: str  # the variant on each side
    after: str
    margin: float = OP_MARGIN
    slow: bool = False


class Failure(NamedTuple):
    result: Result
    on_candidate: bool


def direction(measure: Measure, rounds: Sequence[Pairing]) -> int:
    """1 if the candidate was faster by the margin in every round, -1 if it was slower, and otherwise 0.

    Launch cost can decide which variant a stack picks. So where the two differ, a change must show in eager calls too.
    """
    if any(abs(run.microseconds - run.rival_microseconds) < _LEAST_MICROSECONDS for run in rounds):
        return 0
    speedups = [run.speedup for run in rounds]
    if measure.before != measure.after:
        speedups += [run.eager_speedup for run in rounds]
    return (min(speedups) >= measure.margin) - (max(speedups) <= 1 / measure.margin)


def halfway(speedup: float) -> float:
    """The margin that tells whether a third stack is nearer to the one end of this change, or to the other."""
    return math.sqrt(max(speedup, 1 / speedup))


def compare(old: Side, new: Side, measures: Sequence[Measure]) -> dict[Measure, list[Pairing] | Failure]:
    """Both sides run with a candidate's environment variables."""
    with old.target.machine.confined(old.target.runtime) as runtime:
        return _in_rounds(Side(replace(old.target, runtime=runtime), old.flags), new, measures)


def _in_rounds(old: Side, new: Side, measures: Sequence[Measure]) -> dict[Measure, list[Pairing] | Failure]:
    """Each round is a fresh pair of processes, and takes only what has differed in every round so far."""
    rounds: dict[Measure, list[Pairing]] = {measure: [] for measure in measures}
    failures: dict[Measure, Failure] = {}
    machine, pending, left = old.target.machine, list(rounds), list[Measure]()
    with_peers = {benchmark.name for benchmark in old.target.catalogue.benchmarks if benchmark.gpus > 1}

    def time_those_left() -> None:
        """A measure that is cut short leaves nothing, so its two sides always come from one device."""
        with conversation(old) as ask_old, conversation(new) as ask_new:
            while left:
                if isinstance(found := _time(left[0], ask_old, ask_new), Failure):
                    failures[left.pop(0)] = found
                else:
                    rounds[left.pop(0)].append(found)
                machine.run.progress.advance()

    for number in range(1, PROCESSES + 1):
        if not pending:
            break
        machine.run.progress.begin(f"Timing both stacks in turn, round {number}", len(pending))
        left += pending
        machine.on_one_device(time_those_left, all_gpus=any(measure.op in with_peers for measure in pending))
        pending = [measure for measure in pending if measure not in failures and direction(measure, rounds[measure])]
    return {measure: failures.get(measure) or rounds[measure] for measure in rounds}


def task(op: str, variant: str, case: str, seed: int = 0) -> SampleTask:
    return {"kind": "sample", "op": op, "variant": variant, "case": case, "seed": seed}


def conversation(side: Side) -> AbstractContextManager[Ask]:
    return side.target.conversation(modules=side.target.modules, flags=side.flags, probing=True, all_gpus=True)


def _time(measure: Measure, ask_old: Ask, ask_new: Ask) -> Pairing | Failure:
    seed = random.getrandbits(31)
    sides = {"A": (ask_old, measure.before), "B": (ask_new, measure.after)}
    orders = ["AB", *(random.choice(("ABBA", "BAAB")) for _ in range(_SLOW_BLOCKS if measure.slow else _BLOCKS))]
    taken = []
    for order in orders:
        results = []
        for letter in order:
            ask, variant = sides[letter]
            results.append(ask(task(measure.op, variant, measure.case, seed)))
            if results[-1].status != Status.DONE:
                return Failure(results[-1], letter == "B")
        taken.append((order, results))
    device, eager = (  # the first two turns only warm up
        [{"order": order, "microseconds": [result.details[key] for result in results]} for order, results in taken[1:]]
        for key in ("microseconds", "eager_microseconds")
    )
    return pairing.summarise(device, eager)
