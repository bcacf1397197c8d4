"""The buckets of `copy`, and what it is trialled on."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelgate.kernels._transpose import cases as matrices
from kernelgate.kernels._transpose import shapes

# Below this many bytes, torch's copy may be done sooner than the host can launch ours.
_LARGE_BYTES = 2**26


def size_class(x: torch.Tensor, *, reused: bool = False) -> str:
    if not shapes.is_movable(x):
        return "other"
    if x.is_contiguous():
        if x.numel() * x.dtype.itemsize < _LARGE_BYTES:
            return "small"
        return "aligned" if shapes.seems_aligned(x) else "misaligned"
    if not is_transposed(x):
        return "other"
    return "small" if x.numel() < matrices.LARGE else "transposed"


def is_transposed(x: torch.Tensor) -> bool:
    return x.ndim >= 2 and not x.is_contiguous() and x.mT.is_contiguous() and not shapes.is_thin(x)


def inputs(
    device: torch.device,
    shape: Sequence[int],
    dtype: str,
    offset: int = 0,
    transposed: bool = False,
    reused: bool = False,
) -> dict[str, Any]:
    (x,) = matrices.inputs(device, shape, dtype, offset)
    return {"x": x.mT if transposed else x, "reused": reused}


# None is `reused`: a trial flushes L2 before each launch, and what did persist would favour its rival as much.
TIMED: list[dict[str, Any]] = [
    {"shape": [2**25], "dtype": "float32"},
    *({"shape": [2**26], "dtype": dtype, "offset": offset} for dtype in ("bfloat16", "float16") for offset in (0, 1)),
    *({"shape": [8191, 4097], "dtype": dtype, "transposed": True} for dtype in matrices.DTYPES),
]

EDGES: list[dict[str, Any]] = [
    {"shape": [], "dtype": "bfloat16"},
    {"shape": [3, 4099], "dtype": "bfloat16", "reused": True},
    {"shape": [3, 4099], "dtype": "float32", "reused": True},
    {"shape": [4099], "dtype": "float16", "offset": 7},
    {"shape": [4099], "dtype": "float32", "offset": 1},
    {"shape": [2, 136, 72], "dtype": "bfloat16", "transposed": True},
    {"shape": [2, 136, 72], "dtype": "float32", "transposed": True, "offset": 1},
]
