"""Choosing a plan with a model of the GPU. Nothing is timed: the same product on the same GPU gets the same plan.

The model takes the slowest of three things, softened where they are close: one worker's chain of steps, the traffic
from L2, and the traffic from memory. Its constants were fitted on an H200; benchmarks/selector.py tests it.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from kernelgate.kernels._matmul.plan import LINE, Plan, Tile, is_worth_keeping, lay_out

# In cycles of the SM's highest clock.
_SM_LINE = 1.97  # for an SM to take in a line
_L2_LINE = 4.1  # for L2 to deliver one, times the number of SMs
_MERGED = 0.59  # of that, for whole lines that are loaded with no hint and no multicast: SMs seem to share those
_LATENCY = 2380  # from a stage's release until it is full again
_MEMORY_SHARE = 0.86  # of the bus's rate
_TILE_END = 1800 / 32768  # for each element of a tile
_LARGE_CLUSTER = 230  # to start a cluster of more than two blocks
_FIX_UP = 3000  # the second kernel. It is set high, since a narrow gain isn't worth a second launch from Python.
_FIX_UP_SLOT = 40  # each of the slots that one of its threads adds
_PARTIAL = 14500 / 32768  # each partial sum, if all SMs write one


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
    a_merged, b_merged = 1 if k % step else _MERGED, 1 - (1 - _MERGED) / 2 * ((k % step == 0) + (n % step == 0))
    a_kept, b_kept = (is_worth_keeping(size * steps * LINE, gpu.l2_bytes) for size in (m, n))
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
        a_cost = a_merged if cluster_n == 1 and (a_kept or (tiles_n > 1 and tiles > workers)) else 1
        b_cost = b_merged if cluster_m == 1 and (b_kept or (tiles_m > 1 and tiles > workers)) else 1
        traffic = (l2_line * (m * tiles_n * a_cost + n * tiles_m * b_cost)) ** 4
        traffic += (memory_line * (m + n * bands)) ** 4
        if (least := traffic**0.25) >= shared[0] or (least >= whole[0] and not always):
            continue  # its traffic alone takes longer than a plan in hand
        busy = max(option.cycles, _SM_LINE * (rows + (n if n < tile_n else tile_n)))
        resident, waves, last = -(-workers * cluster // sms), tiles // workers, tiles % workers
        pace, end = max(busy * resident, _LATENCY / stages), _TILE_END * tile_m * tile_n
        start, chain = _LARGE_CLUSTER * (cluster > 2), waves * (steps * pace + end)
        tail = steps * max(busy * -(-last * cluster // sms), _LATENCY / stages) + end if last else 0
        cycles = start + ((chain + tail) ** 4 + traffic) ** 0.25
        if cycles < whole[0]:
            whole = (cycles, option, 0)
        if not last or never:
            continue
        # With a whole number of sharers for each tile, they all keep in step along K, and write half as many sums.
        sharers, pieces = min(workers // last, max(2, steps // 2)) * last, 1
        if sharers == last or steps == 1:
            sharers, pieces = min(workers, last * steps), 2
        if sharers > last:
            partials = pieces * rows * tile_n * _PARTIAL * sharers * cluster / sms
            cycles = start + ((chain + -(-last * steps // sharers) * pace) ** 4 + traffic) ** 0.25
            cycles += _FIX_UP + _FIX_UP_SLOT * sharers / last + partials
            if cycles < shared[0]:
                shared = (cycles, option, sharers)
    bar = math.inf if always else whole[0]
    _, option, sharers = shared if shared[0] < bar else whole
    return lay_out(m, n, k, option.tile, option.workers, sharers)
