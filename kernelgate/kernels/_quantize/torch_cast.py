"""Quantising with torch's own FP4 cast for the rounding and packing."""

import torch

from kernelgate.kernels._quantize import plain
from kernelgate.kernels._quantize.formats import FORMATS


def launch(x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = plain.scaled(x, format, tensor_scale)
    largest = FORMATS[format].largest  # the probe doesn't show that the cast saturates
    return values.clamp_(-largest, largest).to(torch.float4_e2m1fn_x2).view(torch.uint8), scales
