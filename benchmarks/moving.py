"""`transpose` and `copy` against a copy on this GPU, interleaved, on random data. Exits with 1 if a target is missed.

    kernelgate check && python benchmarks/moving.py

The targets are for the public functions, with the flags that `check` set. The ladders show every variant.
"""

import functools
import random
import sys
from collections.abc import Callable

import torch
from paired import GPU, pair, show

import kernelgate
from kernelgate.flags.ops import Op
from kernelgate.kernels import copy, transpose

OF_COPY, OF_TORCH = 0.93, 0.98
UNSEEN_SHAPES = 16
MIB = 2**20
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def random_tensor(shape: tuple[int, ...], dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
    return torch.randn(offset + torch.Size(shape).numel(), device=GPU, dtype=dtype)[offset:].view(shape)


def ladder(op: Op[..., torch.Tensor], label: str, x: torch.Tensor) -> None:
    for name, variant in op.variants.items():
        if variant.accepts and variant.accepts(x) and all(kernelgate.enabled(need, GPU) for need in variant.requires):
            show(f"  {label}, {name}", pair(torch.clone, variant.function, x))


def transposes() -> list[bool]:
    print("transpose, against a copy")
    met = []
    for name, dtype in DTYPES.items():
        x = random_tensor((16384, 16384), dtype)
        met.append(show(f"{name} 16384², gated: {transpose.chosen(x)}", pair(torch.clone, transpose, x), OF_COPY))
        show(f"  {name} 16384², torch", pair(torch.clone, transpose.baseline, x))
        ladder(transpose, f"{name} 16384²", x)
        for shape in ((8191, 8193), (1000, 197, 333), (2**24, 3), (10**6, 7, 9)):
            x = random_tensor(shape, dtype)
            show(f"{name} {'×'.join(map(str, shape))}, gated: {transpose.chosen(x)}", pair(torch.clone, transpose, x))
    return met


def copies() -> list[bool]:
    print("copy, against torch's")
    met = []
    for label, x in (
        ("fp32 1 GiB", random_tensor((2**28,), torch.float32)),
        ("bf16 256 MiB, misaligned", random_tensor((2**27,), torch.bfloat16, offset=1)),
        ("bf16 8192², transposed", random_tensor((8192, 8192), torch.bfloat16).T),
    ):
        met.append(show(f"{label}, gated: {copy.chosen(x)}", pair(copy.baseline, copy, x), OF_TORCH))
        if x.is_contiguous():
            ladder(copy, label, x)
    return met


def unseen_shapes() -> list[bool]:
    """A bucket's flag is set on a few cases and then applies to all its shapes. Is that borne out?"""
    rng, results = random.Random(0), []
    for _ in range(UNSEEN_SHAPES):
        count = 2 ** rng.choice((rng.uniform(0, 23), *[rng.uniform(23, 27)] * 4))
        rows = round(count ** rng.random())
        cols = round((count / rows) ** rng.choice((1, rng.random())))
        if rng.random() < 0.4:
            rows, cols = -(-rows // 8) * 8, -(-cols // 8) * 8
        shape = max(1, round(count / rows / cols)), rows, cols
        x = random_tensor(shape, rng.choice((torch.bfloat16, torch.float16, torch.float32)), rng.choice((0, 0, 1, 2)))
        for op, given in ((transpose, x), (copy, rng.choice((x, x.mT)))):
            if (name := op.chosen(given)) != "baseline":
                label = f"{op.name} {x.dtype} {'×'.join(map(str, given.shape))}, {name}"
                results.append((pair(op.baseline, op, given), label))
    print(f"{len(results)} of {2 * UNSEEN_SHAPES} random calls get a variant. The worst, against torch")
    results.sort(key=lambda result: result[0].speedup)
    return [show(label, found, OF_TORCH) for found, label in results[:3]]


def replayed(work: Callable[[], object]) -> Callable[[], None]:
    """As a CUDA graph, since these kernels take less time than their launches."""
    graph = torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def reuse() -> None:
    """Each side has its own buffer, or the lines that one leaves in L2 would serve the other."""
    if copy.chosen(torch.ones(MIB, device=GPU), reused=True) != "persisting":
        return
    print(
        "8 copies of a buffer, with 128 MiB of other traffic after each: reused=True, against the same kernel without"
    )
    other = random_tensor((16 * MIB,), torch.float32)

    def laps(move: Callable[[torch.Tensor], object], x: torch.Tensor) -> None:
        for _ in range(8):
            move(x)
            other.neg()

    for size in (8, 16, 64):
        x, twin = random_tensor((2, size * MIB // 4), torch.float32)  # a graph doesn't keep its inputs alive
        plain = replayed(functools.partial(laps, copy.function("vector"), x))
        kept = replayed(functools.partial(laps, functools.partial(copy, reused=True), twin))
        show(f"  {size} MiB", pair(plain, kept))


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians with 99% intervals")
    met = [*transposes(), *copies(), *unseen_shapes()]
    reuse()  # last, since it leaves lines in L2
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
