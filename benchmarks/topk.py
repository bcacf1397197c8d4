"""Top-k against PyTorch on this GPU, interleaved. Exits with 1 if a target is missed.

    kernelgate check && python benchmarks/topk.py

It is called through the public function, with the flags that `check` set.
"""

import math
import random
import statistics
import sys

import torch
from paired import GPU, pair, show

from kernelgate.kernels import topk
from kernelgate.kernels._topk import cases

SHAPES = [(65536, 256, 8), (4096, 4096, 32), (64, 131072, 50), (1024, 4096, 400)]
BAD_DATA = ("equal", "rising", "falling", "few values", "masked")
MOST_MERGING = (4096, 4096, 1024, torch.bfloat16)
UNSEEN_SHAPES = 20
EACH, MEAN, NEVER_UNDER = 2, 4, 0.98


def label(x: torch.Tensor, k: int, variant: str | None = None) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {len(x)}×{x.shape[1]} k={k}, {variant or topk.chosen(x, k)}"


def targets(dtype: torch.dtype) -> bool:
    """A copy moves twice the bytes that top-k must, so 2× a copy is one read of the input."""
    met, speedups = [], []
    for rows, cols, k in SHAPES:
        x = torch.randn(rows, cols, device=GPU, dtype=dtype)
        found = pair(torch.topk, topk, x, k)
        speedups.append(found.speedup)
        met.append(show(label(x, k), found, EACH))
        if dtype == torch.float32:
            show("  against a copy", pair(lambda x, k: x.clone(), topk, x, k))
            for name, variant in topk.variants.items():
                if name != topk.chosen(x, k) and variant.accepts is not None and variant.accepts(x, k):
                    show(f"  {name} against torch", pair(torch.topk, variant.call, x, k))
    mean = statistics.geometric_mean(speedups)
    print(f"geometric mean {mean:.1f}×  {'meets' if mean >= MEAN else 'MISSES'} {MEAN}×")
    return all(met) and mean >= MEAN


def bad_data() -> bool:
    met = []
    for rows, cols, k, dtype in [*((*shape, torch.float32) for shape in SHAPES), MOST_MERGING]:
        for kind in BAD_DATA:
            x = cases.draw(kind, rows, cols, dtype, GPU)
            met.append(show(f"{label(x, k)}, {kind}", pair(torch.topk, topk, x, k), NEVER_UNDER))
    return all(met)


def unseen_shapes() -> bool:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng, met = random.Random(0), []
    for _ in range(UNSEEN_SHAPES):
        cols = round(2 ** rng.uniform(1, 19))
        k = min(cols, round(2 ** rng.uniform(0, 10)))
        x = torch.randn(math.ceil(2 ** rng.uniform(14, 25) / cols), cols, device=GPU, dtype=rng.choice(cases.DTYPES))
        if topk.chosen(x, k) == "baseline":
            print(label(x, k))
        else:
            met.append(show(label(x, k), pair(torch.topk, topk, x, k), NEVER_UNDER))
    return all(met)


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians with 99% intervals")
    return not all([*map(targets, cases.DTYPES), bad_data(), unseen_shapes()])


if __name__ == "__main__":
    sys.exit(main())
