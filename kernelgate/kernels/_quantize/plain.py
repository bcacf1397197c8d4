"""The formats in plain PyTorch. This defines the bits, and gives the same ones on any device, eager or compiled."""

import torch

from kernelgate.kernels._quantize.formats import E4M3, E4M3_NAN, E8M0_NAN, FORMATS, Format, Quantized, cannot_quantize

_TINY = torch.finfo(torch.float32).tiny


def nvfp4_tensor_scale(x: torch.Tensor) -> torch.Tensor:
    """The usual `tensor_scale`: it gives the block with x's largest finite value the largest scale that E4M3 has."""
    if (error := cannot_quantize(x, "nvfp4", None)) is not None:
        raise error
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    top = x.detach().nan_to_num(0, 0, 0).abs().amax().double()
    scale = (top / (FORMATS["nvfp4"].largest * E4M3.largest)).float()
    return torch.where(top > 0, scale.clamp_min(_TINY), 1.0)


def quantize(x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None) -> Quantized:
    form = FORMATS[format]
    values, scales = scaled(x, format, tensor_scale)
    codes = _encode(values.abs(), form) | values.signbit().to(torch.uint8) << (form.bits - 1)
    return Quantized(_pack(codes, form), scales, format, x.shape[-1], tensor_scale)


def dequantize(q: Quantized, dtype: torch.dtype) -> torch.Tensor:
    form = FORMATS[q.format]
    values: torch.Tensor = _decode(_unpack(q.data, form), form).unflatten(-1, (q.scales.shape[-1], form.block))
    values = values * scale_values(q.scales, q.format, q.tensor_scale).unsqueeze(-1)
    return values.flatten(-2)[..., : q.cols].to(dtype).contiguous()


def scaled(x: torch.Tensor, format: str, tensor_scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """x padded to whole blocks and divided by their scales, in fp32 and not yet rounded; and the scales' bits."""
    form, x = FORMATS[format], x.detach()
    blocks = form.blocks(x.shape[-1])
    if padding := blocks * form.block - x.shape[-1]:
        x = torch.nn.functional.pad(x, (0, padding))
    x = x.contiguous().unflatten(-1, (blocks, form.block))
    top = x.abs().amax(-1, keepdim=True).float()
    if format == "nvfp4":
        unit = top.new_ones(()) if tensor_scale is None else tensor_scale.detach().reshape(())
        valid = top.isfinite() & (unit > 0) & (unit * form.largest).isfinite()
        scales = torch.where(valid, _encode(_divide(top, unit * form.largest), E4M3), E4M3_NAN)
        divisor = scale_values(scales, format, tensor_scale)
        values = _divide(x, torch.where(divisor > 0, divisor, torch.inf))
    else:
        valid = top.isfinite()
        exponent = (_exponent(top) - form.top_exponent).clamp_min(0)
        scales = torch.where(valid, exponent, E8M0_NAN).to(torch.uint8)
        values = x * _power(254 - exponent)
    return torch.where(valid, values, 0).flatten(-2), scales.squeeze(-1)


def scale_values(scales: torch.Tensor, format: str, tensor_scale: torch.Tensor | None) -> torch.Tensor:
    """What each block's values are multiplied by, in fp32."""
    if format != "nvfp4":
        bits = (scales.int() << 23).clamp_min(1 << 22)  # 2^-127 is subnormal
        return torch.where(scales == E8M0_NAN, torch.nan, bits.view(torch.float32))
    values = torch.where(scales & E4M3_NAN == E4M3_NAN, torch.nan, _decode(scales, E4M3))
    return values if tensor_scale is None else values * tensor_scale.detach().reshape(())


def _encode(magnitudes: torch.Tensor, form: Format) -> torch.Tensor:
    """Count steps within the value's power of two. A count that rounds up to the next power carries into it."""
    magnitudes = magnitudes.clamp_max(form.largest)
    lowest = 128 - form.bias
    exponent = _exponent(magnitudes).clamp_min(lowest)
    steps = (magnitudes * _power(254 + form.mantissa_bits - exponent)).round()
    return steps.to(torch.uint8) + ((exponent - lowest).to(torch.uint8) << form.mantissa_bits)


def _decode(codes: torch.Tensor, form: Format) -> torch.Tensor:
    """One gather, from a table that is worked out on the device: a copy from the host would break graph capture."""
    code = torch.arange(1 << (form.bits - 1), dtype=torch.int32, device=codes.device)
    exponent = (code >> form.mantissa_bits).clamp_min(1)
    steps = code - ((exponent - 1) << form.mantissa_bits)
    table = steps * _power(exponent + 127 - form.bias - form.mantissa_bits)
    # Negated through the bits, since a compiler may write -x as 0 - x and lose negative zero.
    negative = (table.view(torch.int32) | -(2**31)).view(torch.float32)
    return torch.cat((table, negative))[codes.int()]


def _pack(codes: torch.Tensor, form: Format) -> torch.Tensor:
    if form.bits == 4:
        return codes[..., 0::2] | codes[..., 1::2] << 4
    a, b, c, d = (codes[..., start::4] for start in range(4))
    return torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), -1).flatten(-2)


def _unpack(data: torch.Tensor, form: Format) -> torch.Tensor:
    if form.bits == 4:
        return torch.stack((data & 15, data >> 4), -1).flatten(-2)
    a, b, c = (data[..., start::3] for start in range(3))
    return torch.stack((a & 63, a >> 6 | (b & 15) << 2, b >> 4 | (c & 3) << 4, c >> 2), -1).flatten(-2)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The correctly rounded fp32 quotient. Inductor's fp32 division on a GPU is approximate."""
    return (a.double() / b.double()).float() if torch.compiler.is_compiling() else a / b


def _exponent(magnitudes: torch.Tensor) -> torch.Tensor:
    return magnitudes.view(torch.int32) >> 23


def _power(biased_exponent: torch.Tensor) -> torch.Tensor:
    return (biased_exponent << 23).view(torch.float32)
