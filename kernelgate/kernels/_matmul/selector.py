"""Choosing a plan with a model of the GPU. Nothing is timed: the same product on the same GPU gets the same plan.

The model takes the slowest of three things, softened where they are close: one worker's chain of steps, the traffic
from L2, and the traffic from memory. Its constants were fitted on an H200; benchmarks/selector.py tests it.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from kernelgate.kernels._matmul.plan import LINE, Plan, Tile, lay_out

# In cycles of the SM's highest clock.
_SM_LINE = 1.6  # for an SM to take in a line
_L2_LINE = 3.5  # for L2 to deliver one, times the number of SMs
_LATENCY = 2400  # from a stage's release until it is full again
_MEMORY_SHARE = 0.87  # of the bus's rate
_STRADDLE = 0.32  # more traffic where rows don't start on a line
_TILE_END = 1000 / 32768  # for each element of a tile
_FIX_UP, _FIX_UP_SLOT = 3600, 70  # the second kernel, and each of the slots that one of its threads adds
_PARTIAL_ALONE, _PARTIAL_ALL = 1800 / 32768, 8000 / 32768  # each partial sum: for its SM, and if all SMs write one


class Gpu(NamedTuple):
    sms: int
    shared_per_block: int
    shared_per_sm: int
    registers: int  # on an SM
    l2_bytes: int
    memory_pace: float  # bytes in a cycle
    matrix_pace: int  # 16-bit multiply-adds by an SM in a cycle


class Option(NamedTuple):
    tile: Tile
    workers: int  # that run at once
    cycles: float  # of arithmetic in a step, with the SM to itself


class Splitting(Enum):
    NEVER = auto()
    IF_FASTER = auto()
    ALWAYS = auto()  # wherever there is a last wave to share out


def select(m: int, n: int, k: int, gpu: Gpu, options: Sequence[Option], splitting: Splitting) -> Plan:
    step = options[0].tile.k
    steps, sms = -(-k // step), gpu.sms
    # B's rows run along N or K, whichever way it lies.
    a_waste, b_waste = 1 + _STRADDLE * (k % step > 0), 1 + _STRADDLE / 2 * ((k % step > 0) + (n % step > 0))
    b_spills = 3 * n * steps * LINE > gpu.l2_bytes  # so each band of tiles fetches it again
    memory_line, l2_line = steps * LINE / (_MEMORY_SHARE * gpu.memory_pace), steps * _L2_LINE / sms
    whole = shared = (math.inf, options[0], 0)
    never, always = splitting is Splitting.NEVER, splitting is Splitting.ALWAYS
    for option in options:
        tile_m, tile_n, _, _, stages, cluster_m, cluster_n = option.tile
        if (cluster_m > 1 and tile_m * cluster_m >= 2 * m) or (cluster_n > 1 and tile_n * cluster_n >= 2 * n):
            continue
        workers, cluster = option.workers, cluster_m * cluster_n
        tiles_m, tiles_n = -(-m // (tile_m * cluster_m)), -(-n // (tile_n * cluster_n))
        tiles, rows = tiles_m * tiles_n, m if m < tile_m else tile_m
        bands = 1 + int(tiles_m / (workers * tile_n * cluster_n / (tile_m * cluster_m)) ** 0.5) if b_spills else 1
        traffic = (l2_line * (m * tiles_n * a_waste + n * tiles_m * b_waste)) ** 4
        traffic += (memory_line * (m + n * bands)) ** 4
        if (least := traffic**0.25) >= shared[0] or (least >= whole[0] and not always):
            continue  # its traffic alone takes longer than a plan in hand
        busy = max(option.cycles, _SM_LINE * (rows * a_waste + (n if n < tile_n else tile_n) * b_waste))
        resident, waves, last = -(-workers * cluster // sms), tiles // workers, tiles % workers
        pace, end = max(busy * resident, _LATENCY / stages), _TILE_END * tile_m * tile_n
        chain = waves * (steps * pace + end)
        tail = steps * max(busy * -(-last * cluster // sms), _LATENCY / stages) + end if last else 0
        cycles = ((chain + tail) ** 4 + traffic) ** 0.25
        if cycles < whole[0]:
            whole = (cycles, option, 0)
        if not last or never:
            continue
        # With a whole number of sharers for each tile, they all keep in step along K, and write half as many sums.
        sharers, pieces = min(workers // last, max(2, steps // 2)) * last, 1
        if sharers == last or steps == 1:
            sharers, pieces = min(workers, last * steps), 2
        if sharers > last:
            partials = pieces * rows * tile_n * (_PARTIAL_ALONE + _PARTIAL_ALL * sharers * cluster / sms)
            cycles = ((chain + -(-last * steps // sharers) * pace) ** 4 + traffic) ** 0.25
            cycles += _FIX_UP + _FIX_UP_SLOT * sharers / last + partials
            if cycles < shared[0]:
                shared = (cycles, option, sharers)
    bar = math.inf if always else whole[0]
    _, option, sharers = shared if shared[0] < bar else whole
    return lay_out(m, n, k, option.tile, option.workers, sharers)
