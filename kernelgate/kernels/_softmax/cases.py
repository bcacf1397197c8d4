"""Softmax's size classes, and the cases that stand for them."""

from typing import Any

import torch

from kernelgate.kernels._launch import FLOATS, needs_grad

# The most bytes of a row in each class. Each but the last is where a wider group of threads has to take over.
NARROW = 256  # a few vectors
WARP = 2 << 10  # four vectors for each lane
BLOCK = 64 << 10  # an SM has room for two such rows, so one is read while the other is worked on
SMALL_CLUSTER = 256 << 10  # eight blocks of 256 threads; 16 blocks can gain only beyond it
CLUSTER = 1 << 20  # eight blocks that each fill an SM
_CLASSES = (
    (NARROW, "256 B"),
    (WARP, "2 KiB"),
    (BLOCK, "64 KiB"),
    (SMALL_CLUSTER, "256 KiB"),
    (CLUSTER, "1 MiB"),
)
# Below this many elements, torch's kernel may be done sooner than a slow host can launch ours...
_LARGE = 2**25
# ...unless the rows are this wide, as a large vocabulary is: torch gives each to a single block.
_WIDE = 100_000
# A router's scores are so few that the time goes on starting a kernel.
_EXPERTS, _ROUTED = 512, 2**22
# A backward pass through Python costs the host some 200 µs more than torch's does.
_LARGE_BYTES_WITH_GRADIENTS = 2**28


def on_last_dim(x: torch.Tensor, dim: int) -> bool:
    return x.ndim > 0 and (dim == -1 or dim == x.ndim - 1)


def size_class(x: torch.Tensor, dim: int = -1) -> str:
    if not on_last_dim(x, dim):
        return "other dim"
    cols = x.shape[-1]
    # torch's own kernel is as fast as a copy on these: a warp to a row, every lane busy.
    suits_torch = x.dtype == torch.float32 and cols <= 1024 and cols % 128 == 0 and not needs_grad(x)
    if cols <= _EXPERTS and x.numel() <= (_ROUTED // 4 if suits_torch else _ROUTED):
        return "few short rows"
    if suits_torch:
        return "torch's widths"
    for limit, name in _CLASSES:
        if cols * x.dtype.itemsize <= limit:
            if x.numel() >= _fewest(x.dtype, needs_grad(x)):
                return f"rows<={name}"
            return "few wide rows" if cols >= _WIDE else "small"
    # However few they are, unless a backward pass adds its launch cost.
    return "small" if needs_grad(x) and x.numel() < _fewest(x.dtype, True) else "wider rows"


def _fewest(dtype: torch.dtype, gradients: bool) -> int:
    return _LARGE_BYTES_WITH_GRADIENTS // dtype.itemsize if gradients else _LARGE


def _case(cols: int, dtype: torch.dtype, rows: int = 0, **more: bool) -> dict[str, Any]:
    rows = rows or -(-_fewest(dtype, "grad" in more) // cols)
    return {"rows": rows, "cols": cols, "dtype": str(dtype).removeprefix("torch."), **more}


def timed() -> list[dict[str, Any]]:
    cases = [_case(4096, torch.bfloat16, 32768), _case(131072, torch.bfloat16, 1024)]
    # The routers of Mixtral, Qwen1.5-MoE, Qwen3-30B-A3B and gpt-oss.
    cases += [_case(cols, torch.float32, rows) for rows, cols in ((32, 8), (16384, 60), (8192, 128))]
    cases += [_case(128, torch.float32, 4096, grad=True), _case(32, torch.bfloat16, 1024)]
    for dtype in FLOATS:
        # Ragged and just past the class below: the threads are at their emptiest, and no access is aligned.
        awkward = [33, *(limit // dtype.itemsize + 9 for limit, _ in _CLASSES)]
        # Where variants part ways within a class: Triton's largest block, and a cluster of 8 with one block on an SM.
        crowded = [size // dtype.itemsize + 9 for size in (BLOCK // 2, CLUSTER * 3 // 4)]
        cases += [_case(cols, dtype) for cols in (*awkward, *crowded)]
        cases += [_case(_WIDE, dtype, 1), _case(200019, dtype, 128)]
        cases += [_case(cols, dtype, grad=True) for cols in awkward]
    return cases


def edges() -> list[dict[str, Any]]:
    widths = {
        torch.bfloat16: (1, 35, 1023, 32767, 131071, 262143),
        torch.float16: (1025, 50257),
        torch.float32: (35, 511, 16383, 262143),
    }
    return [_case(cols, dtype, 7, masked=True) for dtype, each in widths.items() for cols in each]


def inputs(
    device: torch.device, rows: int, cols: int, dtype: str, masked: bool = False, grad: bool = False
) -> tuple[torch.Tensor]:
    x = torch.empty(rows, cols, device=device, dtype=getattr(torch, dtype)).normal_(std=3)
    if masked:  # rows as attention and broken models make them
        x[0], x[1, : cols - 1], x[2, cols // 2 :] = -torch.inf, -torch.inf, torch.finfo(x.dtype).min
        x[3, -1], x[4, 0] = torch.nan, torch.inf
    return (x.requires_grad_(grad),)


def traffic(rows: int, cols: int, dtype: str, grad: bool = False, **_: bool) -> float:
    """The forward pass reads one tensor and writes one. The backward pass reads two and writes one."""
    return float((5 if grad else 2) * rows * cols * getattr(torch, dtype).itemsize)
