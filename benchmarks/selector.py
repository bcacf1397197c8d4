"""The matmul selector against an exhaustive search, on random shapes that its constants weren't fitted to.

    python benchmarks/selector.py [SEED]

The search times every tile and cluster that wgmma.cu can do, whole and with three ways of splitting. Its five best are
timed again, and the winner is then paired with the selector's choice. Exits with 1 if a target is missed.
"""

import concurrent.futures
import functools
import itertools
import random
import sys
import time
from statistics import mean, median

import torch
from paired import GPU, pair

from kernelgate.cuda import compiler, kernel
from kernelgate.kernels._matmul import menus, paths, wgmma
from kernelgate.kernels._matmul.cases import inputs
from kernelgate.kernels._matmul.plan import Plan, lay_out
from kernelgate.kernels._matmul.selector import Option
from kernelgate.trials import timing

SHAPES = 40
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
TILES = [(m, n, *cluster) for m, n, cluster in itertools.product((64, 128), (64, 128, 192, 256), CLUSTERS)]


def compile_all(options: list[Option]) -> None:
    source, bf16 = compiler.read(wgmma.SOURCE), torch.bfloat16
    choices = itertools.product(options, (False, True), (False, True))
    forms = [wgmma.Form(option.tile, bf16, bf16, bf16, False, across, True, split) for option, across, split in choices]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda form: compiler.cached_cubin(source, kernel.arch(0), form.defines()), forms))


def every_plan(shape: tuple[int, int, int], options: list[Option]) -> list[Plan]:
    plans = set()
    for tile, workers, _ in options:
        last = lay_out(*shape, tile, workers).whole % workers or workers
        for sharers in (0, workers, workers // last * last, workers // last // 2 * last):
            plans.add(lay_out(*shape, tile, workers, sharers))
    return list(plans)


def fastest(launch: functools.partial[None], plans: list[Plan], rounds: int) -> list[Plan]:
    # The timer names each side by a letter.
    sides = {chr(index): functools.partial(launch, plan) for index, plan in enumerate(plans)}
    order = "".join(random.sample(list(sides) * rounds, len(sides) * rounds))
    for side in sides.values():
        side()
    times = list(zip(order, timing._gpu_times(sides, GPU, None, [], order), strict=True))
    return sorted(plans, key=lambda plan: median(us for side, us in times if side == chr(plans.index(plan))))


def uncached_microseconds(shape: tuple[int, int, int]) -> float:
    start = time.perf_counter()
    for _ in range(20):
        paths.plan_for.__wrapped__("wgmma", *shape, 2, False, 0)
    return (time.perf_counter() - start) / 20 * 1e6


def main(seed: int) -> int:
    rng, options, shares, costs = random.Random(seed), menus.wgmma_options(0, 2, TILES), [], []
    compile_all(options)
    while len(shares) < SHAPES:
        unit = rng.choice((8, 64, 128))
        m, n, k = (max(1, round(2 ** rng.uniform(low, 14) / unit)) * unit for low in (3, 7, 7))
        if m * n * k > 2**36:
            continue
        a, b = inputs(GPU, m, n, k, "bfloat16", rng.choice(("nn", "nt"))).values()
        launch = functools.partial(wgmma.launch, a, b, a.new_empty(m, n))
        chosen = paths.plan_for("wgmma", m, n, k, 2, False, 0)
        best = fastest(launch, fastest(launch, every_plan((m, n, k), options), 3)[:5], 15)[0]
        found = pair(functools.partial(launch, best), functools.partial(launch, chosen))
        shares.append(min(1, found.speedup))
        costs.append(uncached_microseconds((m, n, k)))
        if found.speedup < 0.93:
            print(f"{m}×{n}×{k}: {found.speedup:.1%} of {found.rival_microseconds:.1f} µs\n  {chosen}\n  {best}")
    print(f"{torch.cuda.get_device_name()}, {SHAPES} shapes: mean {mean(shares):.1%}, least {min(shares):.1%}")
    print(f"Choosing, uncached: median {median(costs):.0f} µs, most {max(costs):.0f} µs")
    return not (mean(shares) >= 0.95 and min(shares) >= 0.8 and max(costs) <= 100)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
