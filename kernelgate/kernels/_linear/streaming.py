"""Launching streaming.cu."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels._quantize.formats import FORMATS, Quantized

SOURCE = Path(__file__).with_suffix(".cu")
_TILE = 16  # features


class Config(NamedTuple):
    warps: int
    chunk: int  # columns that a warp takes at a time
    slots: int  # in a warp's ring
    octets: int  # of rows, for each block
    tiles: int  # of features, for each block
    resident: int = 1
    ahead: int = 1
    policy: str = '"evict_first"'
    prefetch: str = '""'
    skip: int = 0

    def shared_bytes(self, format: str) -> int:
        form = FORMATS[format]
        pitch = -(-(self.chunk * form.bits // 8 + self.chunk // form.block) // 16) * 16 | 16
        return self.warps * (self.slots * _TILE * pitch + self.tiles * self.octets * 512)


def choose(rows: int, features: int, format: str, processors: int, shared_limit: int) -> Config:
    octets = 1 if rows <= 8 else 2
    tiles, groups = -(-features // _TILE), -(-rows // (8 * octets))
    config = Config(16 if shared_limit > 200_000 else 8, 256, 2, octets, 1)
    most = max(t for t in range(1, 17) if config._replace(tiles=t).shared_bytes(format) <= shared_limit)
    # A block's start and end cost about as much as a tile does.
    best = min(range(1, most + 1), key=lambda t: -(-(-(-tiles // t) * groups) // processors) * (t + 1))
    return config._replace(tiles=best)


def defines(config: Config, format: str, dtype: torch.dtype, hardware: bool) -> dict[str, object]:
    form = FORMATS[format]
    shape = {name.upper(): value for name, value in config._asdict().items() if name != "tiles"}
    weights = {"EXPONENT": form.exponent_bits, "MANTISSA": form.mantissa_bits, "BLOCK": form.block}
    return {**shape, **weights, "BF16": int(dtype == torch.bfloat16), "HARDWARE": int(hardware)}


@functools.cache
def _kernel(config: Config, format: str, dtype: torch.dtype, hardware: bool, device: int) -> Kernel:
    return Kernel.from_file(SOURCE, "linear_streaming", device, defines(config, format, dtype, hardware))


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int,
    features: int,
    cols: int,
    format: str,
    dtype: torch.dtype,
    hardware: bool,
    device: int,
    config: Config | None,
) -> tuple[Kernel, int, int, int, tuple[ctypes.c_int, ...]]:
    gpu: Any = torch.cuda.get_device_properties(device)
    config = config or choose(rows, features, format, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    kernel = _kernel(config._replace(tiles=0), format, dtype, hardware, device)
    blocks = -(-features // (_TILE * config.tiles)) * -(-rows // (8 * config.octets))
    sizes = tuple(map(ctypes.c_int, (rows, features, cols, config.tiles)))
    return kernel, blocks, 32 * config.warps, config.shared_bytes(format), sizes


_NULL = ctypes.c_void_p()


def launch(
    x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None, hardware: bool = False, config: Config | None = None
) -> torch.Tensor:
    data, scales, format, cols, tensor_scale = weight
    features = data.shape[0]
    out = x.new_empty((*x.shape[:-1], features))
    kernel, blocks, threads, shared, sizes = _plan(
        x.numel() // cols, features, cols, format, x.dtype, hardware, x.get_device(), config
    )
    optional = _NULL if tensor_scale is None else tensor_scale, _NULL if bias is None else bias
    kernel.launch(blocks, threads, x, data, scales, *optional, out, *sizes, shared=shared)
    return out
