"""Softmax against PyTorch on this GPU, interleaved, on random data. Exits with 1 if a target is missed.

    kernelgate check && python benchmarks/softmax.py

It is called through the public function, with the flags that `check` set.
"""

import math
import random
import sys

import torch
from paired import GPU, pair, show

import kernelgate
from kernelgate.kernels import softmax

UNSEEN_SHAPES = 100


def torch_softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, -1)


def unseen_shapes() -> None:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng = random.Random(0)
    results = []
    while len(results) < UNSEEN_SHAPES:
        cols = round(2 ** rng.uniform(7, 18))
        cols = cols // 16 * 16 if rng.random() < 0.5 else cols
        dtype = rng.choice((torch.bfloat16, torch.float16, torch.float32))
        x = torch.randn(math.ceil(2 ** rng.uniform(20, 27) / cols), cols, device=GPU, dtype=dtype)
        if softmax.chosen(x) != "baseline":
            results.append((pair(torch_softmax, softmax, x), f"{dtype} {len(x)}×{cols}, {softmax.chosen(x)}"))
    for field in ("speedup", "eager_speedup"):
        ranked = sorted((getattr(found, field), label) for found, label in results)
        slower = sum(value < 1 for value, _ in ranked)
        median = ranked[len(ranked) // 2][0]
        print(f"{len(ranked)} random promoted shapes, {field}: median {median:.2f}×, {slower} under 1×")
        for value, label in ranked[:3]:
            print(f"  {value:.3f}× {label}")


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16; medians with 99% intervals")
    met = []
    for rows, cols, target in ((32768, 4096, 2.5), (1024, 131072, 1.5)):
        x = torch.randn(rows, cols, device=GPU, dtype=torch.bfloat16)
        label = f"softmax {rows}×{cols}, {softmax.chosen(x)}, against"
        met.append(show(f"{label} torch.softmax", pair(torch_softmax, softmax, x), target))
        show(f"{label} torch.compile", pair(torch.compile(torch_softmax, dynamic=False), softmax, x))
        show(f"{label} a copy", pair(torch.clone, softmax, x))
    show("a copy against itself", pair(torch.clone, torch.clone, x))
    if kernelgate.enabled("softmax"):
        unseen_shapes()
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
