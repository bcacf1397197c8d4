"""The sum's buckets, and what it is trialled on."""

from typing import Any

import torch

from kernelgate.kernels._sum import shapes

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Below this many bytes, torch's kernel may be done sooner than a slow host can launch ours...
_LARGE = 2**27
# ...but on short rows its time goes by elements, and is several times longer.
_MANY_ELEMENTS = 2**24


def size_class(x: torch.Tensor, dim: shapes.Dim = None) -> str:
    if (kind := shapes.kind(x, dim)) is None:
        return "other"
    is_large = x.numel() >= _MANY_ELEMENTS if kind == shapes.SHORT else x.numel() * x.dtype.itemsize >= _LARGE
    return kind if is_large else "small"


def timed() -> list[dict[str, Any]]:
    """For each class, the least size, and the shapes on which torch is best or our kernels are worst."""
    cases = [{"rows": 2048, "cols": 131072, "dtype": "bfloat16"}]
    for dtype in DTYPES:
        name, large = str(dtype).removeprefix("torch."), _LARGE // dtype.itemsize
        sizes = [(_MANY_ELEMENTS // cols + 1, cols) for cols in (2, 255 // dtype.itemsize)]
        sizes += [(large // cols + 1, cols) for cols in (129, 1024 // dtype.itemsize, 1001, 4096, 30522)]
        sizes += [(64, large // 64 + 1)]
        cases += [{"rows": rows, "cols": cols, "dtype": name} for rows, cols in sizes]
        cases += [{"rows": 2, "cols": large, "dtype": name, "dim": None}]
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
