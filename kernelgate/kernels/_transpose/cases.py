"""The buckets of `transpose`, and what it is trialled on."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelgate.kernels._transpose import shapes

# Below this many elements, torch's kernel may be done sooner than the host can launch ours.
LARGE = 2**23
DTYPES = ("bfloat16", "float16", "float32")


def size_class(x: torch.Tensor) -> str:
    if not shapes.are_matrices(x):
        return "other"
    if x.numel() < LARGE:
        return "small"
    return "thin" if shapes.is_thin(x) else "even" if shapes.is_even(x) else "ragged"


def inputs(
    device: torch.device, shape: Sequence[int], dtype: str, offset: int = 0, grad: bool = False
) -> tuple[torch.Tensor]:
    flat = torch.randn(offset + math.prod(shape), device=device, dtype=getattr(torch, dtype))
    return (flat[offset:].view(tuple(shape)).requires_grad_(grad),)


def traffic(shape: Sequence[int], dtype: str, **_: object) -> int:
    return 2 * math.prod(shape) * int(getattr(torch, dtype).itemsize)


TIMED: list[dict[str, Any]] = [
    {"shape": [8192, 8192], "dtype": "bfloat16"},
    {"shape": [8, 2048, 2048], "dtype": "float16"},
    {"shape": [8192, 4096], "dtype": "float32"},
    # torch is at its best on small matrices, and these leave our tiles emptiest.
    *({"shape": [6000, 72, 72], "dtype": dtype} for dtype in ("bfloat16", "float16")),
    *(
        {"shape": shape, "dtype": dtype}
        for shape in ([8191, 4097], [7500, 65, 67], [3, 11_000_001], [500_000, 7, 9])
        for dtype in DTYPES
    ),
    *({"shape": shape, "dtype": dtype, "grad": True} for shape in ([8192, 4096], [8191, 4097]) for dtype in DTYPES),
]

EDGES: list[dict[str, Any]] = [
    {"shape": shape, "dtype": dtype, "offset": offset}
    for shape, offset in (
        ([2, 520, 648], 0),
        ([2, 3, 255, 131], 1),
        ([9001, 6], 3),
        ([2, 5, 4099], 0),
        ([999, 2, 7], 1),
    )
    for dtype in ("bfloat16", "float32")
]
