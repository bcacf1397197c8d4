"""Launching streaming.cu."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelgate.cuda.kernel import Kernel
from kernelgate.kernels import _cuda
from kernelgate.kernels._quantize.formats import FORMATS, Quantized

SOURCE = Path(__file__).with_suffix(".cu")
_TILE = 16  # features
_MOST_TILES = 64  # for a block
_HELPERS = 4  # warps that fetch weights and add up sums
_NULL = ctypes.c_void_p()


class Config(NamedTuple):
    warps: int  # that multiply
    chunk: int  # columns that a warp takes at a time
    slots: int  # in the ring
    octets: int  # of rows, for each block
    tiles: int  # of features, for each block

    def shared_bytes(self, format: str) -> int:
        """The size of the kernel's `Shared`."""
        form, span, sums = FORMATS[format], self.warps * self.chunk, _TILE * 8 * self.octets * 4
        pitch = span * form.bits // 8 + span // form.block + 16
        return self.slots * (_TILE * pitch + self.warps * sums + 16) + self.tiles * sums


def choose(rows: int, features: int, cols: int, format: str, processors: int, shared_limit: int) -> Config:
    octets = 1 if rows <= 8 else 2
    # A wide chunk has less overhead for each weight. But it needs columns for all eight warps, and with two octets its
    # input is slow to load, which adds up over many spans. A deeper ring would only delay that input.
    is_wide = cols > 2048 and (octets == 1 or cols <= 8192)
    shapes = [(512, 2)] * is_wide + [(256, 3), (256, 2)]
    rings = (Config(8, chunk, slots, octets, tiles=8) for chunk, slots in shapes)
    config = next(ring for ring in rings if ring.shared_bytes(format) <= shared_limit)
    tiles, groups = -(-features // _TILE), -(-rows // (8 * octets))

    def cost(each: int) -> int:
        """In the time of a tile, which is about what a block's start and end take too."""
        return -(-(-(-tiles // each) * groups) // processors) * (each + 1)

    fitting = (
        each for each in range(1, _MOST_TILES + 1) if config._replace(tiles=each).shared_bytes(format) <= shared_limit
    )
    return config._replace(tiles=min(fitting, key=cost))


def defines(config: Config, format: str, dtype: torch.dtype, hardware: bool, ragged: bool) -> dict[str, object]:
    form = FORMATS[format]
    shape = {name.upper(): value for name, value in config._asdict().items() if name != "tiles"}
    weights = {"EXPONENT": form.exponent_bits, "MANTISSA": form.mantissa_bits, "BLOCK": form.block}
    return {**shape, **weights, "BF16": int(dtype == torch.bfloat16), "HARDWARE": int(hardware), "RAGGED": int(ragged)}


@functools.cache
def _kernel(config: Config, format: str, dtype: torch.dtype, hardware: bool, ragged: bool, device: int) -> Kernel:
    return _cuda.load(SOURCE, "linear_streaming", device, **defines(config, format, dtype, hardware, ragged))


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int, features: int, cols: int, format: str, dtype: torch.dtype, hardware: bool, device: int
) -> tuple[Kernel, int, int, int, tuple[ctypes.c_int, ...]]:
    gpu: Any = torch.cuda.get_device_properties(device)
    config = choose(rows, features, cols, format, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    ragged = cols % 128 != 0
    kernel = _kernel(config._replace(tiles=0), format, dtype, hardware, ragged, device)
    blocks = -(-features // (_TILE * config.tiles)) * -(-rows // (8 * config.octets))
    sizes = tuple(map(ctypes.c_int, (rows, features, cols, config.tiles)))
    return kernel, blocks, 32 * (config.warps + _HELPERS), config.shared_bytes(format), sizes


def launch(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None, hardware: bool = False) -> torch.Tensor:
    data, scales, format, cols, tensor_scale = weight
    features = data.shape[0]
    if cols % 8:  # the input is read in vectors; the weight is padded already
        x = torch.nn.functional.pad(x, (0, -cols % 8))
        cols = x.shape[-1]
    out = x.new_empty((*x.shape[:-1], features))
    kernel, blocks, threads, shared, sizes = _plan(
        x.numel() // cols, features, cols, format, x.dtype, hardware, x.get_device()
    )
    optional = _NULL if tensor_scale is None else tensor_scale, _NULL if bias is None else bias
    kernel.launch(blocks, threads, x, data, scales, *optional, out, *sizes, shared=shared)
    return out
