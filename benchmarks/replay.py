"""How often the promotion rule is fooled by noise, and how often it sees a real gain, on recorded launch times.

    python benchmarks/replay.py FOLDER

FOLDER holds *.csv.gz files with the columns burst and microseconds: the times of one unchanged kernel, in order. Each
burst stands for one process. Consecutive launches are dealt to A and B as a trial deals them, and B's are divided by
the gain. The rerun through the public function is left out, so a real check is stricter.
"""

import csv
import gzip
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kernelgate.service.core.contests import PROCESSES, Standing, judge
from kernelgate.service.core.pairing import summarise
from kernelgate.service.core.records import Pairing
from kernelgate.trials import blocks

Bursts = Sequence[Sequence[float]]


def read(path: Path) -> Bursts:
    bursts = defaultdict(list)
    with gzip.open(path, "rt") as stream:
        for row in csv.DictReader(stream):
            bursts[row["burst"]].append(float(row["microseconds"]))
    return list(bursts.values())


def promotions(bursts: Bursts, gain: float, pairs: int, count: int = blocks.BLOCKS) -> int:
    rng = random.Random(0)
    promoted = 0
    for _ in range(pairs):
        processes: list[Pairing] = []
        for burst in rng.sample(bursts, PROCESSES):
            processes.append(_process(burst, gain, count, rng))
            if judge(processes).standing == Standing.LOST:
                break
        promoted += judge(processes).standing == Standing.WON
    return promoted


def _process(burst: Sequence[float], gain: float, count: int, rng: random.Random) -> Pairing:
    # From anywhere in the burst, the cold start included.
    launches = iter(burst[rng.randrange(len(burst) - 4 * (count + blocks.FEWEST_BLOCKS)) :])

    def time_each(order: str) -> list[float]:
        return [next(launches) / (gain if side == "B" else 1) for side in order]

    return summarise(blocks.measure(time_each, count, rng), blocks.measure(time_each, blocks.FEWEST_BLOCKS, rng))


if __name__ == "__main__":
    PAIRS = 10_000
    print(f"{'promoted, of ' + format(PAIRS, ','):24}{'equal':>8}{'1% gain':>9}{'3% gain':>9}{'5% gain':>9}")
    for file in sorted(Path(sys.argv[1]).glob("*.csv.gz")):
        recorded = read(file)
        print(f"{file.name:23}" + "".join(f"{promotions(recorded, gain, PAIRS):9}" for gain in (1, 1.01, 1.03, 1.05)))
