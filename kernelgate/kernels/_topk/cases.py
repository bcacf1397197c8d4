"""Top-k's buckets, its cases, and the judge of a result whose indices may differ from torch's."""

import itertools
from typing import Any

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KINDS = ("normal", "equal", "rising", "falling", "few values", "masked", "special", "nan")

WARP_COLS, WARP_K = 1024, 16  # 32 registers in each lane, and two lanes for each of the k
BLOCK_COLS = 16384  # what a block's registers hold, if two blocks are to fit on an SM
MOST_K = 1024  # segments of 16 then fit in those registers
# Below this many elements, torch's kernels may be done sooner than a slow host can launch ours...
_LARGE = 2**21
# ...unless the rows are this wide, which torch takes many passes over, however few they are.
_WIDE = 8192


def size_class(x: torch.Tensor, k: int) -> str:
    if not isinstance(k, int | torch.SymInt) or x.ndim == 0 or not 1 <= k <= MOST_K:
        return "other"
    cols = x.shape[-1]
    if cols > BLOCK_COLS:
        return "long rows"
    if x.numel() < _LARGE and cols < _WIDE:
        return "small"
    return "short rows, small k" if cols <= WARP_COLS and k <= WARP_K else "rows"


def _case(shape: tuple[int, int, int], dtype: torch.dtype, **more: Any) -> dict[str, Any]:
    rows, cols, k = shape
    return {"rows": rows, "cols": cols, "k": k, "dtype": str(dtype).removeprefix("torch."), **more}


_SHAPES = [(65536, 256, 8), (4096, 4096, 32), (64, 131072, 50), (1024, 4096, 400)]
_AWKWARD = [(2100, 1001, 16), (2051, 1023, 1023), (123362, 17, 17), (512, 16385, 1024)]
CASES = [_case(shape, dtype) for dtype, shape in itertools.product(DTYPES, _SHAPES + _AWKWARD)]
CASES += [
    _case(shape, dtype, kind="distinct", grad=True) for dtype, shape in itertools.product(DTYPES[:2], _SHAPES[:2])
]
# The routers of Mixtral, Qwen3-30B-A3B and gpt-oss, and a row that only `radix` takes.
CASES += [_case(shape, torch.float32) for shape in ((32, 8, 2), (8192, 128, 8), (4, 4000, 50))]
CASES += [_case((4096, 128, 8), torch.float32, kind="distinct", grad=True), _case((1024, 32, 4), torch.bfloat16)]
EDGES = [
    _case((len(KINDS) + 1, cols, k), dtype, kind="mixed", layout=layout)
    for cols, k, dtype, layout in (
        (1, 1, torch.float32, "dense"),
        (255, 8, torch.bfloat16, "dense"),
        (256, 8, torch.float32, "offset"),
        (1024, 16, torch.float16, "columns"),
        (1024, 1024, torch.float32, "dense"),
        (4096, 400, torch.bfloat16, "dense"),
        (16384, 1, torch.float16, "offset"),
        (50257, 50, torch.bfloat16, "offset"),
        (131072, 50, torch.float16, "columns"),
        (300001, 1024, torch.float32, "dense"),
    )
]


def draw(kind: str, rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if kind == "mixed":
        kinds = [draw(one, -(-rows // len(KINDS)), cols, dtype, device) for one in KINDS]
        return torch.stack(kinds, 1).flatten(0, 1)[:rows].clone()
    x = torch.randn(rows, cols, device=device, dtype=dtype)
    if kind == "equal":
        x.fill_(1.5)
    elif kind in ("rising", "falling"):
        x = x.sort(descending=kind == "falling").values
    elif kind == "few values":
        x.round_()
    elif kind == "masked":
        x.masked_fill_(torch.rand(rows, cols, device=device) > 5 / cols, -torch.inf)
    elif kind == "special":
        special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0], device=device).to(dtype)
        picked = special[torch.randint(len(special), x.shape, device=device)]
        x = torch.where(torch.rand(rows, cols, device=device) < 20 / cols, picked, -x.abs())
    elif kind == "nan":
        x.masked_fill_(x > 0, torch.nan)
    elif kind == "distinct":  # where values tie, so do right gradients
        bf16_two = 0x4000
        x = (bf16_two - torch.rand(rows, cols, device=device).argsort()).short().view(torch.bfloat16).to(dtype)
    return x


def inputs(
    device: torch.device,
    rows: int,
    cols: int,
    k: int,
    dtype: str,
    kind: str = "normal",
    layout: str = "dense",
    grad: bool = False,
) -> tuple[torch.Tensor, int]:
    x = draw(kind, rows, cols, getattr(torch, dtype), device)
    if layout == "offset":
        x = torch.nn.functional.pad(x, (1, 2), value=torch.nan)[:, 1:-2]
    elif layout == "columns":
        x = x.T.contiguous().T
    return x.requires_grad_(grad), k


def reference(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and in place of their indices the input, which any right indices must fit."""
    # On a GPU, torch selects a NaN whose sign bit is set as large, but for a large k sorts it as small.
    return torch.topk(torch.where(x.isnan(), torch.nan, x), k).values, x


def compare(output: tuple[torch.Tensor, torch.Tensor], right: tuple[torch.Tensor, torch.Tensor]) -> bool:
    (values, indices), (expected, x) = output, right
    if not _equal(values, expected) or not ((indices >= 0) & (indices < x.shape[-1])).all():
        return False
    return _equal(x.gather(-1, indices), expected) and bool(indices.sort().values.diff().all())


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
