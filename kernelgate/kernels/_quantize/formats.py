"""The block-scaled formats, a tensor held in one of them, and what makes a call valid."""

from typing import NamedTuple

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Format(NamedTuple):
    bits: int
    exponent_bits: int
    mantissa_bits: int
    block: int  # values that share a scale
    largest: float

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def top_exponent(self) -> int:
        """That of `largest`, which OCP calls emax."""
        return self.bias + 1

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    def blocks(self, cols: int) -> int:
        return (cols + self.block - 1) // self.block


FORMATS = {
    "mxfp4": Format(4, 2, 1, 32, 6.0),
    "mxfp6_e2m3": Format(6, 2, 3, 32, 7.5),
    "mxfp6_e3m2": Format(6, 3, 2, 32, 28.0),
    "nvfp4": Format(4, 2, 1, 16, 6.0),
}
E4M3 = Format(8, 4, 3, 1, 448.0)  # NVFP4's scales
E4M3_NAN, E8M0_NAN = 0x7F, 0xFF


class Quantized(NamedTuple):
    """A tensor in a block-scaled format, with blocks along its last dimension."""

    data: torch.Tensor  # uint8 [..., blocks * block * bits / 8]: the values as a little-endian bit stream
    scales: torch.Tensor  # uint8 [..., blocks]: E4M3 bits for nvfp4, otherwise E8M0
    format: str
    cols: int  # the last size before it was padded to whole blocks
    tensor_scale: torch.Tensor | None = None  # for nvfp4: one fp32 number that multiplies every scale

    @property
    def shape(self) -> torch.Size:
        """That of the tensor which it stands for."""
        return torch.Size((*self.scales.shape[:-1], self.cols))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Quantized":
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device=device, non_blocking=non_blocking)

        tensor_scale = None if self.tensor_scale is None else moved(self.tensor_scale)
        return Quantized(moved(self.data), moved(self.scales), self.format, self.cols, tensor_scale)


Quantized.__module__ = "kernelgate.kernels"  # the name that saved files hold
torch.serialization.add_safe_globals([Quantized])


def allocate(x: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for x's data and scales."""
    form = FORMATS[format]
    *rows, cols = x.shape
    blocks = form.blocks(cols)
    data = x.new_empty((*rows, blocks * form.block_bytes), dtype=torch.uint8)
    return data, data.new_empty((*rows, blocks))


def cannot_quantize(x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None) -> Exception | None:
    """Returned and not raised, so that a variant can decline the call and leave the error to the baseline."""
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES:
        return TypeError(f"x must be a bfloat16, float16 or float32 tensor, not {_kind(x)}")
    if x.ndim == 0:
        return ValueError("x has no last dimension for the blocks to lie along")
    return _bad_format(format, tensor_scale, x.device)


def cannot_dequantize(q: Quantized, dtype: torch.dtype) -> Exception | None:
    if not isinstance(q, Quantized):
        return TypeError(f"q must be a Quantized, not {_kind(q)}")
    if dtype not in DTYPES:
        return TypeError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    for name, part in (("data", q.data), ("scales", q.scales)):
        if not isinstance(part, torch.Tensor) or part.dtype != torch.uint8:
            return TypeError(f"q.{name} must be a uint8 tensor, not {_kind(part)}")
    if q.data.device != q.scales.device:
        return ValueError(f"q.data is on {q.data.device}, and q.scales on {q.scales.device}")
    if (error := _bad_format(q.format, q.tensor_scale, q.data.device)) is not None:
        return error
    if not isinstance(q.cols, (int, torch.SymInt)) or q.cols < 0:
        return ValueError(f"q.cols must be a size, not {q.cols!r}")
    form = FORMATS[q.format]
    rows, blocks = q.data.shape[:-1], form.blocks(q.cols)
    if q.data.shape != (*rows, blocks * form.block_bytes) or q.scales.shape != (*rows, blocks):
        return ValueError(
            f"each row of {q.cols} {q.format} values takes {blocks * form.block_bytes} bytes and {blocks} scales, "
            f"but q.data has shape {list(q.data.shape)} and q.scales {list(q.scales.shape)}"
        )
    return None


def _bad_format(format: str, tensor_scale: torch.Tensor | None, device: torch.device) -> Exception | None:
    if not isinstance(format, str) or format not in FORMATS:
        return ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    if tensor_scale is None:
        return None
    if format != "nvfp4":
        return ValueError(f"only nvfp4 has a tensor_scale, and the format is {format}")
    if not isinstance(tensor_scale, torch.Tensor) or tensor_scale.dtype != torch.float32:
        return TypeError(f"tensor_scale must be a float32 tensor, not {_kind(tensor_scale)}")
    if tensor_scale.numel() != 1:
        return ValueError(f"tensor_scale must have one element, not {tensor_scale.numel()}")
    if tensor_scale.device != device:
        return ValueError(f"tensor_scale is on {tensor_scale.device}, and the values on {device}")
    return None


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
