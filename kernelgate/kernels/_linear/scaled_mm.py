"""NVFP4 times NVFP4, through torch's own FP4 product."""

import torch

from kernelgate.kernels._linear.operands import pack
from kernelgate.kernels._quantize import Quantized


def interleaved(scales: torch.Tensor) -> torch.Tensor:
    """Scales as cuBLAS reads them: in tiles of 128 rows by 4 blocks, with rows that are 32 apart side by side."""
    rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e4m3fn)


def launch(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
    packed = pack(x.view(-1, weight.cols), weight.format)
    a, b = (operand.data.view(torch.float4_e2m1fn_x2) for operand in (packed, weight))
    # The tensor scales come afterwards, so the product needs more range than fp16 has, and more digits than bf16.
    product = torch._scaled_mm(a, b.T, interleaved(packed.scales), interleaved(weight.scales), out_dtype=torch.float32)
    factor = packed.tensor_scale
    assert factor is not None
    if weight.tensor_scale is not None:
        factor = factor * weight.tensor_scale.detach().reshape(())
    out = x.new_empty(product.shape)
    torch.addcmul(x.new_zeros(()) if bias is None else bias.detach(), product, factor, out=out)
    return out.view(*x.shape[:-1], -1)
