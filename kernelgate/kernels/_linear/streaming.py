"""Launching streaming.cu."""

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelgate.kernels import _cuda
from kernelgate.kernels._launch import PLANS, allocator, can_start_early
from kernelgate.kernels._linear.operands import Bias, Product, decoding_defines
from kernelgate.kernels._quantize.formats import FORMATS, Quantized

SOURCE = Path(__file__).with_suffix(".cu")
_TILE = 16  # features
_MOST_TILES = 64  # for a block
_HELPERS = 4  # warps that fetch weights and add up sums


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
    shape = {name.upper(): value for name, value in config._asdict().items() if name != "tiles"}
    return {**shape, **decoding_defines(format, dtype, hardware), "RAGGED": int(ragged)}


@functools.lru_cache(maxsize=PLANS)
def _planned(shape: torch.Size, features: int, format: str, dtype: torch.dtype, hardware: bool, device: int) -> Product:
    rows, padding = shape[:-1].numel(), -shape[-1] % 8  # the input is read in vectors; the weight is padded already
    cols = shape[-1] + padding
    gpu: Any = torch.cuda.get_device_properties(device)
    config = choose(rows, features, cols, format, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    kernel = _cuda.load(SOURCE, "linear_streaming", device, **defines(config, format, dtype, hardware, cols % 128 != 0))
    launch = kernel.bound(
        -(-features // (_TILE * config.tiles)) * -(-rows // (8 * config.octets)),
        32 * (config.warps + _HELPERS),
        *"PPPPPP",
        *map(ctypes.c_int, (rows, features, cols, config.tiles)),
        shared=config.shared_bytes(format),
        early=can_start_early(device),
    )
    new = allocator(device, (*shape[:-1], features), dtype)

    def product(x: torch.Tensor, weight: Quantized, bias: Bias = None, quantize_input: bool = False) -> torch.Tensor:
        out, (data, scales, _, _, tensor_scale) = new(), weight
        if padding:
            x = torch.nn.functional.pad(x, (0, padding))
        launch(
            x.data_ptr(),
            data.data_ptr(),
            scales.data_ptr(),
            0 if tensor_scale is None else tensor_scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
        )
        return out

    return product


def prepare(x: torch.Tensor, weight: Quantized, hardware: bool = False) -> Product:
    return _planned(x.shape, weight.data.shape[0], weight.format, x.dtype, hardware, x.get_device())
