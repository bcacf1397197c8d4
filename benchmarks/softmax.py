"""Softmax against a copy and PyTorch on this GPU, interleaved, on random data. Exits with 1 if a target is missed.

    kernelgate check && python benchmarks/softmax.py [--compiled]

The targets go through the public function, with the flags that `check` set. `--compiled` adds torch.compile as a rival.
"""

import functools
import math
import random
import sys

import torch
from paired import GPU, pair, show

import kernelgate
from kernelgate.kernels import softmax

HEADLINES = ((32768, 4096), (1024, 131072))
WIDTHS = (1024, 1025, 2057, 4096, 5001, 8201, 16393, 30522, 32777, 50257, 65545, 128256, 131072, 131081, 200019)
WIDTHS += (229385, 262143, 262144)
LADDER = (77, 1024, 4096, 5001, 50257, 262143, 1000003)
UNSEEN_SHAPES = 24


def torch_softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, -1)


def scores(cols: int) -> torch.Tensor:
    """About 256 MiB. The rows are a multiple of 64, since a copy of an odd size is slower, and would flatter us."""
    return torch.randn(math.ceil(2**21 / cols) * 64, cols, device=GPU, dtype=torch.bfloat16)


def label(x: torch.Tensor, variant: str) -> str:
    return f"{len(x)}×{x.shape[1]}, {variant}, against"


def targets() -> bool:
    met = []
    for cols in WIDTHS:
        x = scores(cols)
        met.append(show(f"{label(x, softmax.chosen(x))} a copy", pair(torch.clone, softmax, x), 0.85))
    for shape in HEADLINES:
        x = torch.randn(shape, device=GPU, dtype=torch.bfloat16)
        name = label(x, softmax.chosen(x))
        show(f"{name} torch.softmax", pair(torch_softmax, softmax, x))
        if "--compiled" in sys.argv:
            show(f"{name} torch.compile", pair(torch.compile(torch_softmax, dynamic=False), softmax, x))
        x.requires_grad_()
        both_ways = [functools.partial(gradient, f, torch.randn_like(x)) for f in (torch_softmax, softmax)]
        show(f"{label(x, softmax.chosen(x))} torch, with the backward pass", pair(*both_ways, x))
    return all(met)


def gradient(function, dy: torch.Tensor, x: torch.Tensor) -> object:
    return torch.autograd.grad(function(x), x, dy)


def ladder() -> None:
    for cols in LADDER:
        x = scores(cols)
        show(f"{label(x, 'torch.softmax')} a copy", pair(torch.clone, torch_softmax, x))
        for name in softmax.allowed(list(softmax.variants), GPU):
            if softmax.variants[name].accepts(x):
                show(f"{label(x, name)} a copy", pair(torch.clone, softmax.function(name), x))


def unseen_shapes() -> bool:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng = random.Random(0)
    met = []
    for _ in range(UNSEEN_SHAPES):
        cols = round(2 ** rng.uniform(0, 20))
        cols = math.ceil(cols / 16) * 16 if rng.random() < 0.4 else cols
        dtype = rng.choice((torch.bfloat16, torch.float16, torch.float32))
        size = rng.uniform(25, 27) if rng.random() < 0.7 else rng.uniform(0, 25)
        x = torch.randn(math.ceil(2**size / cols), cols, device=GPU, dtype=dtype)
        variant = softmax.chosen(x)
        # The baseline against itself would measure only noise.
        if variant == "baseline":
            print(f"{dtype} {len(x)}×{cols} is left to torch")
        else:
            met.append(show(f"{dtype} {label(x, variant)} torch", pair(torch_softmax, softmax, x), 0.98))
    return all(met)


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16; medians with 99% intervals")
    met = targets()
    if kernelgate.enabled("softmax"):
        ladder()
        met &= unseen_shapes()
    return not met


if __name__ == "__main__":
    sys.exit(main())
