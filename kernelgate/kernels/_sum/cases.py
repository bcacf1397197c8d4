"""The sum's buckets, and what it is trialled on."""

from typing import Any

import torch

from kernelgate.kernels._launch import FLOATS
from kernelgate.kernels._sum import shapes

# Below this many bytes, torch's kernel may be done sooner than a slow host can launch ours.
_LARGE = 2**27
# Torch is within a few percent of the limit on these, and we may need a second launch.
_LARGER = {shapes.MANY_LONG: 2**28, shapes.WHOLE: 2**28}
# On short rows its time goes by elements, and is several times longer.
_MANY_ELEMENTS = 2**24
# Bytes of a row. With less than two full rounds of loads, a block for each row can fall behind torch.
_TWO_LOADS = 65536


def size_class(x: torch.Tensor, dim: shapes.Dim = None) -> str:
    kind = shapes.kind(x, dim)
    if kind is None:
        return "other"
    if kind == shapes.MANY_LONG and x.shape[-1] * x.dtype.itemsize < _TWO_LOADS:
        return "torch's widths"
    return kind if x.numel() >= _fewest_elements(kind, x.dtype) else "small"


def _fewest_elements(kind: str, dtype: torch.dtype) -> int:
    return _MANY_ELEMENTS if kind == shapes.SHORT else _LARGER.get(kind, _LARGE) // dtype.itemsize


def timed() -> list[dict[str, Any]]:
    """For each class, the least size, and the shapes on which torch is best or our kernels are worst."""
    cases = [{"rows": 2048, "cols": 131072, "dtype": "bfloat16"}]
    for dtype in FLOATS:
        name = str(dtype).removeprefix("torch.")
        widths = {
            shapes.SHORT: (2, 255 // dtype.itemsize),
            shapes.NARROW: (129, 1024 // dtype.itemsize),
            shapes.MEDIUM: (1001, 4096),
            shapes.MANY_LONG: (50257,),
            shapes.FEW_LONG: (_LARGE // dtype.itemsize // 51 + 1,),  # too many rows for one wave of clusters
        }
        for kind, chosen in widths.items():
            cases += [
                {"rows": -(-_fewest_elements(kind, dtype) // cols), "cols": cols, "dtype": name} for cols in chosen
            ]
        cases += [{"rows": 1, "cols": _fewest_elements(shapes.WHOLE, dtype), "dtype": name, "dim": None}]
    return cases


def edges() -> list[dict[str, Any]]:
    sizes = [(1031, 7), (517, 24), (67, 301), (9, 4099), (33, 70001), (5, 99991)]
    return [
        {"rows": rows, "cols": cols, "dtype": dtype, "awkward": True}
        for dtype in ("bfloat16", "float32")
        for rows, cols in sizes
    ]


def inputs(
    device: torch.device, rows: int, cols: int, dtype: str, dim: int | None = -1, awkward: bool = False
) -> tuple[torch.Tensor, int | None]:
    """Sixty-fourths, which fp32 adds exactly in any order. Rounding could be any share of a sum that is near zero."""
    flat = torch.randint(-64, 65, (rows * cols + awkward,), device=device, dtype=getattr(torch, dtype)).div_(64)
    x = flat[int(awkward) :].view(rows, cols)
    if awkward:
        x[0, -1], x[2, 0], x[3, 0], x[3, -1] = torch.nan, torch.inf, torch.inf, -torch.inf
    return x, dim
