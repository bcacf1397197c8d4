"""The sum against PyTorch and a copy on this GPU, interleaved, on random data. Exits with 1 if a target is missed.

    kernelgate check && python benchmarks/sum.py

The targets are for the public function, with the flags that `check` set.
"""

import functools
import math
import random
import sys

import torch
from paired import GPU, pair, show

from kernelgate.kernels import reduce_sum
from kernelgate.kernels._launch import FLOATS
from kernelgate.status import Unanswerable

OF_COPY, OF_TORCH, NEVER_UNDER = 0.96, 0.99, 0.98
RANDOM_SHAPES = 20


def torch_sum(x: torch.Tensor, dim: int | None) -> torch.Tensor:
    return torch.sum(x, dim)


def described(x: torch.Tensor, dim: int | None) -> str:
    size = f"whole, {x.nbytes / 2**20:.0f} MiB" if dim is None else "×".join(map(str, x.shape))
    return f"{str(x.dtype).removeprefix('torch.')} {size}"


def targets(x: torch.Tensor, dim: int | None) -> list[bool]:
    label = f"{described(x, dim)}, {reduce_sum.chosen(x, dim)}, against"
    half = x.view(-1)[: x.numel() // 2]  # copying it moves as many bytes as the sum reads
    return [
        show(f"{label} a copy", pair(lambda *_: half.clone(), reduce_sum, x, dim), OF_COPY),
        show(f"{label} torch", pair(torch_sum, reduce_sum, x, dim), OF_TORCH),
    ]


def each_variant(x: torch.Tensor, dim: int | None) -> None:
    for name, variant in reduce_sum.variants.items():
        if variant.accepts and variant.accepts(x, dim) and reduce_sum.allowed([name], GPU):
            label = f"{described(x, dim)}, {name}, against torch"
            try:
                show(label, pair(torch_sum, variant.call, x, dim))
            except Unanswerable as why:
                print(f"{label}: {why}")


def random_shapes() -> list[bool]:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng, met = random.Random(0), []
    for turn in range(RANDOM_SHAPES):
        elements = 2 ** (rng.uniform(26, 28) if turn % 4 else rng.uniform(0, 26))
        cols = round(elements ** rng.random())
        x = torch.randn(math.ceil(elements / cols), cols, device=GPU, dtype=rng.choice(FLOATS))
        chosen = reduce_sum.chosen(x, -1)
        target = None if chosen == "baseline" else NEVER_UNDER  # the same kernel on both sides differs only by noise
        met.append(show(f"{described(x, -1)}, {chosen}, against torch", pair(torch_sum, reduce_sum, x, -1), target))
    return met


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians with 99% intervals")
    met = []
    for dtype in FLOATS:
        met += targets(torch.randn(2**30 // dtype.itemsize, device=GPU, dtype=dtype), None)
        met += targets(torch.randn(2048, 131072, device=GPU, dtype=dtype), -1)
    randn = functools.partial(torch.randn, device=GPU, dtype=torch.bfloat16)
    each_variant(randn(2**29), None)
    for size in ((2048, 131072), (64, 2**20), (16384, 4096), (2**18, 256), (2**20, 64), (2**23, 8)):
        each_variant(randn(size), -1)
    return not all(met + random_shapes())


if __name__ == "__main__":
    sys.exit(main())
