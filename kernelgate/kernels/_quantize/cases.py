"""What the two ops are trialled on, and the answers that they must give."""

from typing import Any

import torch

from kernelgate.kernels._quantize import plain
from kernelgate.kernels._quantize.formats import DTYPES, FORMATS, Quantized

_NAMES = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
KINDS: list[dict[str, Any]] = [*({"format": format} for format in FORMATS), {"format": "nvfp4", "scaled": True}]

# A variant is one launch where the baseline is dozens, and moves a fraction of the bytes, whatever the size or format.
# So only what parts the buckets is timed: the width of a code, a tensor scale, and the dtype that goes in.
_TIMED: list[dict[str, Any]] = [{"format": "mxfp4"}, {"format": "mxfp6_e2m3"}, {"format": "nvfp4", "scaled": True}]
TIMED = [{"rows": 4096, "cols": 4096, "dtype": dtype, **kind} for dtype in _NAMES for kind in _TIMED]
TIMED_BACK = [case for case in TIMED if case["dtype"] == "bfloat16"]
AWKWARD = [
    {"rows": 257, "cols": cols, "dtype": dtype, "awkward": True, **kind}
    for place, kind in enumerate(KINDS)
    for cols, dtype in ((256, "bfloat16"), (250, ("float32", "float16")[place % 2]))
]


def width(format: object) -> str:
    return f"{FORMATS[format].bits} bits" if isinstance(format, str) and format in FORMATS else "no format"


def moved_bytes(rows: int, cols: int, dtype: str, format: str, **_: object) -> int:
    form = FORMATS[format]
    return rows * (cols * int(getattr(torch, dtype).itemsize) + form.blocks(cols) * (form.block_bytes + 1))


def to_quantize(
    device: torch.device, rows: int, cols: int, dtype: str, format: str, scaled: bool = False, awkward: bool = False
) -> tuple[torch.Tensor, str, torch.Tensor | None]:
    x = torch.randn(rows, cols, device=device, dtype=getattr(torch, dtype))
    tensor_scale = plain.nvfp4_tensor_scale(x) if scaled else None
    if awkward:  # many ties and zeros of both signs, in rows from subnormal to nearly overflowing
        x = ((x * 8).round() * torch.logspace(-135, 121, rows, base=2, device=device)[:, None]).to(x.dtype)
        x[1, 0], x[2, -1], x[3] = torch.nan, -torch.inf, -0.0
    return x, format, tensor_scale


def to_dequantize(
    device: torch.device, rows: int, cols: int, dtype: str, format: str, scaled: bool = False, awkward: bool = False
) -> tuple[Quantized, torch.dtype]:
    q = plain.quantize(*to_quantize(device, rows, cols, dtype, format, scaled))
    if awkward:  # every code under every scale
        q.data.random_()
        q.scales.random_()
    return q, getattr(torch, dtype)


# References are handed fp64 in place of fp32. These ops' bits are defined in fp32.
def quantized(x: torch.Tensor, format: str = "mxfp4", tensor_scale: torch.Tensor | None = None) -> Quantized:
    return plain.quantize(x.float(), format, _narrowed(tensor_scale))


def dequantized(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return plain.dequantize(q._replace(tensor_scale=_narrowed(q.tensor_scale)), dtype)


def _narrowed(tensor_scale: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor_scale is None else tensor_scale.float()
